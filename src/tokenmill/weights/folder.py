"""A folder with config.json, tokenizer.json and safetensors weights, as a `Source`."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers

from tokenmill.errors import SetupError
from tokenmill.weights.checkpoint import open_checkpoint, read_codings
from tokenmill.weights.files import parse_json, read_json, read_text
from tokenmill.weights.hub import Repository
from tokenmill.weights.quantised.config import read_scheme
from tokenmill.weights.safetensors import INDEX, Header, absent_tensors, read_tensors, weight_files
from tokenmill.weights.tensor import Coding, Shapes, Tensors

POOLING = "1_Pooling/config.json"
_NEEDED = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_SMALL_FILES = [
    *_NEEDED,
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    POOLING,
    INDEX,
]


@dataclass(frozen=True)
class ModelFolder:
    folder: Path
    origin: Repository | None = None  # Where the weights are yet to come from.

    @classmethod
    def download(cls, repository: Repository) -> "ModelFolder":
        """Only the small files, so that a model can be refused before its weights."""
        folder = repository.cached(_SMALL_FILES)
        if folder and _is_whole(folder):
            return cls(folder)
        if "config.json" not in (offered := repository.files()):
            raise _no_config(repository.name)
        folder = repository.download([name for name in _SMALL_FILES if name in offered])
        return cls(folder, replace(repository, revision=folder.name))  # That is the commit.

    def config(self) -> dict[str, Any]:
        if not (file := self.folder / "config.json").exists():
            raise _no_config(self.folder)
        return read_json(file)

    def generation_config(self) -> dict[str, Any]:
        return self._optional("generation_config.json")

    def settings(self, name: str) -> Any:
        file = self.folder / name
        return parse_json(file) if file.exists() else None

    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer.json").exists()

    def tokenizer(self) -> tokenizers.Tokenizer:
        text = read_text(file := self.folder / "tokenizer.json")
        try:
            return tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise SetupError(f"{file} cannot be read ({error}); download it again") from error

    def tokenizer_config(self) -> dict[str, Any]:
        return self._optional("special_tokens_map.json") | self._optional("tokenizer_config.json")

    def chat_template(self) -> str | None:
        if (file := self.folder / "chat_template.jinja").exists():
            return read_text(file)
        text = (self.tokenizer_config() | self._optional("chat_template.json")).get("chat_template")
        if isinstance(text, list):
            text = next((t.get("template") for t in text if t.get("name") == "default"), None)
        return text if isinstance(text, str) else None

    def transformers_tokenizer(self) -> Any:
        transformers = importlib.import_module("transformers")
        return transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)

    def codings(self, shapes: Shapes) -> dict[str, Coding]:
        return read_codings(self._headers(), self.config(), shapes)

    def tensors(self, shapes: Shapes) -> Tensors:
        if self.origin:
            read_scheme(self.config())  # It may refuse.
            self.origin.download([file.name for file in weight_files(self.folder)])
        return open_checkpoint(self.folder, shapes)

    def _headers(self) -> Iterator[Header]:
        for file in weight_files(self.folder):
            if self.origin and not file.exists():
                yield absent_tensors(file, self.origin.header(file.name))
            else:
                yield read_tensors(file)

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name, optional=True)


def _is_whole(folder: Path) -> bool:
    """Another program may have fetched only the files that it needed."""
    if not all(map(Path.exists, [*map(folder.joinpath, _NEEDED), *weight_files(folder)])):
        return False
    config = read_json(folder / "config.json")
    if "vision_config" in config:
        return (folder / "preprocessor_config.json").exists()
    headless = str(config.get("architectures")).endswith("Model']")
    return not headless or (folder / POOLING).exists()


def _no_config(model: str | Path) -> SetupError:
    return SetupError(
        f"{model} has no config.json; "
        "for a GGUF model give the file, or the id and a tag, as in ID:Q4_K_M"
    )
