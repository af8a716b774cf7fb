"""What a backend reads of a tensor, whatever it is stored in."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import SetupError
from tokenmill.weights.coding import Bytes, Codes, Coding, Floats

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
MISMATCH = "check that config.json belongs to these weights"

Indices = NDArray[np.int64]


class Tensor:
    """A vector or a matrix of weights, which is read a few rows at a time.

    Each kind of tensor has those of the four ways to read it that its uses need.
    """

    shape: tuple[int, ...]
    dtype: str  # What `slices` yields: BF16, F16 or F32. A quantised tensor is decoded to F32.
    coding: Coding | None = None  # If it is quantised.
    files: Collection[Path] = ()  # All that it is read from. Random weights have none.

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        """A matrix as runs of rows: the first row's index, and [rows, bytes]."""
        raise NotImplementedError

    def floats(self) -> Floats:
        """A vector's values."""
        raise TypeError("only a vector has these")

    def codes(self) -> Iterator[tuple[int, Codes]]:
        """A matrix that has a `coding`, as runs of rows, each with its first row's index."""
        raise TypeError("only a quantised tensor has codes")

    def gather(self, indices: Indices) -> Floats:
        """These rows of a table. The indices rise."""
        raise TypeError("only a table is read by single rows")


Tensors = Mapping[str, Tensor]  # Under Hugging Face's names.
Shapes = Mapping[str, tuple[int, ...]]


def files_of(tensors: Iterable[Tensor]) -> set[Path]:
    return {file for tensor in tensors for file in tensor.files}


def to_floats(stored: Bytes, dtype: str) -> Floats:
    if dtype == "BF16":
        return (stored.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return stored.view(f"<f{ITEM_BYTES[dtype]}").astype(np.float32)


def to_bf16(values: Floats) -> NDArray[np.uint16]:
    """Rounds to the nearest, and a tie to the even one."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def all_floats(tensor: Tensor) -> Floats:
    """Of a number, a vector or a small matrix."""
    if len(tensor.shape) < 2:
        return tensor.floats()
    return np.concatenate([to_floats(rows, tensor.dtype) for _, rows in tensor.slices()])


def check_shapes(tensors: Tensors, shapes: Shapes, where: Path, remedy: str) -> None:
    for name, shape in shapes.items():
        if name not in tensors:
            raise SetupError(f"the weights in {where} lack the tensor {name}; {remedy}")
        if tensors[name].shape != shape:
            raise SetupError(f"{name} has the shape {tensors[name].shape}, not {shape}; {remedy}")
    if unused := tensors.keys() - shapes.keys():
        raise SetupError(f"the model has no use for the tensor {min(unused)}; {remedy}")
