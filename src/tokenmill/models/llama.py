"""Llama, Mistral and Mixtral."""

from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, MoE, SelfAttention
from tokenmill.models.parts import NUMBERED, Parts


def llama(config: Config, prefix: str = "model") -> Decoder:
    """A `sliding_window` counts only in layers that `layer_types` names, as GGUF files have it."""
    parts = Parts(config, prefix)
    return parts.decoder(
        lambda layer: parts.attention(layer, window=parts.window(layer, False)),
        lambda layer: parts.mlp(layer, bool(config.get("mlp_bias"))),
    )


def mistral(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    parts = Parts(config)
    return parts.decoder(lambda layer: _mistral_attention(parts, layer), parts.mlp)


def mixtral(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, rope_theta=1e6, rms_norm_eps=1e-5
    )
    parts = Parts(config)
    return parts.decoder(
        lambda layer: _mistral_attention(parts, layer),
        lambda layer: MoE([parts.routed(parts.name(layer, "block_sparse_moe"), names=NUMBERED)]),
    )


def _mistral_attention(parts: Parts, layer: int) -> SelfAttention:
    return parts.attention(layer, bias=False, window=parts.window(layer))
