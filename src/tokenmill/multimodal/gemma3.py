"""The media processor of Gemma 3."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.models.gemma3_tower import geometry
from tokenmill.multimodal.levels import Levels, normalised, read_levels
from tokenmill.multimodal.processor import (
    MediaHeader,
    MediaLayout,
    Modality,
    PieceLayout,
    ProcessorConfigs,
)
from tokenmill.multimodal.resize import Pixels, resize
from tokenmill.text.content_parts import MediaKind
from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Gemma3Processor:
    """Stretches an image to one square, whose tokens attend both ways."""

    start: int  # This token is also the marker.
    token: int
    end: int
    tokens: int
    side: int
    resample: int
    levels: Levels

    @classmethod
    def from_configs(cls, configs: ProcessorConfigs) -> Self:
        model, config, sizes = configs.model, configs.image, geometry(configs.model)
        config.require("do_resize", True)
        for side in "height", "width":
            config.part("size").require(side, sizes.pixels)
        return cls(
            start=model.size("boi_token_index", 255_999),
            token=model.size("image_token_index", 262_144, least=0),
            end=model.size("eoi_token_index", 256_000),
            tokens=sizes.tile_tokens,
            side=sizes.pixels,
            resample=config.size("resample", 2, least=0, most=5),
            levels=read_levels(config),
        )

    @property
    def modalities(self) -> dict[MediaKind, Modality]:
        return {"image": Modality(self.start, self.tokens, both_ways=True)}

    def layout(self, header: MediaHeader, tokenizer: Tokenizer) -> MediaLayout:
        start, token, end = map(tokenizer.spelling, (self.start, self.token, self.end))
        text = f"\n\n{start}{token * self.tokens}{end}\n\n"
        return MediaLayout(text, self.token, [PieceLayout(self.tokens, both_ways=True)])

    def inputs(self, header: MediaHeader, decoded: Iterable[Pixels]) -> list[Pixels]:
        return [resize(image, (self.side, self.side), self.resample) for image in decoded]

    def normalise(self, kind: MediaKind, inputs: Pixels) -> NDArray[np.float32]:
        return normalised(inputs, self.levels)
