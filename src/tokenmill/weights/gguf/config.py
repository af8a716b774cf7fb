"""GGUF metadata, as config.json and generation_config.json would put it."""

import reprlib
from typing import Any

from tokenmill import numerics
from tokenmill.weights.gguf.architectures import ARCHITECTURES, MIXTRAL, Architecture
from tokenmill.weights.gguf.header import GgufHeader

# Each has a divisor for each frequency. The first is Llama 3's scaling, and the others LongRoPE's.
ROPE_TENSORS = _LLAMA3, _LONG, _SHORT = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)

_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_GPT2_SIZES = dict(zip(_SIZES, ("n_layer", "n_positions", "n_embd", "n_head"), strict=True))
# Features, each with the value that leaves it off. An architecture may honour some.
_OFF = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.sliding_window": 0,
    "attn_logit_softcapping": 0,
    "embedding_scale": 0,
    "expert_count": 0,
    "expert_gating_func": 1,  # Softmax.
    "expert_group_count": 0,
    "expert_weights_scale": 1,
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
_ROTATED_WEIGHTS = "prism.hadamard.version"
_ORIGINAL = {"original_context_length": "original_max_position_embeddings"}
_LONGROPE = _ORIGINAL | {"attn_factor": "attention_factor"}
_YARN = _ORIGINAL | {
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
# A file does not say how Gemma scales its scores. The 27B models differ, and have these depths.
_GEMMA_27B = {"gemma2": 46, "gemma3": 62}
# The converter drops the window of Mistral 7B v0.1 and its descendants. These tell them apart.
_FIRST_MISTRAL = {
    "llama.block_count": 32,
    "llama.context_length": 32_768,
    "llama.feed_forward_length": 14_336,
    "llama.rope.freq_base": 1e4,
}


def read_architecture(header: GgufHeader) -> Architecture:
    if (kind := header.need("general.architecture", str)) not in ARCHITECTURES:
        choices = ", ".join(ARCHITECTURES)
        raise header.unsupported(f"the architecture {reprlib.repr(kind)}", f"use one of {choices}")
    if kind == "llama" and header.values.get("llama.expert_count"):
        return MIXTRAL
    return ARCHITECTURES[kind]


def read_config(header: GgufHeader, architecture: Architecture) -> dict[str, Any]:
    return _Reader(header, architecture).config()


def read_sampling(header: GgufHeader) -> dict[str, Any]:
    return _renamed(header, "general.sampling", _SAMPLING)


class _Reader:
    """Builds a config from the metadata. Its keys leave out the architecture's name."""

    def __init__(self, header: GgufHeader, architecture: Architecture) -> None:
        self._header, self._architecture = header, architecture
        self._kind = header.need("general.architecture", str)
        self._honoured = {*architecture.sizes, *architecture.numbers}

        self._blocks = self._size("block_count")
        # Those at the end that predict further tokens are not used.
        self._layers = self._blocks - self._size("nextn_predict_layers", 0, least=0)
        if not 0 < self._layers <= self._blocks <= len(header.tensors):
            raise header.damaged(f"{self._kind}.block_count is {self._blocks:,}")
        self._heads, self._hidden = map(self._size, ("attention.head_count", "embedding_length"))
        self._head_dim = self._size("attention.key_length", self._hidden // self._heads)
        self._rotary_dims = self._size("rope.dimension_count", self._head_dim)

    def config(self) -> dict[str, Any]:
        header, architecture, tensors = self._header, self._architecture, self._header.tensors
        if "token_embd.weight" not in tensors:
            raise header.damaged("it lacks the tensor token_embd.weight")
        sizes = {**(_GPT2_SIZES if self._kind == "gpt2" else _SIZES), **architecture.sizes}
        numbers = _renamed(header, self._kind, dict(architecture.numbers))
        biased = any(name.endswith(("attn_q.bias", "attn_qkv.bias")) for name in tensors)
        config: dict[str, Any] = {
            **architecture.implied,
            **{name: self._size(key) for key, name in sizes.items()},
            **{name: number or None for name, number in numbers.items()},
            **self._windows(),
            **self._rotary(),
            "model_type": architecture.model_type,
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "num_hidden_layers": self._layers,
            "unused_layers": list(range(self._layers, self._blocks)),
            "head_dim": self._head_dim,
            "num_key_value_heads": self._size("attention.head_count_kv", self._heads),
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": biased,
            "qkv_bias": biased,
            "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        }
        if self._kind == "gpt2":
            config["layer_norm_epsilon"] = self._number("attention.layer_norm_epsilon")
        else:
            config["rms_norm_eps"] = self._number("attention.layer_norm_rms_epsilon")
        if self._kind == "granite" and not config.get("attention_multiplier"):
            config["attention_multiplier"] = numerics.power(self._head_dim, -0.5)
        if self._kind in _GEMMA_27B:
            large = self._layers == _GEMMA_27B[self._kind]
            scalar = self._hidden / self._heads if large else self._head_dim
            config["query_pre_attn_scalar"] = scalar
        if "ssm.state_size" in sizes:
            config |= self._deltas(config["linear_num_value_heads"])
        self._refuse_the_rest(config["rope_parameters"]["rope_theta"])
        return config

    def _refuse_the_rest(self, theta: float) -> None:
        header, plain = self._header, _OFF | {"attention.value_length": self._head_dim}
        plain["rope.freq_base_swa"] = theta
        if not self._architecture.partial_rotary:
            plain["rope.dimension_count"] = self._head_dim
        if self._kind == "granite":
            plain["rope.scaling.finetuned"] = True  # Or else it has no rotary.
        for key, off in plain.items():
            value = header.values.get(f"{self._kind}.{key}", off)
            if value != off and key not in self._honoured:
                raise header.unsupported(f"{self._kind}.{key}={reprlib.repr(value)}")
        if _ROTATED_WEIGHTS in header.values:
            raise header.unsupported(_ROTATED_WEIGHTS)

    def _windows(self) -> dict[str, Any]:
        key, period = "attention.sliding_window", self._architecture.window_period
        values = self._header.values
        mistral = all(values.get(name) == value for name, value in _FIRST_MISTRAL.items())
        window = self._size(key, 4096 if mistral or self._kind == "gemma2" else 0, least=0)
        if period is None:
            if window >= self._size("context_length"):
                self._honoured.add(key)
            return {}
        self._honoured.add(key)
        slides = self._pattern(f"{key}_pattern", f"{key}_pattern", period if window else 1)
        kinds = ["sliding_attention" if one else "full_attention" for one in slides]
        return {"sliding_window": window or None, "layer_types": kinds}

    def _deltas(self, heads: int) -> dict[str, Any]:
        self._honoured.add("rope.dimension_sections")  # In text, all of their axes agree.
        recurs = self._pattern("attention.recurrent_layers", "full_attention_interval", 4)
        return {
            "layer_types": ["linear_attention" if one else "full_attention" for one in recurs],
            "linear_value_head_dim": self._size("ssm.inner_size") // heads,
        }

    def _pattern(self, flags: str, period: str, usual: int) -> list[int]:
        """For each layer, whether it is other than full attention: by `flags`, or by a `period`."""
        if isinstance(self._header.values.get(key := f"{self._kind}.{flags}"), list):
            return self._header.items(key, int, self._blocks)[: self._layers]
        every = self._size(period, usual, least=0)
        return [not every or (layer + 1) % every > 0 for layer in range(self._layers)]

    def _rotary(self) -> dict[str, Any]:
        header = self._header
        config: dict[str, Any] = {
            "rope_parameters": self._scaling()
            | {"rope_theta": header.get(f"{self._kind}.rope.freq_base", float) or 1e4},
            "partial_rotary_factor": self._rotary_dims / self._head_dim,
        }
        if (key := f"{self._kind}.attention.rope_pattern") in header.values:
            config["no_rope_layers"] = rotating = header.items(key, int, self._blocks)
            if self._kind != "smollm3" and not all(rotating):
                raise header.unsupported(key)
        if _LLAMA3 in header.tensors:
            config["rope_divisors"] = self._divisors(_LLAMA3)
        return config

    def _scaling(self) -> dict[str, Any]:
        header, prefix = self._header, f"{self._kind}.rope.scaling"
        kind = header.get(f"{prefix}.type", str) or "linear"
        if kind == "longrope" or _LONG in header.tensors or _SHORT in header.tensors:
            self._honoured.add("rope.scaling.attn_factor")
            return _renamed(header, prefix, _LONGROPE) | {
                "rope_type": "longrope",
                "long_factor": self._divisors(_LONG),
                "short_factor": self._divisors(_SHORT),
            }
        if kind not in ("none", "linear", "yarn"):
            raise header.unsupported(f"the rope type {reprlib.repr(kind)}")
        factor = header.get(f"{prefix}.factor", float)
        factor = factor or header.get(f"{self._kind}.rope.scale_linear", float)  # The older key.
        if kind == "none" or not factor:
            return {"rope_type": "default"}
        rope = {"rope_type": kind, "factor": factor}
        if kind == "yarn":  # Earlier files of gpt-oss leave out that it does not truncate.
            rope |= {"truncate": self._kind != "gpt-oss"} | _renamed(header, prefix, _YARN)
            # The converter has one key for the whole scale and for a multiplier, which is below 1.
            if isinstance(scale := rope.get("attention_factor"), float) and scale < 1:
                rope["attn_factor"] = rope.pop("attention_factor")
        return rope

    def _divisors(self, name: str) -> list[float]:
        if not (tensor := self._header.tensors.get(name)):
            raise self._header.damaged(f"it lacks the tensor {name}")
        if tensor.shape != (self._rotary_dims // 2,):
            raise self._header.damaged(f"{name} has the shape {tensor.shape}")
        return list(map(float, tensor.floats()))

    def _number(self, key: str) -> float:
        return self._header.need(f"{self._kind}.{key}", float)

    def _size(self, key: str, default: int | None = None, least: int = 1) -> int:
        header, key = self._header, f"{self._kind}.{key}"
        if default is not None and key not in header.values:
            return default
        each = isinstance(header.values.get(key), list)  # One for each layer.
        sizes = set(header.items(key, int) if each else [header.need(key, int)])
        if len(sizes) != 1:
            raise header.unsupported(f"layers that differ in {key}")
        if (size := sizes.pop()) < least:
            raise header.damaged(f"{key} is {size}")
        return size


def _renamed(header: GgufHeader, prefix: str, names: dict[str, str]) -> dict[str, Any]:
    values = {name: header.values.get(f"{prefix}.{key}") for key, name in names.items()}
    return {name: value for name, value in values.items() if value is not None}
