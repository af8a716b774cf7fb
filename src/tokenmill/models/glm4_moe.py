"""GLM 4.5 to 4.7: DeepSeek V3's experts, with plain attention that rotates half of each head."""

from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.parts import PARTIAL, Parts
from tokenmill.models.routing import mixture


def glm4_moe(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        partial_rotary_factor=0.5,
        first_k_dense_replace=1,
        rms_norm_eps=1e-5,
    )
    parts = Parts(config, honours=[PARTIAL])
    qk_norm = bool(config.get("use_qk_norm"))
    return parts.decoder(
        lambda layer: parts.attention(layer, output_bias=False, qk_norm=qk_norm),
        lambda layer: mixture(parts, layer),
    )


def glm4v_moe(config: Config) -> Decoder:
    return glm4_moe(config.with_defaults(attention_bias=True, max_position_embeddings=65_536))
