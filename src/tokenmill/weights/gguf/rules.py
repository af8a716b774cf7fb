"""The settings that take more than a new name. Each rule gives some of a config."""

import itertools

import numpy as np

from tokenmill import numerics
from tokenmill.weights.gguf.metadata import Metadata, Settings
from tokenmill.weights.gguf.rope import rope_parameters

_FULL, _LINEAR, _SLIDING = "full_attention", "linear_attention", "sliding_attention"
_KV_HEADS = "attention.head_count_kv"
_SCORING = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}
_WINDOWS = "attention.sliding_window_pattern"
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def layer_norms(meta: Metadata) -> Settings:
    return {"layer_norm_epsilon": meta.need("attention.layer_norm_epsilon", float)}


def head_norms(meta: Metadata) -> Settings:
    return {"use_qk_norm": meta.has_tensor("attn_q_norm.weight")}


def layers_without_rope(meta: Metadata) -> Settings:
    given = meta.peek(key := "attention.rope_pattern") is not None
    return {"no_rope_layers": meta.each(key, int)} if given else {}


def granite_scores(meta: Metadata) -> Settings:
    scale = meta.get("attention.scale", float)
    return {"attention_multiplier": scale or numerics.power(meta.head_dim, -0.5)}


def granite_rope(meta: Metadata) -> Settings:
    """Granite's files use this key to say whether there is a rotary."""
    meta.require("rope.scaling.finetuned", True)
    return {}


def gemma_scores(meta: Metadata) -> Settings:
    """A file does not say how they are scaled, and the 27B models differ."""
    is_large = meta.layers == _GEMMA_27B_LAYERS.get(meta.kind)
    return {"query_pre_attn_scalar": meta.hidden / meta.heads if is_large else meta.head_dim}


def gemma4_attention(meta: Metadata) -> Settings:
    slides = meta.each(_WINDOWS, int)
    local_dim, kv_heads = meta.size("attention.key_length_swa"), meta.each(_KV_HEADS, int)
    dims = [local_dim if one else meta.head_dim for one in slides]
    for key in "attention.value_length_swa", "rope.dimension_count_swa":
        meta.require(key, local_dim)
    own_values = (
        f"blk.{layer}.attn_{word}.weight"
        for layer in range(meta.layers)
        for word in ("v", "qkv")
        if not slides[layer]
    )
    return {
        "head_dim": local_dim,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(layer): {"head_dim": dims[layer], "num_key_value_heads": heads}
            for layer, heads in enumerate(kv_heads)
        },
        "attention_k_eq_v": not meta.has_tensor(*own_values),
        "num_kv_shared_layers": meta.size("attention.shared_kv_layers", 0, least=0),
    }


def gemma4_feed_forward(meta: Metadata) -> Settings:
    sizes = meta.each("feed_forward_length", int)
    own_input = meta.size("embedding_length_per_layer_input", 0, least=0)
    return {
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] > sizes[0],
        "enable_moe_block": bool(meta.get("expert_count", int)),
        "hidden_size_per_layer_input": own_input,
        "vocab_size_per_layer_input": _table_shape(meta)[0] if own_input else None,
    }


def delta_nets(meta: Metadata) -> Settings:
    recurs = meta.pattern("attention.recurrent_layers", "full_attention_interval", 4)
    return {
        "layer_types": [_LINEAR if one else _FULL for one in recurs],
        "linear_value_head_dim": meta.size("ssm.inner_size") // meta.size("ssm.time_step_rank"),
    }


def image_axes(meta: Metadata) -> Settings:
    """They count only beside a projector. In text, all axes of the rotary agree."""
    if not (sections := meta.get("rope.dimension_sections", list)):
        return {}
    return {"rope_parameters": rope_parameters(meta) | {"mrope_section": sections[:3]}}


def indexed_runs(meta: Metadata) -> Settings:
    """Beside a recent transformers, the converter writes only zeros. Published models have 4."""
    return {"indexer_compress_ratio": meta.size("attention.compress_ratios", 0, least=0) or 4}


