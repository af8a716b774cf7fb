"""Reads safetensors files a few rows at a time, so that loading needs no second copy of a model.

The `safetensors` package cannot hand bf16 to numpy, hence this reader.
"""

import functools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import SetupError
from tokenmill.weights.coding import Bytes, Floats
from tokenmill.weights.files import check_not_pointer, damaged, reading
from tokenmill.weights.tables import RowIndex, RowReader
from tokenmill.weights.tensor import Indices, Tensor, to_floats

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_SLICE_BYTES = 16 << 20
INTEGERS = "I32", "I64"  # A table of experts' numbers may have these.
STORED_BYTES = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"], 1),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 2),
    **dict.fromkeys(["U32", "I32", "F32"], 4),
    **dict.fromkeys(["U64", "I64", "F64"], 8),
}


@dataclass(eq=False)
class PlainTensor(Tensor):
    """A stored tensor, or a view of one. Making a view reads nothing."""

    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.

    def __post_init__(self) -> None:
        self.files = (self.file,)

    @classmethod
    def dense(cls, file: Path, offset: int, dtype: str, shape: tuple[int, ...]) -> "PlainTensor":
        strides = (STORED_BYTES[dtype] * math.prod(shape[1 + i :]) for i in range(len(shape)))
        return cls(file, offset, dtype, shape, tuple(strides))

    def __getitem__(self, index: int | slice) -> "PlainTensor":
        """Along the first axis."""
        shape, strides, stride = self.shape[1:], self.strides[1:], self.strides[0]
        if isinstance(index, slice):
            rows = range(self.shape[0])[index]
            index, shape, strides = rows.start, (len(rows), *shape), (rows.step * stride, *strides)
        return PlainTensor(self.file, self.offset + index * stride, self.dtype, shape, strides)

    def transposed(self) -> "PlainTensor":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def reshaped(self, *shape: int) -> "PlainTensor":
        in_order = self.dense(self.file, self.offset, self.dtype, self.shape).strides
        axes = zip(self.shape, self.strides, in_order, strict=True)
        if any(size > 1 and stride != dense for size, stride, dense in axes):
            raise SetupError(
                f"{self.file} has a tensor of the shape {self.shape} that is not contiguous; "
                "save it as safetensors"
            )
        return self.dense(self.file, self.offset, self.dtype, shape)

    def read(self) -> NDArray[Any]:
        """Its items' bits, as unsigned integers. They are mapped if they are in order."""
        item = np.dtype(f"<u{STORED_BYTES[self.dtype]}")
        if 0 in self.shape:
            return np.empty(self.shape, item)
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        # Given a `Path`, numpy would resolve its links, which takes longer than the mapping.
        extent = np.memmap(str(self.file), np.uint8, "r", self.offset, last + item.itemsize)
        return np.ascontiguousarray(np.ndarray(self.shape, item, extent, 0, self.strides))

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        step = max(1, _SLICE_BYTES // (self.shape[1] * STORED_BYTES[self.dtype]))
        for first in range(0, self.shape[0], step):
            yield first, self[first : first + step].read().view(np.uint8)

    def rows(self, some: RowIndex) -> NDArray[Any]:
        """The bits of some of a matrix's rows. To read single ones, it keeps the file open."""
        if isinstance(some, slice):
            return self[some].read()
        item = STORED_BYTES[self.dtype]
        if self.shape[1] > 1 and self.strides[1] != item:
            raise SetupError(
                f"{self.file} has a table of the shape {self.shape} whose rows are not contiguous; "
                "save it as safetensors"
            )
        stored = self._reader.read(self.offset + some * self.strides[0], self.shape[1] * item)
        return stored.view(f"<u{item}")

    def gather(self, indices: Indices) -> Floats:
        rows = self.rows(indices)
        if self.dtype in INTEGERS:
            return rows.view(f"<i{rows.itemsize}").astype(np.float32)
        return to_floats(rows.view(np.uint8), self.dtype)

    @functools.cached_property
    def _reader(self) -> RowReader:
        return RowReader.of(self.file)

    def floats(self) -> Floats:
        return to_floats(self.read().ravel().view(np.uint8), self.dtype)


Header = dict[str, PlainTensor]


def not_floats(name: str, dtype: str) -> SetupError:
    return SetupError(f"{name} is stored as {dtype}; use bf16, float16 or float32 weights")


def absent_tensors(file: Path, entries: Mapping[str, tuple[str, tuple[int, ...]]]) -> Header:
    """Of a file that is yet to come, from their types and shapes. They cannot be read."""
    for name, (dtype, _) in entries.items():
        if dtype not in STORED_BYTES:
            raise not_floats(name, dtype)
    return {name: PlainTensor.dense(file, 0, *entry) for name, entry in entries.items()}


def read_tensors(file: Path) -> Header:
    check_not_pointer(file)
    with reading(file), file.open("rb") as stream:
        size, length = file.stat().st_size, int.from_bytes(stream.read(8), "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise damaged(file, "its header does not fit")
        header = stream.read(length)

    try:
        entries = [
            (name, str(e["dtype"]), tuple(map(int, e["shape"])), range(*e["data_offsets"]))
            for name, e in json.loads(header).items()
            if name != "__metadata__"
        ]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise damaged(file, "its header cannot be read") from error

    tensors = {}
    for name, dtype, shape, extent in entries:
        if dtype not in STORED_BYTES:
            raise not_floats(name, dtype)
        needed = math.prod(shape) * STORED_BYTES[dtype]
        if min((extent.start, *shape)) < 0 or extent.stop - extent.start != needed:
            raise damaged(file, f"the shape of {name} disagrees with its size")
        if math.prod(filter(None, shape)) >= 2**60 or len(shape) > 64:  # numpy's limits.
            raise damaged(file, f"no array can have the shape of {name}")
        if (end := 8 + length + extent.stop) > size:
            raise damaged(file, f"{name} ends at byte {end:,} of {size:,}")
        tensors[name] = PlainTensor.dense(file, 8 + length + extent.start, dtype, shape)
    return tensors
