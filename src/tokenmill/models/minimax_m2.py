"""MiniMax M2: norms over all heads of Q and of K, and experts chosen by a biased sigmoid."""

from tokenmill.backends.layers import Expert
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder
from tokenmill.models.olmo2 import normed_attention
from tokenmill.models.parts import PARTIAL, Parts
from tokenmill.models.routing import RoutedMoE, read_router


def minimax_m2(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8, head_dim=128, max_position_embeddings=196_608, rope_theta=5e6
    )
    config.require("qk_norm_type", "per_layer")
    config.require("sliding_window", None)
    if any(kind != 1 for kind in config.items("attn_type_list")):
        raise unsupported("linear attention in attn_type_list")
    dim = config.size("head_dim")
    config = config.with_defaults(**{PARTIAL: config.size("rotary_dim", dim) / dim})
    parts = Parts(config, honours=[PARTIAL])

    def mixture(layer: int) -> RoutedMoE:
        name = parts.name(layer, "block_sparse_moe")

        def expert(index: int) -> Expert:
            return parts.expert(f"{name}.experts.{index}", names=("w1", "w3", "w2"))

        matrix, experts = parts.routed(f"{name}.gate", expert, "given")
        router = read_router(parts, matrix, experts, f"{name}.e_score_correction_bias")
        return RoutedMoE(router, experts, None)

    return parts.decoder(lambda layer: normed_attention(parts, layer), mixture)
