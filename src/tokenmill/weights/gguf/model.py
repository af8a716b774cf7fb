"""A GGUF file, or the parts of a split one, with any projector, as a `ModelSource`."""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from tokenmill.errors import SetupError
from tokenmill.weights.coding import Coding
from tokenmill.weights.draft_heads import HeadKind
from tokenmill.weights.gguf.config import read_architecture, read_config, read_sampling
from tokenmill.weights.gguf.draft_heads import mtp_tensors
from tokenmill.weights.gguf.header import read_header
from tokenmill.weights.gguf.pooling import pooling_files, rerank_template
from tokenmill.weights.gguf.projector import Projector, find_projector
from tokenmill.weights.gguf.views import Views
from tokenmill.weights.gguf.vocabulary import GgufVocabulary
from tokenmill.weights.hub import Repository
from tokenmill.weights.tensor import Shapes, Tensors
from tokenmill.weights.vocabulary.settings import CHAT_START


class GgufModel:
    """The `ModelSource` of a GGUF file. Making one reads only the file's header."""

    def __init__(
        self,
        file: Path,
        download: Callable[[], Path] | None = None,
        repository: Repository | None = None,
    ) -> None:
        """With `download`, the file is still on the hub, and only `tensors` fetches all of it."""
        self._header, self._download = read_header(file), download
        architecture, self._repository = read_architecture(self._header), repository
        self._config = read_config(self._header, architecture)
        self._views = Views(self._header, architecture, self._config)
        self._files = pooling_files(self._header)

    @functools.cached_property
    def _projector(self) -> Projector | None:
        return find_projector(self._header, self._config, self._repository)

    @functools.cached_property
    def _vocabulary(self) -> GgufVocabulary:
        return GgufVocabulary(self._header, self._config["vocab_size"])

    def config(self) -> dict[str, Any]:
        return self.settings("config.json") or self._config

    def generation_config(self) -> dict[str, Any]:
        return read_sampling(self._header) | {"eos_token_id": self._vocabulary.end_ids()}

    def settings(self, name: str) -> Any:
        return (self._files | (self._projector.files if self._projector else {})).get(name)

    def has_tokenizer(self) -> bool:
        return True

    def tokenizer(self) -> tokenizers.Tokenizer:
        return self._vocabulary.tokenizer()

    def tokenizer_digest(self) -> str:
        return ""

    def tokenizer_config(self) -> dict[str, Any]:
        """llama.cpp adds BOS to a chat too, so some exporters take it out of the template."""
        named = self._vocabulary.named_tokens() | self._vocabulary.fim_tokens()
        return named | ({CHAT_START: named["bos_token"]} if self._vocabulary.adds("bos") else {})

    def chat_template(self) -> str | None:
        return rerank_template(self._header) or self._header.get("tokenizer.chat_template", str)

    def transformers_tokenizer(self) -> Any:
        return importlib.import_module("transformers").PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer(),
            chat_template=self.chat_template(),
            **self._vocabulary.named_tokens(),
        )

    def codings(self, shapes: Shapes) -> dict[str, Coding]:
        """A projector's tensors are decoded."""
        tensors = self._views.tensors(self._halves(shapes)[0])
        return {name: tensor.coding for name, tensor in tensors.items() if tensor.coding}

    def check_part(self, shapes: Shapes) -> None:
        if not self._projector:
            raise SetupError("there is no mmproj file beside it")
        self._projector.check(shapes)

    def tensors(self, shapes: Shapes) -> Tensors:
        text, towers = self._halves(shapes)
        views = GgufModel(self._download())._views if self._download else self._views
        return views.tensors(text) | (self._projector.tensors(towers) if self._projector else {})

    def head_tensors(self, kind: HeadKind, shapes: Shapes, layers: int) -> Tensors:
        if self._download:
            return GgufModel(self._download()).head_tensors(kind, shapes, layers)
        return mtp_tensors(self._header, read_architecture(self._header), self._config, shapes)

    def _halves(self, shapes: Shapes) -> tuple[Shapes, Shapes]:
        """Those of its own file, and those of its projector."""
        towers = self._projector.part(shapes) if self._projector else {}
        return {name: shape for name, shape in shapes.items() if name not in towers}, towers
