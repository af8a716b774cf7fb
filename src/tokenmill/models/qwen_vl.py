"""The vision of Qwen3-VL, Qwen3.5 and Qwen4: one tower for images and frames of any size."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from tokenmill import numerics
from tokenmill.backends.layers import Attention, Matrix, Norm, Rotary
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, join
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Branch, Decoder, Mlp, SelfAttention
from tokenmill.models.encoder_layers import ACTIVATIONS
from tokenmill.models.rope import rope_settings
from tokenmill.models.tower import Encoding, Floats, RunStage, Tables, Tower, TowerStage
from tokenmill.text.content_parts import MediaKind

_TOWER = "model.visual"
_POSITIONS = f"{_TOWER}.pos_embed.weight"
_VISION_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}


class PatchGeometry(NamedTuple):
    """The sizes of a patch and a token."""

    patch_side: int  # In pixels.
    token_side: int  # In patches.
    frames: int  # In a patch. An image fills them all.

    @classmethod
    def of(cls, config: Config) -> Self:
        names = "patch_size", "spatial_merge_size", "temporal_patch_size"
        return cls(*(_vision(config).size(name, most=64) for name in names))


@dataclass(frozen=True)
class VisionTransformer:
    """From patches, each beside its position's embedding, to the last states and the `taps`'."""

    patches: Matrix
    blocks: list[tuple[Branch, Branch]]
    taps: list[int]
    norm: Norm

    def forward(self, ops: Ops) -> Value:
        widths = self.patches.inputs, self.patches.outputs
        pixels, positions = ops.features(sum(widths)).split(*widths)
        x, tapped = ops.linear(pixels, self.patches, residual=positions), []
        for index, block in enumerate(self.blocks):
            for branch in block:
                x = branch.forward(ops, x)
                ops.pause()
            if index in self.taps:
                tapped.append(x)
        return functools.reduce(join, tapped, ops.norm(x, self.norm))


@dataclass(frozen=True)
class Merger:
    """From the states of a token's patches, side by side, to the decoder's width."""

    norm: Norm | None
    mlp: Mlp

    def forward(self, ops: Ops) -> Value:
        x = ops.features(self.mlp.output.inputs)
        return self.mlp.forward(ops, ops.norm(x, self.norm) if self.norm else x, None)


def _encode(
    geometry: PatchGeometry, mergers: list[str], inputs: Floats, run: RunStage, tables: Tables
) -> Encoding:
    """Of an image or a pair of frames, as [frames, height, width, RGB]."""
    patch, side, frames = geometry
    rows, columns = inputs.shape[1] // patch, inputs.shape[2] // patch
    inputs = np.broadcast_to(inputs, (frames, *inputs.shape[1:]))
    patches = inputs.reshape(frames, rows, patch, columns, patch, 3).transpose(1, 3, 5, 0, 2, 4)
    positions = _resampled(tables[_POSITIONS], rows, columns)

    # The patches of each token go together.
    grid = np.arange(rows * columns).reshape(rows // side, side, columns // side, side)
    at = np.divmod(grid.swapaxes(1, 2).ravel(), columns)
    features = np.hstack([patches[at].reshape(grid.size, -1), positions[at]])
    coordinates = [(0, row, column) for row, column in np.transpose(at).tolist()]
    states, merged = (yield from run("transformer", features, coordinates)), []
    for name, x in zip(mergers, np.hsplit(states, len(mergers)), strict=True):
        merged.append((yield from run(name, x.reshape(grid.size // side**2, -1))))
    return np.hstack(merged)


def _resampled(table: Floats, rows: int, columns: int) -> Floats:
    """A square's embeddings as [rows, columns, width], bilinearly, with its corners in place."""
    side = math.isqrt(len(table))
    grid = table[: side**2].reshape(side, side, -1)
    for count in rows, columns:
        places = np.arange(count) * (side - 1) / max(count - 1, 1)
        low = places.astype(np.intp)
        share = (places - low).astype(np.float32)[:, None, None]
        grid = (grid[low] * (1 - share) + grid[(low + 1).clip(max=side - 1)] * share).swapaxes(0, 1)
    return grid


@dataclass(frozen=True)
class DeepStack:
    """A decoder's `Sublayer` that adds the tower's results from one of its earlier blocks."""

    level: int
    levels: int

    def forward(self, ops: Ops, stream: Value) -> Value:
        each = ops.media(self.levels * stream.width).split(*[stream.width] * self.levels)
        return ops.computed(stream + each[self.level])


