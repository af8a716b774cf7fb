"""Tensors that an adapter has in place of the base's, made in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill import numerics
from tokenmill.weights.coding import Bytes, Floats
from tokenmill.weights.tensor import Tensor, to_bf16, to_floats

Pair = tuple[Floats, Floats]  # [rank, inputs] and [outputs, rank].

_SLICE_ITEMS = 1 << 22


class HeldTensor(Tensor):
    """A tensor in memory: the bits of 16-bit floats, or float32."""

    def __init__(self, values: NDArray[np.uint16] | Floats, dtype: str = "F32") -> None:
        self.values, self.shape, self.dtype = values, values.shape, dtype

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        step = max(1, _SLICE_ITEMS // self.shape[1])
        for first in range(0, self.shape[0], step):
            yield first, self.values[first : first + step].view(np.uint8)

    def floats(self) -> Floats:
        return to_floats(self.values.view(np.uint8), self.dtype)

    def rows(self, indices: list[int]) -> Floats:
        return HeldTensor(self.values[indices], self.dtype).floats()


@dataclass
class Edit:
    """What an adapter does to one tensor of the base. The fields apply in their order."""

    whole: Tensor | None = None  # Takes its place.
    rows: tuple[list[int], Floats] | None = None  # These rows get these values.
    pair: Pair | None = None  # up @ down is added.

    def apply(self, base: Tensor) -> HeldTensor | None:
        """None if that changes nothing: PEFT saves copies of tensors that it did not train."""
        source = self.whole or base
        if len(base.shape) == 1:
            same = np.array_equal(source.floats(), base.floats())
            return None if same else HeldTensor(source.floats())
        words, dtype = np.empty(base.shape, np.uint16), "BF16" if base.dtype == "BF16" else "F16"
        for rows, values in _rounded_rows(source, dtype):
            words[rows] = values
        if self.rows:
            words[self.rows[0]] = _rounded(self.rows[1], dtype)
        held = HeldTensor(words, dtype)
        if self.pair:
            down, up = self.pair
            for first, stored in held.slices():
                rows = slice(first, first + len(stored))
                merged = to_floats(stored, dtype) + numerics.matmul(up[rows], down)
                words[rows] = _rounded(merged.astype(np.float32), dtype)
        same = all(
            np.array_equal(words[rows], values) for rows, values in _rounded_rows(base, dtype)
        )
        return None if same else held


def _rounded(values: Floats, dtype: str) -> NDArray[np.uint16]:
    return to_bf16(values) if dtype == "BF16" else values.astype(np.float16).view(np.uint16)


def _rounded_rows(matrix: Tensor, dtype: str) -> Iterator[tuple[slice, NDArray[np.uint16]]]:
    for first, stored in matrix.slices():
        yield slice(first, first + len(stored)), _rounded(to_floats(stored, matrix.dtype), dtype)
