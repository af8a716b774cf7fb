"""Llama, Mistral and Mixtral."""

from tokenmill.backends.layers import Expert
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, MoE
from tokenmill.models.parts import Parts


def llama(config: Config, prefix: str = "model") -> Decoder:
    """A `sliding_window` counts only in layers that `layer_types` names, as GGUF files have it."""
    parts, bias = Parts(config, prefix), bool(config.get("attention_bias"))
    return parts.decoder(
        lambda layer: parts.attention(layer, bias=bias, window=parts.window(layer, False)),
        lambda layer: parts.mlp(layer, bool(config.get("mlp_bias"))),
    )


def mistral(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    parts = Parts(config)
    return parts.decoder(lambda i: parts.attention(i, window=parts.window(i)), parts.mlp)


def mixtral(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, rope_theta=1e6, rms_norm_eps=1e-5
    )
    parts = Parts(config)

    def mixture(layer: int) -> MoE:
        name = parts.name(layer, "block_sparse_moe")

        def expert(index: int) -> Expert:
            return parts.expert(f"{name}.experts.{index}", names=("w1", "w3", "w2"))

        return MoE([parts.routed(f"{name}.gate", expert)])

    return parts.decoder(lambda i: parts.attention(i, window=parts.window(i)), mixture)
