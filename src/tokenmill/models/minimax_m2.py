"""MiniMax M2: norms over all heads of Q and of K, and experts chosen by a biased sigmoid."""

from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder
from tokenmill.models.olmo2 import normed_attention
from tokenmill.models.parts import NUMBERED, PARTIAL, Parts
from tokenmill.models.routing import RoutedMoE, routed_moe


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
        return routed_moe(parts, name, "e_score_correction_bias", names=NUMBERED)

    return parts.decoder(lambda layer: normed_attention(parts, layer), mixture)
