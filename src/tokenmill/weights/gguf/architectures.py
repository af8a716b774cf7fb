"""What each `general.architecture` stands for, beyond what a file says."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # Its own metadata, each with its name in config.json.
    sizes: Mapping[str, str] = field(default_factory=dict)
    numbers: Mapping[str, str] = field(default_factory=dict)  # Optional, and off if 0.
    implied: Mapping[str, Any] = field(default_factory=dict)
    window_period: int | None = None  # Every so many layers, one has no window. 0 is for never.
    partial_rotary: bool = False
    # What llama.cpp's converter does to its tensors.
    interleaved: bool = False  # In each head of Q and K, the rows of the two halves take turns.
    norms_plus_one: bool = False
    tiled: bool = False  # Value heads cycle through the key heads, and are not grouped by them.
    post_attention_norm: str = "ffn_norm"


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
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
_LLAMA = Architecture("llama", _DENSE, window_period=0, interleaved=True)
_GEMMA = Architecture(
    "gemma2",
    _DENSE,
    _CAP | {"attn_logit_softcapping": "attn_logit_softcapping"},
    window_period=2,
    norms_plus_one=True,
    post_attention_norm="post_attention_norm",
)
_HYBRID = Architecture(
    "qwen3_5_moe_text",
    _DELTA | _SHARED,
    partial_rotary=True,
    norms_plus_one=True,
    post_attention_norm="post_attention_norm",
)

MIXTRAL = replace(_LLAMA, model_type="mixtral", sizes=_DENSE | _ROUTED)  # A llama with experts.
ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen2": Architecture("qwen2", _DENSE),
    "qwen2moe": Architecture("qwen2_moe", _SHARED),
    "qwen3": Architecture("qwen3", _DENSE),
    "qwen3moe": Architecture("qwen3_moe", _EXPERTS, implied={"norm_topk_prob": True}),
    "qwen3next": _HYBRID,  # Once its inputs are parted by kind, it is a Qwen3.5.
    "qwen35": replace(_HYBRID, model_type="qwen3_5_text", sizes=_DELTA | _DENSE, tiled=True),
    "qwen35moe": replace(_HYBRID, tiled=True),
    "gemma2": _GEMMA,
    "gemma3": replace(
        _GEMMA,
        model_type="gemma3_text",
        numbers=_CAP | {"rope.freq_base_swa": "rope_local_base_freq"},
        window_period=6,
    ),
    "gpt2": Architecture("gpt2", {"feed_forward_length": "n_inner"}),
    "gpt-oss": Architecture(
        "gpt_oss",
        _ROUTED | {"expert_feed_forward_length": "intermediate_size"},
        window_period=2,
        post_attention_norm="post_attention_norm",
    ),
    "granite": Architecture("granite", _DENSE, _MULTIPLIERS, interleaved=True),
    "phi3": Architecture("phi3", _DENSE, window_period=0, partial_rotary=True),
    "smollm3": Architecture("smollm3", _DENSE, interleaved=True),
}
