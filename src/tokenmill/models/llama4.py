"""Llama 4: attention within chunks, global layers with no rotary, and one expert for each token."""

from dataclasses import dataclass, replace

from tokenmill.backends.layers import Experts, Matrix
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, Layer, Mlp, SelfAttention
from tokenmill.models.parts import Parts
from tokenmill.models.rows import QueryScale, paired


@dataclass(frozen=True)
class Llama4Attention:
    plain: SelfAttention
    epsilon: float | None  # Of norms of the queries and keys, which have no weights.
    query_scale: QueryScale | None

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        op = self.plain.op
        query, key, value = ops.linear(x, *self.plain.inputs).split(*op.widths)
        if op.rotary:
            query, key = paired(query, op.head_dim), paired(key, op.head_dim)
        if self.epsilon:
            query, key = (one.normalised(op.head_dim, self.epsilon) for one in (query, key))
        if self.query_scale:
            query = self.query_scale(ops, query)
        x = ops.attention(op, query, key, value)
        return ops.linear(x, self.plain.output, residual=residual)


@dataclass(frozen=True)
class InputScaledMoE:
    """The sigmoid of the best score scales that expert's input, and not its result."""

    router: Matrix
    experts: Experts
    shared: Mlp

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        scores = ops.linear(x, self.router)
        weight = scores.largest(scores.width).sigmoid().take([0])
        residual = self.shared.forward(ops, x, residual)
        return ops.experts(x * weight, scores, self.experts, residual=residual)


def llama4(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_theta=500_000,
        attention_chunk_size=8192,
        num_experts_per_tok=1,
    )
    config.require("num_experts_per_tok", 1)
    parts = Parts(config, honours=["attention_chunk_size"])
    return parts.decoder(lambda i: _attention(parts, i), lambda i: _feed_forward(parts, i))


def _attention(parts: Parts, layer: int) -> Llama4Attention:
    config = parts.config
    rotates = (layer + 1) % config.size("no_rope_layer_interval", 4) > 0
    # Despite the name, 1 marks a layer that rotates.
    rotates = parts.kind(layer, "no_rope_layers", {1: True, 0: False}, rotates)
    plain = parts.attention(layer, rotates=rotates)
    chunk = config.size("attention_chunk_size", parts.context)
    if parts.is_of_kind(layer, "chunked_attention", rotates) and chunk < parts.context:
        plain = plain.changed(window=chunk, chunked=True)
    if rotates and config.get("use_qk_norm", True):
        # Its norms follow the rotation. That changes no length, but they undo the rotary's scale.
        plain = plain.changed(rotary=replace(parts.rotary, scale=1.0))
        return Llama4Attention(plain, config.number("rms_norm_eps"), None)
    if rotates or not config.get("attn_temperature_tuning", True):
        return Llama4Attention(plain, None, None)
    growth, period = config.number("attn_scale", 0.1), config.size("floor_scale", 8192)
    return Llama4Attention(plain, None, QueryScale(growth, period, first=1))


def _feed_forward(parts: Parts, layer: int) -> Layer:
    config, name = parts.config, parts.name(layer, "feed_forward")
    step = config.size("interleave_moe_layer_step", 1)
    is_listed = config.get("moe_layers") is not None
    if not (layer in config.items("moe_layers") if is_listed else (layer + 1) % step == 0):
        return parts.named_mlp(name, size="intermediate_size_mlp")
    return InputScaledMoE(*parts.routed(name, "router"), parts.named_mlp(f"{name}.shared_expert"))