def ngrams(meta: Metadata) -> Settings:
    if not meta.peek("ple.layers"):
        return {}
    if len(layers := meta.items("ple.layers", int)) > 1:
        raise meta.unsupported("ple.layers")
    sizes = meta.items("ple.head_vocab_sizes", int)
    meta.require("ple.head_offsets", [0, *itertools.accumulate(sizes[:-1])])
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * _table_shape(meta)[-1],
        "ple_conv_kernel_size": meta.size("ple.conv_kernel"),
        "ngram_size": meta.size("ple.ngram_size"),
        "heads_per_ngram": meta.size("ple.heads_per_ngram"),
        "ngram_multipliers": meta.items("ple.layer_multipliers", int),
        "ngram_head_sizes": sizes,
        "make_ngram_vocab_size_divisible_by": 1,  # The table's padding is left unread.
        "eos_token_id": meta.need("ple.eos_token_id", int),
    }


def _table_shape(meta: Metadata) -> tuple[int, ...]:
    if not (table := meta.header.tensors.get("per_layer_token_embd.weight")):
        raise meta.header.unsupported("per_layer_token_embd in a file of its own")
    return table.shape


def routing(meta: Metadata) -> Settings:
    """In DeepSeek's manner."""
    if meta.kind == "deepseek2" and not meta.has_tensor("exp_probs_b.bias"):
        raise meta.header.unsupported("DeepSeek V2's routing, with no exp_probs_b")
    if (function := meta.get("expert_gating_func", int) or 2) not in _SCORING:
        raise meta.unsupported("expert_gating_func")
    return {
        "scoring_func": _SCORING[function],
        "n_group": meta.get("expert_group_count", int) or 1,
        "topk_group": meta.get("expert_group_used_count", int) or 1,
        "norm_topk_prob": bool(meta.get("expert_weights_norm", bool)),
        "routed_scaling_factor": meta.get("expert_weights_scale", float) or 1.0,
        "n_shared_experts": meta.size("expert_shared_count", 0, least=0),
        "first_k_dense_replace": meta.size("leading_dense_block_count", 0, least=0),
    }


def sigmoid_routing(meta: Metadata) -> Settings:
    """MiniMax's and LFM2's, which always normalises the chosen experts' weights."""
    meta.require("expert_gating_func", 2)
    return {
        "routed_scaling_factor": meta.get("expert_weights_scale", float) or 1.0,
        "num_dense_layers": meta.size("leading_dense_block_count", 0, least=0),
        "use_expert_bias": meta.has_tensor("exp_probs_b.bias"),
    }


def limited_gates(meta: Metadata) -> Settings:
    limit = meta.uniform("swiglu_clamp_exp", float)
    if meta.peek(key := "swiglu_clamp_shexp") and meta.uniform(key, float) != limit:
        raise meta.unsupported(key)
    return {"swiglu_limit": limit}


def latent_attention(meta: Metadata) -> Settings:
    """Older files have no `_mla` keys, and give a head's sizes in place of the cache's."""
    rotated, rope = meta.size("rope.dimension_count", least=0), rope_parameters(meta)
    if tenth := meta.get("rope.scaling.yarn_log_multiplier", float):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))
    return {
        "q_lora_rank": meta.get("attention.q_lora_rank", int),
        "kv_lora_rank": meta.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": meta.size("attention.key_length_mla", meta.head_dim) - rotated,
        "v_head_dim": meta.size("attention.value_length_mla", meta.size("attention.value_length")),
        "num_key_value_heads": meta.heads,
        "attention_bias": meta.has_tensor("attn_kv_a_mqa.bias"),
        "rope_parameters": rope,
        "partial_rotary_factor": 1,
    }


