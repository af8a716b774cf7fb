"""GGUF's tensor types. A quantised row is a run of blocks, each with its own scales."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tokenmill.weights.coding import MXFP4, NVFP4, Codes, Coding, Floats, Steps

Bytes = Any  # An array of uint8. numpy's own types lose that in arithmetic.
Indices = Any  # Of uint16.
_NO_SCALES = np.empty((0, 0), np.float32)  # The tensor has them, and not its blocks.


class Quantised(NamedTuple):
    weights: int  # In a block.
    fields: tuple[int, ...]  # The bytes in each part of a block.
    unpack: Callable[..., Codes]  # Takes each field as [blocks, bytes].
    coding: Coding

    def codes(self, rows: Bytes) -> Codes:
        blocks = rows.reshape(-1, sum(self.fields))
        parts = self.unpack(*np.split(blocks, np.cumsum(self.fields[:-1], dtype=int), 1))
        return Codes._make(
            None if p is None else p.reshape(len(rows), p.size // len(rows)) for p in parts
        )


def _half(field: Bytes) -> Floats:
    return np.asarray(field.view("<f2"), np.float32)


def _spread(field: Bytes, bits: int, run: int = 1) -> Bytes:
    """Packed integers, one to a byte. `run` bytes give all their lowest bits, then the next."""
    if bits == run == 1:
        return np.unpackbits(field, 1, bitorder="little")
    runs = np.ascontiguousarray(field).reshape(-1, run)
    spread = np.empty((len(runs), 8 // bits), f"V{run}")  # numpy is slow over short last axes.
    for index in range(8 // bits):
        spread[:, index] = (runs >> index * bits & 2**bits - 1).view(spread.dtype)[:, 0]
    return spread.view(np.uint8).reshape(len(field), -1)


def _fields(words: Indices, bits: int, count: int = 4) -> Bytes:
    """The lowest few fields of each word."""
    shifts = bits * np.arange(count, dtype=words.dtype)
    return (words[..., None] >> shifts & 2**bits - 1).astype(np.uint8).reshape(len(words), -1)


def _indices(low: Bytes, high: Bytes) -> Indices:
    return low | high.astype(np.uint16) << 8


def _signs(sevens: Bytes) -> Bytes:
    """Each eighth sign makes the count of minuses even."""
    return _spread(sevens | np.bitwise_count(sevens) << 7, 1)


def _plain(scale: Bytes, codes: Bytes, bits: int = 4, run: int = 16) -> Codes:
    return Codes(_spread(codes, bits, run), _half(scale))


def _q4_1(scale: Bytes, offset: Bytes, codes: Bytes) -> Codes:
    return _plain(scale, codes)._replace(offsets=_half(offset))


def _q5_0(scale: Bytes, high: Bytes, low: Bytes) -> Codes:
    return _plain(scale, low)._replace(high=_spread(high, 1))


def _q5_1(scale: Bytes, offset: Bytes, high: Bytes, low: Bytes) -> Codes:
    return _q5_0(scale, high, low)._replace(offsets=_half(offset))


def _q8_0(scale: Bytes, codes: Bytes) -> Codes:
    return Codes(codes ^ np.uint8(128), _half(scale))


def _q2_k(steps: Bytes, codes: Bytes, scale: Bytes, offset: Bytes) -> Codes:
    return Codes(_spread(codes, 2, 32), _half(scale), None, _half(offset), steps & 15, steps >> 4)


def _q3_k(high: Bytes, low: Bytes, steps_low: Bytes, steps_high: Bytes, scale: Bytes) -> Codes:
    steps = _spread(steps_low, 4, 8) | _spread(steps_high, 2, 4) << 4
    return Codes(_spread(low, 2, 32), _half(scale), _spread(high, 1, 32), scale_steps=steps)


def _q4_k(scale: Bytes, offset: Bytes, steps: Bytes, codes: Bytes) -> Codes:
    """`steps` has 6-bit multiples of `scale` and of `offset` for eight groups.

    Groups 0 to 3 take the low bits of the first eight bytes. The rest take their top two bits
    from the same bytes, and their low four from the last four bytes.
    """
    ups, downs, tails = (np.ascontiguousarray(part) for part in np.split(steps, 3, 1))
    ups = np.hstack([ups & 63, ups >> 6 << 4 | tails & 15])
    downs = np.hstack([downs & 63, downs >> 6 << 4 | tails >> 4])
    return Codes(_spread(codes, 4, 32), _half(scale), None, _half(offset), ups, downs)


def _q5_k(scale: Bytes, offset: Bytes, steps: Bytes, high: Bytes, low: Bytes) -> Codes:
    return _q4_k(scale, offset, steps, low)._replace(high=_spread(high, 1, 32))


def _q6_k(low: Bytes, high: Bytes, steps: Bytes, scale: Bytes) -> Codes:
    return Codes(_spread(low, 4, 64), _half(scale), _spread(high, 2, 32), None, steps ^ 128)


def _iq4_xs(scale: Bytes, steps_high: Bytes, steps_low: Bytes, codes: Bytes) -> Codes:
    steps = _spread(steps_low, 4) | _spread(steps_high, 2) << 4
    return _plain(scale, codes)._replace(scale_steps=steps)


def _iq3_s(scale: Bytes, low: Bytes, high: Bytes, signs: Bytes, steps: Bytes) -> Codes:
    indices = _indices(low, _spread(high, 1))
    return Codes(indices, _half(scale), _spread(signs, 1), None, _spread(steps, 4))


def _iq3_xxs(scale: Bytes, indices: Bytes, tails: Bytes) -> Codes:
    """A group's tail is a word: four times seven signs, and then its step."""
    words = tails.view("<u4")
    steps = (words >> 28).astype(np.uint8)
    return Codes(indices.astype(np.uint16), _half(scale), _signs(_fields(words, 7)), None, steps)


