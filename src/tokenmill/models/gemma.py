"""Gemma 2 and Gemma 3: local and global layers, soft caps, and a norm on each side of a branch."""

import math
from dataclasses import replace

from tokenmill import numerics
from tokenmill.backends.layers import Rotary
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, Decoder
from tokenmill.models.parts import FULL, SLIDING, Parts
from tokenmill.models.rope import read_rope

# A multimodal checkpoint's config leaves out what has its default.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma2(config: Config) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=8192, attn_logit_softcapping=50, final_logit_softcapping=30
    )
    parts = _parts(config)
    return _gemma(parts, parts.rotary, period=2, is_gemma3=False)


def gemma3(config: Config) -> Decoder:
    config = config.with_defaults(
        vocab_size=262_208, max_position_embeddings=131_072, rope_theta=1e6
    )
    config.require("attn_logit_softcapping", None)
    ropes = config.part("rope_parameters")
    full = ropes.part(FULL) if ropes.get(FULL) else ropes
    scaled = full.values | config.part("rope_scaling").values  # It is for the global layers alone.
    parts = _parts(config.with_values(rope_parameters=scaled, rope_scaling=None))
    local = {
        "rope_theta": config.get("rope_local_base_freq"),
        "rope_parameters": ropes.get(SLIDING),
    }
    rotary, _ = read_rope(Config(local), parts.head_dim)
    return _gemma(parts, rotary, config.size("sliding_window_pattern", 6), is_gemma3=True)


def _parts(config: Config) -> Parts:
    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    config = config.with_defaults(**_DEFAULTS).with_values(hidden_act=activation)
    caps = "attn_logit_softcapping", "final_logit_softcapping"
    return Parts(config, norm_offset=1, honours=caps)


def _gemma(parts: Parts, local_rotary: Rotary, period: int, is_gemma3: bool) -> Decoder:
    config, branches = parts.config, list[Branch]()
    for layer in parts.layers:
        local = parts.is_of_kind(layer, SLIDING, (layer + 1) % period > 0)
        window = parts.window(layer, local)
        mixer = parts.attention(layer, qk_norm=is_gemma3, window=window).changed(
            rotary=local_rotary if local else parts.rotary,
            scale=numerics.power(config.number("query_pre_attn_scalar"), -0.5),
            cap=config.optional("attn_logit_softcapping"),
            both_ways=is_gemma3,
        )
        first, second, third, fourth = (
            parts.norm_in(layer, f"{name}_layernorm")
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        branches += Branch(first, mixer, second), Branch(third, parts.mlp(layer), fourth)
    cap = config.optional("final_logit_softcapping")
    return replace(parts.around(branches), embedding_scale=math.sqrt(parts.hidden), logit_cap=cap)
