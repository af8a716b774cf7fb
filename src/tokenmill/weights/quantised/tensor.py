"""A matrix that is stored in several parts, decoded a few rows at a time."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import SetupError
from tokenmill.weights.coding import E4M3, Bytes, Codes, Coding, Floats
from tokenmill.weights.quantised.config import Scheme
from tokenmill.weights.tables import RowIndex
from tokenmill.weights.tensor import MISMATCH, Indices, Tensor

_SLICE_WEIGHTS = 1 << 20  # Unpacking makes several passes, which this keeps within the cache.
_ROWS_IN_A_WORD = 8  # At most. Some formats pack along the outputs.


class Levels(NamedTuple):
    """Rows of a matrix: weight = scale * (level - zero)."""

    levels: Bytes  # [rows, inputs]
    scales: Floats  # [rows, groups]
    zeros: Bytes | Floats | None  # As the scales, where the coding has no one zero for all.
    groups: NDArray[np.intp]  # Of each input.

    def floats(self, coding: Coding) -> Floats:
        values = E4M3[self.levels] if coding.e4m3 else self.levels.astype(np.float32)
        values -= coding.zero if self.zeros is None else self.zeros.take(self.groups, 1)
        return values * self.scales.take(self.groups, 1)


Reader = Callable[[RowIndex], Levels | Codes]


@dataclass(eq=False)
class QuantisedTensor(Tensor):
    """A matrix that is stored as several tensors: its codes, its scales and perhaps more."""

    name: str
    shape: tuple[int, ...]
    form: Coding  # Its `group` is 0 if the kernels have none for it.
    scheme: Scheme
    read: Reader  # It gives `Codes` where the format has a coding's own shape.
    files: Collection[Path]
    dtype = "F32"

    def __post_init__(self) -> None:
        self.coding = self.form if self.form.group else None

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        for first, rows in self._stored():
            yield first, np.ascontiguousarray(rows.floats(self.form)).view(np.uint8)

    def floats(self) -> Floats:
        return np.concatenate([rows.floats(self.form).ravel() for _, rows in self._stored()])

    def gather(self, indices: Indices) -> Floats:
        return self.read(indices).floats(self.form)

    def codes(self) -> Iterator[tuple[int, Codes]]:
        for first, rows in self._stored():
            codes = rows if isinstance(rows, Codes) else self._coded(rows)
            if not codes.are_usable(self.form):
                raise SetupError(
                    f"{self.name} is not finite, or far too large; use another checkpoint"
                )
            yield first, codes

    def _coded(self, rows: Levels) -> Codes:
        """A scale or a zero point is repeated where its group is longer than the kernels'."""
        form, levels, groups, order = self.form, rows.levels, rows.groups, None
        if form.ordered:
            order = np.argsort(groups, kind="stable")
            levels, groups = levels.take(order, 1), groups[order]
        if (groups != groups[:: form.span].repeat(form.span)[: len(groups)]).any():
            problem = "has groups of unequal sizes"
            problem = problem if form.ordered else "is in act-order, but desc_act is not set"
            raise SetupError(f"{self.name} {problem}; {MISMATCH}")
        codes = Codes(levels, rows.scales.take(groups[:: form.span], 1), order=order)
        if rows.zeros is None:
            return codes
        if not 0 <= rows.zeros.min() <= rows.zeros.max() < 2**form.bits:
            raise SetupError(f"{self.name} has a zero point outside its codes; {MISMATCH}")
        zeros = rows.zeros.take(groups[:: form.group], 1)
        return codes._replace(offset_steps=zeros.astype(np.uint8))

    def _stored(self) -> Iterator[tuple[int, Levels | Codes]]:
        rows, width = self.shape
        step = max(1, _SLICE_WEIGHTS // (width * _ROWS_IN_A_WORD)) * _ROWS_IN_A_WORD
        for first in range(0, rows, step):
            yield first, self.read(slice(first, min(first + step, rows)))
