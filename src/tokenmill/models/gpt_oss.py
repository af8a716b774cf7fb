"""gpt-oss: experts with biases, attention sinks, and a window in every other layer."""

from dataclasses import replace

from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, MoE, SelfAttention
from tokenmill.models.parts import Parts


def gpt_oss(config: Config) -> Decoder:
    config = config.with_defaults(
        head_dim=64, sliding_window=128, rope_theta=150_000, rms_norm_eps=1e-5, attention_bias=True
    )
    config.require("swiglu_limit", 7)
    config.require("swiglu_alpha", 1.702)
    parts = Parts(config)

    def attention(layer: int) -> SelfAttention:
        mixer = parts.attention(layer, window=parts.window(layer, layer % 2 == 0))
        return mixer.changed(sinks=parts.name(layer, "self_attn.sinks"))

    def mixture(layer: int) -> MoE:
        router, experts = parts.routed(parts.name(layer, "mlp"), "router", bias=True)
        return MoE([(replace(router, bias=True), replace(experts, gate="clamped_swiglu"))])

    return parts.decoder(attention, mixture)
