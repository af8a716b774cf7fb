"""GGUF's tensor types. A quantised row is a run of blocks, each with its own scales."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.weights.tensor import Bytes, Codes, Coding, Floats

# The 16 uneven levels of IQ4, plus 128.
_IQ4_LEVELS = np.array(
    [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241], np.uint8
)
# Twice each value of MXFP4's e2m1, plus 12.
_E2M1_LEVELS = np.array([12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0], np.uint8)


class Quantised(NamedTuple):
    weights: int  # In a block.
    fields: tuple[int, ...]  # The bytes in each part of a block.
    coding: Coding
    unpack: Callable[..., Codes]  # Takes each field as [blocks, bytes].

    def codes(self, rows: Bytes) -> Codes:
        blocks = rows.reshape(-1, sum(self.fields))
        codes, scales, offsets = self.unpack(*np.split(blocks, np.cumsum(self.fields[:-1]), 1))
        shape = len(rows), -1
        return Codes(codes.reshape(shape), scales.reshape(shape), offsets.reshape(shape))


def _half(field: Bytes) -> Floats:
    return field.view("<f2").astype(np.float32)


def _spread(field: Bytes, bits: int, run: int) -> Bytes:
    """Packed integers, one to a byte. `run` bytes give all their lowest bits, then the next."""
    runs = np.ascontiguousarray(field).reshape(-1, run)
    spread = np.empty((len(runs), 8 // bits), f"V{run}")  # numpy is slow over short last axes.
    for index in range(8 // bits):
        spread[:, index] = (runs >> index * bits & 2**bits - 1).view(spread.dtype)[:, 0]
    return spread.view(np.uint8).reshape(len(field), -1)


def _centred(codes: Bytes, scales: Floats, zero: int) -> Codes:
    return Codes(codes, scales, -zero * scales)


def _joined(low: Bytes, bits: int, high: Bytes) -> Bytes:
    """`high` goes above the `bits` of `low`."""
    return low | high * np.uint8(2**bits)


def _five_bits(high: Bytes, low: Bytes) -> Bytes:
    return _joined(_spread(low, 4, 16), 4, np.unpackbits(high, 1, bitorder="little"))


def _signed_scales(scale: Bytes, high: Bytes, low: Bytes) -> Floats:
    return _half(scale) * (_joined(low, 4, high).view(np.int8) - 32)


def _q4_0(scale: Bytes, codes: Bytes) -> Codes:
    return _centred(_spread(codes, 4, 16), _half(scale), 8)


def _q4_1(scale: Bytes, offset: Bytes, codes: Bytes) -> Codes:
    return Codes(_spread(codes, 4, 16), _half(scale), _half(offset))


def _q5_0(scale: Bytes, high: Bytes, low: Bytes) -> Codes:
    return _centred(_five_bits(high, low), _half(scale), 16)


def _q5_1(scale: Bytes, offset: Bytes, high: Bytes, low: Bytes) -> Codes:
    return Codes(_five_bits(high, low), _half(scale), _half(offset))


def _q8_0(scale: Bytes, codes: Bytes) -> Codes:
    return _centred(codes ^ np.uint8(128), _half(scale), 128)


def _q2_k(steps: Bytes, codes: Bytes, scale: Bytes, depth: Bytes) -> Codes:
    return Codes(_spread(codes, 2, 32), _half(scale) * (steps & 15), -_half(depth) * (steps >> 4))


def _q3_k(high: Bytes, low: Bytes, steps_low: Bytes, steps_high: Bytes, scale: Bytes) -> Codes:
    scales = _signed_scales(scale, _spread(steps_high, 2, 4), _spread(steps_low, 4, 8))
    return _centred(_joined(_spread(low, 2, 32), 2, _spread(high, 1, 32)), scales, 4)


def _q4_k(scale: Bytes, depth: Bytes, steps: Bytes, codes: Bytes) -> Codes:
    """`steps` has 6-bit multiples of `scale` and of `depth` for eight groups.

    Groups 0 to 3 take the low bits of the first eight bytes. The rest take their top two bits
    from the same bytes, and their low four from the last four bytes.
    """
    ups, downs, tails = np.split(steps, 3, 1)
    ups = np.hstack([ups & 63, ups >> 6 << 4 | tails & 15])
    downs = np.hstack([downs & 63, downs >> 6 << 4 | tails >> 4])
    return Codes(_spread(codes, 4, 32), _half(scale) * ups, -_half(depth) * downs)


def _q5_k(scale: Bytes, depth: Bytes, steps: Bytes, high: Bytes, low: Bytes) -> Codes:
    codes, scales, offsets = _q4_k(scale, depth, steps, low)
    return Codes(_joined(codes, 4, _spread(high, 1, 32)), scales, offsets)


def _q6_k(low: Bytes, high: Bytes, steps: Bytes, scale: Bytes) -> Codes:
    codes = _joined(_spread(low, 4, 64), 4, _spread(high, 2, 32))
    return _centred(codes, _half(scale) * steps.view(np.int8), 32)


def _iq4_nl(scale: Bytes, indices: Bytes) -> Codes:
    return _centred(_IQ4_LEVELS.take(_spread(indices, 4, 16)), _half(scale), 128)


def _iq4_xs(scale: Bytes, steps_high: Bytes, steps_low: Bytes, indices: Bytes) -> Codes:
    scales = _signed_scales(scale, _spread(steps_high, 2, 1), _spread(steps_low, 4, 1))
    return _centred(_IQ4_LEVELS.take(_spread(indices, 4, 16)), scales, 128)


def _mxfp4(exponent: Bytes, indices: Bytes) -> Codes:
    scales = np.ldexp(np.float32(1), exponent.astype(np.int32) - 128)
    with np.errstate(over="ignore"):  # Such scales are refused with those too large to pack.
        return _centred(_E2M1_LEVELS.take(_spread(indices, 4, 16)), scales, 12)


QUANTISED = {
    "Q8_0": Quantised(32, (2, 32), Coding(8, 32), _q8_0),
    "Q4_0": Quantised(32, (2, 16), Coding(4, 32), _q4_0),
    "Q4_1": Quantised(32, (2, 2, 16), Coding(4, 32), _q4_1),
    "Q5_0": Quantised(32, (2, 4, 16), Coding(8, 32), _q5_0),
    "Q5_1": Quantised(32, (2, 2, 4, 16), Coding(8, 32), _q5_1),
    "Q2_K": Quantised(256, (16, 64, 2, 2), Coding(4, 16), _q2_k),
    "Q3_K": Quantised(256, (32, 64, 8, 4, 2), Coding(4, 16), _q3_k),
    "Q4_K": Quantised(256, (2, 2, 12, 128), Coding(4, 32), _q4_k),
    "Q5_K": Quantised(256, (2, 2, 12, 32, 128), Coding(8, 32), _q5_k),
    "Q6_K": Quantised(256, (128, 64, 16, 2), Coding(8, 16), _q6_k),
    "IQ4_NL": Quantised(32, (2, 16), Coding(8, 32), _iq4_nl),
    "IQ4_XS": Quantised(256, (2, 2, 4, 128), Coding(8, 32), _iq4_xs),
    "MXFP4": Quantised(32, (1, 16), Coding(8, 32), _mxfp4),
}
