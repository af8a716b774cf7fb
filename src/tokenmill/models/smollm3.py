"""SmolLM3: Llama with no rotary in some layers."""

from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder, SelfAttention
from tokenmill.models.parts import Parts


def smollm3(config: Config) -> Decoder:
    config = config.with_defaults(
        num_key_value_heads=4,
        max_position_embeddings=32_768,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    rotating = config.items("no_rope_layers")  # Despite the name, 1 marks a layer that rotates.
    if rotating and len(rotating) < config.size("num_hidden_layers"):
        raise unsupported("no_rope_layers with fewer entries than layers")
    interval = config.size("no_rope_layer_interval", 4)
    parts = Parts(config)

    def attention(layer: int) -> SelfAttention:
        rotates = bool(rotating[layer] if rotating else (layer + 1) % interval)
        window = parts.window(layer, bool(config.get("use_sliding_window")) and not rotates)
        return parts.attention(layer, rotates=rotates, window=window)

    return parts.decoder(attention, lambda layer: parts.mlp(layer, bool(config.get("mlp_bias"))))
