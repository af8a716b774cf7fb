"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every few layers."""

from dataclasses import dataclass, replace

from tokenmill.backends.layers import Convolution, DeltaRule, Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Unary, Value
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder, Layer, SelfAttention
from tokenmill.models.parts import LINEAR, PARTIAL, Parts
from tokenmill.models.qwen import mixture
from tokenmill.models.rows import normed

_OUTPUT_GATES: dict[str, Unary] = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


@dataclass(frozen=True)
class GatedAttention:
    """Each query head is followed by a gate, whose sigmoid scales that head's result."""

    plain: SelfAttention

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        op, (queries, keys, values) = self.plain.op, self.plain.inputs
        x = ops.linear(x, replace(queries, outputs=2 * queries.outputs), keys, values)
        both, key, value = x.split(2 * queries.outputs, keys.outputs, values.outputs)
        halves = [queries.outputs] * 2
        query, gate = _ungrouped(both, op.heads, *halves).split(*halves)
        x = ops.attention(op, query, key, value, gate)
        return ops.linear(x, self.plain.output, residual=residual)


@dataclass(frozen=True)
class GatedDeltaNet:
    """A short convolution, the delta rule, and a gated norm of each head."""

    inputs: tuple[Matrix, ...]
    groups: int  # Qwen3-Next stores each matrix key head by key head, and not kind by kind.
    convolution: Convolution
    rule: DeltaRule
    norm: Norm
    gate: Unary
    output: Matrix

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        rule, norm, channels = self.rule, self.norm, self.convolution.channels
        heads, values = rule.value_heads, rule.widths[2]
        vectors, scalars = ops.linear(x, *self.inputs).split(channels + values, 2 * heads)
        x, gate = _ungrouped(vectors, self.groups, *rule.widths, values).split(channels, values)
        beta, decay = _ungrouped(scalars, self.groups, heads, heads).split(heads, heads)
        query, key, value = ops.convolution(self.convolution, x).split(*rule.widths)
        x = ops.recurrence(rule, query, key, value, decay, beta)
        x = normed(x, norm) * gate.apply(self.gate)
        return ops.linear(x, self.output, residual=residual)


def _ungrouped(x: Value, groups: int, *widths: int) -> Value:
    """Puts each part's columns together, where each of the groups had its share of every part."""
    columns, start = list[int](), 0
    for share in (width // groups for width in widths):
        for group in range(0, x.width, x.width // groups):
            columns += range(group + start, group + start + share)
        start += share
    return x.take(columns)


def qwen3_next(config: Config) -> Decoder:
    parts = hybrid_parts(config)
    return parts.decoder(lambda i: _mixer(parts, i, True), lambda i: mixture(parts, i, shared=True))


def qwen3_5(config: Config) -> Decoder:
    parts = hybrid_parts(config)
    return parts.decoder(lambda layer: _mixer(parts, layer), parts.mlp)


def qwen3_5_moe(config: Config) -> Decoder:
    parts = hybrid_parts(config.with_values(norm_topk_prob=True))  # It has no such switch.
    return parts.decoder(lambda i: _mixer(parts, i), lambda i: mixture(parts, i, shared=True))


def hybrid_parts(config: Config) -> Parts:
    config = config.with_defaults(
        max_position_embeddings=32_768,
        head_dim=256,
        partial_rotary_factor=0.25,
        norm_topk_prob=True,
    )
    config.require("hidden_act", "silu")
    config.require("attn_output_gate", True)
    return Parts(config, norm_offset=1, honours=[PARTIAL])


def _mixer(parts: Parts, layer: int, grouped: bool = False) -> Layer:
    between = (layer + 1) % parts.config.size("full_attention_interval", 4) > 0
    if parts.is_of_kind(layer, LINEAR, between):
        return delta_net(parts, layer, grouped)
    return GatedAttention(parts.attention(layer, qk_norm=True))


def delta_net(parts: Parts, layer: int, grouped: bool = False) -> GatedDeltaNet:
    config, name = parts.config, parts.name(layer, "linear_attn")
    keys, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    if heads % keys:
        raise unsupported(f"{heads} value heads on {keys} key heads")
    key_dim, dim = (config.size(f"linear_{x}_head_dim", 128, most=128) for x in ("key", "value"))
    taps = config.size("linear_conv_kernel_dim", 4, most=16)
    rule = DeltaRule(keys, heads, key_dim, dim, name=name)
    channels, values = sum(rule.widths), heads * dim
    if grouped:
        sizes = {"qkvz": channels + values, "ba": 2 * heads}
    else:
        sizes = {"qkv": channels, "z": values, "b": heads, "a": heads}
    return GatedDeltaNet(
        tuple(Matrix(f"{name}.in_proj_{x}", size, parts.hidden) for x, size in sizes.items()),
        keys if grouped else 1,
        Convolution(f"{name}.conv1d", channels, taps, silu=True),
        rule,
        replace(parts.norm(f"{name}.norm", dim), offset=0.0),
        config.choice("output_gate_type", "silu", _OUTPUT_GATES),
        Matrix(f"{name}.out_proj", parts.hidden, values),
    )
