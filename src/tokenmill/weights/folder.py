"""A model's folder, as transformers saves it, as a `ModelSource`."""

import contextlib
import importlib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from xxhash import xxh3_128_hexdigest

from tokenmill.weights import shards, snapshot
from tokenmill.weights.checkpoint import (
    check_headers,
    check_part,
    open_checkpoint,
    open_head,
    read_codings,
)
from tokenmill.weights.coding import Coding
from tokenmill.weights.draft_heads import HeadKind, head_header
from tokenmill.weights.files import list_files, parse_json, read_json, read_text
from tokenmill.weights.gguf.download import gguf_tags
from tokenmill.weights.hub import HubError, Repository
from tokenmill.weights.quantised.config import read_folder_config, read_scheme
from tokenmill.weights.safetensors import Header, absent_tensors
from tokenmill.weights.tensor import Shapes, Tensors
from tokenmill.weights.vocabulary.formats import read_tokenizer, tokenizer_files
from tokenmill.weights.vocabulary.settings import TokenizerSettings, token_text


@dataclass(frozen=True)
class ModelFolder:
    """The `ModelSource` of a folder, or of a snapshot whose weights are still on the hub."""

    folder: Path
    origin: Repository | None = None  # Where the weights are yet to come from.
    offered: Collection[str] = (shards.SAFETENSORS,)  # The files that are there.

    @classmethod
    def download(cls, repository: Repository, offered: list[str]) -> "ModelFolder":
        """Only the small files, so that a model can be refused before its weights."""
        folder = snapshot.download_small_files(repository, offered)
        return cls(folder, repository.pinned(folder), offered)

    def config(self) -> dict[str, Any]:
        names = list_files(self.folder)
        only_gguf = not self.origin and gguf_tags(names) and not shards.has_weights(names)
        if only_gguf or "config.json" not in names:
            inner = (str(f.relative_to(self.folder)) for f in self.folder.glob("*/config.json"))
            raise snapshot.not_a_model(str(self.folder), [*names, *inner])
        return read_folder_config(self.folder)

    def generation_config(self) -> dict[str, Any]:
        return self._optional("generation_config.json")

    def settings(self, name: str) -> Any:
        file = self.folder / name
        return parse_json(file) if file.exists() else None

    def has_tokenizer(self) -> bool:
        return bool(tokenizer_files(list_files(self.folder)))

    def tokenizer(self) -> tokenizers.Tokenizer:
        return read_tokenizer(self.folder)

    def tokenizer_digest(self) -> str:
        """Git on Windows changes the ends of lines, so those do not count."""
        names = tokenizer_files(list_files(self.folder))
        content = b"".join((self.folder / name).read_bytes() for name in names)
        settings = json.dumps(self.tokenizer_config(), sort_keys=True).encode()
        return xxh3_128_hexdigest(content.replace(b"\r\n", b"\n") + settings)

    def tokenizer_config(self) -> dict[str, Any]:
        return TokenizerSettings.read(self.folder).with_defaults()

    def chat_template(self) -> str | None:
        """Of several named ones, `tool_use` is for chats with tools, as in transformers."""
        settings = self.tokenizer_config() | self._optional("chat_template.json")
        given = settings.get("chat_template")
        listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
        texts = {one.get("name"): one.get("template") for one in listed if isinstance(one, dict)}
        for name, file in ("default", "chat_template.jinja"), ("tool_use", snapshot.TOOL_TEMPLATE):
            if (self.folder / file).exists():
                texts[name] = read_text(self.folder / file)
        plain, for_tools = texts.get("default"), texts.get("tool_use")
        if not (isinstance(plain, str) and isinstance(for_tools, str)):
            return plain if isinstance(plain, str) else None
        # Jinja drops a template's last newline, and the first after a tag.
        for_tools, plain = for_tools.removesuffix("\n"), plain.removesuffix("\n")
        return f"{{% if tools %}}\n{for_tools}{{%+ else %}}\n{plain}{{%+ endif %}}"

    def transformers_tokenizer(self) -> Any:
        fast = importlib.import_module("transformers").PreTrainedTokenizerFast
        if (self.folder / "tokenizer.json").exists():
            return fast.from_pretrained(self.folder)
        settings, tokenizer = self.tokenizer_config().items(), self.tokenizer()
        texts = {name: token_text(value) for name, value in settings if name.endswith("_token")}
        named = {n: t for n, t in texts.items() if t and tokenizer.token_to_id(t) is not None}
        return fast(tokenizer_object=tokenizer, chat_template=self.chat_template(), **named)

    def codings(self, shapes: Shapes) -> dict[str, Coding]:
        if self.origin and not shards.has_weights(self.offered):
            raise shards.no_weights(self.origin.name, self.offered)
        return read_codings(self._headers(), self.config(), shapes)

    def check_part(self, shapes: Shapes) -> None:
        with contextlib.suppress(HubError):  # It says nothing of them, and `tensors` checks again.
            check_part(self._headers(), self.folder, shapes)

    def tensors(self, shapes: Shapes) -> Tensors:
        """A name such as 2_Dense/linear.weight is that of a tensor in a module's folder."""
        by_folder: dict[str, dict[str, tuple[int, ...]]] = {}
        for name, shape in shapes.items():
            path, _, own = name.rpartition("/")
            by_folder.setdefault(path, {})[own] = shape
        outer = by_folder.pop("", {})
        inner = {
            f"{path}/{name}": tensor
            for path, own in by_folder.items()
            for name, tensor in open_checkpoint(self.folder / path, own).items()
        }
        return {**self._own_tensors(outer), **inner}

    def _own_tensors(self, shapes: Shapes) -> Tensors:
        files = self._weight_files() if self.origin else None
        if self.origin and files:
            read_scheme(self.config())  # It may refuse.
            if files[0].suffix == ".safetensors":
                check_headers(self._headers(), self.folder, shapes)
            self.origin.download([file.name for file in files])
        return open_checkpoint(self.folder, shapes, files)

    def head_tensors(self, kind: HeadKind, shapes: Shapes, layers: int) -> Tensors:
        files = self._weight_files()
        if self.origin and (absent := [file.name for file in files if not file.exists()]):
            self.origin.download(absent)
        header = head_header(map(shards.read_weights, files), kind, shapes, layers)
        return open_head(header, self.folder, shapes) if header else {}

    def _weight_files(self) -> list[Path]:
        return shards.weight_files(self.folder, self.offered if self.origin else None)

    def _headers(self) -> Iterator[Header]:
        for file in self._weight_files():
            if self.origin and not file.exists():
                if file.suffix == ".safetensors":
                    yield absent_tensors(file, self.origin.header(file.name))
                    continue
                self.origin.download([file.name])  # A pickle has no header to fetch.
            yield shards.read_weights(file)

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name, optional=True)
