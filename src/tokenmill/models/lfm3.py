"""LFM3: LFM2's convolutions, local and global attention with a gate, and norms after branches."""

from dataclasses import dataclass, replace

from tokenmill.backends.layers import Matrix
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, Decoder, Layer, SelfAttention
from tokenmill.models.lfm2 import lfm_config, mlp, short_convolution
from tokenmill.models.parts import FULL, SLIDING, Parts

_CONVOLUTION = "conv"
_ROPES = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class HeadGatedAttention:
    """One sigmoid scales each head's result."""

    plain: SelfAttention
    gates: Matrix

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        op = self.plain.op
        x = ops.linear(x, *self.plain.inputs, self.gates)
        query, key, value, gates = x.split(*op.widths, op.heads)
        x = ops.attention(op, query, key, value, gates.spread(op.head_dim))
        return ops.linear(x, self.plain.output, residual=residual)


def lfm3(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=4, head_dim=128, conv_L_cache=7, sliding_window=256
    )
    config, branches = lfm_config(config), list[Branch]()
    of_kind = {kind: _parts(config, kind) for kind in _ROPES}
    parts, is_sandwich = of_kind[FULL], config.get("use_sandwich_norm", True)
    for layer in parts.layers:
        kind = {0: SLIDING, 2: FULL}.get(layer % 4, _CONVOLUTION) if layer else _CONVOLUTION
        kind = parts.kind(layer, "layer_types", {one: one for one in (*_ROPES, _CONVOLUTION)}, kind)
        if kind == _CONVOLUTION:
            mixer: Layer = short_convolution(parts, layer)
        else:
            mixer = _attention(of_kind[kind], layer, slides=kind == SLIDING)
        for name, body in ("operator", mixer), ("ffn", mlp(parts, layer)):
            after = parts.norm_in(layer, f"post_{name}_norm") if is_sandwich else None
            branches.append(Branch(parts.norm_in(layer, f"{name}_norm"), body, after))
    return replace(parts.around(branches), norm=parts.norm("model.embedding_norm"))


def _parts(config: Config, kind: str) -> Parts:
    """With the rotary of that kind of layer.

    The first released configs call a proportional one `default`. llama.cpp reads them so too.
    """
    rope = config.part("rope_parameters").with_defaults(**_ROPES).part(kind)
    if rope.get("rope_type", "default") == "default":
        rope = rope.with_values(rope_type="proportional")
    return Parts(config.with_values(rope_parameters=rope.values))


def _attention(parts: Parts, layer: int, slides: bool) -> Layer:
    window = parts.window(layer) if slides else None
    plain = parts.attention(layer, qk_norm=True, window=window)
    if not parts.config.get("use_attention_gate", True):
        return plain
    gates = Matrix(parts.name(layer, "self_attn.g_proj"), parts.heads, parts.hidden)
    return HeadGatedAttention(plain, gates)
