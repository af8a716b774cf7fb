"""Ministral 3 and Devstral 2: Mistral with queries that grow with the position."""

from dataclasses import dataclass

from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, Layer, SelfAttention
from tokenmill.models.parts import Parts
from tokenmill.models.rope import ORIGINAL, rope_settings
from tokenmill.models.rows import QueryScale

_BETA = "llama_4_scaling_beta"
_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, ORIGINAL: 16_384, _BETA: 0.1}
_ROPE |= {"mscale": 1, "mscale_all_dim": 1}


@dataclass(frozen=True)
class ScaledAttention:
    plain: SelfAttention
    query_scale: QueryScale

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        op = self.plain.op
        query, key, value = ops.linear(x, *self.plain.inputs).split(*op.widths)
        x = ops.attention(op, self.query_scale(ops, query), key, value)
        return ops.linear(x, self.plain.output, residual=residual)


def ministral3(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8, head_dim=128, max_position_embeddings=262_144, rms_norm_eps=1e-5
    )
    given = rope_settings(config)
    rope = Config(given.values or _ROPE)
    rest = {k: v for k, v in rope.values.items() if k not in (_BETA, "max_position_embeddings")}
    parts = Parts(config.with_values(rope_scaling=None, rope_parameters=rest))

    def attention(layer: int) -> Layer:
        plain = parts.attention(layer, bias=False, window=parts.window(layer))
        if not rope.get(_BETA):
            return plain
        return ScaledAttention(plain, QueryScale(rope.number(_BETA), rope.size(ORIGINAL)))

    return parts.decoder(attention, parts.mlp)