def _iq2_xxs(scale: Bytes, groups: Bytes) -> Codes:
    indices, tails = np.split(groups.reshape(-1, 8, 8), 2, 2)
    return _iq3_xxs(scale, indices.reshape(-1, 32), tails.reshape(-1, 32))


def _iq2_xs(scale: Bytes, entries: Bytes, steps: Bytes) -> Codes:
    words = entries.view("<u2")
    signs = _signs((words >> 9).astype(np.uint8))
    return Codes(words & 511, _half(scale), signs, None, _spread(steps, 4))


def _iq2_s(scale: Bytes, low: Bytes, signs: Bytes, high: Bytes, steps: Bytes) -> Codes:
    indices = _indices(low, _spread(high, 2))
    return Codes(indices, _half(scale), _spread(signs, 1), None, _spread(steps, 4))


def _iq1_s(scale: Bytes, low: Bytes, tails: Bytes) -> Codes:
    """A group's tail has its indices' high bits, its step, and the sign of its shift."""
    words = tails.view("<u2")
    steps, shifts = (words >> 12 & 7).astype(np.uint8), (words >> 15).astype(np.uint8)
    return Codes(_indices(low, _fields(words, 3)), _half(scale), None, None, steps, shifts)


def _iq1_m(low: Bytes, high: Bytes, tails: Bytes) -> Codes:
    """Each tail has four steps, and a quarter of the scale."""
    nibbles, words = _spread(high, 4), tails.view("<u2")
    scale = np.bitwise_or.reduce(words >> 12 << np.array([0, 4, 8, 12], np.uint16), 1)[:, None]
    return Codes(_indices(low, nibbles & 7), _half(scale), nibbles >> 3, None, _fields(words, 3))


def _tq1_0(most: Bytes, more: Bytes, last: Bytes, scale: Bytes) -> Codes:
    """A byte is a fraction whose first digits in base 3 are weights. We take them in eights."""
    runs = [(most, 5), (more, 5), (last, 4)]
    fractions = np.hstack([run * np.uint8(3**i) for run, digits in runs for i in range(digits)])
    digits = (fractions.astype(np.uint16) * 3 >> 8).reshape(-1, 8)
    return Codes(sum(digits[:, i] * 3**i for i in range(1, 8)) + digits[:, 0], _half(scale))


def _tq2_0(codes: Bytes, scale: Bytes) -> Codes:
    return _plain(scale, codes, 2, 32)


def _mxfp4(exponent: Bytes, codes: Bytes) -> Codes:
    return Codes(_spread(codes, 4, 16), _NO_SCALES, scale_steps=exponent)


def _nvfp4(steps: Bytes, codes: Bytes) -> Codes:
    """llama.cpp reads a step of 127, which is no number, as zero."""
    return Codes(_spread(codes, 4, 8), _NO_SCALES, scale_steps=(steps & 127) * (steps != 127))


def _f8(values: Bytes) -> Codes:
    return Codes(values, _NO_SCALES)


def _signed(*sizes: int) -> tuple[int, ...]:
    """A book in which bit 3 is the sign. Its zero is the largest size."""
    padded = sizes + (0,) * (8 - len(sizes))
    return tuple(sizes[-1] + sign * size for sign in (1, -1) for size in padded)


_IQ4 = 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241  # Plus 128.
_SIX = Steps(6, plus=-32)
_Q4_1 = Coding(4, 32, 32, has_offsets=True)
_Q2_K = Coding(2, 16, 256, has_offsets=True, scale_steps=Steps(4), offset_steps=Steps(4, -1))
_Q3_K = Coding(2, 16, 256, zero=4, high_bits=1, scale_steps=_SIX)
_Q4_K = Coding(4, 32, 256, has_offsets=True, scale_steps=Steps(6), offset_steps=Steps(6, -1))
_Q6_K = Coding(4, 16, 256, zero=32, high_bits=2, scale_steps=Steps(8, plus=-128))
_IQ4_XS = Coding(4, 32, 256, zero=128, scale_steps=_SIX, book=_IQ4)
_TQ1_0 = Coding(2, 32, 256, zero=1, grid="ternary", index_bits=13)


