"""Gemma 4 with its encoders of images, video and audio. A model may lack either tower."""

import functools
from collections.abc import Callable
from dataclasses import replace

from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.gemma4 import MEDIA_TOKENS
from tokenmill.models.gemma4_towers.audio import conformer_tower
from tokenmill.models.gemma4_towers.unified import pixel_tower, waveform_tower
from tokenmill.models.gemma4_towers.vision import vision_tower
from tokenmill.models.tower import Tower
from tokenmill.text.content_parts import MediaKind

_TOKENS: dict[MediaKind, int] = {"image": 258_880, "video": 258_884, "audio": 258_881}


def media_tokens(config: Config) -> dict[MediaKind, int]:
    return {kind: config.size(f"{kind}_token_id", usual) for kind, usual in _TOKENS.items()}


def gemma4_with_towers(text_half: Callable[[Config], Decoder], config: Config) -> Decoder:
    settings = config.part("text_config").values | {MEDIA_TOKENS: [*media_tokens(config).values()]}
    text = text_half(config.with_values(text_config=settings))
    return replace(text, towers=functools.partial(_towers, config, text.embedding.inputs))


def _towers(config: Config, width: int) -> dict[MediaKind, Tower]:
    is_unified, towers = config.get("model_type") == "gemma4_unified", dict[MediaKind, Tower]()
    if config.get("vision_config") is not None:
        build = pixel_tower if is_unified else vision_tower
        towers["image"] = towers["video"] = build(config.part("vision_config"), width)
    if config.get("audio_config") is not None:
        build = waveform_tower if is_unified else conformer_tower
        towers["audio"] = build(config.part("audio_config"), width)
    return towers
