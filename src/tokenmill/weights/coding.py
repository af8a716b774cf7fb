"""How a quantised matrix is coded. Each type of each format is one `Coding`, over shared kernels.

    weight = scale * scale step * (code - zero) + offset * offset step

csrc/coding.h says how the parts lie in memory.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.host import ceil_div

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

# An e4m3 value's bits, moved into a float16, give a 256th of it.
_E4M3 = (np.arange(127, dtype=np.uint16) << 7).view(np.float16).astype(np.float32) * 256
E4M3 = np.concatenate([_E4M3, [np.nan], -_E4M3, [np.nan]], dtype=np.float32)
_STEP_VALUES = {
    "integer": np.arange(256, dtype=np.float32),
    "e4m3": E4M3,
    "e8m0": (np.arange(256, dtype=np.uint32) << 23).view(np.float32),
}
_LARGEST_SCALE = 1 << 16  # Far above any real one, and far below what would overflow a kernel.


class Steps(NamedTuple):
    """A small field for each group, which stands for `times` its value, `plus` a constant."""

    bits: int = 0  # With none, every step is 1.
    times: float = 1
    plus: float = 0  # Only for integers.
    form: str = "integer"  # Or e4m3, which must be positive, or e8m0.

    def values(self, fields: Bytes) -> Floats:
        return _STEP_VALUES[self.form][fields] * np.float32(self.times) + np.float32(self.plus)


_NO_STEPS = Steps()


@dataclass(frozen=True)
class Coding:
    """How a matrix's weights are held. With 16 bits they are plain floats of `dtype`."""

    bits: int = 16  # Of a weight, or of a code's low part: 8, 4, 2 or 1.
    group: int = 0  # So many inputs share their steps, and activations are rounded in such groups.
    span: int = 0  # So many share a scale and an offset: some groups, and at most 256.
    dtype: str = "F16"  # Of those, or of 16-bit weights.
    zero: int = 0
    high_bits: int = 0  # Of a code, above the low ones. With a book it is bit 3, and is a sign.
    has_offsets: bool = False  # Without them, offset steps are zero points, in place of `zero`.
    scale_steps: Steps = _NO_STEPS
    offset_steps: Steps = _NO_STEPS
    book: tuple[int, ...] = ()  # The code that each of 16 stored values stands for.
    grid: str = ""  # A table whose entries are the low parts of 16 / `bits` neighbours.
    index_bits: int = 0  # Of the indices into it, which are stored in their place.
    shares_high: bool = False  # The neighbours of one entry have one high bit.
    e4m3: bool = False  # Codes are FP8 values.
    ordered: bool = False  # The inputs are stored in an order of their own.
    rotated: bool = False  # We rotate what we quantise, and never a file's own codes.

    @property
    def code_bits(self) -> float:
        """What is stored for each weight, without scales."""
        if not self.grid:
            return self.bits + self.high_bits
        shared = (self.index_bits + self.shares_high) * self.bits / 16  # With its neighbours.
        return shared + (self.high_bits - self.shares_high)

    @property
    def levels(self) -> Bytes:
        return np.array(self.book + (0,) * (-len(self.book) % 16), np.uint8)

    @property
    def packed_grid(self) -> NDArray[np.uint16]:
        return _packed_grid(self.grid, self.index_bits)


BF16, F16 = Coding(dtype="BF16"), Coding(dtype="F16")
# Twice each e2m1 value, plus 12. A scale of a half makes up for the doubling.
_E2M1 = 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
MXFP4 = Coding(4, 32, 256, zero=12, scale_steps=Steps(8, 0.5, form="e8m0"), book=_E2M1)
NVFP4 = Coding(4, 16, 256, "F32", zero=12, scale_steps=Steps(7, 0.5, form="e4m3"), book=_E2M1)


class Codes(NamedTuple):
    """Rows of a quantised matrix, with the file's own numbers. Each part is [rows, its count]."""

    low: Bytes | NDArray[np.uint16]  # With a grid, indices.
    scales: Floats
    high: Bytes | None = None
    offsets: Floats | None = None
    scale_steps: Bytes | None = None
    offset_steps: Bytes | None = None
    order: NDArray[np.intp] | None = None  # The input that each column is.

    def floats(self, coding: Coding) -> Floats:
        codes = grid(coding.grid)[self.low].reshape(len(self.low), -1) if coding.grid else self.low
        inputs = codes.shape[1]
        if self.high is not None:
            high = self.high.repeat(inputs // self.high.shape[1], 1)
            codes = codes | high * np.uint8(8 if coding.book else 2**coding.bits)
        levels = E4M3[codes] if coding.e4m3 else coding.levels[codes] if coding.book else codes

        def each(groups: Floats) -> Floats:
            return groups.repeat(coding.group, 1)[:, :inputs]

        values = levels.astype(np.float32) - np.float32(coding.zero)
        if self.offset_steps is not None and self.offsets is None:
            values -= each(coding.offset_steps.values(self.offset_steps))
        values *= each(self._stepped(coding, self.scales, coding.scale_steps, self.scale_steps))
        if self.offsets is not None:
            offsets = self._stepped(coding, self.offsets, coding.offset_steps, self.offset_steps)
            values += each(offsets)
        return values if self.order is None else values.take(np.argsort(self.order), 1)

    def are_usable(self, coding: Coding) -> bool:
        """Whether all the numbers are finite, and small enough for the kernels."""
        steps = coding.scale_steps
        largest = abs(self.scales).max()
        if steps.form != "integer" and self.scale_steps is not None:
            largest = largest * steps.values(self.scale_steps.max(keepdims=True)).item()
        if coding.e4m3 and (self.low & 127).max() == 127:
            return False
        finite = self.offsets is None or np.isfinite(self.offsets).all()
        return bool(finite and largest < _LARGEST_SCALE)

    @staticmethod
    def _stepped(coding: Coding, spans: Floats, steps: Steps, fields: Bytes | None) -> Floats:
        groups = spans.repeat(coding.span // coding.group, 1)
        return groups if fields is None else groups[:, : fields.shape[1]] * steps.values(fields)


def constant_scales(coding: Coding, shape: tuple[int, ...], scale: float | Floats = 1) -> Floats:
    """For rows that have one scale each, or one between them."""
    rows, inputs = shape
    return np.full((rows, ceil_div(inputs, coding.span)), scale, np.float32)


@functools.cache
def grid(name: str) -> Bytes:
    """[entries, neighbours]. A value is the rank of its weight's size among those of the grid."""
    if name == "ternary":  # Eight digits in base 3, from the lowest.
        return (np.arange(3**8)[:, None] // 3 ** np.arange(8) % 3).astype(np.uint8)
    from gguf import quants

    (kind := getattr(quants, name)).init_grid()
    return np.asarray(np.searchsorted(kind.grid_map, kind.grid[0, 0]), np.uint8)


@functools.cache
def _packed_grid(name: str, index_bits: int) -> NDArray[np.uint16]:
    entries = grid(name).astype(np.uint16)
    shifts = np.array([0, 8, 4, 12, 2, 10, 6, 14][: entries.shape[1]], np.uint16)
    packed = np.bitwise_or.reduce(entries << shifts, 1)
    return np.pad(packed, (0, 2**index_bits + 1 - len(packed)))
