"""A tensor in a GGUF file, read a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.weights.gguf.blocks import QUANTISED, Bytes, Floats
from tokenmill.weights.tensor import ITEM_BYTES, Codes, Coding, to_floats

_SLICE_WEIGHTS = 1 << 20  # Unpacking makes several passes, which this keeps within the cache.
T = TypeVar("T", bound=np.generic)


@dataclass(frozen=True)
class GgufTensor:
    file: Path
    offset: int
    kind: str  # GGUF's name for the type.
    shape: tuple[int, ...]
    interleaved: int = 0  # If set, the two halves of each head of this many rows take turns.

    @property
    def dtype(self) -> str:
        return "F32" if self.coding else self.kind

    @property
    def coding(self) -> Coding | None:
        return QUANTISED[self.kind].coding if self.kind in QUANTISED else None

    @property
    def row_bytes(self) -> int:
        if quantised := QUANTISED.get(self.kind):
            return self.shape[-1] // quantised.weights * sum(quantised.fields)
        return self.shape[-1] * ITEM_BYTES[self.kind]

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        return ((first, self._decoded(rows)) for first, rows in self._stored())

    def codes(self) -> Iterator[tuple[int, Codes]]:
        return ((first, QUANTISED[self.kind].codes(rows)) for first, rows in self._stored())

    def floats(self) -> Floats:
        return self._in_order(to_floats(self._decoded(self._read(0, 1))[0], self.dtype))

    def _stored(self) -> Iterator[tuple[int, Bytes]]:
        (rows, width), head = self.shape, self.interleaved or 1
        step = max(1, _SLICE_WEIGHTS // (width * head)) * head
        for first in range(0, rows, step):
            yield first, self._in_order(self._read(first, min(step, rows - first)))

    def _read(self, first: int, rows: int) -> Bytes:
        start = self.offset + first * self.row_bytes
        stored = np.fromfile(self.file, np.uint8, rows * self.row_bytes, offset=start)
        return stored.reshape(rows, self.row_bytes)

    def _decoded(self, rows: Bytes) -> Bytes:
        return QUANTISED[self.kind].codes(rows).floats().view(np.uint8) if self.coding else rows

    def _in_order(self, rows: NDArray[T]) -> NDArray[T]:
        if not self.interleaved:
            return rows
        pairs = rows.reshape(-1, self.interleaved // 2, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)
