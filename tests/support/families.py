"""Settings for `save_tiny`: each architecture, and each switch that published checkpoints use."""

import torch


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0} | settings}


def longrope(half, **settings):
    factors = {
        "short_factor": [1 + i / 8 for i in range(half)],
        "long_factor": [2.0 + i for i in range(half)],
    }
    return {"rope_parameters": {"rope_type": "longrope", "rope_theta": 5000.0} | factors | settings}


def ministral_rope(beta):
    scales = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": beta}
    return rope("yarn", factor=16.0, original_max_position_embeddings=64, **scales)


ORIGINAL = {"original_max_position_embeddings": 256}
WINDOW = {"sliding_window": 37}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 44, "num_experts": 5}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 58}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 36,
}
GEMMA = WINDOW | {"query_pre_attn_scalar": 40, "num_hidden_layers": 3}
GEMMA3 = GEMMA | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 50_000.0, "factor": 8.0},
}
MROPE = {"mrope_section": [1, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
QWEN4 = DELTA | {
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0} | MROPE,
    "hc_lowrank": 20,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 20,
    "indexer_budget": 92,
    "indexer_compress_ratio": 4,
}
NGRAMS = {
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 60,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
    "eos_token_id": [32, 257],  # The first ends an n-gram, and is common in random prompts.
}
GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 40,
    "vocab_size_per_layer_input": 301,
    "hidden_size_per_layer_input": 12,
    "final_logit_softcapping": 6.0,
}
K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
LATENT = ROUTED | {
    "num_key_value_heads": 6,
    "q_lora_rank": 40,
    "kv_lora_rank": 48,
    "qk_rope_head_dim": 10,
    "head_dim": 10,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
}
INDEXER = {"index_topk": 96, "index_n_heads": 14, "index_head_dim": 20}
DEEPSEEK_YARN = rope("yarn", mscale=1.0, mscale_all_dim=1.0, **ORIGINAL)
DEEPSEEK_V4 = (
    ROUTED
    | INDEXER
    | WINDOW
    | {
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "intermediate_size": 44,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 40,
        "o_groups": 2,
        "o_lora_rank": 48,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
        "index_topk": 30,
        "swiglu_limit": 1.5,
    }
)
GLM5 = (
    LATENT
    | INDEXER
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "qk_rope_head_dim": 0,
        "linear_num_heads": 3,
        "linear_head_dim": 20,
        "swiglu_limit": 1.5,
    }
)
TINY_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "out_hidden_size": 72,
    "projection_intermediate_size": 16,
}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
NEMOTRON = {
    "mamba_num_heads": 6,
    "mamba_head_dim": 20,
    "ssm_state_size": 24,
    "n_groups": 2,
    "chunk_size": 32,
}
NEMOTRON_EXPERTS = ROUTED | {
    "moe_shared_expert_intermediate_size": 58,
    "routed_scaling_factor": 2.5,
}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
GRANITE4 = GRANITE | {
    "layer_types": ["mamba", "attention"],
    "embedding_multiplier": 3.0,
    "mamba_n_heads": 8,
    "mamba_d_state": 20,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 58,
}
LFM2_MOE = EXPERTS | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "num_dense_layers": 1,
}
LFM3 = WINDOW | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "sliding_attention", "full_attention"],
}
LLAMA4 = {
    "num_hidden_layers": 3,
    "no_rope_layers": [1, 0, 1],
    "attention_chunk_size": 40,
    "floor_scale": 50,
    "attn_scale": 0.4,
    "num_local_experts": 4,
    "intermediate_size": 44,
    "intermediate_size_mlp": 90,
}

