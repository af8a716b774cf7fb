"""A tensor in a GGUF file, read a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.blocks import QUANTISED
from tokenmill.weights.tensor import ITEM_BYTES, Bytes, Codes, Coding, Floats, to_floats

_SLICE_WEIGHTS = 1 << 20  # Unpacking makes several passes, which this keeps within the cache.
Indices = NDArray[np.int64]
T = TypeVar("T", bound=np.generic)


@dataclass(frozen=True, eq=False)
class GgufTensor:
    file: Path
    offset: int
    kind: str  # GGUF's name for the type.
    stored: tuple[int, ...]  # Its shape in the file.
    rows: Indices | None = None  # Those that it takes, in order. A vector's rows are its values.
    runs: Indices | None = None  # The order of a matrix's columns, in so many equal runs.
    change: Callable[[Floats], Floats] | None = None  # For a vector's values.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored if self.rows is None else (len(self.rows), *self.stored[1:])

    @property
    def dtype(self) -> str:
        return "F32" if self.kind in QUANTISED else self.kind

    @property
    def coding(self) -> Coding | None:
        """A group's codes can move only together."""
        if not (quantised := QUANTISED.get(self.kind)):
            return None
        run = self.stored[-1] // (1 if self.runs is None else len(self.runs))
        return None if run % quantised.coding.group else quantised.coding

    @property
    def row_bytes(self) -> int:
        if quantised := QUANTISED.get(self.kind):
            return self.stored[-1] // quantised.weights * sum(quantised.fields)
        return self.stored[-1] * ITEM_BYTES[self.kind]

    @property
    def size(self) -> int:
        return math.prod(self.stored[:-1]) * self.row_bytes

    def unstacked(self) -> list["GgufTensor"]:
        count, step = self.stored[0], self.size // self.stored[0]
        starts = range(self.offset, self.offset + count * step, step)
        return [GgufTensor(self.file, start, self.kind, self.stored[1:]) for start in starts]

    def take(self, rows: Indices) -> "GgufTensor":
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        return ((first, self._in_order(self._decoded(rows))) for first, rows in self._slices())

    def codes(self) -> Iterator[tuple[int, Codes]]:
        for first, rows in self._slices():
            codes, scales, offsets = QUANTISED[self.kind].codes(rows)
            if not np.maximum(abs(scales), abs(offsets)).max() <= np.finfo(np.float16).max:
                raise SetupError(
                    f"{self.file} has scales that do not fit a float16, in the {self.kind} "
                    f"matrix at byte {self.offset:,}; get it again"
                )
            yield first, Codes(self._in_order(codes), *map(self._in_order, (scales, offsets)))

    def floats(self) -> Floats:
        values = to_floats(self._decoded(self._read(0, 1))[0], self.dtype)
        values = values if self.rows is None else values[self.rows]
        return self.change(values) if self.change else values

    def _slices(self) -> Iterator[tuple[int, Bytes]]:
        count, width = self.shape
        step = max(1, _SLICE_WEIGHTS // width)
        for first in range(0, count, step):
            if self.rows is None:
                yield first, self._read(first, min(step, count - first))
            else:
                rows = self.rows[first : first + step]
                low, high = int(rows.min()), int(rows.max())
                yield first, self._read(low, high + 1 - low)[rows - low]

    def _read(self, first: int, rows: int) -> Bytes:
        with self.file.open("rb") as stream:
            stream.seek(self.offset + first * self.row_bytes)
            stored = np.frombuffer(stream.read(rows * self.row_bytes), np.uint8)
        return stored.reshape(rows, self.row_bytes)

    def _decoded(self, rows: Bytes) -> Bytes:
        quantised = QUANTISED.get(self.kind)
        return quantised.codes(rows).floats().view(np.uint8) if quantised else rows

    def _in_order(self, rows: NDArray[T]) -> NDArray[T]:
        if self.runs is None:
            return rows
        return rows.reshape(len(rows), len(self.runs), -1).take(self.runs, 1).reshape(rows.shape)
