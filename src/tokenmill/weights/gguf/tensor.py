"""A tensor in a GGUF file, read a few rows at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokenmill.errors import SetupError
from tokenmill.weights.coding import Bytes, Codes, Coding, Floats, constant_scales
from tokenmill.weights.gguf.blocks import QUANTISED
from tokenmill.weights.tables import RowReader
from tokenmill.weights.tensor import ITEM_BYTES, Indices, Tensor, to_floats

_SLICE_WEIGHTS = 1 << 20  # Unpacking makes several passes, which this keeps within the cache.
INTEGERS = "I32"  # Only a table of experts has them.


@dataclass(eq=False)
class GgufTensor(Tensor):
    """A tensor in a GGUF file, or a view of one with its rows or columns in another order."""

    file: Path
    offset: int
    kind: str  # GGUF's name for the type.
    stored: tuple[int, ...]  # Its shape in the file.
    rows: Indices | None = None  # Those that it takes, in order. A vector's rows are its values.
    runs: Indices | None = None  # The order of a matrix's columns, in so many equal runs.
    change: Callable[[Floats], Floats] | None = None  # For a vector's values.
    factor: "GgufTensor | None" = None  # Multiplies it: one value, or one for each stored row.

    def __post_init__(self) -> None:
        self.shape = self.stored if self.rows is None else (len(self.rows), *self.stored[1:])
        self.dtype = "F32" if self.kind in QUANTISED else self.kind
        self.files = (self.file,)
        # Only the integer kernels take their inputs in another order.
        if self.kind in QUANTISED and (self.runs is None or not self._coding.e4m3):
            self.coding = self._coding

    @property
    def _coding(self) -> Coding:
        coding = QUANTISED[self.kind].coding
        if coding.e4m3:
            coding = replace(coding, group=math.gcd(coding.span, self.stored[-1]))
        if self.factor:
            coding = replace(coding, dtype="F32")
        return coding if self.runs is None else replace(coding, ordered=True)

    @property
    def row_bytes(self) -> int:
        if quantised := QUANTISED.get(self.kind):
            return self.stored[-1] // quantised.weights * sum(quantised.fields)
        return self.stored[-1] * (4 if self.kind == INTEGERS else ITEM_BYTES[self.kind])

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
        for first, rows in self._slices():
            if self.kind in QUANTISED:
                yield first, self._decoded(self._read(rows), rows).view(np.uint8)
            elif self.runs is None:
                yield first, self._read(rows)
            else:
                runs = self._read(rows).reshape(len(rows), len(self.runs), -1)
                yield first, runs.take(self.runs, 1).reshape(len(rows), -1)

    def codes(self) -> Iterator[tuple[int, Codes]]:
        for first, rows in self._slices():
            if not (codes := self._codes(self._read(rows), rows)).are_usable(self._coding):
                raise SetupError(
                    f"{self.file} has numbers that are not finite or far too large, in the "
                    f"{self.kind} matrix at byte {self.offset:,}; get it again"
                )
            yield first, codes

    def gather(self, indices: Indices) -> Floats:
        rows = indices if self.rows is None else self.rows[indices]
        stored = self._reader.read(self.offset + rows * self.row_bytes, self.row_bytes)
        step = max(1, _SLICE_WEIGHTS // self.stored[-1])
        runs = (slice(first, first + step) for first in range(0, len(rows), step))
        return np.concatenate([self._decoded(stored[run], rows[run]) for run in runs])

    def floats(self) -> Floats:
        row = np.zeros(1, np.int64)
        values: Floats = self._decoded(self._read(row), row)[0]
        values = values if self.rows is None else values[self.rows]
        return self.change(values) if self.change else values

    def _slices(self) -> Iterator[tuple[int, Indices]]:
        """Runs of its rows: the first one's index, and where each is among the stored ones."""
        count, width = self.shape
        rows = np.arange(count) if self.rows is None else self.rows
        step = max(1, _SLICE_WEIGHTS // width)
        return ((first, rows[first : first + step]) for first in range(0, count, step))

    @functools.cached_property
    def _reader(self) -> RowReader:
        return RowReader.of(self.file)

    @functools.cached_property
    def _factors(self) -> Floats | None:
        return self.factor.floats() if self.factor else None

    def _decoded(self, blocks: Bytes, rows: Indices) -> Floats:
        if self.kind in QUANTISED:
            return self._codes(blocks, rows).floats(self._coding)
        if self.kind == INTEGERS:
            return blocks.view("<i4").astype(np.float32)
        return to_floats(blocks, self.kind)

    def _codes(self, blocks: Bytes, rows: Indices) -> Codes:
        """`blocks` has the bytes of these stored `rows`."""
        codes, width = QUANTISED[self.kind].codes(blocks), self.stored[-1]
        if not codes.scales.size:
            codes = codes._replace(scales=constant_scales(self._coding, (len(rows), width)))
        if (values := self._factors) is not None:
            factors = values[rows, None] if len(values) > 1 else values
            offsets = None if codes.offsets is None else codes.offsets * factors
            codes = codes._replace(scales=codes.scales * factors, offsets=offsets)
        if self.runs is None:
            return codes
        stored = np.arange(width).reshape(len(self.runs), -1)[self.runs].ravel()
        return codes._replace(order=np.argsort(stored))

    def _read(self, rows: Indices) -> Bytes:
        low, count = int(rows.min()), int(np.ptp(rows)) + 1
        with self.file.open("rb") as stream:
            stream.seek(self.offset + low * self.row_bytes)
            stored = np.frombuffer(stream.read(count * self.row_bytes), np.uint8)
        if len(stored) < count * self.row_bytes:
            raise SetupError(f"{self.file} was cut off while it was being read; get it again")
        stored = stored.reshape(count, self.row_bytes)
        return stored if self.rows is None else stored[rows - low]


def transposed(count: int, outer: int, inner: int) -> Indices:
    """The indices that turn `count` items from [outer, inner, rest] to [inner, outer, rest]."""
    return np.arange(count).reshape(outer, inner, -1).swapaxes(0, 1).ravel()