def _with_signs(
    grid: str, index_bits: int, group: int, step: float, sizes: tuple[int, ...]
) -> Coding:
    """The i-quants of 2 and 3 bits. A group's scale is an odd multiple of `step`."""
    bits, steps = 2 if len(sizes) <= 4 else 4, Steps(4, 2 * step, step)
    signed = Coding(bits, group, 256, zero=sizes[-1], high_bits=1, book=_signed(*sizes))
    return replace(signed, scale_steps=steps, grid=grid, index_bits=index_bits)


_IQ2_XXS = _with_signs("IQ2_XXS", 8, 32, 1 / 8, (8, 25, 43))
_IQ2_XS = _with_signs("IQ2_XS", 9, 16, 1 / 8, (8, 25, 43))
_IQ2_S = _with_signs("IQ2_S", 10, 16, 1 / 8, (8, 25, 43))
_IQ3_XXS = _with_signs("IQ3_XXS", 8, 32, 1 / 4, (4, 12, 20, 28, 36, 44, 52, 62))
_IQ3_S = _with_signs("IQ3_S", 9, 32, 1, (1, 3, 5, 7, 9, 11, 13, 15))
# Their weights are -1, 0 or 1, plus or minus an eighth.
_IQ1 = Coding(2, 32, 256, grid="IQ1_S", index_bits=11)
_IQ1_S = replace(_IQ1, scale_steps=Steps(3, 2, 1), offset_steps=Steps(1, 1 / 4, 7 / 8))
_IQ1_M = replace(_IQ1, group=16, zero=9, high_bits=1, shares_high=True)
_IQ1_M = replace(_IQ1_M, scale_steps=Steps(3, 1 / 4, 1 / 8), book=(2, 10, 18, *[0] * 5, 0, 8, 16))

QUANTISED = {
    "Q8_0": Quantised(32, (2, 32), _q8_0, Coding(8, 32, 32, zero=128)),
    "Q4_0": Quantised(32, (2, 16), _plain, Coding(4, 32, 32, zero=8)),
    "Q4_1": Quantised(32, (2, 2, 16), _q4_1, _Q4_1),
    "Q5_0": Quantised(32, (2, 4, 16), _q5_0, Coding(4, 32, 32, zero=16, high_bits=1)),
    "Q5_1": Quantised(32, (2, 2, 4, 16), _q5_1, replace(_Q4_1, high_bits=1)),
    "Q2_0": Quantised(64, (2, 16), partial(_plain, bits=2, run=1), Coding(2, 32, 64, zero=1)),
    "Q1_0": Quantised(
        128, (2, 16), partial(_plain, bits=1, run=1), Coding(1, 32, 128, zero=1, book=(0, 2))
    ),
    "Q2_K": Quantised(256, (16, 64, 2, 2), _q2_k, _Q2_K),
    "Q3_K": Quantised(256, (32, 64, 8, 4, 2), _q3_k, _Q3_K),
    "Q4_K": Quantised(256, (2, 2, 12, 128), _q4_k, _Q4_K),
    "Q5_K": Quantised(256, (2, 2, 12, 32, 128), _q5_k, replace(_Q4_K, high_bits=1)),
    "Q6_K": Quantised(256, (128, 64, 16, 2), _q6_k, _Q6_K),
    "IQ1_S": Quantised(256, (2, 32, 16), _iq1_s, _IQ1_S),
    "IQ1_M": Quantised(256, (32, 16, 8), _iq1_m, _IQ1_M),
    "IQ2_XXS": Quantised(256, (2, 64), _iq2_xxs, _IQ2_XXS),
    "IQ2_XS": Quantised(256, (2, 64, 8), _iq2_xs, _IQ2_XS),
    "IQ2_S": Quantised(256, (2, 32, 32, 8, 8), _iq2_s, _IQ2_S),
    "IQ3_XXS": Quantised(256, (2, 64, 32), _iq3_xxs, _IQ3_XXS),
    "IQ3_S": Quantised(256, (2, 64, 8, 32, 4), _iq3_s, _IQ3_S),
    "IQ4_NL": Quantised(32, (2, 16), _plain, Coding(4, 32, 32, zero=128, book=_IQ4)),
    "IQ4_XS": Quantised(256, (2, 2, 4, 128), _iq4_xs, _IQ4_XS),
    "TQ1_0": Quantised(256, (32, 16, 4, 2), _tq1_0, _TQ1_0),
    "TQ2_0": Quantised(256, (64, 2), _tq2_0, Coding(2, 32, 256, zero=1)),
    "MXFP4": Quantised(32, (1, 16), _mxfp4, MXFP4),
    "NVFP4": Quantised(64, (4, 32), _nvfp4, NVFP4),
    "F8_E4M3": Quantised(16, (16,), _f8, Coding(8, 256, 256, "F32", e4m3=True)),
}
