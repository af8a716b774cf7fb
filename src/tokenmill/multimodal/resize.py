"""Resizes an image as Pillow does on x86, with the same pixels on every machine.

Pillow's own filter weights depend on libm's sine, and on whether its build fuses multiply-adds.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.host import ceil_div
from tokenmill.multimodal.processor import Size
from tokenmill.numerics import Doubles, sin_pi, total

Pixels = NDArray[np.uint8]

_NEAREST = 0
_WEIGHT_ONE = 1 << 22  # Weights are multiples of its inverse, so their sums with levels are exact.
_BAND = 8  # Outputs that share a window of inputs, and so make one small matrix product.
_CHUNK_ITEMS = 1 << 17  # At a time. They stay in the cache, and are too few for BLAS's threads.


class _Filter(NamedTuple):
    radius: float
    weight: Callable[[Doubles], Doubles]  # Of offsets within the radius.


def _sinc(x: Doubles) -> Doubles:
    return np.asarray(np.divide(sin_pi(x), math.pi * x, out=np.ones_like(x), where=x != 0))


def _hamming(x: Doubles) -> Doubles:
    level, swing = float(np.float32(0.54)), float(np.float32(0.46))  # As Pillow rounds them.
    return np.where(x == 0, 1, _sinc(x) * (level + swing * sin_pi(x + 0.5)))


def _cubic(x: Doubles) -> Doubles:
    """Keys's kernel, with a = -1/2."""
    x = np.abs(x)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (2 - x) * (2 - x) * (1 - x) / 2)


# By Pillow's numbers, which preprocessor_config.json uses.
_FILTERS = {
    1: _Filter(3, lambda x: _sinc(x) * _sinc(x / 3)),
    2: _Filter(1, lambda x: 1 - np.abs(x)),
    3: _Filter(2, _cubic),
    4: _Filter(0.5, np.ones_like),
    5: _Filter(1, _hamming),
}


def resize(pixels: Pixels, size: Size, resample: int) -> Pixels:
    """From and to [height, width, channels]. It rounds to 8 bits after each direction."""
    height, width, _ = pixels.shape
    if resample == _NEAREST:
        return pixels[_nearest(height, size[1])][:, _nearest(width, size[0])]
    passes = [(1, size[0]), (0, size[1])]
    if height - size[1] > max(2 * (width - size[0]), 0):  # Pillow 13's rule, to save work.
        passes.reverse()
    for axis, length in passes:
        if length != pixels.shape[axis]:
            pixels = _filtered(pixels.swapaxes(0, axis), length, _FILTERS[resample])
            pixels = pixels.swapaxes(0, axis)
    return pixels


def _nearest(inputs: int, outputs: int) -> NDArray[np.intp]:
    steps = np.full(outputs, float(np.float32(inputs)) / outputs)
    steps[0] /= 2
    return np.add.accumulate(steps).astype(np.intp).clip(max=inputs - 1)


def _filtered(pixels: Pixels, outputs: int, kind: _Filter) -> Pixels:
    """With its first axis resized."""
    inputs, rows = len(pixels), _as_rows(pixels)
    window = min(inputs, math.ceil((_BAND + 2 * kind.radius) * max(inputs / outputs, 1)) + 2)
    result = np.empty((ceil_div(outputs, _BAND), _BAND, rows.shape[1]), np.uint8)
    wanted = np.arange(len(result) * _BAND).clip(max=outputs - 1).reshape(-1, _BAND)
    some_bands = ceil_div(_CHUNK_ITEMS, _BAND * window)
    for first in range(0, len(result), some_bands):
        bands = slice(first, first + some_bands)
        sources, weights = _weights(wanted[bands], window, inputs, outputs, kind)
        _apply(rows, sources, weights, result[bands])
    return result.reshape(-1, *pixels.shape[1:])[:outputs]


def _as_rows(pixels: Pixels) -> Pixels:
    """numpy's own copy of a transposed image moves a pixel at a time, and misses the cache."""
    if pixels.flags.c_contiguous:
        return pixels.reshape(len(pixels), -1)
    rows = np.empty(pixels.shape, np.uint8)
    for channel in range(pixels.shape[2]):
        for first in range(0, pixels.shape[1], 256):
            rows[:, first : first + 256, channel] = pixels[:, first : first + 256, channel]
    return rows.reshape(len(pixels), -1)


def _weights(
    wanted: NDArray[np.intp], window: int, inputs: int, outputs: int, kind: _Filter
) -> tuple[NDArray[np.intp], Doubles]:
    """Each band's inputs, as [bands, window], and their weights, as [bands, outputs, window]."""
    scale = float(np.float32(inputs)) / outputs
    stretch, centres = max(scale, 1), (wanted[..., None] + 0.5) * scale
    reach = kind.radius * stretch
    low, high = ((edge + 0.5).astype(np.intp) for edge in (centres - reach, centres + reach))
    sources = low[:, :1].clip(0, inputs - window) + np.arange(window)
    offsets = (sources - centres + 0.5) * (1 / stretch)
    used = (low <= sources) & (sources < high) & (-kind.radius < offsets) & (offsets <= kind.radius)
    weights = np.zeros(offsets.shape)
    weights[used] = kind.weight(offsets[used])
    sums = total(weights)[..., None]
    weights /= np.where(sums, sums, 1)
    return sources[:, 0], np.trunc(weights * _WEIGHT_ONE + np.copysign(0.5, weights)) / _WEIGHT_ONE


def _apply(rows: Pixels, sources: NDArray[np.intp], weights: Doubles, result: Pixels) -> None:
    bands, _, window = weights.shape
    width = min(rows.shape[1], ceil_div(_CHUNK_ITEMS, _BAND * window))
    count = ceil_div(_CHUNK_ITEMS, width * (_BAND + window))
    for first in range(0, bands, count):
        some = slice(first, first + count)
        for start in range(0, rows.shape[1], width):
            columns = slice(start, start + width)
            levels = rows[sources[some], columns].astype(np.float64)
            sums = weights[some] @ levels  # Same bits: it is exact.
            sums += 0.5
            result[some, :, columns] = sums.clip(0, 255, out=sums)
