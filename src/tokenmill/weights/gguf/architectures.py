"""What each `general.architecture` stands for, beyond what a file says."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenmill.weights.gguf import pooling, rules
from tokenmill.weights.gguf.metadata import Metadata, Settings
from tokenmill.weights.gguf.rope import proportional_rope


@dataclass(frozen=True)
class Architecture:
    """How to turn the metadata and tensors of one kind of file back into a folder's."""

    model_type: str
    # Its own metadata, each with its name in config.json.
    sizes: Mapping[str, str] = field(default_factory=dict)
    numbers: Mapping[str, str] = field(default_factory=dict)  # Optional, and off if 0.
    implied: Mapping[str, Any] = field(default_factory=dict)
    rules: tuple[Callable[[Metadata], Settings], ...] = ()  # They have the last word.
    epsilon: str = "rms_norm_eps"  # The config's name for that of the norms.
    window_period: int | None = None  # Every so many layers, one has no window. 0 is for never.
    partial_rotary: bool = False
    # What llama.cpp's converter does to its tensors. The patterns are of GGUF's words.
    words: Mapping[str, str] = field(default_factory=dict)  # Where they differ from names.py's.
    interleaved: bool = False  # In each head of Q and K, the rows of the two halves take turns.
    tiled: bool = False  # Value heads cycle through the key heads, and are not grouped by them.
    plus_one: str = ""  # Norms that are stored with 1 added.
    spare: str = ""  # Tensors that a layer may have and not use.


_DENSE = {"feed_forward_length": "intermediate_size"}
_ROUTED = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_EXPERTS = _ROUTED | {"expert_feed_forward_length": "moe_intermediate_size"}
_SHARED = _EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_DELTA = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_QWEN4 = {
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
}
_INDEXER = {
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
}
_STREAMS = {
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
}
_DEEPSEEK4 = {
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.sliding_window": "sliding_window",
    "rope.dimension_count": "qk_rope_head_dim",
}
_GLM5 = {
    "attention.indexer.kpool": "index_kpool",
    "kda.head_dim": "linear_head_dim",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
}
_GPT2 = {
    "attention.head_count": "n_head",
    "block_count": "n_layer",
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
}
_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
_STREAMS_EPSILON = {"hyper_connection.epsilon": "hc_eps"}
_POST_NORM = {"post_attention_layernorm": "post_attention_norm"}

_LLAMA = Architecture("llama", _DENSE, window_period=0, interleaved=True)
_GEMMA = Architecture(
    "gemma2",
    _DENSE,
    _CAP | {"attn_logit_softcapping": "attn_logit_softcapping"},
    rules=(rules.gemma_scores,),
    window_period=2,
    words=_POST_NORM,
    plus_one=".*norm",
)
_HYBRID = Architecture(
    "qwen3_5_moe_text",
    _DELTA | _SHARED,
    rules=(rules.delta_nets, rules.image_axes),
    partial_rotary=True,
    words=_POST_NORM,
    plus_one="(?!ssm_).*norm.*",
)
_LATENT = Architecture(
    "deepseek_v3",
    _DENSE | _EXPERTS,
    rules=(rules.latent_attention, rules.routing),
    partial_rotary=True,
    spare="attn_kv_b",
)
_GRANITE4 = Architecture(
    "granitemoehybrid",
    {"expert_shared_feed_forward_length": "shared_intermediate_size"},
    _MULTIPLIERS,
    implied={"num_local_experts": 0},
    rules=(rules.granite_scores, rules.granite_mamba),
    words={"shared_mlp.input_linear": "ffn_gate_up", "shared_mlp.output_linear": "ffn_down"},
    interleaved=True,
)
_NEMOTRON = Architecture(
    "nemotron_h",
    _DENSE,
    rules=(rules.layer_norms, rules.nemotron_layers),
    epsilon="layer_norm_epsilon",
    partial_rotary=True,
    interleaved=True,
)
_LFM = Architecture(
    "lfm2",
    _DENSE | {"shortconv.l_cache": "conv_L_cache"},
    implied={"block_auto_adjust_ff_dim": False},
    rules=(rules.short_convolutions,),
    epsilon="norm_eps",
)
_GEMMA3 = replace(
    _GEMMA,
    model_type="gemma3_text",
    numbers=_CAP | {"rope.freq_base_swa": "rope_local_base_freq"},
    window_period=6,
)
_BERT = Architecture(
    "bert",
    _DENSE,
    {"attention.layer_norm_epsilon": "layer_norm_eps"},
    rules=(pooling.encoder, pooling.bert),
    epsilon="layer_norm_eps",
)

