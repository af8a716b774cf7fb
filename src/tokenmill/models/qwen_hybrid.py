"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every few layers."""

from dataclasses import replace

from tokenmill.backends.ops import DeltaNet, Matrix
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder, Mixer
from tokenmill.models.parts import PARTIAL, Parts
from tokenmill.models.qwen import mixture


def qwen3_next(config: Config) -> Decoder:
    parts = _parts(config)
    return parts.decoder(lambda i: _mixer(parts, i, True), lambda i: mixture(parts, i, shared=True))


def qwen3_5(config: Config) -> Decoder:
    parts = _parts(config)
    return parts.decoder(lambda layer: _mixer(parts, layer), parts.mlp)


def qwen3_5_moe(config: Config) -> Decoder:
    parts = _parts(Config(config.values | {"norm_topk_prob": True}))  # It has no such switch.
    return parts.decoder(lambda i: _mixer(parts, i), lambda i: mixture(parts, i, shared=True))


def _parts(config: Config) -> Parts:
    config = config.with_defaults(
        max_position_embeddings=32_768,
        head_dim=256,
        partial_rotary_factor=0.25,
        norm_topk_prob=True,
    )
    config.require("hidden_act", "silu")
    config.require("attn_output_gate", True)
    config.choice("output_gate_type", "silu", dict.fromkeys(("silu", "swish")))
    return Parts(config, norm_offset=1, honours=[PARTIAL])


def _mixer(parts: Parts, layer: int, grouped: bool = False) -> Mixer:
    config, name = parts.config, parts.name(layer, "linear_attn")
    between = (layer + 1) % config.size("full_attention_interval", 4) > 0
    if not parts.is_of_kind(layer, "linear_attention", between):
        bias = bool(config.get("attention_bias"))
        return parts.attention(layer, bias=bias, qk_norm=True, gated=True)

    keys, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    if heads % keys:
        raise unsupported(f"{heads} value heads on {keys} key heads")
    key_dim, dim = (config.size(f"linear_{x}_head_dim", 128, most=128) for x in ("key", "value"))
    taps = config.size("linear_conv_kernel_dim", 4, most=8)
    norm = replace(parts.norm(f"{name}.norm", dim), offset=0.0)
    net = DeltaNet(name, keys, heads, key_dim, dim, taps, norm, grouped)
    sizes = (
        {"qkvz": net.channels + heads * dim, "ba": 2 * heads}
        if grouped
        else {"qkv": net.channels, "z": heads * dim, "b": heads, "a": heads}
    )
    inputs = tuple(Matrix(f"{name}.in_proj_{x}", size, parts.hidden) for x, size in sizes.items())
    return Mixer(inputs, net, Matrix(f"{name}.out_proj", parts.hidden, heads * dim))
