"""Granite: Llama with multipliers."""

from dataclasses import replace

from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, SelfAttention
from tokenmill.models.parts import Parts

_MULTIPLIERS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)


def granite(config: Config) -> Decoder:
    parts = Parts(config, honours=_MULTIPLIERS)
    embedding, scores, residual, divisor = (config.number(name, 1) for name in _MULTIPLIERS)

    def attention(layer: int) -> SelfAttention:
        mixer = parts.attention(layer, bias=bool(config.get("attention_bias")))
        return replace(mixer.changed(scale=scores), scale=residual)

    bias = bool(config.get("mlp_bias"))
    model = parts.decoder(attention, lambda layer: replace(parts.mlp(layer, bias), scale=residual))
    return replace(model, embedding_scale=embedding, logit_scale=1 / divisor)
