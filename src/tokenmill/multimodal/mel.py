"""Mel spectrograms that have the same bits on every processor.

The FFT is built of elementwise float32 products and sums, each of which runs across many frames.
A frame's result depends on its own samples alone. A family pads its samples, cuts them with
`frames_of`, and takes `numerics.log` of the energies in its own way.
"""

import functools
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from tokenmill import numerics
from tokenmill.numerics import Doubles

Floats = NDArray[np.float32]

_FRAMES_AT_ONCE = 256  # Their arrays stay in a core's own cache.
# Slaney's scale is linear up to the knee, and has 27 mels for each factor of 6.4 above it.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000, 15, float(numerics.log(6.4)) / 27


def frames_of(samples: Floats, length: int, hop: int) -> Floats:
    """A view with a row for each whole frame."""
    if len(samples) < length:
        return np.zeros((0, length), np.float32)
    return sliding_window_view(samples, length)[::hop]


@dataclass(frozen=True)
class MelSpectrogram:
    """Frames times a periodic Hann window, their spectra, and triangular filters over those.

    The filters reach half of the rate. Slaney's have equal areas, and HTK's a height of 1.
    """

    rate: int
    fft_length: int  # Shorter frames are padded with zeros.
    mels: int
    scale: Literal["slaney", "htk"]
    squared: bool  # Whether it filters powers, and not magnitudes.

    def energies(self, frames: Floats) -> Floats:
        """A row of `mels` for each frame."""
        length = frames.shape[1]
        window = np.square(numerics.sin_pi(np.arange(length) / length)).astype(np.float32)
        result = np.zeros((self.mels, len(frames)), np.float32)
        for at in range(0, len(frames), _FRAMES_AT_ONCE):
            some = frames[at : at + _FRAMES_AT_ONCE]
            signals = np.zeros((self.fft_length, len(some)), np.float32)
            signals[:length] = (some * window).T
            real, imaginary = _real_fft(signals)
            spectra = real * real + imaginary * imaginary
            spectra = spectra if self.squared else np.sqrt(spectra)
            for bins, weights in self._taps:
                result[:, at : at + len(some)] += spectra[bins] * weights
        return np.ascontiguousarray(result.T)

    @functools.cached_property
    def _taps(self) -> list[tuple[NDArray[np.intp], Floats]]:
        """Each filter's first bin and its weight, then each one's second, and so on."""
        low, high = self._to_mels([0, self.rate / 2])
        corners = self._to_hz(low + (high - low) * np.arange(self.mels + 2) / (self.mels + 1))
        left, peak, right = corners[:-2, None], corners[1:-1, None], corners[2:, None]
        hz = np.arange(self.fft_length // 2 + 1) * self.rate / self.fft_length
        filters = np.minimum((hz - left) / (peak - left), (right - hz) / (right - peak)).clip(0)
        if self.scale == "slaney":
            filters *= 2 / (right - left)
        widest = np.count_nonzero(filters, axis=1).max()
        bins = np.argsort(filters == 0, axis=1, kind="stable")[:, :widest]
        weights = np.take_along_axis(filters, bins, axis=1).astype(np.float32)
        return [(bins[:, tap], weights[:, tap, None]) for tap in range(widest)]

    def _to_mels(self, frequencies: ArrayLike) -> Doubles:
        hz = np.asarray(frequencies, np.float64)
        if self.scale == "htk":  # Only ratios of mels matter, so its factor is left out.
            return numerics.log(1 + hz / 700)
        above = numerics.log(np.maximum(hz, _KNEE_HZ) / _KNEE_HZ) / _LOG_STEP
        return np.asarray(np.minimum(hz, _KNEE_HZ) * _KNEE_MELS / _KNEE_HZ + above)

    def _to_hz(self, mels: Doubles) -> Doubles:
        if self.scale == "htk":
            return 700 * (numerics.exp(mels) - 1)
        above = numerics.exp((mels - _KNEE_MELS).clip(0) * _LOG_STEP)
        return np.asarray(np.minimum(mels, _KNEE_MELS) * _KNEE_HZ / _KNEE_MELS * above)


def _real_fft(signals: Floats) -> tuple[Floats, Floats]:
    """The real and imaginary parts of each column's spectrum, up to half of the sample rate."""
    length, count = signals.shape
    if length == 1:
        return signals, np.zeros_like(signals)
    bins, signs, twiddles = _stage(length)
    radix = len(twiddles) + 1
    # The spectra of every `radix`-th sample, from each offset.
    parts = _real_fft(signals.reshape(length // radix, radix * count))
    reals, imaginaries = (part.reshape(-1, radix, count) for part in parts)
    real, imaginary = reals[bins, 0], imaginaries[bins, 0] * signs
    for offset, (cos, sin) in enumerate(twiddles, 1):
        a, b = reals[bins, offset], imaginaries[bins, offset]
        real += a * cos
        real += b * (sin * signs)
        imaginary += b * (cos * signs)
        imaginary -= a * sin
    return real, imaginary


@functools.cache
def _stage(length: int) -> tuple[NDArray[np.intp], Floats, list[tuple[Floats, Floats]]]:
    """For each bin: the bin of the shorter spectra that it reads, -1 where it reads that one's
    conjugate, and each offset's cosine and sine."""
    radix = next(factor for factor in range(2, length + 1) if length % factor == 0)
    own, shorter = np.arange(length // 2 + 1), length // radix
    is_mirrored = own % shorter > shorter // 2
    half_turns = [2 * offset * own[:, None] / length for offset in range(1, radix)]
    return (
        np.where(is_mirrored, -own, own) % shorter,
        np.where(is_mirrored, -1, 1).astype(np.float32)[:, None],
        [
            (numerics.sin_pi(x + 0.5).astype(np.float32), numerics.sin_pi(x).astype(np.float32))
            for x in half_turns
        ],
    )
