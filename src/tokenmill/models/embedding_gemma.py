"""EmbeddingGemma: Gemma 3, with attention that sees both ways."""

from dataclasses import replace

from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, Decoder, SelfAttention, Sublayer
from tokenmill.models.gemma import gemma3


def embedding_gemma(config: Config) -> Decoder:
    """Its config's window is the sum of both ways."""
    window = config.size("sliding_window", 4096) // 2 + 1
    model = gemma3(config.with_values(use_bidirectional_attention=False, sliding_window=window))
    return replace(model, sublayers=list(map(_both_ways, model.sublayers)))


def _both_ways(sublayer: Sublayer) -> Sublayer:
    if isinstance(sublayer, Branch) and isinstance(sublayer.body, SelfAttention):
        return replace(sublayer, body=sublayer.body.changed(causal=False))
    return sublayer
