"""A recording as Whisper reads it: a window of log-mel frames at a time."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from tokenmill import numerics
from tokenmill.host import ceil_div
from tokenmill.multimodal.audio import decode_audio
from tokenmill.multimodal.mel import Floats, MelSpectrogram, frames_of
from tokenmill.numerics import Doubles

RATE, HOP = 16_000, 160
FRAMES_A_SECOND = RATE // HOP
_FRAME_LENGTH = 400
_FLOOR, _RANGE = -10, 8  # In bels: the lowest level, and the most below a window's highest.

# Speech comes and goes, and noise does not. A cell is a tenth of a second in an eighth of the mels.
# It has sound if it stands so many bels above its band's lower quartile. White noise reaches 0.4.
_CELL_FRAMES, _BANDS, _PROMINENCE = 10, 8, 0.6
_INAUDIBLE = -6  # The level of white noise at -66 dBFS.
# Whisper begins a segment in a window's first second, so a longer pause before speech is cut.
_LONGEST_PAUSE, _KEPT_PAUSE = 2 * FRAMES_A_SECOND, FRAMES_A_SECOND // 2


@dataclass(frozen=True)
class Window:
    """A stretch of a recording that has sound in it."""

    start: int  # In frames.
    length: int  # The features after so many frames are of padding.
    features: Floats


class Recording:
    """Decodes what `open_container` takes, and holds little more than one window of it."""

    def __init__(self, source: object, shape: tuple[int, int], most_seconds: float) -> None:
        self._pieces, self._shape = decode_audio(source, RATE, most_seconds), shape
        self._samples: Floats = np.zeros(0, np.float32)
        self._start = self._decoded = 0

    @property
    def seconds(self) -> float:
        """Of all that has been decoded."""
        return self._decoded / RATE

    def fill(self) -> bool:
        """Decodes up to the window's end. False if nothing is left. It may raise `ValueError`."""
        pieces, missing = [self._samples], self._shape[0] * HOP - len(self._samples)
        while missing > 0 and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            missing -= len(piece)
            self._decoded += len(piece)
        self._samples = np.concatenate(pieces)
        return len(self._samples) > 0

    def window(self) -> Window | None:
        """The one that has been filled. If it begins with a pause, that is skipped instead."""
        samples = self._samples[: self._shape[0] * HOP]
        length, levels = ceil_div(len(samples), HOP), _levels(samples, *self._shape)
        sounds = _sounds(levels[: len(samples) // HOP])
        if not sounds or sounds[0] > _LONGEST_PAUSE:
            self.advance(sounds[0] - _KEPT_PAUSE if sounds else length)
            return None
        if length == self._shape[0] and (late := _late_start(sounds, length)):
            length = late - _KEPT_PAUSE
            levels = _levels(samples[: length * HOP], *self._shape)
        features = (np.maximum(levels, levels.max() - _RANGE) + 4) / 4
        return Window(self._start, length, features.astype(np.float32))

    def advance(self, frames: int) -> None:
        self._samples = self._samples[frames * HOP :]
        self._start += frames


@functools.cache
def _spectrogram(mels: int) -> MelSpectrogram:
    return MelSpectrogram(RATE, _FRAME_LENGTH, mels, "slaney", squared=True)


def _levels(samples: Floats, frames: int, mels: int) -> Doubles:
    """A window's mel energies in bels, with silence after the samples."""
    reach = _FRAME_LENGTH // 2
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), reach, "reflect")
    touched = min(frames, ceil_div(len(samples) + reach, HOP))
    energies = _spectrogram(mels).energies(frames_of(padded, _FRAME_LENGTH, HOP)[:touched])
    levels = np.full((frames, mels), _FLOOR, np.float64)
    levels[:touched] = numerics.log(energies.clip(10**_FLOOR)) / numerics.log(10)
    return levels


def _sounds(levels: Doubles) -> list[int]:
    """The first frame of each cell in which something stands out from silence or steady noise."""
    count, width = len(levels) // _CELL_FRAMES, levels.shape[1] // _BANDS
    if not count:
        return []
    audible = levels[: count * _CELL_FRAMES, : _BANDS * width].clip(_INAUDIBLE)
    cells = numerics.mean(numerics.mean(audible.reshape(count, _CELL_FRAMES, _BANDS, width), 1))
    background = np.sort(cells, axis=0)[count // 4]
    [loud] = np.nonzero((cells > background + _PROMINENCE).any(axis=1))
    return [int(cell) * _CELL_FRAMES for cell in loud]


def _late_start(sounds: list[int], length: int) -> int | None:
    """Where sound resumes after a pause in a window's last third, if it goes on to the end.

    Whisper tends to leave such words out and call the window done, so the next one takes them.
    """
    starts = [b for a, b in itertools.pairwise(sounds) if b - a > _LONGEST_PAUSE]
    is_late = starts and starts[-1] > 2 * length // 3 and length - sounds[-1] <= _LONGEST_PAUSE
    return starts[-1] if is_late else None