def qwen_with_towers(
    text_half: Callable[[Config], Decoder], config: Config, deep_stack: bool = False
) -> Decoder:
    """Only Qwen3-VL has a deep stack."""
    text = config.part("text_config")
    usual = [24, 20, 20] if deep_stack else [11, 11, 10]
    text = text.with_values(rotary_sections=rope_settings(text).get("mrope_section", usual))
    model = text_half(config.with_values(text_config=text.values))
    taps, sublayers = _taps(config) if deep_stack else {}, list(model.sublayers)
    for level in reversed(range(min(len(taps), len(sublayers) // 2))):  # Two to a layer.
        sublayers.insert(2 * (level + 1), DeepStack(level, len(taps)))
    towers = functools.partial(_towers, config, taps, model.embedding.inputs)
    return replace(model, sublayers=sublayers, towers=towers)


def _vision(config: Config) -> Config:
    return config.part("vision_config").with_defaults(**_VISION_DEFAULTS)


def _taps(config: Config) -> dict[int, int]:
    """The blocks that feed the deep stack, in order, each with its merger's number."""
    vision = _vision(config)
    listed, blocks = vision.items("deepstack_visual_indexes"), vision.size("depth", most=1024)
    return {block: listed.index(block) for block in range(blocks) if block in listed}


def _towers(config: Config, taps: dict[int, int], width: int) -> dict[MediaKind, Tower]:
    vision, geometry = _vision(config), PatchGeometry.of(config)
    vision.require("in_channels", 3)
    vision.require("out_hidden_size", width)
    hidden, (patch, side, frames) = vision.size("hidden_size"), geometry
    merged = hidden * side**2
    transformer = VisionTransformer(
        Matrix(f"{_TOWER}.patch_embed.proj", hidden, 3 * frames * patch**2, bias=True),
        [_block(vision, f"{_TOWER}.blocks.{i}") for i in range(vision.size("depth", most=1024))],
        list(taps),
        _norm(f"{_TOWER}.merger.norm", hidden),
    )
    stages = {"transformer": TowerStage(transformer, side**2)}
    mergers = ["merger", *(f"deepstack_merger_list.{number}" for number in taps.values())]
    for name in mergers:  # One for each of the transformer's results.
        up, down = _matrices(f"{_TOWER}.{name}", merged, merged, width)
        norm = None if name == "merger" else _norm(f"{_TOWER}.{name}.norm", merged)
        stages[name] = TowerStage(Merger(norm, Mlp((up,), "gelu", down)), 1)
    tables = {_POSITIONS: (vision.size("num_position_embeddings"), hidden)}
    encode = functools.partial(_encode, geometry, mergers)
    tower = Tower(stages, width * len(mergers), encode, tables)
    return {"image": tower, "video": tower}


def _block(vision: Config, name: str) -> tuple[Branch, Branch]:
    hidden, heads = vision.size("hidden_size"), vision.size("num_heads")
    if hidden % (4 * heads):
        raise unsupported(f"{heads} heads in a hidden_size of {hidden}")
    # Half of a head's pairs turn by the row, and half by the column.
    theta, count = rope_settings(vision).number("rope_theta", 10_000), hidden // heads // 4
    frequencies = tuple(numerics.power(theta, -index / count) for index in range(count))
    rotary = Rotary(frequencies * 2, axes=(1,) * count + (2,) * count)
    attention = SelfAttention(
        (Matrix(f"{name}.attn.qkv", 3 * hidden, hidden, bias=True),),
        Attention(heads, heads, hidden // heads, rotary, causal=False),
        Matrix(f"{name}.attn.proj", hidden, hidden, bias=True),
    )
    up, down = _matrices(f"{name}.mlp", hidden, vision.size("intermediate_size"), hidden)
    mlp = Mlp((up,), vision.choice("hidden_act", "gelu_pytorch_tanh", ACTIVATIONS), down)
    first, second = (_norm(f"{name}.norm{number}", hidden) for number in (1, 2))
    return Branch(first, attention), Branch(second, mlp)


def _matrices(name: str, inputs: int, inner: int, outputs: int) -> tuple[Matrix, Matrix]:
    up = Matrix(f"{name}.linear_fc1", inner, inputs, bias=True)
    return up, Matrix(f"{name}.linear_fc2", outputs, inner, bias=True)


def _norm(name: str, size: int) -> Norm:
    return Norm(name, size, 1e-6, centred=True)
