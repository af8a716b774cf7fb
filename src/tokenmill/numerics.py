"""Functions and sums that give the same bits on every machine.

Those of libm, numpy and BLAS vary with the processor and the release, and numpy promises no order
for a sum. These use only what IEEE 754 or `decimal` defines to the last bit: + - * /, rounding
and scaling by powers of two. They work in float64, and err by a few units in its last place.
"""

import decimal
import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Doubles = NDArray[np.float64]

# The first part has so few bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Taylor series, each as long as its reduced argument needs.
_EXP = [1 / math.factorial(n) for n in range(14)]
_ATANH = [1 / n for n in range(1, 23, 2)]
_SIN = [(2 - n % 4) / math.factorial(n) for n in range(1, 23, 2)]
_NORMAL = [1 / math.prod(range(1, n + 1, 2)) for n in range(1, 241, 2)]


def exp(x: ArrayLike) -> Doubles:
    x = np.asarray(x, np.float64).clip(-750, 750)  # Beyond these it is 0 or infinite.
    twos = np.rint(np.nan_to_num(x) / _LN2_HIGH)
    rest = x - twos * _LN2_HIGH - twos * _LN2_LOW
    return np.asarray(np.ldexp(_polynomial(_EXP, rest), twos.astype(np.int32)))


def log(x: ArrayLike) -> Doubles:
    """The natural logarithm of positive numbers."""
    fraction, twos = np.frexp(np.asarray(x, np.float64))
    is_small = fraction < math.sqrt(0.5)
    fraction, twos = np.where(is_small, 2 * fraction, fraction), twos - is_small
    ratio = (fraction - 1) / (fraction + 1)
    rest = 2 * ratio * _polynomial(_ATANH, ratio * ratio)
    return np.asarray(twos * _LN2_HIGH + (twos * _LN2_LOW + rest))


def sin_pi(x: ArrayLike) -> Doubles:
    """The sine of pi times `x`."""
    x = np.asarray(x, np.float64)
    whole = np.rint(x)
    angle = (x - whole) * math.pi * (1 - 2 * (whole.astype(np.int64) & 1))
    return np.asarray(angle * _polynomial(_SIN, angle * angle))


def sigmoid(x: ArrayLike) -> Doubles:
    small = exp(-np.abs(x))
    return np.where(np.less(x, 0), small, 1) / (1 + small)


def tanh(x: ArrayLike) -> Doubles:
    """Its error is relative to 1, even where the result is far smaller."""
    return 2 * sigmoid(np.multiply(x, 2, dtype=np.float64)) - 1


def gelu(x: ArrayLike) -> Doubles:
    """x times the normal distribution function of x. Its error is relative to x."""
    near = np.asarray(x, np.float64).clip(-8.5, 8.5)  # Beyond these the function is 0 or 1.
    density = exp(-near * near / 2) / math.sqrt(2 * math.pi)
    return np.asarray(np.multiply(x, 0.5 + density * near * _polynomial(_NORMAL, near * near)))


@functools.lru_cache(1024)
def power(base: float, exponent: float) -> float:
    """For a positive base. It is exact where a float can hold the result."""
    context = decimal.Context(25, decimal.ROUND_HALF_EVEN, -9999, 9999, traps=[])
    return float(context.power(*map(decimal.Decimal.from_float, (base, exponent))))


def total(x: ArrayLike, axis: int = -1) -> Doubles:
    """The sum along an axis. Its second half is added to its first, until one term is left."""
    terms = np.moveaxis(np.array(x, np.float64), axis, 0)
    if not (count := len(terms)):
        return np.zeros(terms.shape[1:])
    while count > 1:
        half = count // 2
        terms[:half] += terms[count - half : count]
        count -= half
    return np.array(terms[0])


def mean(x: ArrayLike, axis: int = -1) -> Doubles:
    return np.asarray(total(x, axis) / np.shape(x)[axis])


def matmul(left: ArrayLike, right: ArrayLike) -> Doubles:
    """A product of matrices that are first rounded to so few bits that BLAS's sums are exact.

    With 256 terms to a sum, a row of `left` or a column of `right` keeps 22 bits of its largest.
    """
    bits = (53 - (np.shape(right)[0] - 1).bit_length()) // 2
    product = _rounded(left, 1, bits) @ _rounded(right, 0, bits)  # Same bits: it is exact.
    product += 0.0  # The sign of a zero would still show the order.
    return product


def _rounded(x: ArrayLike, axis: int, bits: int) -> Doubles:
    x = np.asarray(x, np.float64)
    _, twos = np.frexp(np.abs(x).max(axis, keepdims=True))
    return np.asarray(np.ldexp(np.rint(np.ldexp(x, bits - twos)), twos - bits))


def _polynomial(coefficients: Sequence[float], x: Doubles) -> Doubles:
    result = np.zeros_like(x)
    for coefficient in reversed(coefficients):
        result *= x
        result += coefficient
    return result
