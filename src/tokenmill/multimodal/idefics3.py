"""The media processor of Idefics3 and SmolVLM."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.host import ceil_div
from tokenmill.models.config import Config, unsupported
from tokenmill.models.vision import Vision
from tokenmill.multimodal.processor import Size, Tile
from tokenmill.multimodal.resize import resize
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_MAX_GRID = 6  # The tokenizer has names for so many rows and columns.


@dataclass(frozen=True)
class Idefics3Processor:
    """Shows an image as a grid of square tiles, followed by the whole image in one more tile."""

    token: int
    tile_tokens: int  # A tile's embeddings replace so many copies of `token`.
    side: int  # Of a tile.
    longest: int  # An image is first scaled, up or down, to this length.
    splits: bool
    resample: int
    gain: tuple[float, ...]  # For each channel: a pixel's value is level * gain + shift.
    shift: tuple[float, ...]

    @classmethod
    def from_config(cls, config: Config, vision: Vision) -> Self:
        side = vision.tile_side * vision.patch_side
        for step in "do_resize", "do_rescale", "do_normalize":
            config.require(step, True)
        config.part("max_image_size").require("longest_edge", side)
        try:
            mean = np.broadcast_to(np.array(config.get("image_mean", 0.5), float), 3)
            deviation = np.broadcast_to(np.array(config.get("image_std", 0.5), float), 3)
        except (TypeError, ValueError) as error:
            raise unsupported("an image_mean or image_std that is not three numbers") from error
        return cls(
            token=vision.token,
            tile_tokens=vision.tile_tokens,
            side=side,
            longest=config.part("size").size("longest_edge", 4 * side, most=_MAX_GRID * side),
            splits=bool(config.get("do_image_splitting", True)),
            resample=config.size("resample", 1, least=0, most=5),
            gain=tuple(map(float, config.number("rescale_factor", 1 / 255) / deviation)),
            shift=tuple(map(float, -mean / deviation)),
        )

    def grid(self, size: Size, low_detail: bool) -> Size:
        """Columns and rows. The whole image's tile is not among them."""
        width, height = self._scaled(size)
        along = ceil_div(self.longest, self.side)
        across = ceil_div(_short_side((width, height), along * self.side), self.side) or 1
        if low_detail or not self.splits or along == 1:
            return 0, 0
        return (along, across) if width >= height else (across, along)

    def placeholder(self, grid: Size, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
        tile, text = tokenizer.spelling(self.token) * self.tile_tokens, ""
        columns, rows = (range(1, 1 + count) for count in grid)
        for row in rows:
            text += "".join(f"{_AROUND}<row_{row}_col_{column}>{tile}" for column in columns) + "\n"
        if rows:
            text += "\n"
        tokens = tokenizer.encode(f"{text}{_AROUND}{_WHOLE}{tile}{_AROUND}")
        embedded = [at for at, token in enumerate(tokens) if token == self.token]
        return tokens, embedded[:: self.tile_tokens]

    def tiles(self, image: "Image", grid: Size) -> list[Tile]:
        """The image is resized in the same stages as it was in training."""
        (columns, rows), side, tiles = grid, self.side, []
        pixels = resize(np.asarray(image), self._scaled(image.size), self.resample)
        if rows:
            pixels = resize(pixels, (columns * side, rows * side), self.resample)
            cells = pixels.reshape(rows, side, columns, side, 3)
            tiles = [cells[r, :, c] for r, c in itertools.product(range(rows), range(columns))]
        return [*tiles, resize(pixels, (side, side), self.resample)]

    def normalise(self, tile: Tile) -> NDArray[np.float32]:
        gain, shift = np.array(self.gain, np.float32), np.array(self.shift, np.float32)
        return tile.astype(np.float32) * gain + shift

    def _scaled(self, size: Size) -> Size:
        short = _short_side(size, self.longest)
        short = max(1, short + short % 2)
        return (self.longest, short) if size[0] >= size[1] else (short, self.longest)


def _short_side(size: Size, long_side: int) -> int:
    ratio = size[0] / size[1]
    return int(long_side / ratio if ratio >= 1 else long_side * ratio)
