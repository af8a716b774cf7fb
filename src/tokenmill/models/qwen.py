"""Qwen2, with biases on Q, K and V, and Qwen3, with norms on Q and K. Each may have experts."""

from tokenmill.backends.layers import Experts, Matrix
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, Mlp, MoE, SelfAttention
from tokenmill.models.parts import EXPERT_SIZE, Parts

_VL_DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 500_000.0}


def qwen2(config: Config) -> Decoder:
    parts, first = _parts(config), config.size("max_window_layers", 28, least=0)
    return parts.decoder(lambda layer: _biased(parts, layer, layer >= first), parts.mlp)


def qwen2_moe(config: Config) -> Decoder:
    parts, end = _parts(config), config.size("max_window_layers", 28, least=0)
    return parts.decoder(
        lambda layer: _biased(parts, layer, layer < end and layer % 2 == 0),
        lambda layer: mixture(parts, layer, shared=True),
    )


def qwen3(config: Config) -> Decoder:
    parts = _parts(config.with_defaults(head_dim=128))
    first = config.size("max_window_layers", 28, least=0)
    return parts.decoder(lambda layer: _normed(parts, layer, layer >= first), parts.mlp)


def qwen3_moe(config: Config) -> Decoder:
    parts = _parts(config)
    return parts.decoder(lambda i: _normed(parts, i, True), lambda i: mixture(parts, i))


def qwen3_vl(config: Config) -> Decoder:
    return qwen3(config.with_defaults(**_VL_DEFAULTS))


def qwen3_vl_moe(config: Config) -> Decoder:
    config = config.with_values(norm_topk_prob=True)  # It has no such switch.
    return qwen3_moe(config.with_defaults(**_VL_DEFAULTS))


def mixture(parts: Parts, layer: int, shared: bool = False) -> MoE | Mlp:
    config, name = parts.config, parts.name(layer, "mlp")
    step = config.size("decoder_sparse_step", 1)
    if layer in config.items("mlp_only_layers") or (layer + 1) % step:
        return parts.mlp(layer)
    is_normed = config.get("norm_topk_prob")
    routed = parts.routed(name, "gate", "chosen" if is_normed else "all", size=EXPERT_SIZE)
    if not shared:
        return MoE([routed])
    expert = parts.expert(f"{name}.shared_expert", size="shared_expert_intermediate_size")
    router = Matrix(f"{name}.shared_expert_gate", 1, parts.hidden)
    return MoE([routed, (router, Experts((expert,), 1, "sigmoid", parts.gate))])


def _parts(config: Config) -> Parts:
    config = config.with_defaults(max_position_embeddings=32_768, sliding_window=4096)
    slides = config.get("use_sliding_window")
    return Parts(config if slides else config.with_values(sliding_window=None))


def _biased(parts: Parts, layer: int, slides: bool) -> SelfAttention:
    bias = bool(parts.config.get("qkv_bias", True))
    return parts.attention(layer, bias=bias, output_bias=False, window=parts.window(layer, slides))


def _normed(parts: Parts, layer: int, slides: bool) -> SelfAttention:
    return parts.attention(layer, qk_norm=True, window=parts.window(layer, slides))
