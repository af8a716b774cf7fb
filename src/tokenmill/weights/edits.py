"""Tensors that an adapter has in place of the base's, made in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill import numerics
from tokenmill.weights.coding import Bytes, Codes, Floats
from tokenmill.weights.tensor import Tensor, to_bf16, to_floats

Pair = tuple[Floats, Floats]  # [rank, inputs] and [outputs, rank].

_SLICE_ITEMS = 1 << 22


@dataclass(frozen=True, eq=False)
class HeldTensor:
    """A tensor in memory: a matrix as the bits of bf16, or a vector of float32."""

    values: NDArray[np.uint16] | Floats
    coding = file = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> str:
        return "F32" if self.values.ndim == 1 else "BF16"

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        step = max(1, _SLICE_ITEMS // self.shape[1])
        for first in range(0, self.shape[0], step):
            yield first, self.values[first : first + step].view(np.uint8)

    def floats(self) -> Floats:
        return to_floats(self.values.view(np.uint8), self.dtype)

    def codes(self) -> Iterator[tuple[int, Codes]]:
        raise TypeError("only a quantised tensor has codes")

    def rows(self, indices: list[int]) -> Floats:
        return HeldTensor(self.values[indices]).floats()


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
        words = np.empty(base.shape, np.uint16)
        for rows, values in _in_bf16(source):
            words[rows] = values
        if self.rows:
            words[self.rows[0]] = to_bf16(self.rows[1])
        held = HeldTensor(words)
        if self.pair:
            down, up = self.pair
            for first, stored in held.slices():
                rows = slice(first, first + len(stored))
                merged = to_floats(stored, "BF16") + numerics.matmul(up[rows], down)
                words[rows] = to_bf16(merged.astype(np.float32))
        same = all(np.array_equal(words[rows], values) for rows, values in _in_bf16(base))
        return None if same else held


def _in_bf16(matrix: Tensor) -> Iterator[tuple[slice, NDArray[np.uint16]]]:
    for first, stored in matrix.slices():
        yield slice(first, first + len(stored)), to_bf16(to_floats(stored, matrix.dtype))
