"""A GGUF model's towers, which llama.cpp keeps in a file apart: the projector, or `mmproj`."""

import logging
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tokenmill.errors import SetupError
from tokenmill.weights.coding import Bytes, Floats
from tokenmill.weights.gguf.blocks import QUANTISED
from tokenmill.weights.gguf.header import GgufHeader, read_header
from tokenmill.weights.gguf.metadata import Settings
from tokenmill.weights.gguf.projector_files import ProjectorFile, projector_files
from tokenmill.weights.gguf.projector_gemma import GEMMA_TYPES
from tokenmill.weights.gguf.projector_types import PROJECTOR_TYPES, ProjectorType, tapped_blocks
from tokenmill.weights.gguf.tensor import GgufTensor
from tokenmill.weights.hub import Repository
from tokenmill.weights.tensor import Shapes, Tensor, all_floats, check_shapes, files_of

logger = logging.getLogger(__name__)


class Projector:
    """An `mmproj` file. Making one raises `SetupError` unless it fits the model."""

    def __init__(self, file: ProjectorFile, model: GgufHeader, text: Settings) -> None:
        self._header = header = read_header(file.path)
        self._download = file.download
        kind = header.get("clip.projector_type", str)
        kind = kind or header.need("clip.vision.projector_type", str)
        types = _types_for(model, text)
        if kind not in types:
            raise SetupError(f"{header.file} is for another family of models")
        if (width := header.need("clip.vision.projection_dim", int)) != text["hidden_size"]:
            raise SetupError(f"{header.file} is for a model whose hidden size is {width:,}")
        name = header.values.get("general.name")
        if file.is_doubtful and not (name and name == model.values.get("general.name")):
            raise SetupError(
                f"{header.file} may be another model's; if not, name it mmproj-{model.file.name}"
            )
        self._type = types[kind]
        self.files = self._type.files(header, model)
        own = self.files["config.json"]
        whole = text | {"model_type": self._type.model_types[text["model_type"]]} | own
        self.files["config.json"] = whole | {"text_config": text | own.get("text_config", {})}

    def part(self, shapes: Shapes) -> Shapes:
        """Those that are the towers'."""
        return {name: shape for name, shape in shapes.items() if self._stored_name(name) != name}

    def check(self, shapes: Shapes) -> None:
        self._views(self._header, shapes)

    def tensors(self, shapes: Shapes) -> dict[str, Tensor]:
        header = read_header(self._download()) if self._download and shapes else self._header
        return self._views(header, shapes)

    def _stored_name(self, name: str) -> str:
        for pattern, spelling in self._type.names.items():
            name = re.sub(f"^{pattern}", spelling, name)
        return name

    def _views(self, header: GgufHeader, shapes: Shapes) -> dict[str, Tensor]:
        stored, found = _mended(header), dict[str, Tensor]()
        conversions = self._type.conversions(header)
        for ours, shape in shapes.items():
            name = self._stored_name(ours)
            if conversion := conversions.get(name):
                parts = [stored[part] for part in conversion.parts if part in stored]
                count = sum(math.prod(part.shape) for part in parts)
                if count == math.prod(shape) and len({part.shape for part in parts}) == 1:
                    found[ours] = _Converted(parts, conversion.undo, shape)
            elif name in stored:
                found[ours] = _as_matrix(stored[name])
        check_shapes(found, shapes, header.file, "get the mmproj file that belongs to the model")
        return found


def find_projector(
    model: GgufHeader, text: Settings, repository: Repository | None
) -> Projector | None:
    """The best one beside the model's file. If there are only others, it logs why."""
    if not _types_for(model, text):
        return None
    refusals = []
    for file in projector_files(model.file, repository):
        try:
            return Projector(file, model, text)
        except SetupError as error:
            refusals.append(error)
    if refusals:
        logger.warning(f"{model.file.name} reads only text: {refusals[0]}")
    return None


def _types_for(model: GgufHeader, text: Settings) -> dict[str, ProjectorType]:
    return {
        kind: one
        for kind, one in (PROJECTOR_TYPES | GEMMA_TYPES).items()
        if text["model_type"] in one.model_types
        and one.token in (model.get("tokenizer.ggml.tokens", list) or ())
    }


def _mended(header: GgufHeader) -> dict[str, GgufTensor]:
    """Early converters mixed up an MLP's two matrices. A deep stack's mergers count from 0 here."""
    down, hidden = header.tensors.get("v.blk.0.ffn_down.weight"), "clip.vision.embedding_length"
    words = {}
    if down and down.shape[0] != header.need(hidden, int):
        words = {".ffn_up.": ".ffn_down.", ".ffn_down.": ".ffn_up."}
    blocks = tapped_blocks(header)
    words |= {f".deepstack.{block}.": f".deepstack.{at}." for at, block in enumerate(blocks)}
    word = re.compile(r"\.(deepstack\.\d+|ffn_up|ffn_down)\.")
    return {
        word.sub(lambda found: words.get(found[0], found[0]), name) if name[0] == "v" else name: one
        for name, one in header.tensors.items()
    }


def _as_matrix(tensor: GgufTensor) -> GgufTensor:
    """A convolution has a row for each output."""
    if len(shape := tensor.stored) <= 2 or tensor.kind in QUANTISED:
        return tensor
    return replace(tensor, stored=(shape[0], math.prod(shape[1:])))


class _Converted(Tensor):
    """A small tensor that is worked out from stored ones when it is read."""

    def __init__(
        self, parts: list[GgufTensor], undo: Callable[..., Floats], shape: tuple[int, ...]
    ) -> None:
        self._parts, self._undo = parts, undo
        self.shape, self.dtype, self.files = shape, "F32", files_of(parts)

    def floats(self) -> Floats:
        parts = (all_floats(_as_matrix(part)).reshape(part.shape) for part in self._parts)
        return np.ascontiguousarray(self._undo(*parts).reshape(self.shape))

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        yield 0, self.floats().view(np.uint8)
