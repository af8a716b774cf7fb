"""Gemma 3 with its image encoder: SigLIP, whose states are averaged in squares."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder
from tokenmill.models.idefics3 import TileGeometry, siglip, tile_tower
from tokenmill.models.patches import averaged
from tokenmill.models.tower import Derived, Tower, TowerStage
from tokenmill.text.content_parts import MediaKind

_PROJECTOR = "model.multi_modal_projector"
_VISION_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


@dataclass(frozen=True)
class Projector:
    norm: Norm
    projection: Matrix

    def forward(self, ops: Ops) -> Value:
        return ops.linear(ops.norm(ops.features(self.norm.size), self.norm), self.projection)


def geometry(config: Config) -> TileGeometry:
    vision, tokens = _vision(config), config.size("mm_tokens_per_image", 256)
    pixels, patch = vision.size("image_size", most=2048), vision.size("patch_size")
    side, across = pixels // patch, math.isqrt(tokens)
    if not side or across**2 != tokens or side % across:
        raise unsupported(f"{tokens} tokens for an image_size of {pixels} in patches of {patch}")
    return TileGeometry(patch, side, side // across, pixels)


def gemma3_with_towers(text_half: Callable[[Config], Decoder], config: Config) -> Decoder:
    text = text_half(config)
    return replace(text, towers=functools.partial(_towers, config, text.embedding.inputs))


def _vision(config: Config) -> Config:
    return config.part("vision_config").with_defaults(**_VISION_DEFAULTS)


def _towers(config: Config, width: int) -> dict[MediaKind, Tower]:
    vision, sizes = _vision(config), geometry(config)
    vision.require("num_channels", 3)
    hidden, epsilon = vision.size("hidden_size"), vision.number("layer_norm_eps")
    name = f"{_PROJECTOR}.mm_input_projection"
    norm = Norm(f"{_PROJECTOR}.mm_soft_emb_norm", hidden, epsilon, offset=1)
    transposed = {f"{name}.weight": Derived(f"{name}_weight", (hidden, width), np.transpose)}
    projector = TowerStage(Projector(norm, Matrix(name, width, hidden)), 1, transposed)
    encoder = siglip(vision, "model.vision_tower", sizes)
    return {"image": tile_tower(encoder, sizes, averaged, projector, width)}
