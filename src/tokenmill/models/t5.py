"""T5 and flan-t5: RMS norms, unscaled scores, and a bias by distance in place of positions."""

import math
from dataclasses import dataclass

from tokenmill.backends.layers import Attention, Matrix, Norm, RelativeBias
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, Layer, Mlp, SelfAttention
from tokenmill.models.encoder_decoder import (
    CrossAttention,
    EncoderDecoder,
    Normalise,
    SourceEncoder,
    readers,
)

_CONTEXT = 4096  # Of the source, and of the output. The architecture has no limit of its own.


@dataclass(frozen=True)
class ReluMlp:
    up: Matrix
    down: Matrix

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        return ops.linear(ops.linear(x, self.up).at_least(0), self.down, residual=residual)


def distance_buckets(count: int, reach: int, causal: bool) -> tuple[int, ...]:
    """Those of a `RelativeBias`. Near distances have one each, and the rest a logarithmic scale."""
    one_way = count if causal else count // 2
    exact, wide = one_way // 2, one_way - one_way // 2

    def bucket(distance: int) -> int:
        # Bucket exact + k starts at exact * (reach / exact) ** (k / wide).
        own = distance**wide  # Same bits: integers.
        starts = (reach**k * exact ** (wide - k) for k in range(1, wide))  # Same bits: integers.
        return min(distance, exact) + sum(own >= start for start in starts)

    behind = [bucket(distance) for distance in range(1, reach + 1)]
    return *reversed(behind), 0, *(0 if causal else one_way + one for one in behind)


def t5(config: Config) -> EncoderDecoder:
    hidden, inner = config.size("d_model"), config.size("d_ff")
    heads, head_dim = config.size("num_heads"), config.size("d_kv", 64)
    is_gated = config.choice("feed_forward_proj", "relu", {"relu": False, "gated-gelu": True})
    buckets = config.size("relative_attention_num_buckets", 32, least=4, most=256)
    reach = config.size("relative_attention_max_distance", 128, least=buckets, most=_CONTEXT)

    def norm(name: str) -> Norm:
        return Norm(name, hidden, config.number("layer_norm_epsilon", 1e-6))

    def attention(name: str, op: Attention) -> SelfAttention:
        inputs = tuple(Matrix(f"{name}.{part}", heads * head_dim, hidden) for part in "qkv")
        return SelfAttention(inputs, op, Matrix(f"{name}.o", hidden, heads * head_dim))

    def mlp(name: str) -> Layer:
        down = Matrix(f"{name}.wo", hidden, inner)
        if not is_gated:
            return ReluMlp(Matrix(f"{name}.wi", inner, hidden), down)
        return Mlp(tuple(Matrix(f"{name}.wi_{i}", inner, hidden) for i in (0, 1)), "geglu", down)

    def layers(side: str, count: int) -> list[tuple[Norm, Layer]]:
        causal, found = side == "decoder", list[tuple[Norm, Layer]]()
        shared = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        bias = RelativeBias(shared, buckets, distance_buckets(buckets, reach, causal))
        op = Attention(heads, heads, head_dim, None, causal=causal, scale=1.0, bias=bias)
        for name in (f"{side}.block.{index}.layer" for index in range(count)):
            own: list[Layer] = [attention(f"{name}.0.SelfAttention", op)]
            if causal:
                cross = attention(f"{name}.1.EncDecAttention", op)
                own.append(CrossAttention.like(cross, _CONTEXT))
            own.append(mlp(f"{name}.{len(own)}.DenseReluDense"))
            found += ((norm(f"{name}.{at}.layer_norm"), layer) for at, layer in enumerate(own))
        return found

    depth = config.size("num_layers", most=1024)
    encoder = [Branch(*one) for one in layers("encoder", depth)]
    decoder = layers("decoder", config.size("num_decoder_layers", depth, most=1024))
    table, last = Matrix("shared", config.size("vocab_size"), hidden), "final_layer_norm"
    # The first T5s tie the head and scale its input. Later ones do neither.
    is_tied = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    return EncoderDecoder(
        table,
        [Branch(*one) for one in decoder],
        norm(f"decoder.{last}"),
        table if is_tied else Matrix("lm_head", table.outputs, hidden),
        _CONTEXT,
        logit_scale=1 / math.sqrt(hidden) if is_tied else 1.0,
        encoder=SourceEncoder(
            table, [*encoder, Normalise(norm(f"encoder.{last}"))], readers(decoder)
        ),
    )
