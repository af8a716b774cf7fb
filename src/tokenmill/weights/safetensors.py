"""Reads safetensors files a few rows at a time, so that loading needs no second copy of a model.

The `safetensors` package cannot hand bf16 to numpy, hence this reader.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import SetupError
from tokenmill.weights.files import read_json
from tokenmill.weights.tensor import (
    ITEM_BYTES,
    Codes,
    Shapes,
    Tensors,
    check_shapes,
    to_floats,
)

INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_SLICE_BYTES = 16 << 20
# Saved beside a model, and not always used: heads, and tables that the config implies.
_SPARE = re.compile(r"(.*\.)?(lm_head\..*|cls\..*|pooler\..*|rotary_emb\.inv_freq)")
_INDICES = "position_ids", "token_type_ids"


@dataclass(frozen=True)
class PlainTensor:
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    coding = None

    def slices(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        rows, row_bytes = self.shape[0], self.shape[1] * ITEM_BYTES[self.dtype]
        step = max(1, _SLICE_BYTES // row_bytes)
        for first in range(0, rows, step):
            shape = min(step, rows - first), row_bytes
            yield first, np.memmap(self.file, np.uint8, "r", self.offset + first * row_bytes, shape)

    def codes(self) -> Iterator[tuple[int, Codes]]:
        raise TypeError("only a quantised tensor has codes")

    def floats(self) -> NDArray[np.float32]:
        size = math.prod(self.shape) * ITEM_BYTES[self.dtype]
        return to_floats(np.fromfile(self.file, np.uint8, size, offset=self.offset), self.dtype)


def weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in shards.values()
    ):
        raise SetupError(f"{folder / INDEX} does not map tensors to files beside it; download it")
    return [folder / name for name in sorted(set(shards.values()))]


def open_checkpoint(folder: Path, shapes: Shapes) -> Tensors:
    """The folder's tensors, which must be those in `shapes`."""
    tensors = {
        name: tensor
        for file in weight_files(folder)
        for stored, tensor in read_tensors(file).items()
        if (name := _our_name(stored, shapes)) in shapes or not _SPARE.fullmatch(name)
    }
    check_shapes(tensors, shapes, folder, "check that config.json belongs to these weights")
    return tensors


def _our_name(stored: str, shapes: Shapes) -> str:
    """A model has a prefix only if it was saved with a head. Early BERTs name their norms apart."""
    name = stored.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
    forms = name, f"model.{name}", name.removeprefix("bert.").removeprefix("roberta.")
    return next(filter(shapes.__contains__, forms), stored)


def read_tensors(file: Path) -> dict[str, PlainTensor]:
    def damaged(how: str) -> SetupError:
        return SetupError(
            f"{file} is cut off or damaged ({how}); get it again, "
            "with `hf download MODEL --force-download` if it is from Hugging Face"
        )

    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if length > min(size - 8, _MAX_HEADER_BYTES):
                raise damaged("its header does not fit")
            header = stream.read(length)
    except OSError as error:
        raise SetupError(
            f"cannot read {file}: {error.strerror}; the model needs weights in safetensors format"
        ) from error

    try:
        entries = [
            (name, str(e["dtype"]), tuple(map(int, e["shape"])), range(*e["data_offsets"]))
            for name, e in json.loads(header).items()
            if name != "__metadata__" and not name.endswith(_INDICES)
        ]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise damaged("its header cannot be read") from error

    tensors = {}
    for name, dtype, shape, extent in entries:
        if dtype not in ITEM_BYTES:
            raise SetupError(f"{name} is stored as {dtype}; use bf16, float16 or float32 weights")
        if extent.start < 0 or extent.stop - extent.start != math.prod(shape) * ITEM_BYTES[dtype]:
            raise damaged(f"the shape of {name} disagrees with its size")
        if (end := 8 + length + extent.stop) > size:
            raise damaged(f"{name} ends at byte {end:,} of {size:,}")
        if len(shape) > 2:  # A convolution over whole patches is a matrix.
            shape = shape[0], math.prod(shape[1:])
        tensors[name] = PlainTensor(file, 8 + length + extent.start, dtype, shape)
    return tensors
