"""A file's rotary positions, as config.json would put them."""

import reprlib

from tokenmill.weights.gguf.metadata import Metadata, Settings, share

# Each has a divisor for each frequency. The first is Llama 3's scaling, and the others LongRoPE's.
ROPE_TENSORS = _DIVISORS, _LONG, _SHORT = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)
_ORIGINAL = {"original_context_length": "original_max_position_embeddings"}
_LONGROPE = _ORIGINAL | {"attn_factor": "attention_factor"}
_YARN = _ORIGINAL | {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_STILL = 1e30  # The divisor of a pair that does not turn.


def read_rope(meta: Metadata) -> Settings:
    dims, parameters = _dims(meta), rope_parameters(meta)
    settings = {
        "rope_parameters": parameters,
        "rope_theta": parameters["rope_theta"],
        "partial_rotary_factor": share(dims, meta.head_dim),
    }
    if _DIVISORS in meta.header.tensors:
        settings["rope_divisors"] = meta.vector(_DIVISORS, dims // 2)
    return settings


def rope_parameters(meta: Metadata) -> Settings:
    return _scaling(meta) | {"rope_theta": meta.get("rope.freq_base", float) or 1e4}


def proportional_rope(meta: Metadata) -> Settings:
    """Full layers turn only a head's first pairs, and sliding layers have a base of their own."""
    divisors = meta.vector(_DIVISORS, meta.head_dim // 2)
    turned = divisors.count(1)
    if not all(abs(one / _STILL - 1) < 1e-6 for one in divisors[turned:]):
        raise meta.header.unsupported(f"a {_DIVISORS} that stretches the frequencies")
    if (full := rope_parameters(meta))["rope_type"] != "default":
        raise meta.unsupported("rope.scaling.factor")
    full |= {"rope_type": "proportional", "partial_rotary_factor": share(turned, len(divisors))}
    sliding = {"rope_type": "default", "rope_theta": meta.get("rope.freq_base_swa", float) or 1e4}
    return {
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "rope_divisors": None,
    }


def _dims(meta: Metadata) -> int:
    return meta.size("rope.dimension_count", meta.head_dim, least=0)


def _scaling(meta: Metadata) -> Settings:
    kind, tensors = meta.get("rope.scaling.type", str) or "linear", meta.header.tensors
    if kind == "longrope" or _LONG in tensors or _SHORT in tensors:
        return meta.renamed(_LONGROPE, "rope.scaling.") | {
            "rope_type": "longrope",
            "long_factor": meta.vector(_LONG, _dims(meta) // 2),
            "short_factor": meta.vector(_SHORT, _dims(meta) // 2),
        }
    if kind not in ("none", "linear", "yarn"):
        raise meta.header.unsupported(f"the rope type {reprlib.repr(kind)}")
    # The second is the older key.
    factor = meta.get("rope.scaling.factor", float) or meta.get("rope.scale_linear", float)
    if kind == "none" or not factor:
        return {"rope_type": "default"}
    rope: Settings = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope |= meta.renamed(_YARN, "rope.scaling.")
        # The converter has one key for the whole scale and for a multiplier, which is below 1.
        if isinstance(scale := rope.get("attention_factor"), float) and scale < 1:
            rope["attn_factor"] = rope.pop("attention_factor")
    return rope