CASES = {
    "llama": {},
    "llama, biases": {"attention_bias": True, "mlp_bias": True},
    "llama, tied, no GQA": {"tie_word_embeddings": True, "num_key_value_heads": 6},
    "llama, one KV head of 128": {"num_key_value_heads": 1, "head_dim": 128},
    "llama, float16, shards": {"dtype": torch.float16, "shard": "60KB"},
    "llama, float32": {"dtype": torch.float32},
    "llama, linear": rope("linear"),
    "llama, llama3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "llama, yarn": rope("yarn", **ORIGINAL),
    "llama, tuned yarn": rope(
        "yarn", beta_fast=8.0, mscale=2.0, mscale_all_dim=0.5, truncate=False, **ORIGINAL
    ),
    "mistral": {"kind": "mistral"},
    "mistral, window": {"kind": "mistral", **WINDOW},
    "mixtral": {"kind": "mixtral", "num_local_experts": 4},
    "qwen2": {"kind": "qwen2"},
    "qwen2, window": {
        "kind": "qwen2",
        "use_sliding_window": True,
        "max_window_layers": 1,
        **WINDOW,
    },
    "qwen2_moe": {"kind": "qwen2_moe", **SHARED},
    "qwen3": {"kind": "qwen3"},
    "qwen3_moe": {"kind": "qwen3_moe", "norm_topk_prob": True, **EXPERTS},
    "qwen3_moe, a dense layer": {"kind": "qwen3_moe", "mlp_only_layers": [0], **EXPERTS},
    "qwen3_next": {"kind": "qwen3_next", **DELTA, **SHARED},
    "qwen3_5": {"kind": "qwen3_5_text", **DELTA},
    "qwen3_5, tied, mrope": {
        "kind": "qwen3_5_text",
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0} | MROPE,
        **DELTA | {"linear_num_value_heads": 2, "linear_key_head_dim": 128},
    },
    "qwen3_5_moe": {"kind": "qwen3_5_moe_text", **DELTA, **SHARED},
    "gemma2": {
        "kind": "gemma2",
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 4.0,
        **GEMMA,
    },
    "gemma3": {"kind": "gemma3_text", "rope_parameters": GEMMA3_ROPES, **GEMMA3},
    "gpt_oss": {
        "kind": "gpt_oss",
        "num_local_experts": 6,
        **rope("yarn", truncate=False, **ORIGINAL),
        **WINDOW,
    },
    "gpt2": {"kind": "gpt2"},
    "gpt2, scaled by layer": {
        "kind": "gpt2",
        "scale_attn_by_inverse_layer_idx": True,
        "n_inner": 90,
    },
    "granite": {"kind": "granite", **GRANITE},
    "phi3, window": {"kind": "phi3", **WINDOW},
    "phi4, longrope": {
        "kind": "phi3",
        "hidden_size": 96,
        "head_dim": 16,
        "tie_word_embeddings": True,
        **ORIGINAL,
        **longrope(6, partial_rotary_factor=0.75),
    },
    "olmo2": {"kind": "olmo2"},
    "cohere": {"kind": "cohere", "logit_scale": 0.5},
    "cohere, QK norms, biases": {
        "kind": "cohere",
        "use_qk_norm": True,
        "attention_bias": True,
        "logit_scale": 0.5,
    },
    "lfm2": {
        "kind": "lfm2",
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "block_multiple_of": 10,
    },
    "lfm2, biases, longer taps": {
        "kind": "lfm2",
        "layer_types": ["full_attention", "conv"],
        "conv_bias": True,
        "conv_L_cache": 16,
        "block_auto_adjust_ff_dim": False,
    },
    "qwen4": {"kind": "qwen4_text", **QWEN4},
    "qwen4_moe, n-grams": {"kind": "qwen4_moe_text", **QWEN4, **SHARED, **NGRAMS},
    "qwen4_exp, sigmoid gates, two streams": {
        "kind": "qwen4_exp_text",
        **QWEN4 | SHARED,
        "output_gate_type": "sigmoid",
        "hc_count": 2,
        "norm_topk_prob": False,
    },
    "gemma4, shared KV": {
        "kind": "gemma4_text",
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        **GEMMA4,
    },
    "gemma4, experts, K as V": {
        "kind": "gemma4_text",
        **GEMMA4 | K_AS_V,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 44,
    },
    "gemma4_unified, heads of 512": {
        "kind": "gemma4_unified_text",
        **WINDOW,
        **K_AS_V,
        "layer_types": GEMMA4["layer_types"][:2],
    },
    "deepseek_v3": {"kind": "deepseek_v3", **LATENT, **DEEPSEEK_YARN},
    "deepseek_v3, one query matrix, plain weights": {
        "kind": "deepseek_v3",
        **LATENT | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
        "n_shared_experts": 2,
        "norm_topk_prob": False,
        "rope_interleave": False,
    },
    "glm4_moe_lite": {"kind": "glm4_moe_lite", **LATENT},
    "deepseek_v32": {"kind": "deepseek_v32", **LATENT, **INDEXER, **DEEPSEEK_YARN},
    "glm_moe_dsa, a shared indexer": {
        "kind": "glm_moe_dsa",
        **LATENT,
        **INDEXER,
        "index_topk_pattern": "FS",
    },
    "deepseek_v4": {"kind": "deepseek_v4", **DEEPSEEK_V4, **rope("yarn", **ORIGINAL)},
    "glm5_next": {"kind": "glm5_next", "text_config": GLM5, "vision_config": TINY_VISION},
    "glm5_next, no bound on decay, a shared indexer": {
        "kind": "glm5_next",
        "text_config": GLM5
        | {"layer_types": ["linear_attention", "indexed_attention", "indexed_attention"]}
        | {"linear_lower_bound": None, "index_topk_pattern": "FFS", "index_kpool": 4},
        "vision_config": TINY_VISION,
    },
    "nemotron_h": {
        "kind": "nemotron_h",
        "hybrid_override_pattern": "M-*ME",
        **NEMOTRON,
        **NEMOTRON_EXPERTS,
    },
    "nemotron_h, latent experts": {
        "kind": "nemotron_h",
        "hybrid_override_pattern": "*EM",
        "moe_latent_size": 40,
        **NEMOTRON | NEMOTRON_EXPERTS | {"ssm_state_size": 128, "mamba_head_dim": 80},
    },
    "granitemoehybrid": {
        "kind": "granitemoehybrid",
        "num_local_experts": 5,
        "intermediate_size": 44,
        **GRANITE4,
    },
    "granitemoehybrid, dense, rope": {
        "kind": "granitemoehybrid",
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        **GRANITE4,
    },
    "ministral3": {"kind": "ministral3", **ministral_rope(beta=0.3)},
    "glm4_moe, biases": {"kind": "glm4_moe", "attention_bias": True, **ROUTED},
    "glm4_moe, QK norms": {
        "kind": "glm4_moe",
        "use_qk_norm": True,
        "routed_scaling_factor": 2.5,
        **ROUTED,
    },
    "minimax_m2": {
        "kind": "minimax_m2",
        "rotary_dim": 12,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 44,
    },
    "lfm2_moe": {"kind": "lfm2_moe", **LFM2_MOE},
    "lfm3": {"kind": "lfm3", **LFM3},
    "lfm3, no gates or norms after": {
        "kind": "lfm3",
        "use_attention_gate": False,
        "use_sandwich_norm": False,
        **LFM3,
    },
    "muse_glimmer": {
        "kind": "muse_glimmer",
        "text_config": WINDOW
        | {"final_logit_softcapping": 3.0, "output_multiplier": 0.7, "qk_scale_factor": 1.6},
        "vision_config": TOWER,
        "out_hidden_size": 64,
        "projector_hidden_size": 16,
    },
    "llama4": {
        "kind": "llama4_text",
        **LLAMA4,
        **rope("llama3", low_freq_factor=1.0, high_freq_factor=1.0, **ORIGINAL),
    },
    "llama4, dense layers, no QK norms": {
        "kind": "llama4_text",
        "interleave_moe_layer_step": 2,
        "use_qk_norm": False,
        **LLAMA4,
    },
    "smollm3": {"kind": "smollm3", "num_hidden_layers": 4},
}
