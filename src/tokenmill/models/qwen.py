"""Qwen2, with biases on Q, K and V, and Qwen3, with norms on Q and K."""

from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, decoder


def qwen2(config: Config) -> Decoder:
    config = config.with_defaults(max_position_embeddings=32_768, sliding_window=4096)
    return decoder(config, qkv_bias=True, windowed=bool(config.get("use_sliding_window")))


def qwen3(config: Config) -> Decoder:
    config = config.with_defaults(max_position_embeddings=32_768, sliding_window=4096, head_dim=128)
    bias = bool(config.get("attention_bias"))
    return decoder(
        config,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        windowed=bool(config.get("use_sliding_window")),
    )
