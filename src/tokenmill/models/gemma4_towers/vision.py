"""Gemma 4's encoder of images and frames, which keeps their shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill import numerics
from tokenmill.backends.layers import Attention, Matrix, Norm, Rotary
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, parameter
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Branch
from tokenmill.models.gemma4_towers.layers import EPSILON, Embedder, Linear, sides
from tokenmill.models.patches import averaged, coordinates, patches, positions
from tokenmill.models.rows import normed
from tokenmill.models.tower import Encoding, Floats, RunStage, Tables, Tower, TowerStage

_TOWER = "model.vision_tower"
_POSITIONS = f"{_TOWER}.patch_embedder.position_embedding_table"
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "rms_norm_eps": EPSILON,
    "position_embedding_size": 10_240,
}


@dataclass(frozen=True)
class AxialAttention:
    """A head's first half turns by a patch's column, and its second half by the row."""

    inputs: Sequence[Linear]
    query_norm: Norm
    key_norm: Norm
    op: Attention
    output: Linear

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        query, key, value = (linear(ops, x) for linear in self.inputs)
        query, key = self._paired(query, self.query_norm), self._paired(key, self.key_norm)
        value = value.normalised(self.op.head_dim, self.key_norm.epsilon)
        return self.output(ops, ops.attention(self.op, query, key, value))

    def _paired(self, x: Value, norm: Norm) -> Value:
        """The middle quarters change places, since a `Rotary` pairs columns half a head apart."""
        quarter = norm.size // 4
        order = [index * quarter + i for index in (0, 2, 1, 3) for i in range(quarter)]
        return normed(x, norm).of_heads(x.width // norm.size, order)


@dataclass(frozen=True)
class GatedMlp:
    gate: Linear
    up: Linear
    down: Linear

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        gate = self.gate(ops, x)  # It is clipped before its GELU, so the matmul cannot apply that.
        gelu = gate * ((gate * gate * 0.044715 + 1) * gate * math.sqrt(8 / math.pi)).sigmoid()
        return self.down(ops, gelu * self.up(ops, x))


@dataclass(frozen=True)
class VisionEncoder:
    """From patches, with their position embeddings beside them, to their states."""

    patches: Matrix
    branches: Sequence[Branch]

    def forward(self, ops: Ops) -> Value:
        widths = self.patches.inputs, self.patches.outputs
        pixels, positions = ops.features(sum(widths)).split(*widths)
        x = ops.linear(pixels * 2 - 1, self.patches, residual=positions)
        for branch in self.branches:
            x = branch.forward(ops, x)
            ops.pause()
        return x


@dataclass(frozen=True)
class Projector:
    standardises: bool
    embedder: Embedder

    def forward(self, ops: Ops) -> Value:
        hidden = self.embedder.projection.inputs
        x = ops.features(hidden) * math.sqrt(hidden)
        if self.standardises:
            bias, scale = (parameter(f"{_TOWER}.std_{name}", hidden) for name in ("bias", "scale"))
            x = (x - bias) * scale
        return self.embedder(ops, x)


def vision_tower(config: Config, width: int) -> Tower:
    config = config.with_defaults(**_DEFAULTS)
    config.require("hidden_activation", "gelu_pytorch_tanh")
    hidden, (patch_side, token_side) = config.size("hidden_size"), sides(config)
    layers = range(config.size("num_hidden_layers", most=1024))
    encoder = VisionEncoder(
        Matrix(f"{_TOWER}.patch_embedder.input_proj", hidden, 3 * patch_side**2),
        [one for i in layers for one in _layer(config, f"{_TOWER}.encoder.layers.{i}")],
    )
    embedder = Embedder.of(config, "vision", width, hidden)
    stages = {
        "encoder": TowerStage(encoder, token_side**2),
        "projector": TowerStage(Projector(bool(config.get("standardize")), embedder), 1),
    }

    def encode(inputs: Floats, run: RunStage, tables: Tables) -> Encoding:
        """Of a whole image or frame. A token is the mean of a square of patches."""
        rows, columns = (pixels // patch_side for pixels in inputs.shape[:2])
        by_column, by_row = tables[_POSITIONS].reshape(2, -1, hidden)
        pixels = patches(inputs, patch_side, channels_first=False)
        features = np.hstack([pixels, positions(by_row[:rows], by_column[:columns])])
        states = yield from run("encoder", features, coordinates(rows, columns))
        means = averaged(states.reshape(rows, columns, -1), token_side)
        return (yield from run("projector", means))

    tables = {_POSITIONS: (2, config.size("position_embedding_size") * hidden)}
    return Tower(stages, width, encode, tables)


def _layer(config: Config, name: str) -> tuple[Branch, Branch]:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads, kv_heads = config.size("num_attention_heads"), config.size("num_key_value_heads")
    if (dim := config.size("head_dim")) % 4 or heads % kv_heads:
        raise unsupported(f"{heads} heads of {dim} for images, with {kv_heads} KV heads")

    def linear(part: str, outputs: int, inputs: int = hidden) -> Linear:
        return Linear(f"{name}.{part}_proj", outputs, inputs, config.get("use_clipped_linears"))

    def norm(part: str, size: int = hidden) -> Norm:
        return Norm(f"{name}.{part}", size, config.number("rms_norm_eps"))

    theta = config.part("rope_parameters").number("rope_theta", 100.0)
    frequencies = tuple(numerics.power(theta, -i / dim) for i in range(0, dim, 4))
    rotary = Rotary(frequencies * 2, axes=(2,) * len(frequencies) + (1,) * len(frequencies))
    op = Attention(heads, kv_heads, dim, rotary, causal=False, scale=1.0)
    attention = AxialAttention(
        [linear(f"self_attn.{x}", width) for x, width in zip("qkv", op.widths, strict=True)],
        norm("self_attn.q_norm", dim),
        norm("self_attn.k_norm", dim),
        op,
        linear("self_attn.o", hidden, heads * dim),
    )
    mlp = GatedMlp(
        linear("mlp.gate", inner), linear("mlp.up", inner), linear("mlp.down", hidden, inner)
    )
    return (
        Branch(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
        Branch(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
    )
