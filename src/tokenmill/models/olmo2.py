"""OLMo 2: a norm after each branch and none before, and norms over all heads of Q and of K."""

from dataclasses import dataclass

from tokenmill.backends.layers import Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, Decoder, SelfAttention
from tokenmill.models.parts import Parts
from tokenmill.models.rows import normed


@dataclass(frozen=True)
class NormedAttention:
    plain: SelfAttention
    query_norm: Norm
    key_norm: Norm

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        op = self.plain.op
        query, key, value = ops.linear(x, *self.plain.inputs).split(*op.widths)
        x = ops.attention(op, normed(query, self.query_norm), normed(key, self.key_norm), value)
        return ops.linear(x, self.plain.output, residual=residual)


def olmo2(config: Config) -> Decoder:
    parts, branches = Parts(config.with_defaults(rms_norm_eps=1e-5)), list[Branch]()
    for layer in parts.layers:
        attention = normed_attention(parts, layer)
        for name, body in ("attention", attention), ("feedforward", parts.mlp(layer)):
            branches.append(Branch(None, body, parts.norm_in(layer, f"post_{name}_layernorm")))
    return parts.around(branches)


def normed_attention(parts: Parts, layer: int) -> NormedAttention:
    plain = parts.attention(layer)
    queries, keys, _ = plain.op.widths
    return NormedAttention(
        plain,
        parts.norm_in(layer, "self_attn.q_norm", queries),
        parts.norm_in(layer, "self_attn.k_norm", keys),
    )
