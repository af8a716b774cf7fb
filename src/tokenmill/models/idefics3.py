"""Idefics3, the architecture of SmolVLM and SmolVLM2: a Llama that reads images and frames."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder, Layer
from tokenmill.models.encoder_layers import encoder_layers, layer_norm
from tokenmill.models.llama import llama
from tokenmill.models.patches import patches
from tokenmill.models.tower import Encoding, Floats, RunStage, Tables, Tower, TowerStage
from tokenmill.text.content_parts import MediaKind

_TOWER = "model.vision_model"
_PARTS = (
    *("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"),
    *("layer_norm1", "mlp.fc1", "mlp.fc2", "layer_norm2"),
)
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


class TileGeometry(NamedTuple):
    """The sizes of a tile."""

    patch_side: int  # In pixels.
    tile_side: int  # In patches.
    token_side: int  # In patches.
    pixels: int  # A tile's side. The tower leaves out an edge that is less than a patch.

    @classmethod
    def of(cls, config: Config) -> Self:
        vision = config.part("vision_config").with_defaults(**_VISION_DEFAULTS)
        pixels, patch = vision.size("image_size", most=2048), vision.size("patch_size")
        token_side = config.size("scale_factor", 2)
        if pixels < patch or pixels // patch % token_side:
            raise unsupported(f"an image_size of {pixels} in {token_side} patches of {patch}")
        return cls(patch, pixels // patch, token_side, pixels)

    @property
    def tile_tokens(self) -> int:
        return (self.tile_side // self.token_side) ** 2


@dataclass(frozen=True)
class SigLIP:
    """From a square tile's patches, row by row, to their states."""

    patches: Matrix
    positions: Matrix
    layers: list[tuple[Layer, Norm]]
    norm: Norm

    def forward(self, ops: Ops) -> Value:
        x = ops.linear(ops.features(self.patches.inputs), self.patches)
        x = ops.embed(self.positions, "position", residual=x)
        for layer, norm in self.layers:
            x = layer.forward(ops, ops.norm(x, norm), x)
            ops.pause()
        return ops.norm(x, self.norm)


@dataclass(frozen=True)
class Connector:
    projection: Matrix

    def forward(self, ops: Ops) -> Value:
        return ops.linear(ops.features(self.projection.inputs), self.projection)


def tile_tower(
    encoder: SigLIP,
    geometry: TileGeometry,
    merge: Callable[[Floats, int], Floats],
    projector: TowerStage,
    width: int,
) -> Tower:
    """Of a square tile. `merge` turns each square of patches' states into one token's row."""
    patch, side, token_side, _ = geometry

    def encode(inputs: Floats, run: RunStage, tables: Tables) -> Encoding:
        states = yield from run("siglip", patches(inputs, patch, channels_first=True))
        return (yield from run("projector", merge(states.reshape(side, side, -1), token_side)))

    stages = {"siglip": TowerStage(encoder, token_side**2), "projector": projector}
    return Tower(stages, width, encode)


def image_token(config: Config) -> int:
    vocabulary = config.part("text_config").size("vocab_size", 32_000)
    return config.size("image_token_id", 128_257, most=vocabulary - 1)


def idefics3(config: Config) -> Decoder:
    text = config.part("text_config").with_defaults(num_attention_heads=32)
    text.require("model_type", "llama")
    text = text.with_values(tie_word_embeddings=config.get("tie_word_embeddings"))
    model = llama(text, "model.text_model")
    return replace(model, towers=functools.partial(_towers, config, model.embedding.inputs))


def siglip(vision: Config, name: str, geometry: TileGeometry) -> SigLIP:
    hidden, (patch, side, *_) = vision.size("hidden_size"), geometry
    return SigLIP(
        patches=Matrix(f"{name}.embeddings.patch_embedding", hidden, 3 * patch**2, bias=True),
        positions=Matrix(f"{name}.embeddings.position_embedding", side**2, hidden),
        layers=encoder_layers(vision, f"{name}.encoder.layers", _PARTS),
        norm=layer_norm(vision, f"{name}.post_layernorm"),
    )


def _towers(config: Config, width: int) -> dict[MediaKind, Tower]:
    vision = config.part("vision_config").with_defaults(**_VISION_DEFAULTS)
    vision.require("num_channels", 3)
    hidden, geometry = vision.size("hidden_size"), TileGeometry.of(config)
    encoder, token_side = siglip(vision, _TOWER, geometry), geometry.token_side
    projection = Matrix("model.connector.modality_projection.proj", width, hidden * token_side**2)
    side_by_side = functools.partial(patches, channels_first=False)
    tower = tile_tower(encoder, geometry, side_by_side, TowerStage(Connector(projection), 1), width)
    return {"image": tower, "video": tower}
