"""The media processor of Mistral 3."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.host import ceil_div
from tokenmill.models.mistral3 import sides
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

_LOW_DETAIL_PIXELS = 512
_CLIP_LEVELS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass(frozen=True)
class Mistral3Processor:
    """Shows an image at its own size, up to a limit, with a token that ends each row."""

    token: int
    row_end: str
    end: str
    side: int  # Of a token, in pixels.
    longest: int
    most_tokens: int
    resample: int
    levels: Levels

    @classmethod
    def from_configs(cls, configs: ProcessorConfigs) -> Self:
        config, (patch_side, token_side) = configs.image, sides(configs.model)
        config.require("do_resize", True)
        config.require("do_center_crop", False)
        side = patch_side * token_side
        longest = config.part("size").size("longest_edge", 1024, most=4096)
        return cls(
            token=configs.model.size("image_token_index", 10),
            row_end=str(configs.processor.get("image_break_token", "[IMG_BREAK]")),
            end=str(configs.processor.get("image_end_token", "[IMG_END]")),
            side=side,
            longest=longest,
            most_tokens=min(ceil_div(longest, side) ** 2, configs.most_tokens["image"]),
            resample=config.size("resample", 3, least=0, most=5),
            levels=read_levels(config.with_defaults(**_CLIP_LEVELS)),
        )

    @property
    def modalities(self) -> dict[MediaKind, Modality]:
        return {"image": Modality(self.token, self.most_tokens)}

    def layout(self, header: MediaHeader, tokenizer: Tokenizer) -> MediaLayout:
        columns, rows = self._grid(header)
        text = self.row_end.join([tokenizer.spelling(self.token) * columns] * rows) + self.end
        return MediaLayout(text, self.token, [PieceLayout(rows * columns)])

    def inputs(self, header: MediaHeader, decoded: Iterable[Pixels]) -> list[Pixels]:
        columns, rows = self._grid(header)
        size = columns * self.side, rows * self.side
        return [resize(image, size, self.resample) for image in decoded]

    def normalise(self, kind: MediaKind, inputs: Pixels) -> NDArray[np.float32]:
        return normalised(inputs, self.levels)

    def _grid(self, header: MediaHeader) -> Size:
        """Columns and rows of tokens."""
        longest = min(self.longest, _LOW_DETAIL_PIXELS) if header.low_detail else self.longest
        while True:
            ratio = max(1, max(header.size) / longest)
            columns, rows = (ceil_div(int(side / ratio), self.side) or 1 for side in header.size)
            if columns * rows <= self.most_tokens:
                return columns, rows
            longest = (max(columns, rows) - 1) * self.side
