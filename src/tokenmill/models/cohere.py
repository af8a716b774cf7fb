"""Cohere's Command R and Aya: attention and the MLP side by side, and layer norms with no bias."""

from dataclasses import dataclass, replace

from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, parameter
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, Mlp, SelfAttention
from tokenmill.models.parts import Parts
from tokenmill.models.rows import paired


@dataclass(frozen=True)
class LayerNorm:
    """With two sizes in its `shape`, each head is normalised apart and has its own weights."""

    name: str
    shape: tuple[int, ...]
    epsilon: float

    def __call__(self, x: Value) -> Value:
        size, weight = self.shape[-1], parameter(f"{self.name}.weight", *self.shape)
        return (x - x.mean(size)).normalised(size, self.epsilon) * weight


@dataclass(frozen=True)
class ParallelBlock:
    norm: LayerNorm
    attention: SelfAttention
    head_norms: tuple[LayerNorm, LayerNorm] | None  # Of the queries and the keys.
    mlp: Mlp

    def forward(self, ops: Ops, stream: Value) -> Value:
        x, op = self.norm(stream), self.attention.op
        query, key, value = ops.linear(x, *self.attention.inputs).split(*op.widths)
        if self.head_norms:
            query, key = self.head_norms[0](query), self.head_norms[1](key)
        attended = ops.attention(op, paired(query, op.head_dim), paired(key, op.head_dim), value)
        stream = ops.linear(attended, self.attention.output, residual=stream)
        return self.mlp.forward(ops, x, stream)


def cohere(config: Config) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=8192, rope_theta=500_000, tie_word_embeddings=True
    )
    parts, epsilon = Parts(config), config.number("layer_norm_eps", 1e-5)

    def block(layer: int) -> ParallelBlock:
        def norm(name: str, *shape: int) -> LayerNorm:
            return LayerNorm(parts.name(layer, name), shape, epsilon)

        query_norm = norm("self_attn.q_norm", parts.heads, parts.head_dim)
        key_norm = norm("self_attn.k_norm", parts.kv_heads, parts.head_dim)
        return ParallelBlock(
            norm("input_layernorm", parts.hidden),
            parts.attention(layer),
            (query_norm, key_norm) if config.get("use_qk_norm") else None,
            parts.mlp(layer),
        )

    return replace(
        parts.around(list(map(block, parts.layers))),
        norm=LayerNorm("model.norm", (parts.hidden,), epsilon),
        logit_scale=config.number("logit_scale", 0.0625),
    )
