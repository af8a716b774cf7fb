"""A checkpoint's config as GGUF metadata, under the keys of llama.cpp's converter."""

from support.gguf_tensors import full_layers

# GGUF's names for model types and settings, where they differ.
KINDS = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    **dict.fromkeys(("qwen4_moe_text", "qwen4_exp_text"), "qwen4exp"),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), "gemma4"),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), "deepseek2"),
    "deepseek_v32": "deepseek32",
    "deepseek_v4": "deepseek4",
    "glm4_moe": "glm4moe",
    "glm_moe_dsa": "glm-dsa",
    "glm5_next_text": "glm5-next",
    "granitemoehybrid": "granitehybrid",
    "lfm2_moe": "lfm2moe",
    "llama4_text": "llama4",
    "minimax_m2": "minimax-m2",
    "ministral3": "mistral3",
    "muse_glimmer_text": "muse-glimmer",
}
SETTINGS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size_mlp intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_shared_feed_forward_length": (
        "shared_expert_intermediate_size shared_intermediate_size "
        "moe_shared_expert_intermediate_size"
    ),
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logits_scaling output_multiplier",
    "residual_scale": "residual_multiplier",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv conv_kernel",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups n_groups",
    "ssm.state_size": "linear_key_head_dim mamba_d_state ssm_state_size",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads mamba_num_heads",
    "attention.compress_ratios": "compress_ratios",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "attention.indexer.head_count": "indexer_n_heads index_n_heads",
    "attention.indexer.key_length": "indexer_head_dim index_head_dim",
    "attention.indexer.kpool": "index_kpool",
    "attention.indexer.top_k": "indexer_budget index_topk",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "hash_layer_count": "num_hash_layers",
    "hyper_connection.count": "hc_count hc_mult",
    "hyper_connection.epsilon": "hc_eps",
    "hyper_connection.low_rank": "hc_lowrank",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "kda.gate_lower_bound": "linear_lower_bound",
    "kda.head_dim": "linear_head_dim",
    "rope.dimension_count": "qk_rope_head_dim",
    "shortconv.l_cache": "conv_L_cache",
}
SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
}

# These have no place in the files of a dense model.
ROUTING = {
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "moe_latent_size": "moe_latent_size",
}
NGRAMS = {
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "eos_token_id",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.ngram_size": "ngram_size",
}
_HASH = {
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_offsets": "ngram_heads_offsets",
    "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
}


def kind_of(config):
    kind = KINDS.get(config["model_type"], config["model_type"])
    return f"{kind}_moe" if "E" in config.get("hybrid_override_pattern", "") else kind


def settings_of(kind, config, tensors):
    settings = _found(config, SETTINGS) | _rope(kind, config) | _layers(kind, config)
    if settings["expert_count"]:
        settings |= _found(config, ROUTING)
    if limit := config.get("swiglu_limit"):
        settings["swiglu_clamp_exp"] = [limit] * config["num_hidden_layers"]
    if config.get("ple_layer_ids"):
        settings |= _found(config, NGRAMS) | {"ple.layers": [config["ple_layer_ids"][0] - 1]}
        for key, ending in _HASH.items():
            [settings[key]] = (one.tolist() for n, one in tensors.items() if n.endswith(ending))
    for size in "linear_value_head_dim", "mamba_d_head", "mamba_head_dim":
        if size in config:
            settings["ssm.inner_size"] = settings["ssm.time_step_rank"] * config[size]
    if latent := config.get("kv_lora_rank"):
        settings |= {
            "attention.key_length": latent + config["qk_rope_head_dim"],
            "attention.value_length": latent,
            "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
            "attention.value_length_mla": config["v_head_dim"],
        }
    return settings | _OWN.get(kind, lambda _: {})(config)


def _found(source, names):
    each = {key: map(source.get, own.split()) for key, own in names.items()}
    return {key: next((v for v in own if v is not None), None) for key, own in each.items()}


def _rope(kind, config):
    rope = config.get("rope_parameters", {})
    local, rope = rope.get("sliding_attention", {}), rope.get("full_attention", rope)
    settings = {
        "rope.freq_base": float(rope.get("rope_theta", 0)) or None,
        "rope.freq_base_swa": local.get("rope_theta"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
    }
    if rope.get("rope_type") in ("linear", "yarn"):
        settings |= _found(rope, SCALING)
    if (share := rope.get("partial_rotary_factor")) and rope["rope_type"] != "proportional":
        settings["rope.dimension_count"] = int(share * config["head_dim"])
    if (multiplier := rope.get("mscale_all_dim")) and kind.startswith(("deepseek", "mistral3")):
        settings["rope.scaling.yarn_log_multiplier"] = multiplier / (10 if "deep" in kind else 1)
    return settings


def _layers(kind, config):
    layers, settings = config.get("layer_types") or config.get("hybrid_override_pattern") or [], {}
    if kind.startswith("qwen") and "linear_attention" in layers:
        settings["attention.recurrent_layers"] = [one == "linear_attention" for one in layers]
    elif "sliding_attention" in layers and kind != "deepseek4":
        settings["attention.sliding_window_pattern"] = ["sliding" in one for one in layers]
    if kind.startswith(("glm5", "granitehybrid", "lfm", "nemotron")):
        stateful, heads = (
            {"linear_attention", "conv", "mamba", *"M-E"},
            config["num_key_value_heads"],
        )
        settings["attention.head_count_kv"] = [heads * (one not in stateful) for one in layers]
    if kind.startswith("nemotron"):
        sizes = {"-": config["intermediate_size"], "E": config["moe_intermediate_size"]}
        settings["feed_forward_length"] = [sizes.get(one, 0) for one in layers]
    if "indexer_types" in config:
        settings["attention.indexer.types"] = [one == "full" for one in config["indexer_types"]]
    if run := config.get("indexer_compress_ratio"):
        settings["attention.compress_ratios"] = [run * ("full" in one) for one in layers]
    return settings


def _gemma4(config):
    full, count = full_layers(config), config["num_hidden_layers"]
    own = [config if "sliding" in one else full for one in config["layer_types"]]
    doubled = config["num_kv_shared_layers"] * config.get("use_double_wide_mlp", False)
    return {
        "attention.key_length": full["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.head_count_kv": [one["num_key_value_heads"] for one in own],
        "feed_forward_length": [
            config["intermediate_size"] << (layer >= count - doubled) for layer in range(count)
        ],
    }


def _lfm2(config):
    size, unit = 2 * config["intermediate_size"] // 3, config["block_multiple_of"]
    return {"feed_forward_length": size + -size % unit}


_OWN = {
    "deepseek4": lambda _: {"expert_gating_func": 4},
    "gemma4": _gemma4,
    "gpt2": lambda own: {"feed_forward_length": 4 * own["n_embd"], "attention.key_length": None},
    "granitehybrid": lambda own: {
        "rope.scaling.finetuned": own["position_embedding_type"] == "rope"
    },
    "lfm2": _lfm2,
    "llama4": lambda own: {"attention.rope_pattern": list(map(bool, own["no_rope_layers"]))},
    "phi3": lambda own: _found(own, {key: SCALING[key] for key in SCALING if "original" in key}),
}
