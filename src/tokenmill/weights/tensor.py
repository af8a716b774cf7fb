"""What a backend reads of a tensor, whatever it is stored in."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import SetupError
from tokenmill.weights.coding import Bytes, Codes, Coding, Floats

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
MISMATCH = "check that config.json belongs to these weights"


class Tensor(Protocol):
    """A vector or a matrix of weights, which is read a few rows at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str:
        """What `slices` yields: BF16, F16 or F32. A quantised tensor is decoded to F32."""

    @property
    def coding(self) -> Coding | None:
        """None unless it is quantised."""

    @property
    def file(self) -> Path | None:
        """None for random weights."""

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        """A matrix as runs of rows: the first row's index, and [rows, bytes]."""

    def floats(self) -> Floats:
        """A vector's values."""

    def codes(self) -> Iterator[tuple[int, Codes]]:
        """A matrix that has a `coding`, as runs of rows, each with its first row's index."""


Tensors = Mapping[str, Tensor]  # Under Hugging Face's names.
Shapes = Mapping[str, tuple[int, ...]]


def files_of(tensor: Tensor) -> frozenset[Path]:
    """All that it is read from. A tensor that has parts or shards lists them as its `files`."""
    return getattr(tensor, "files", frozenset(filter(None, [tensor.file])))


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
