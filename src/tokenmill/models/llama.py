"""Llama and Mistral."""

from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, decoder


def llama(config: Config, prefix: str = "model") -> Decoder:
    bias = bool(config.get("attention_bias"))
    return decoder(
        config,
        prefix=prefix,
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=bool(config.get("mlp_bias")),
        windowed=True,
    )


def mistral(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    return decoder(config, windowed=True)
