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
        bias, window = bool(config.get("attention_bias")), parts.window(layer, layer % 2 == 0)
        mixer = parts.attention(layer, bias=bias, window=window)
        return mixer.changed(sinks=parts.name(layer, "self_attn.sinks"))

    def mixture(layer: int) -> MoE:
        name = parts.name(layer, "mlp")
        router, experts = parts.routed(
            f"{name}.router", lambda index: parts.expert(f"{name}.experts.{index}", bias=True)
        )
        return MoE([(replace(router, bias=True), replace(experts, gate="clamped_swiglu"))])

    return parts.decoder(attention, mixture)
