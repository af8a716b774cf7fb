"""A matrix that is stored in several parts, decoded a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import SetupError
from tokenmill.weights.quantised.config import Scheme
from tokenmill.weights.tensor import MISMATCH, Bytes, Codes, Coding, Floats

_SLICE_WEIGHTS = 1 << 20  # Unpacking makes several passes, which this keeps within the cache.
_ROWS_IN_A_WORD = 8  # At most. Some formats pack along the outputs.


class Levels(NamedTuple):
    """Rows of a matrix: weight = scale * (level - zero)."""

    levels: Bytes | Floats  # [rows, inputs]. Only FP8 has floats.
    scales: Floats  # [rows, groups]
    zeros: Bytes | Floats | int  # As the scales, or one for all.
    groups: NDArray[np.intp]  # Of each input.

    def floats(self) -> Floats:
        scales, zeros = self.at(self.groups)
        return np.ascontiguousarray((self.levels - zeros) * scales, np.float32)

    def at(self, groups: NDArray[np.intp]) -> tuple[Floats, Floats]:
        zeros = np.full(self.scales.shape, self.zeros, np.float32)
        return self.scales.take(groups, 1), zeros.take(groups, 1)


Reader = Callable[[slice], Levels]


@dataclass(frozen=True)
class QuantisedTensor:
    name: str
    shape: tuple[int, ...]
    coding: Coding | None  # None if the kernels have no form for it.
    file: Path
    scheme: Scheme
    read: Reader
    dtype = "F32"

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        return ((first, rows.floats().view(np.uint8)) for first, rows in self._stored())

    def floats(self) -> Floats:
        return np.concatenate([rows.floats().ravel() for _, rows in self._stored()])

    def codes(self) -> Iterator[tuple[int, Codes]]:
        if not self.coding:
            raise TypeError("only a tensor with a coding has codes")
        for first, rows in self._stored():
            with np.errstate(over="ignore", invalid="ignore"):
                codes = self._coded(rows, self.coding.group)
            yield first, codes

    def _coded(self, rows: Levels, group: int) -> Codes:
        groups = rows.groups.reshape(-1, group)
        if (groups != groups[:, :1]).any():
            raise SetupError(f"{self.name} is in act-order, but desc_act is not set; {MISMATCH}")
        levels, (scales, zeros) = rows.levels, rows.at(groups[:, 0])
        if levels.dtype != np.uint8:
            levels, steps = _fixed_point(levels.reshape(*scales.shape, group))
            scales, zeros = scales * steps, zeros + 128
        # Rounded here, so that each offset fits the scale that is packed.
        scales = scales.astype(np.float16).astype(np.float32)
        offsets = -scales * zeros
        if not np.maximum(abs(scales), abs(offsets)).max() <= np.finfo(np.float16).max:
            raise SetupError(
                f"{self.name} is not finite, or too large for the kernels' float16 scales; "
                "use another checkpoint"
            )
        return Codes(np.asarray(levels, np.uint8).reshape(len(levels), -1), scales, offsets)

    def _stored(self) -> Iterator[tuple[int, Levels]]:
        rows, width = self.shape
        step = max(1, _SLICE_WEIGHTS // (width * _ROWS_IN_A_WORD)) * _ROWS_IN_A_WORD
        for first in range(0, rows, step):
            yield first, self.read(slice(first, min(first + step, rows)))


def _fixed_point(groups: Bytes | Floats) -> tuple[Bytes, Floats]:
    """Codes around 128, and each group's step.

    That is a power of two, so FP8 values of at least an eighth of their group's largest are exact.
    """
    tops = np.abs(groups).max(2)
    steps = np.ldexp(np.float32(1), np.frexp(tops)[1] - 7) + 0 * tops  # A NaN spoils it.
    return (np.rint(groups / steps[..., None]) + 128).astype(np.uint8), steps
