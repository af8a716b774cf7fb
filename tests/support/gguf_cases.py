"""Settings for `save_tiny` that GGUF can hold: those of `CASES`, in sizes that 32 divides."""

from support.families import CASES, GLM5, LLAMA4, longrope

# The heads fill the stream. There are three value heads to a key head, for with two a wrong order
# of them can be its own inverse.
SHAPE = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 32}
EXPERTS = {"moe_intermediate_size": 64}
DELTA = {"linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 96}
GEMMA = {"query_pre_attn_scalar": 32}
GEMMA4 = {"vocab_size": 258, "global_head_dim": 64}  # The converter drops rows with no token.
QWEN4 = DELTA | SHARED | {"output_gate_type": "sigmoid", "norm_topk_prob": True, "hc_lowrank": 32}
NGRAMS = {"ple_layer_ids": [3], "ple_embed_dim": 128, "heads_per_ngram": 2, "eos_token_id": 32}
LATENT = EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64}
LATENT |= {"head_dim": 10}
MAMBA = {"vocab_size": 304}  # The converter pads the tokens to a multiple of 8.
NEMOTRON = MAMBA | {"mamba_head_dim": 32, "moe_shared_expert_intermediate_size": 96} | EXPERTS
GRANITE = MAMBA | {"shared_intermediate_size": 96, "position_embedding_type": "nope"}
KDA = {"linear_num_heads": 4, "linear_head_dim": 32, "index_topk": 64, "index_kpool": 4}

_CHANGES = {
    "mistral, window": {},
    "mixtral": {},
    "qwen2_moe": SHARED,
    "qwen3_moe": EXPERTS,
    "qwen3_next": DELTA | SHARED,
    "qwen3_5": DELTA,
    "qwen3_5_moe": DELTA | SHARED,
    "qwen4_moe, n-grams": QWEN4 | NGRAMS,
    "qwen4_exp, sigmoid gates, two streams": QWEN4,
    "gemma2": GEMMA,
    "gemma3": GEMMA | {"num_hidden_layers": 7, "layer_types": None, "vocab_size": 258},
    "gemma4, shared KV": GEMMA4 | {"hidden_size_per_layer_input": 32},
    "gemma4, experts, K as V": GEMMA4 | EXPERTS,
    "gemma4_unified, heads of 512": GEMMA4,
    "deepseek_v3": LATENT,
    "deepseek_v3, one query matrix, plain weights": LATENT
    | {"q_lora_rank": None, "rope_interleave": True},
    "deepseek_v32": LATENT,
    "deepseek_v4": EXPERTS | {"q_lora_rank": 96, "o_lora_rank": 32},
    "glm4_moe, biases": EXPERTS,
    "glm4_moe, QK norms": EXPERTS,
    "glm4_moe_lite": LATENT,
    "glm_moe_dsa, a shared indexer": LATENT,
    "glm5_next": GLM5 | LATENT | KDA,
    "gpt_oss": {},
    "gpt2": {"num_key_value_heads": 4, "n_ctx": 1024},
    "granite": {},
    "granitemoehybrid": GRANITE,
    "granitemoehybrid, dense, rope": GRANITE,
    "lfm2": {"block_multiple_of": 32},
    "lfm2_moe": EXPERTS,
    "lfm3": {},
    "lfm3, no gates or norms after": {},
    "llama4, dense layers, no QK norms": LLAMA4
    | {"intermediate_size": 64, "intermediate_size_mlp": 96, "use_qk_norm": True}
    | {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1},
    "minimax_m2": {},
    "ministral3": {},
    "muse_glimmer": {},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M-*M"},
    "nemotron_h, latent experts": NEMOTRON | {"moe_latent_size": 32},
    "phi3, window": {},
    "phi4, longrope": longrope(12, partial_rotary_factor=0.75),
}


def _changed(case, changes):
    if "text_config" in case:
        return case | {"text_config": _changed(case["text_config"], changes)}
    return case | SHAPE | changes


FAMILIES = {name: _changed(CASES[name], changes) for name, changes in _CHANGES.items()}
