"""Muse Glimmer: local layers that rotate, global ones that do not, and gates on attention."""

import math
from dataclasses import dataclass, replace

from tokenmill.backends.layers import Matrix
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, Decoder, SelfAttention, Sublayer
from tokenmill.models.parts import Parts


@dataclass(frozen=True)
class Normalising:
    """A `Sublayer` that is an RMS norm with no weights."""

    epsilon: float

    def forward(self, ops: Ops, stream: Value) -> Value:
        return ops.computed(stream.normalised(stream.width, self.epsilon))


@dataclass(frozen=True)
class GatedAttention:
    """Its queries and keys have norms with no weights."""

    plain: SelfAttention
    gates: Matrix
    epsilon: float

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        op = self.plain.op
        x = ops.linear(x, *self.plain.inputs, self.gates)
        query, key, value, gates = x.split(*op.widths, self.gates.outputs)
        query, key = (one.normalised(op.head_dim, self.epsilon) for one in (query, key))
        x = ops.attention(op, query, key, value, gates)
        return ops.linear(x, self.plain.output, residual=residual)


def muse_glimmer(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=2,
        head_dim=128,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        sliding_window=2048,
    )
    config = config.with_values(hidden_act=config.get("hidden_activation"))
    parts = Parts(config, norm_offset=1, honours=["final_logit_softcapping"])
    sublayers: list[Sublayer] = [Normalising(config.number("rms_norm_eps"))]
    for layer in parts.layers:
        for before, body, after in (
            ("input", _attention(parts, layer), "post_attention"),
            ("pre_feedforward", parts.mlp(layer), "post_feedforward"),
        ):
            first, last = (parts.norm_in(layer, f"{x}_layernorm") for x in (before, after))
            last = replace(last, epsilon=config.number("post_norm_eps", 1e-8))
            sublayers.append(Branch(first, body, last))
    return replace(
        parts.around(sublayers),
        norm=replace(parts.norm("model.norm"), offset=0.0),
        logit_scale=config.number("output_multiplier", 1 / math.sqrt(26)),
        logit_cap=config.number("final_logit_softcapping", 20),
    )


def _attention(parts: Parts, layer: int) -> GatedAttention:
    config, is_local = parts.config, (len(parts.layers) - 1 - layer) % 4 > 0
    theta = config.part("rope_parameters").number("rope_theta", config.get("rope_theta", 10_000))
    rotates = parts.kind(layer, "layer_rope_theta", {0: False, theta: True}, is_local)
    plain = parts.attention(layer, rotates=rotates, window=parts.window(layer, is_local))
    return GatedAttention(
        plain.changed(scale=config.number("qk_scale_factor", 3.87) / math.sqrt(parts.head_dim)),
        Matrix(parts.name(layer, "self_attn.gate_proj"), plain.op.widths[0], parts.hidden),
        config.number("rms_norm_eps"),
    )