ARCHITECTURES = {
    "llama": _LLAMA,
    "llama4": Architecture(
        "llama4_text",
        {"feed_forward_length": "intermediate_size_mlp"},
        _ROUTED | {"expert_feed_forward_length": "intermediate_size"},
        rules=(rules.llama4_layers,),
    ),
    "mistral3": replace(_LLAMA, model_type="ministral3", rules=(rules.ministral_rope,)),
    "qwen2": Architecture("qwen2", _DENSE),
    "qwen2moe": Architecture("qwen2_moe", _SHARED),
    "qwen3": Architecture("qwen3", _DENSE),
    "qwen3moe": Architecture("qwen3_moe", _EXPERTS, implied={"norm_topk_prob": True}),
    "qwen3vl": Architecture("qwen3_vl_text", _DENSE, rules=(rules.image_axes,)),
    "qwen3vlmoe": Architecture("qwen3_vl_moe_text", _EXPERTS, rules=(rules.image_axes,)),
    "qwen3next": _HYBRID,  # Once its inputs are parted by kind, it is a Qwen3.5.
    "qwen35": replace(_HYBRID, model_type="qwen3_5_text", sizes=_DELTA | _DENSE, tiled=True),
    "qwen35moe": replace(_HYBRID, tiled=True),
    "qwen4exp": replace(
        _HYBRID,
        model_type="qwen4_exp_text",
        sizes=_DELTA | _SHARED | _QWEN4,
        implied={"output_gate_type": "sigmoid"},
        rules=(*_HYBRID.rules, rules.indexed_runs, rules.ngrams),
        tiled=True,
    ),
    "gemma2": _GEMMA,
    "gemma3": _GEMMA3,
    "gemma-embedding": replace(
        _GEMMA3, rules=(*_GEMMA.rules, pooling.encoder, pooling.embedding_gemma)
    ),
    "gemma4": Architecture(
        "gemma4_text",
        numbers=_CAP | _EXPERTS | {"expert_used_count": "top_k_experts"},
        rules=(rules.gemma4_attention, rules.gemma4_feed_forward, proportional_rope),
        window_period=6,
        words=_POST_NORM,
        spare="attn_(k|v|k_norm)",  # Of layers that share KV.
    ),
    "deepseek2": _LATENT,
    "deepseek32": replace(_LATENT, model_type="deepseek_v32", sizes=_DENSE | _EXPERTS | _INDEXER),
    "glm4moe": Architecture(
        "glm4_moe",
        _DENSE | _EXPERTS,
        rules=(rules.routing, rules.head_norms, rules.image_axes),
        partial_rotary=True,
        words=_POST_NORM,
    ),
    "glm-dsa": replace(
        _LATENT,
        model_type="glm_moe_dsa",
        sizes=_DENSE | _EXPERTS | _INDEXER,
        rules=(*_LATENT.rules, rules.shared_indexers),
        spare=r"attn_kv_b|indexer\..*",
    ),
    "deepseek4": Architecture(
        "deepseek_v4",
        _EXPERTS | _INDEXER | _STREAMS | _DEEPSEEK4,
        _STREAMS_EPSILON,
        rules=(rules.compressed_attention, rules.routing, rules.limited_gates),
        partial_rotary=True,
        words={"mlp.gate.bias": "exp_probs_b.bias"},
        spare="exp_probs_b(_vl)?",  # Of layers that route by a table, and for images.
    ),
    "glm5-next": replace(
        _LATENT,
        model_type="glm5_next_text",
        sizes=_DENSE | _EXPERTS | _INDEXER | _STREAMS | _GLM5,
        numbers=_STREAMS_EPSILON,
        rules=(
            *_LATENT.rules,
            rules.shared_indexers,
            rules.kimi_delta_attention,
            rules.limited_gates,
        ),
    ),
    "gpt2": Architecture("gpt2", _GPT2, rules=(rules.layer_norms,), epsilon="layer_norm_epsilon"),
    "gpt-oss": Architecture(
        "gpt_oss",
        _ROUTED | {"expert_feed_forward_length": "intermediate_size"},
        window_period=2,
        words=_POST_NORM,
    ),
    "granite": Architecture(
        "granite",
        _DENSE,
        _MULTIPLIERS,
        rules=(rules.granite_scores, rules.granite_rope),
        interleaved=True,
    ),
    "granitehybrid": _GRANITE4,
    "lfm2": _LFM,
    "lfm2moe": replace(
        _LFM,
        model_type="lfm2_moe",
        sizes={**_LFM.sizes, **_EXPERTS},
        rules=(*_LFM.rules, rules.sigmoid_routing),
    ),
    "lfm3": replace(
        _LFM,
        model_type="lfm3",
        rules=(*_LFM.rules, rules.lfm3_parts, proportional_rope),
        window_period=4,
        words={"model.embedding_norm": "output_norm"},
    ),
    "minimax-m2": Architecture(
        "minimax_m2",
        _ROUTED | {"expert_feed_forward_length": "intermediate_size"},
        rules=(rules.sigmoid_routing,),
        partial_rotary=True,
    ),
    "muse-glimmer": Architecture(
        "muse_glimmer_text",
        _DENSE,
        rules=(rules.muse_scales,),
        window_period=4,
        words=_POST_NORM,
        interleaved=True,
        plus_one="(attn|ffn|post_attention|post_ffw)_norm",
        spare="attn_[qk]_norm",
    ),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": replace(
        _NEMOTRON,
        sizes=_EXPERTS
        | {"expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size"},
        numbers={"moe_latent_size": "moe_latent_size"},
        rules=(*_NEMOTRON.rules, rules.routing),
    ),
    "phi3": Architecture("phi3", _DENSE, window_period=0, partial_rotary=True),
    "smollm3": Architecture(
        "smollm3", _DENSE, rules=(rules.layers_without_rope,), interleaved=True
    ),
    "bert": _BERT,
    "nomic-bert": replace(_BERT, model_type="nomic_bert"),
    "modern-bert": Architecture(
        "modernbert",
        _DENSE | {"attention.sliding_window": "local_attention"},
        {
            "attention.layer_norm_epsilon": "norm_eps",
            "attention.sliding_window_pattern": "global_attn_every_n_layers",
            "classifier.activation": "classifier_activation",
            "hidden_activation": "hidden_activation",
            "rope.freq_base_swa": "local_rope_theta",
        },
        rules=(pooling.encoder, pooling.modernbert),
        epsilon="norm_eps",
        spare=r"cls(\.norm)?",  # The head for masked tokens.
    ),
}
# What some of them are instead, if the file has experts.
WITH_EXPERTS = {
    "llama": replace(_LLAMA, model_type="mixtral", sizes=_DENSE | _ROUTED),
    "granitehybrid": replace(
        _GRANITE4,
        sizes={**_GRANITE4.sizes, **_DENSE, **_ROUTED},
        words={
            "shared_mlp.input_linear": "ffn_gate_up_shexp",
            "shared_mlp.output_linear": "ffn_down_shexp",
        },
    ),
}
