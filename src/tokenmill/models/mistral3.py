"""Mistral 3 with its image encoder: Pixtral, at an image's own size."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tokenmill import numerics
from tokenmill.backends.layers import Attention, Matrix, Norm, Rotary
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Branch, Decoder, Mlp, SelfAttention
from tokenmill.models.encoder_layers import ACTIVATIONS, GATES
from tokenmill.models.patches import coordinates, patches
from tokenmill.models.tower import Encoding, Floats, RunStage, Tables, Tower, TowerStage
from tokenmill.text.content_parts import MediaKind

_TOWER, _PROJECTOR = "model.vision_tower", "model.multi_modal_projector"
_EPSILON = 1e-5  # Of the tower's norms. No config has it.
_VISION_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "patch_size": 16,
}


@dataclass(frozen=True)
class Pixtral:
    """From an image's patches to their states, after the projector's norm."""

    patches: Matrix
    first_norm: Norm
    branches: Sequence[Branch]
    last_norm: Norm

    def forward(self, ops: Ops) -> Value:
        x = ops.norm(ops.linear(ops.features(self.patches.inputs), self.patches), self.first_norm)
        for branch in self.branches:
            x = branch.forward(ops, x)
            ops.pause()
        return ops.norm(x, self.last_norm)


@dataclass(frozen=True)
class Projector:
    merger: Matrix
    mlp: Mlp

    def forward(self, ops: Ops) -> Value:
        merged = ops.linear(ops.features(self.merger.inputs), self.merger)
        return self.mlp.forward(ops, merged, None)


def sides(config: Config) -> tuple[int, int]:
    """A patch's in pixels, and a token's in patches."""
    patch_side = _vision(config).size("patch_size", most=256)
    return patch_side, config.size("spatial_merge_size", 2, most=16)


def mistral3_with_towers(text_half: Callable[[Config], Decoder], config: Config) -> Decoder:
    text = text_half(config)
    return replace(text, towers=functools.partial(_towers, config, text))


def _vision(config: Config) -> Config:
    return config.part("vision_config").with_defaults(**_VISION_DEFAULTS)


def _towers(config: Config, text: Decoder) -> dict[MediaKind, Tower]:
    vision, (patch_side, token_side) = _vision(config), sides(config)
    vision.require("num_channels", 3)
    config.require("vision_feature_layer", -1)
    hidden, width = vision.size("hidden_size"), text.embedding.inputs
    assert isinstance(text.norm, Norm)
    layers = range(vision.size("num_hidden_layers", most=1024))
    pixtral = Pixtral(
        Matrix(f"{_TOWER}.patch_conv", hidden, 3 * patch_side**2),
        Norm(f"{_TOWER}.ln_pre", hidden, _EPSILON),
        [one for i in layers for one in _layer(vision, f"{_TOWER}.transformer.layers.{i}")],
        Norm(f"{_PROJECTOR}.norm", hidden, text.norm.epsilon),
    )
    bias = bool(config.get("multimodal_projector_bias"))
    mlp = Mlp(
        (Matrix(f"{_PROJECTOR}.linear_1", width, hidden, bias),),
        config.choice("projector_hidden_act", "gelu", ACTIVATIONS),
        Matrix(f"{_PROJECTOR}.linear_2", width, width, bias),
    )
    merger = Matrix(f"{_PROJECTOR}.patch_merger.merging_layer", hidden, hidden * token_side**2)
    stages = {
        "pixtral": TowerStage(pixtral, token_side**2),
        "projector": TowerStage(Projector(merger, mlp), 1),
    }

    def encode(inputs: Floats, run: RunStage, tables: Tables) -> Encoding:
        """Of a whole image. A token merges a square of patches."""
        rows, columns = (pixels // patch_side for pixels in inputs.shape[:2])
        features = patches(inputs, patch_side, channels_first=True)
        states = yield from run("pixtral", features, coordinates(rows, columns))
        squares = patches(states.reshape(rows, columns, -1), token_side, channels_first=True)
        return (yield from run("projector", squares))

    return {"image": Tower(stages, width, encode)}


def _layer(vision: Config, name: str) -> tuple[Branch, Branch]:
    hidden, inner = vision.size("hidden_size"), vision.size("intermediate_size")
    heads = vision.size("num_attention_heads")
    if hidden % (4 * heads):
        raise unsupported(f"{heads} heads in a hidden_size of {hidden}")
    *qkv, output = (Matrix(f"{name}.attention.{x}_proj", hidden, hidden) for x in "qkvo")
    op = Attention(heads, heads, hidden // heads, _rotary(vision, hidden // heads), causal=False)
    gate, up = (Matrix(f"{name}.feed_forward.{x}_proj", inner, hidden) for x in ("gate", "up"))
    down = Matrix(f"{name}.feed_forward.down_proj", hidden, inner)
    mlp = Mlp((gate, up), vision.choice("hidden_act", "gelu", GATES), down)
    first, second = (Norm(f"{name}.{x}_norm", hidden, _EPSILON) for x in ("attention", "ffn"))
    return Branch(first, SelfAttention(tuple(qkv), op, output)), Branch(second, mlp)


def _rotary(vision: Config, dim: int) -> Rotary:
    """A patch's row takes every other frequency, and its column takes the rest."""
    theta = vision.part("rope_parameters").number("rope_theta", vision.get("rope_theta", 10_000.0))
    frequencies = tuple(numerics.power(theta, -i / dim) for i in range(0, dim, 2))
    return Rotary(frequencies[::2] + frequencies[1::2], axes=(1,) * (dim // 4) + (2,) * (dim // 4))
