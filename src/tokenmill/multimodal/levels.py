"""From 8-bit levels to the values that a tower takes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.models.config import Config, unsupported

Levels = Sequence[Sequence[float]]  # Each channel's gain, and each one's shift.


def read_levels(config: Config) -> Levels:
    """From an image processor's settings."""
    rescale = config.number("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if not config.get("do_normalize", True):
        return [[rescale] * 3, [0.0] * 3]
    try:
        mean = np.broadcast_to(np.array(config.get("image_mean", 0.5), float), 3)
        deviation = np.broadcast_to(np.array(config.get("image_std", 0.5), float), 3)
    except (TypeError, ValueError) as error:
        raise unsupported("an image_mean or image_std that is not three numbers") from error
    return [(rescale / deviation).tolist(), (-mean / deviation).tolist()]


def normalised(pixels: NDArray[np.uint8], levels: Levels) -> NDArray[np.float32]:
    """The channels are the last axis."""
    gain, shift = np.array(levels, np.float32)
    return np.asarray(pixels.astype(np.float32) * gain + shift)
