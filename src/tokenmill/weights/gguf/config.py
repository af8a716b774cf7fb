"""GGUF metadata, as config.json and generation_config.json would put it."""

import reprlib
from typing import Any

from tokenmill.weights.gguf.header import Header

ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's rope scaling, worked out for each frequency.

_ARCHITECTURES = ("llama", "qwen2", "qwen3", "smollm3")  # Mistral is written as llama.
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
# Features that are not implemented, each with the value that leaves it off.
_OFF = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attn_logit_softcapping": 0,
    "embedding_scale": 0,
    "expert_count": 0,
    "final_logit_softcapping": 0,
    "hidden_activation": "silu",
    "logit_scale": 0,
    "pooling_type": 0,
    "residual_scale": 0,
    "rope.dimension_sections": [],
    "rope.scaling.alpha": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_config(header: Header) -> dict[str, Any]:
    kind, tensors = header.need("general.architecture", str), header.tensors
    if kind not in _ARCHITECTURES:
        choices = ", ".join(_ARCHITECTURES)
        raise header.unsupported(f"the architecture {reprlib.repr(kind)}", f"use one of {choices}")
    if "token_embd.weight" not in tensors:
        raise header.damaged("it lacks the tensor token_embd.weight")

    def size(key: str, default: int | None = None) -> int:
        if default is not None and f"{kind}.{key}" not in header.values:
            return default
        if (value := header.need(f"{kind}.{key}", int)) < 1:
            raise header.damaged(f"{kind}.{key} is {value}")
        return value

    sizes = {name: size(key) for key, name in _SIZES.items()}
    heads, layers = sizes["num_attention_heads"], sizes["num_hidden_layers"]
    head_dim = size("attention.key_length", sizes["hidden_size"] // heads)
    whole_heads = {"attention.value_length": head_dim, "rope.dimension_count": head_dim}
    for key, off in (_OFF | whole_heads).items():
        if (value := header.values.get(f"{kind}.{key}", off)) != off:
            raise header.unsupported(f"{kind}.{key}={reprlib.repr(value)}")

    window = header.get(f"{kind}.attention.sliding_window", int) or None
    config: dict[str, Any] = {
        **sizes,
        "model_type": kind,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "head_dim": head_dim,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "rms_norm_eps": header.need(f"{kind}.attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(header, f"{kind}.rope"),
        "sliding_window": window,
        "use_sliding_window": bool(window),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }
    if (key := f"{kind}.attention.rope_pattern") in header.values:
        config["no_rope_layers"] = rotating = header.items(key, int, layers)
        if kind != "smollm3" and not all(rotating):
            raise header.unsupported(key)
    if divisors := tensors.get(ROPE_DIVISORS):
        if divisors.shape != (head_dim // 2,):
            raise header.damaged(f"{ROPE_DIVISORS} has the shape {divisors.shape}")
        config["rope_divisors"] = divisors.floats().tolist()
    return config


def _rope(header: Header, prefix: str) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": header.get(f"{prefix}.freq_base", float) or 1e4}
    factor = header.get(f"{prefix}.scaling.factor", float)
    factor = factor or header.get(f"{prefix}.scale_linear", float)  # The older key.
    kind = header.get(f"{prefix}.scaling.type", str) or "linear"
    if kind not in ("none", "linear", "yarn"):
        raise header.unsupported(f"the rope type {reprlib.repr(kind)}")
    if kind == "none" or not factor:
        return rope
    yarn = _renamed(header, f"{prefix}.scaling", _YARN) if kind == "yarn" else {}
    return rope | yarn | {"rope_type": kind, "factor": factor}


def read_sampling(header: Header) -> dict[str, Any]:
    return _renamed(header, "general.sampling", _SAMPLING)


def _renamed(header: Header, prefix: str, names: dict[str, str]) -> dict[str, Any]:
    values = {name: header.values.get(f"{prefix}.{key}") for key, name in names.items()}
    return {name: value for name, value in values.items() if value is not None}
