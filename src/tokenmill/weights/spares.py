"""The tensors that a checkpoint may hold beside those that its model reads."""

import re
from typing import Any

_ALWAYS = r"""
    ((lm_)?head|v_head|value_head|medusa_head|cls|pooler|mtp)\..*  # Heads.
    | vocab_(transform|layer_norm|projector)\..* | decoder\.(weight|bias)  # For masked tokens.
    | ((vision|audio|sound)_\w+|visual|embed_(vision|audio))\..*  # Encoders of other media,
    | (multi_modal_projector|mm_projector|mlp1|connector)\..*  # and what joins them to the text.
    | rotary_emb\.inv_freq | position_ids | token_type_ids  # The config implies these.
    | ple_embedding\.(layer_multipliers|ngram_heads_(offsets|vocab_sizes))  # And these.
    | input_zero_point | (.*_)?(input|output|activation|[qkv]|kv|prob)_scale  # Of activations.
    | input_global_scale | k_proj\.k_bias | v_proj\.v_bias  # Of activations and KV, in FP4.
    | h\.\d+\.attn\.(masked_)?bias  # GPT-2's causal mask.
    | (en|de)coder\.embed_tokens\.weight | proj_out\.weight  # Copies of a shared embedding.
    | EncDecAttention\.relative_attention_bias\.weight  # The first T5s have it, and never read it.
"""
_MTP_LAYERS = "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"
_SHARE_INDEXERS = "glm_moe_dsa", "glm5_next"
_MOST_LAYERS = 1024


def spare_tensors(config: dict[str, Any]) -> re.Pattern[str]:
    """Matches the whole of their names. A tensor that the model asks for is read in any case."""
    text = text if isinstance(text := config.get("text_config"), dict) else config

    def count(name: str) -> int:
        return min(value, _MOST_LAYERS) if isinstance(value := text.get(name), int) else 0

    layers, patterns = count("num_hidden_layers"), [_ALWAYS]
    # Multi-token prediction's layers may be numbered after the model's own.
    for layer in range(layers, layers + max(map(count, _MTP_LAYERS))):
        patterns.append(rf"layers\.{layer}\..*")
    for layer in range(layers - count("num_kv_shared_layers"), layers):
        patterns.append(rf"layers\.{layer}\.self_attn\.[kv]_(proj|norm)\..*")
    if str(config.get("model_type")).startswith(_SHARE_INDEXERS):
        patterns.append(r"self_attn\.indexer\..*")
    return re.compile(rf"(.*\.)?({'|'.join(patterns)})", re.VERBOSE)
