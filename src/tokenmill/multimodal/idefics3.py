"""How Idefics3 shows an image to its encoder: a grid of square tiles, and then the whole in one."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
MAX_GRID = 6  # The tokenizer has names for so many rows and columns.

Size = tuple[int, int]  # Width and height.


@dataclass(frozen=True)
class Tiling:
    side: int  # Of a tile.
    longest: int  # An image is first scaled, up or down, to this length.
    splits: bool
    resample: int
    gain: tuple[float, ...]  # For each channel: a pixel's value is level * gain + shift.
    shift: tuple[float, ...]

    def grid(self, size: Size, coarse: bool) -> Size:
        """Columns and rows. The whole image's tile is not among them."""
        width, height = self._scaled(size)
        along = -(-self.longest // self.side)
        across = -(-_short_side((width, height), along * self.side) // self.side) or 1
        if coarse or not self.splits or along == 1:
            return 0, 0
        return (along, across) if width >= height else (across, along)

    def text(self, grid: Size, tile: str) -> str:
        """What stands in the prompt, where `tile` is the text of one tile's tokens."""
        columns, rows = (range(1, 1 + count) for count in grid)
        lines = ("".join(f"{_AROUND}<row_{r}_col_{c}>{tile}" for c in columns) + "\n" for r in rows)
        return "".join(lines) + "\n" * bool(rows) + f"{_AROUND}{_WHOLE}{tile}{_AROUND}"

    def tiles(self, image: Image.Image, grid: Size) -> list[NDArray[np.uint8]]:
        """The image is resized in the same stages as it was in training."""
        (columns, rows), side, tiles = grid, self.side, []
        image = image.resize(self._scaled(image.size), self.resample)
        if rows:
            image = image.resize((columns * side, rows * side), self.resample)
            pixels = np.asarray(image).reshape(rows, side, columns, side, 3)
            tiles = [pixels[r, :, c] for r, c in itertools.product(range(rows), range(columns))]
        return [*tiles, np.asarray(image.resize((side, side), self.resample))]

    def values(self, tile: NDArray[np.uint8]) -> NDArray[np.float32]:
        return tile.astype(np.float32) * np.array(self.gain, np.float32) + np.array(
            self.shift, np.float32
        )

    def _scaled(self, size: Size) -> Size:
        short = _short_side(size, self.longest)
        short = max(1, short + short % 2)
        return (self.longest, short) if size[0] >= size[1] else (short, self.longest)


def _short_side(size: Size, long_side: int) -> int:
    ratio = size[0] / size[1]
    return int(long_side / ratio if ratio >= 1 else long_side * ratio)
