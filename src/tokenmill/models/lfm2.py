"""LFM2: gated short convolutions, with attention in a few layers. It may have experts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenmill.backends.layers import Convolution, Matrix
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, parameter
from tokenmill.host import ceil_div
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, Decoder, Layer
from tokenmill.models.parts import EXPERT_SIZE, NUMBERED, Parts
from tokenmill.models.routing import RoutedMoE, routed_moe


@dataclass(frozen=True)
class ShortConvolution:
    """A convolution with a gate on each side."""

    inputs: Matrix
    op: Convolution
    output: Matrix

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        before, after, x = ops.linear(x, self.inputs).split(*[self.op.channels] * 3)
        x = ops.convolution(self.op, before * x)
        if self.inputs.bias:
            x += parameter(f"{self.op.name}.bias", self.op.channels)
        return ops.linear(after * x, self.output, residual=residual)


def lfm2(config: Config) -> Decoder:
    parts = Parts(lfm_config(config).with_values(intermediate_size=_inner_size(config)))
    return _decoder(parts, lambda layer: mlp(parts, layer))


def lfm2_moe(config: Config) -> Decoder:
    parts, dense = Parts(lfm_config(config)), config.size("num_dense_layers", 2, least=0)
    return _decoder(parts, lambda i: mlp(parts, i) if i < dense else _mixture(parts, i))


def lfm_config(config: Config) -> Config:
    """With its defaults, and under the names that `Parts` reads."""
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=128_000, rope_theta=1e6
    )
    return config.with_values(
        hidden_act="silu",
        rms_norm_eps=config.get("norm_eps", 1e-5),
        tie_word_embeddings=config.get("tie_embedding", config.get("tie_word_embeddings", True)),
    )


def mlp(parts: Parts, layer: int) -> Layer:
    return parts.named_mlp(parts.name(layer, "feed_forward"), names=NUMBERED)


def short_convolution(parts: Parts, layer: int) -> ShortConvolution:
    name, hidden = parts.name(layer, "conv"), parts.hidden
    bias, taps = bool(parts.config.get("conv_bias")), parts.config.size("conv_L_cache", 3, most=16)
    return ShortConvolution(
        Matrix(f"{name}.in_proj", 3 * hidden, hidden, bias),
        Convolution(f"{name}.conv", hidden, taps),
        Matrix(f"{name}.out_proj", hidden, hidden, bias),
    )


def _decoder(parts: Parts, feed_forward: Callable[[int], Layer]) -> Decoder:
    branches = list[Branch]()
    for layer in parts.layers:
        branches += (
            Branch(parts.norm_in(layer, "operator_norm"), _mixer(parts, layer)),
            Branch(parts.norm_in(layer, "ffn_norm"), feed_forward(layer)),
        )
    return replace(parts.around(branches), norm=parts.norm("model.embedding_norm"))


def _mixture(parts: Parts, layer: int) -> RoutedMoE:
    name = parts.name(layer, "feed_forward")
    bias = "expert_bias" if parts.config.get("use_expert_bias", True) else None
    return routed_moe(parts, name, bias, epsilon=1e-6, size=EXPERT_SIZE, names=NUMBERED)


def _mixer(parts: Parts, layer: int) -> Layer:
    config = parts.config
    attends = config.get("full_attn_idxs") is None or layer in config.items("full_attn_idxs")
    if parts.is_of_kind(layer, "conv", not attends):
        return short_convolution(parts, layer)
    name = parts.name(layer, "self_attn")
    attention = parts.attention(layer, bias=False).changed(
        query_norm=parts.norm(f"{name}.q_layernorm", parts.head_dim),
        key_norm=parts.norm(f"{name}.k_layernorm", parts.head_dim),
    )
    return replace(attention, output=replace(attention.output, name=f"{name}.out_proj"))


def _inner_size(config: Config) -> int:
    """By default, two thirds of the config's size, since a gated MLP has three matrices."""
    config = config.with_defaults(block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1)
    size = config.size("block_ff_dim", config.get("intermediate_size", 12_288))
    if not config.get("block_auto_adjust_ff_dim"):
        return size
    size = 2 * size // 3
    if multiplier := config.optional("block_ffn_dim_multiplier"):
        unit = config.size("block_multiple_of", 256)
        size = ceil_div(int(multiplier * size), unit) * unit
    return size