def shared_indexers(meta: Metadata) -> Settings:
    """Early files of GLM 5.2 do not list them. It differs from GLM 5 in its context."""
    if meta.peek(key := "attention.indexer.types") is not None:
        return {"indexer_types": ["full" if one else "shared" for one in meta.each(key, int)]}
    if meta.kind == "glm-dsa" and meta.size("context_length") >= 1 << 20:
        return {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    return {}


def compressed_attention(meta: Metadata) -> Settings:
    return {
        "compress_ratios": meta.each("attention.compress_ratios", int),
        "compress_rope_theta": meta.need("attention.compress_rope_freq_base", float),
        "num_hash_layers": meta.size("hash_layer_count", least=0),
    }


def kimi_delta_attention(meta: Metadata) -> Settings:
    meta.require("attention.indexer.kpool_select_tail", True)
    return {
        "layer_types": [_FULL if heads else _LINEAR for heads in meta.each(_KV_HEADS, int)],
        "linear_num_heads": meta.heads,
        "linear_lower_bound": meta.get("kda.gate_lower_bound", float),
    }


def granite_mamba(meta: Metadata) -> Settings:
    rotates = meta.get("rope.scaling.finetuned", bool) is not False
    return _mamba(meta) | {
        "layer_types": [_FULL if heads else _LINEAR for heads in meta.each(_KV_HEADS, int)],
        "position_embedding_type": "rope" if rotates else "nope",
    }


def nemotron_layers(meta: Metadata) -> Settings:
    """A layer is what it has a size for, or else Mamba-2. None of them has a rotary."""
    mlp, mamba = "moe" if meta.peek("expert_count") else "mlp", _mamba(meta)
    sizes = zip(meta.each(_KV_HEADS, int), meta.each("feed_forward_length", int), strict=True)
    return mamba | {
        "layers_block_type": [_FULL if kv else mlp if inner else _LINEAR for kv, inner in sizes],
        "mamba_num_heads": mamba["mamba_n_heads"],
        "mamba_head_dim": mamba["mamba_d_head"],
        "ssm_state_size": mamba["mamba_d_state"],
        "use_bias": mamba["mamba_proj_bias"],
        "partial_rotary_factor": 1,
    }


def _mamba(meta: Metadata) -> Settings:
    heads = meta.size("ssm.time_step_rank")
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": meta.size("ssm.inner_size") // heads,
        "mamba_d_state": meta.size("ssm.state_size"),
        "mamba_n_groups": meta.size("ssm.group_count"),
        "mamba_d_conv": meta.size("ssm.conv_kernel"),
        "mamba_conv_bias": meta.has_tensor("ssm_conv1d.bias"),
        "mamba_proj_bias": meta.has_tensor("ssm_in.bias"),
    }


def short_convolutions(meta: Metadata) -> Settings:
    slides = meta.each(_WINDOWS, int) if meta.kind == "lfm3" else [False] * meta.layers
    layers = zip(meta.each(_KV_HEADS, int), slides, strict=True)
    return {
        "layer_types": [(_SLIDING if local else _FULL) if kv else "conv" for kv, local in layers],
        "conv_bias": meta.has_tensor("shortconv.conv.bias"),
    }


def lfm3_parts(meta: Metadata) -> Settings:
    return {
        "use_attention_gate": meta.has_tensor("attn_gate.weight"),
        "use_sandwich_norm": meta.has_tensor("post_ffw_norm.weight"),
    }


def ministral_rope(meta: Metadata) -> Settings:
    rope = rope_parameters(meta)
    if multiplier := meta.get("rope.scaling.yarn_log_multiplier", float):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if growth := meta.get("attention.temperature_scale", float):
        rope["llama_4_scaling_beta"] = growth
    return {"rope_parameters": rope}


def llama4_layers(meta: Metadata) -> Settings:
    """A window is a chunk here. Of the published models, only Maverick has no QK norms."""
    chunk = meta.size("attention.sliding_window", 8192, least=0)
    step = meta.size("interleave_moe_layer_step", least=0)
    return {
        "attention_chunk_size": chunk or None,
        "no_rope_layers": meta.pattern("attention.rope_pattern", _WINDOWS, 4 if chunk else 0),
        "moe_layers": list(range(step - 1, meta.layers, step)) if step else [],
        "use_qk_norm": meta.peek("expert_count") != 128,
    }


def muse_scales(meta: Metadata) -> Settings:
    """The converter writes the queries' factor as the weights of a norm, in every layer."""
    queries, keys = (meta.vector(f"blk.0.attn_{x}_norm.weight", meta.head_dim) for x in "qk")
    if len(set(queries)) > 1 or set(keys) != {1}:
        raise meta.header.unsupported("QK norms with trained weights")
    theta, slides = rope_parameters(meta)["rope_theta"], meta.pattern(_WINDOWS, _WINDOWS, 4)
    return {
        "qk_scale_factor": float(str(np.float32(queries[0]))),
        "layer_rope_theta": [theta if one else 0 for one in slides],
        "output_multiplier": meta.need("logit_scale", float),
        "final_logit_softcapping": meta.need("final_logit_softcapping", float),
    }
