"""A matrix that is stored in several parts, decoded a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import SetupError
from tokenmill.weights.tensor import Codes, Coding

Floats = NDArray[np.float32]

_SLICE_WEIGHTS = 1 << 20  # Unpacking makes several passes, which this keeps within the cache.
_ROWS_IN_A_WORD = 8  # At most. Some formats pack along the outputs.


class Levels(NamedTuple):
    """Rows of a matrix: weight = scale * (level - zero). The last group may be short."""

    levels: NDArray[np.uint8] | Floats  # [rows, inputs]
    scales: Floats  # [rows, groups]
    zeros: Floats  # [rows, groups]
    group: int

    def floats(self) -> Floats:
        def spread(values: Floats) -> Floats:
            return values.repeat(self.group, 1)[:, : self.levels.shape[1]]

        weights = np.subtract(self.levels, spread(self.zeros), dtype=np.float32, order="C")
        weights *= spread(self.scales)
        return weights


Reader = Callable[[slice], Levels]


@dataclass(frozen=True)
class QuantisedTensor:
    name: str
    shape: tuple[int, ...]
    coding: Coding | None  # None if the kernels have no form for it.
    files: tuple[Path, ...]
    read: Reader
    dtype = "F32"

    @property
    def file(self) -> Path:
        return self.files[0]

    def slices(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        return ((first, rows.floats().view(np.uint8)) for first, rows in self._stored())

    def floats(self) -> Floats:
        return np.concatenate([rows.floats().ravel() for _, rows in self._stored()])

    def codes(self) -> Iterator[tuple[int, Codes]]:
        """Scales are rounded to float16 here, so that each offset fits the scale that is packed.

        A small scale may lose bits, but no more than twice what the matrix's largest could.
        """
        if not self.coding:
            raise TypeError("only a tensor with a coding has codes")
        groups = np.arange(0, self.shape[1], self.coding.group)
        largest = error = 0.0
        for first, (levels, exact, zeros, group) in self._stored():
            with np.errstate(over="ignore", invalid="ignore"):
                scales = exact.astype(np.float16).astype(np.float32)
                offsets = -scales * zeros
            if not np.maximum(abs(scales), abs(offsets)).max() <= np.finfo(np.float16).max:
                raise self._unfit("large")
            largest, error = max(largest, abs(exact).max()), max(error, abs(scales - exact).max())
            own = groups // group
            yield first, Codes(np.asarray(levels, np.uint8), scales[:, own], offsets[:, own])
        if error > largest / 1024 and any(rows.floats().any() for _, rows in self._stored()):
            raise self._unfit("small")

    def _stored(self) -> Iterator[tuple[int, Levels]]:
        rows, width = self.shape
        step = max(1, _SLICE_WEIGHTS // (width * _ROWS_IN_A_WORD)) * _ROWS_IN_A_WORD
        for first in range(0, rows, step):
            yield first, self.read(slice(first, min(first + step, rows)))

    def _unfit(self, how: str) -> SetupError:
        return SetupError(
            f"{self.name} has scales too {how} for the float16 that the kernels keep them in; "
            "pass --quantization int8, or use another checkpoint"
        )
