"""The weights that a generator runs on: those of its start, with any updates over them."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenmill.backends.graph import Graph
from tokenmill.errors import SetupError
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.models.encoder_decoder import EncoderDecoder
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.checkpoint import open_checkpoint, open_update
from tokenmill.weights.coding import Coding
from tokenmill.weights.folder import ModelFolder
from tokenmill.weights.safetensors import Header
from tokenmill.weights.shards import weight_files
from tokenmill.weights.source import ModelSource
from tokenmill.weights.tensor import Shapes, Tensors, files_of
from tokenmill.weights.updates import UpdateFolder

Stamps = Mapping[Path, tuple[int, int] | None]


@dataclass(frozen=True)
class Checkpoint:
    """A model's tensors and config. An update is checked, and gives another checkpoint."""

    tensors: Tensors
    config: dict[str, Any]
    stamps: Stamps  # Of its files, as they were when their headers were read.
    source: ModelSource  # That of the start. It has the tokenizer.
    shapes: Shapes
    codings: Mapping[str, Coding]

    def check_unchanged(self) -> None:
        for file, stamp in self.stamps.items():
            if _stamp(file) != stamp:
                raise SetupError(
                    f"{file} has changed or gone since it was loaded; update all of the weights"
                )

    def with_tensors(self, header: Header) -> "Checkpoint":
        self._check_updatable()
        given = open_update(header, self.config, self.shapes, self.tensors)
        if coded := given.keys() & self.codings.keys():
            raise SetupError(
                f"{min(coded)} is quantised in the model's files, so no floats can replace it; "
                "start from 16-bit weights, with --quantization if you wish"
            )
        tensors = {**self.tensors, **given}
        stamps = {file: self.stamps.get(file, now) for file, now in stamps_of(tensors).items()}
        return replace(self, tensors=tensors, stamps=stamps)

    def with_folder(self, folder: Path, updates: UpdateFolder) -> "Checkpoint":
        self._check_updatable()
        if not folder.is_dir():
            raise SetupError(f"{folder} is not a folder")
        config = (new := ModelFolder(folder)).config()
        if _architecture(config) != _architecture(self.config):
            keys = {*config, *self.config}
            changed = sorted(key for key in keys if config.get(key) != self.config.get(key))
            raise SetupError(
                f"{folder} has another architecture: its config differs in {', '.join(changed)}"
            )
        if new.codings(self.shapes) != self.codings:
            raise SetupError(f"{folder} is not quantised as the running model's files are")
        if _has_other_tokens(new, self.source):
            raise SetupError(f"the tokenizer in {folder} has another vocabulary")
        files = weight_files(folder)
        open_checkpoint(folder, self.shapes, files)  # So that a refusal names the caller's files.
        tensors = open_checkpoint(folder, self.shapes, updates.copy(files))
        return replace(self, tensors=tensors, config=config, stamps=stamps_of(tensors))

    def _check_updatable(self) -> None:
        if not isinstance(self.source, ModelFolder):
            raise SetupError("a GGUF file's weights cannot be updated; start from a folder")


def stamps_of(tensors: Tensors) -> Stamps:
    return {file: _stamp(file) for file in files_of(tensors.values())}


def _stamp(file: Path) -> tuple[int, int] | None:
    return ((stat := file.stat()).st_size, stat.st_mtime_ns) if file.exists() else None


def _architecture(config: dict[str, Any]) -> str:
    """What it computes. A trainer saves the same model's config in other words."""
    model = build_model(Config(config))
    graphs = [Graph(model), *([Graph(model.encoder)] if isinstance(model, EncoderDecoder) else [])]
    with contextlib.suppress(SetupError):  # Then it reads only text.
        for tower in model.towers().values() if model.towers else ():
            graphs += (Graph(stage.model) for stage in tower.stages.values())
    return repr([graph.nodes for graph in graphs])


def _has_other_tokens(new: ModelSource, old: ModelSource) -> bool:
    if not (new.has_tokenizer() and old.has_tokenizer()):
        return False
    if new.tokenizer_digest() == old.tokenizer_digest():
        return False
    return Tokenizer(new).vocabulary() != Tokenizer(old).vocabulary()
