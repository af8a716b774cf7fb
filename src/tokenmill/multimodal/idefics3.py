"""The media processor of Idefics3 and the first SmolVLM."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.host import ceil_div
from tokenmill.models.idefics3 import TileGeometry, image_token
from tokenmill.multimodal.levels import Levels, normalised, read_levels
from tokenmill.multimodal.processor import (
    MediaHeader,
    MediaLayout,
    Modality,
    PieceLayout,
    ProcessorConfigs,
    Size,
)
from tokenmill.multimodal.resize import Pixels, resize
from tokenmill.text.content_parts import MediaKind
from tokenmill.text.tokenizer import Tokenizer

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
    levels: Levels

    @classmethod
    def from_configs(cls, configs: ProcessorConfigs) -> Self:
        config, geometry = configs.image, TileGeometry.of(configs.model)
        side = geometry.pixels
        for step in "do_resize", "do_rescale", "do_normalize":
            config.require(step, True)
        config.part("max_image_size").require("longest_edge", side)
        return cls(
            token=image_token(configs.model),
            tile_tokens=geometry.tile_tokens,
            side=side,
            longest=config.part("size").size("longest_edge", 4 * side, most=_MAX_GRID * side),
            splits=bool(config.get("do_image_splitting", True)),
            resample=config.size("resample", 1, least=0, most=5),
            levels=read_levels(config),
        )

    @property
    def modalities(self) -> dict[MediaKind, Modality]:
        return {"image": Modality(self.token, self.tile_tokens)}

    def layout(self, header: MediaHeader, tokenizer: Tokenizer) -> MediaLayout:
        tile, text = tokenizer.spelling(self.token) * self.tile_tokens, ""
        columns, rows = (range(1, 1 + count) for count in self._grid(header))
        for row in rows:
            text += "".join(f"{_AROUND}<row_{row}_col_{column}>{tile}" for column in columns) + "\n"
        if rows:
            text += "\n"
        pieces = [PieceLayout(self.tile_tokens)] * (len(rows) * len(columns) + 1)
        return MediaLayout(f"{text}{_AROUND}{_WHOLE}{tile}{_AROUND}", self.token, pieces)

    def inputs(self, header: MediaHeader, decoded: Iterable[Pixels]) -> Iterator[Pixels]:
        """An image is resized in the same stages as it was in training."""
        (columns, rows), side = self._grid(header), self.side
        for image in decoded:
            pixels = resize(image, self._scaled(header.size), self.resample)
            if rows:
                pixels = resize(pixels, (columns * side, rows * side), self.resample)
                cells = pixels.reshape(rows, side, columns, side, 3)
                for row in cells:
                    yield from row.swapaxes(0, 1)
            yield resize(pixels, (side, side), self.resample)

    def normalise(self, kind: MediaKind, inputs: Pixels) -> NDArray[np.float32]:
        return normalised(inputs, self.levels)

    def _grid(self, header: MediaHeader) -> Size:
        """Columns and rows. The whole image's tile is not among them, and a frame has no other."""
        width, height = self._scaled(header.size)
        along = ceil_div(self.longest, self.side)
        across = ceil_div(_short_side((width, height), along * self.side), self.side) or 1
        if header.kind == "video" or header.low_detail or not self.splits or along == 1:
            return 0, 0
        return (along, across) if width >= height else (across, along)

    def _scaled(self, size: Size) -> Size:
        short = _short_side(size, self.longest)
        short = max(1, short + short % 2)
        return (self.longest, short) if size[0] >= size[1] else (short, self.longest)


def _short_side(size: Size, long_side: int) -> int:
    ratio = size[0] / size[1]
    return int(long_side / ratio if ratio >= 1 else long_side * ratio)
