"""Rotary frequencies, and the ways of stretching them over a longer context."""

import logging
import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill import numerics
from tokenmill.backends.layers import LongRope, Rotary
from tokenmill.errors import range_problem
from tokenmill.models.config import Config, unsupported

logger = logging.getLogger(__name__)

ORIGINAL = "original_max_position_embeddings"
_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", ORIGINAL}
_COMMON_KEYS |= {"mrope_section", "mrope_interleaved"}  # In text, all of their axes agree.
_YARN_SCALES = {"attention_factor", "attn_factor", "mscale", "mscale_all_dim"}
_KEYS = {
    "default": set(),
    "dynamic": set(),  # It stretches only past max_position_embeddings, where our context ends.
    "linear": set(),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "longrope": {"attention_factor", "long_factor", "short_factor"},
    "proportional": set(),  # Its partial rotary keeps the frequencies of a whole head.
    "yarn": {"beta_fast", "beta_slow", "truncate", *_YARN_SCALES},
}


def rope_settings(config: Config) -> Config:
    """The config's rope parameters, under their older name or their newer."""
    return config.part("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def rope_type(rope: Config) -> str:
    return str(rope.get("rope_type", rope.get("type", "default")))


def read_rope(config: Config, head_dim: int) -> tuple[Rotary, int]:
    """The rotary, and the context that it reaches."""
    given = config.get("rope_scaling") or config.get("rope_parameters", {})
    if not isinstance(given, dict):
        raise unsupported(f"rope_scaling={given!r}")
    rope = Config(given)
    kind = rope_type(rope)
    if kind not in _KEYS:
        raise unsupported(f"the rope type {kind!r}", _KEYS)
    if any(isinstance(value, dict) for value in given.values()):
        raise unsupported("rope parameters for each type of layer")
    if unused := ", ".join(sorted(given.keys() - _COMMON_KEYS - _KEYS[kind])):
        logger.warning(f"as in transformers, the rope type {kind} ignores the config's {unused}")
    config.require("rope_interleaved", False)
    share = rope.number("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    turned = int(share * head_dim // 2) if kind == "proportional" else head_dim
    share = 1 if kind == "proportional" else share
    if not 0 < (dims := int(head_dim * share)) <= head_dim or dims % 2:
        raise unsupported(f"partial_rotary_factor={share} with a head_dim of {head_dim}")

    context = config.size("max_position_embeddings", 2048)
    original = config.size(ORIGINAL, rope.get(ORIGINAL, context))
    theta = rope.number("rope_theta", config.get("rope_theta", 10_000.0))
    frequencies = np.array([numerics.power(theta, -dim / dims) for dim in range(0, dims, 2)])
    if config.items("rope_divisors"):  # A GGUF file's form of the llama3 kind.
        frequencies /= _divisors(config, "rope_divisors", dims)

    # Each kind divides some share of each frequency by the factor.
    factor, scale = 1.0, 1.0
    stretched = np.ones_like(frequencies)
    if kind == "linear":
        factor = rope.number("factor")
    elif kind == "proportional":
        factor, frequencies[turned:] = rope.number("factor", 1), 0
    elif kind == "llama3":
        factor = rope.number("factor")
        turns = original * frequencies / (2 * math.pi)
        stretched -= _ramp(turns, rope.number("low_freq_factor"), rope.number("high_freq_factor"))
    elif kind == "yarn":
        factor = rope.number("factor", context / original)
        stretched = _yarn_ramp(rope, dims, theta, original)
        # vLLM multiplies by `attn_factor`, and configs that have it count on that.
        scale = _yarn_scale(rope, factor) * rope.number("attn_factor", 1)
        scale = rope.number("attention_factor", scale)
        context = max(context, int(original * factor))
    elif kind == "longrope":
        short, long = (
            tuple((frequencies / _divisors(rope, name, dims)).tolist())
            for name in ("short_factor", "long_factor")
        )
        growth = _log(max(rope.number("factor", context / original), 1), max(original, 2))
        scale = rope.number("attention_factor", math.sqrt(1 + growth))
        short_context = min(original, context)
        return LongRope(short, scale, long_frequencies=long, short_context=short_context), context
    frequencies *= 1 - stretched + stretched / factor
    return Rotary(tuple(frequencies.tolist()), scale), context


def with_axes(rotary: Rotary, sections: list[int]) -> Rotary:
    """Qwen's interleaved M-RoPE. Time, row and column take turns, and time takes what is left."""
    if len(sections) < 3 or any(range_problem("", one, 0, 4096) for one in sections):
        raise unsupported("an mrope_section that is not three counts")
    axes = (i % 3 if i // 3 < sections[i % 3] else 0 for i in range(len(rotary.frequencies)))
    return replace(rotary, axes=tuple(axes))


def latent_scale(config: Config) -> float:
    """What YaRN multiplies the scores of latent attention by, beside its rotary's own scale."""
    rope = rope_settings(config)
    if rope_type(rope) == "default" or not rope.get("mscale_all_dim"):
        return 1
    scale = 1 + _yarn_growth(rope.number("factor")) * rope.number("mscale_all_dim")
    return scale * scale


def _divisors(config: Config, name: str, dims: int) -> list[float]:
    divisors = config.items(name)
    if len(divisors) != dims // 2 or any(range_problem("", one, 1e-30, 1e30) for one in divisors):
        raise unsupported(f"a {name} that is not one positive number a frequency")
    return divisors


def _log(x: float, base: float) -> float:
    return float(numerics.log(x)) / float(numerics.log(base))


def _ramp(x: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    return np.clip((x - low) / ((high - low) or 1e-3), 0, 1)


def _yarn_ramp(rope: Config, head_dim: int, theta: float, original: int) -> NDArray[np.float64]:
    def index_that_turns(times: float) -> float:
        return head_dim / 2 * _log(original / (2 * math.pi * times), theta)

    low = index_that_turns(rope.number("beta_fast", 32))
    high = index_that_turns(rope.number("beta_slow", 1))
    if rope.values.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(head_dim // 2, dtype=np.float64), max(low, 0), min(high, head_dim - 1))


def _yarn_growth(factor: float) -> float:
    return 0.1 * float(numerics.log(max(factor, 1)))


def _yarn_scale(rope: Config, factor: float) -> float:
    growth = _yarn_growth(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
