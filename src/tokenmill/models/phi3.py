"""Phi-3 and Phi-4-mini: Llama with its side-by-side matrices stored as one."""

from dataclasses import replace
from typing import TypeVar

from tokenmill.backends.layers import Matrix
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, Mlp, SelfAttention
from tokenmill.models.parts import PARTIAL, Parts
from tokenmill.models.rope import ORIGINAL, rope_settings, rope_type

Body = TypeVar("Body", SelfAttention, Mlp)


def phi3(config: Config) -> Decoder:
    rope = rope_settings(config)
    config = config.with_defaults(
        max_position_embeddings=4096, rms_norm_eps=1e-5, **{ORIGINAL: rope.get(ORIGINAL, 4096)}
    )
    if rope_type(rope) in ("su", "yarn"):  # LongRoPE's earlier names.
        config = config.with_values(rope_scaling=rope.values | {"rope_type": "longrope"})
    parts = Parts(config, honours=[PARTIAL])

    def joined(body: Body, layer: int, part: str) -> Body:
        outputs = sum(matrix.outputs for matrix in body.inputs)
        return replace(body, inputs=(Matrix(parts.name(layer, part), outputs, parts.hidden),))

    def attention(layer: int) -> SelfAttention:
        plain = parts.attention(layer, bias=False, window=parts.window(layer))
        return joined(plain, layer, "self_attn.qkv_proj")

    return parts.decoder(attention, lambda i: joined(parts.mlp(i), i, "mlp.gate_up_proj"))
