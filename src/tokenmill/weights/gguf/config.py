"""GGUF metadata, as config.json and generation_config.json would put it."""

import reprlib

from tokenmill.weights.gguf.architectures import ARCHITECTURES, WITH_EXPERTS, Architecture
from tokenmill.weights.gguf.header import GgufHeader
from tokenmill.weights.gguf.metadata import Metadata, Settings
from tokenmill.weights.gguf.pooling import classifier
from tokenmill.weights.gguf.rope import read_rope

# Features, each with the value that leaves it off. An architecture may honour some.
_OFF = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.temperature_scale": 0,
    "attn_logit_softcapping": 0,
    "embedding_scale": 0,
    "expert_count": 0,
    "expert_gating_func": 1,  # Softmax.
    "expert_group_count": 0,
    "expert_weights_scale": 1,
    "final_logit_softcapping": 0,
    "hidden_activation": "silu",
    "logit_scale": 0,
    "residual_scale": 0,
    "rope.dimension_sections": [],
    "rope.scaling.alpha": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
_ROTATED_WEIGHTS = "prism.hadamard.version"
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    # These are not honoured, which start-up says.
    **{name: name for name in ("mirostat", "penalty_last_n", "xtc_probability")},
}


def read_architecture(header: GgufHeader) -> Architecture:
    if (kind := header.need("general.architecture", str)) not in ARCHITECTURES:
        choices = ", ".join(ARCHITECTURES)
        raise header.unsupported(f"the architecture {reprlib.repr(kind)}", f"use one of {choices}")
    if kind in WITH_EXPERTS and header.values.get(f"{kind}.expert_count"):
        return WITH_EXPERTS[kind]
    return ARCHITECTURES[kind]


def read_config(header: GgufHeader, architecture: Architecture) -> Settings:
    meta = Metadata(header)
    config = {
        **_common(meta),
        **read_rope(meta),
        **_windows(meta, architecture.window_period),
        **architecture.implied,
        **{name: meta.size(key) for key, name in architecture.sizes.items()},
        **{name: one or None for name, one in meta.renamed(dict(architecture.numbers)).items()},
        "model_type": architecture.model_type,
    }
    for rule in architecture.rules:
        config |= rule(meta)
    config |= classifier(meta, config["model_type"])
    if "num_key_value_heads" not in config:
        config["num_key_value_heads"] = meta.size("attention.head_count_kv", meta.heads)
    if architecture.epsilon not in config:
        config[architecture.epsilon] = meta.need("attention.layer_norm_rms_epsilon", float)
    _refuse_the_rest(meta, architecture, config)
    return config


def read_sampling(header: GgufHeader) -> Settings:
    values = {name: header.values.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    values["suppress_tokens"] = header.values.get("tokenizer.ggml.suppress_tokens")
    return {name: value for name, value in values.items() if value is not None}


def _common(meta: Metadata) -> Settings:
    tensors, biased = meta.header.tensors, meta.has_tensor("attn_q.bias", "attn_qkv.bias")
    if "token_embd.weight" not in tensors:
        raise meta.header.damaged("it lacks the tensor token_embd.weight")
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": meta.layers,
        "unused_layers": list(range(meta.layers, meta.blocks)),
        **({"mtp_joined_projection": True} if meta.blocks > meta.layers else {}),
        "max_position_embeddings": meta.size("context_length"),
        "hidden_size": meta.hidden,
        "num_attention_heads": meta.heads,
        "head_dim": meta.head_dim,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": biased,
        "qkv_bias": biased,
        "mlp_bias": meta.has_tensor("ffn_up.bias"),
    }


def _windows(meta: Metadata, period: int | None) -> Settings:
    if period is None:
        return {}
    window = meta.size(key := "attention.sliding_window", 0, least=0)
    slides = meta.pattern(f"{key}_pattern", f"{key}_pattern", period if window else 1)
    kinds = ["sliding_attention" if one else "full_attention" for one in slides]
    return {"sliding_window": window or None, "layer_types": kinds}


def _refuse_the_rest(meta: Metadata, architecture: Architecture, config: Settings) -> None:
    plain = _OFF | {
        "attention.value_length": meta.head_dim,
        "rope.freq_base_swa": config["rope_theta"],
    }
    for key in sorted(plain.keys() - meta.honoured):
        meta.require(key, plain[key])
    if not architecture.partial_rotary:
        meta.require("rope.dimension_count", meta.head_dim)
    key, context = "attention.sliding_window", config["max_position_embeddings"]
    if key not in meta.honoured and 0 < meta.size(key, 0, least=0) < context:
        raise meta.unsupported(key)
    if (key := "attention.rope_pattern") not in meta.honoured:
        meta.require(key, [True] * meta.blocks)
    if _ROTATED_WEIGHTS in meta.header.values:
        raise meta.header.unsupported(_ROTATED_WEIGHTS)
