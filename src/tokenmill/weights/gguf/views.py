"""A file's tensors as a model asks for them: llama.cpp's conversion, undone."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill import numerics
from tokenmill.weights.coding import Floats
from tokenmill.weights.gguf.architectures import Architecture
from tokenmill.weights.gguf.blocks import QUANTISED
from tokenmill.weights.gguf.config import ROPE_TENSORS
from tokenmill.weights.gguf.header import GgufHeader
from tokenmill.weights.gguf.tensor import GgufTensor, Indices
from tokenmill.weights.tensor import Shapes, check_shapes

# GGUF's words, and Hugging Face's. Those in a layer leave out its prefix and an expert's number.
_WORDS = {
    ours: theirs
    for theirs, words in {
        "token_embd": "model.embed_tokens transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "model.norm transformer.ln_f",
        "output": "lm_head",
        "attn_norm": "input_layernorm ln_1",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_qkv": "self_attn.qkv_proj attn.c_attn linear_attn.in_proj_qkv",
        "attn_output": "self_attn.o_proj attn.c_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_sinks.weight": "self_attn.sinks",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_norm": "pre_feedforward_layernorm ln_2",
        "post_ffw_norm": "post_feedforward_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj mlp.gate_up_proj mlp.c_fc",
        "ffn_down": "mlp.down_proj mlp.c_proj",
        "ffn_gate_inp": "mlp.gate mlp.router block_sparse_moe.gate",
        "ffn_gate_exps": "mlp.experts.gate_proj block_sparse_moe.experts.w1",
        "ffn_up_exps": "mlp.experts.up_proj block_sparse_moe.experts.w3",
        "ffn_down_exps": "mlp.experts.down_proj block_sparse_moe.experts.w2",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
    }.items()
    for ours in words.split()
}
# Matrices that a file may hold as one, in the order of their rows.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_ba": ("ssm_beta", "ssm_alpha"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# Of activations and KV, which we round ourselves.
_IDLE_SCALES = "input_scale", "k_scale", "v_scale"
_OURS = re.compile(r"(?:\w+\.\w+\.(\d+)\.)?(.*?)(?:(\.\d+)(\.\w+))?(\.weight|\.bias)?")
_THEIRS = re.compile(r"(?:blk\.(\d+)\.)?([^.]*).*")


class Views:
    """Maps a file's tensors to Hugging Face's names and layouts, without reading them."""

    def __init__(
        self, header: GgufHeader, architecture: Architecture, config: dict[str, Any]
    ) -> None:
        self._header, self._architecture, self._config = header, architecture, config
        self._words = _WORDS | {"post_attention_layernorm": architecture.post_attention_norm}

    def tensors(self, shapes: Shapes) -> dict[str, GgufTensor]:
        names = {ours: self._stored_name(ours) for ours in shapes}
        wanted = {names[ours]: shape for ours, shape in shapes.items()}
        tensors = {
            part: tensor
            for whole in self._unstacked().items()
            for part, tensor in self._parted(*whole, wanted).items()
        }
        remedy = "the file's metadata disagrees with its tensors, so get it again"
        check_shapes(tensors, wanted, self._header.file, remedy)
        return {ours: self._restored(theirs, tensors[theirs]) for ours, theirs in names.items()}

    def _stored_name(self, name: str) -> str:
        """An expert's is like blk.0.ffn_up_exps.7.weight."""
        layer, start, expert, end, suffix = _groups(_OURS, name)
        return (layer and f"blk.{layer}.") + self._words[start + end] + expert + suffix

    def _unstacked(self) -> dict[str, GgufTensor]:
        """With experts one by one, and without what is no part of the model's graph."""
        tensors: dict[str, GgufTensor] = {}
        for name, tensor, scale in self._with_scales():
            layer, word = _groups(_THEIRS, name)
            if name in ROPE_TENSORS or int(layer or -1) in self._config["unused_layers"]:
                continue
            if word.endswith("_exps") and len(tensor.shape) > 1:
                experts = tensor.unstacked()
                factors = self._factors(name, scale, len(experts), tensor.shape[1])
                for index, (one, factor) in enumerate(zip(experts, factors, strict=True)):
                    tensors[name.replace(word, f"{word}.{index}")] = replace(one, factor=factor)
            else:
                [factor] = self._factors(name, scale, 1, tensor.shape[0])
                tensors[name] = replace(tensor, factor=factor)
        return tensors

    def _with_scales(self) -> list[tuple[str, GgufTensor, GgufTensor | None]]:
        """Each tensor, and a quantised matrix's `.scale` beside it."""
        tensors, scales = dict(self._header.tensors), {}
        for name, tensor in self._header.tensors.items():
            module, _, part = name.rpartition(".")
            if part == "weight" and tensor.kind in QUANTISED:
                scales[name] = tensors.pop(f"{module}.scale", None)
            elif part in _IDLE_SCALES:
                del tensors[name]
        return [(name, tensor, scales.get(name)) for name, tensor in tensors.items()]

    def _factors(
        self, name: str, scale: GgufTensor | None, count: int, rows: int
    ) -> Sequence[GgufTensor | None]:
        """For `count` stacked matrices, from one value for all, for each, or for each row."""
        if not scale:
            return [None] * count
        values = math.prod(scale.shape)
        if scale.kind in QUANTISED or values not in (1, count, count * rows):
            raise self._header.damaged(
                f"the scale of {name} is {scale.kind} of shape {scale.shape}"
            )
        if values == 1:
            return [replace(scale, stored=(1,))] * count
        return replace(scale, stored=(count, values // count)).unstacked()

    def _parted(self, name: str, tensor: GgufTensor, wanted: Shapes) -> dict[str, GgufTensor]:
        """One that does not fit stays as it is, for the check of shapes to name."""
        if wanted.get(name) == (1, *tensor.shape):  # Writers may drop a leading 1.
            return {name: replace(tensor, stored=wanted[name])}
        _, word = _groups(_THEIRS, name)
        parts = [name.replace(word, part) for part in _JOINED.get(word, ())]
        sizes = [wanted[part][0] for part in parts if part in wanted]
        if len(sizes) < len(parts) or sum(sizes) != tensor.shape[0]:
            return {name: tensor}
        rows = np.arange(sum(sizes))
        if word == "ssm_ba":  # Each key head has its betas, and then its decays.
            rows = _transposed(len(rows), self._config["linear_num_key_heads"], 2)
        split = np.split(rows, np.cumsum(sizes[:-1]))
        return {part: tensor.take(own) for part, own in zip(parts, split, strict=True)}

    def _restored(self, name: str, tensor: GgufTensor) -> GgufTensor:
        architecture, (_, word), count = self._architecture, _groups(_THEIRS, name), tensor.shape[0]
        if architecture.interleaved and word in ("attn_q", "attn_k"):
            size = self._config["head_dim"]
            starts = np.arange(0, count, size)[:, None]
            return tensor.take((starts + _transposed(size, size // 2, 2)).ravel())
        if architecture.norms_plus_one and word.endswith("norm") and word != "ssm_norm":
            return replace(tensor, change=lambda weights: weights - np.float32(1))
        if word == "ssm_a":
            tensor = replace(tensor, change=functools.partial(self._log_rates, name))
        return self._grouped(word, tensor) if architecture.tiled else tensor

    def _log_rates(self, name: str, rates: Floats) -> Floats:
        """They are checked as they are read, so that planning reads only the file's header."""
        if not (rates < 0).all():
            raise self._header.damaged(f"{name} is not all negative")
        return numerics.log(-rates).astype(np.float32)

    def _grouped(self, word: str, tensor: GgufTensor) -> GgufTensor:
        """With the value heads of each key head together."""
        keys, heads = (self._config[f"linear_num_{kind}_heads"] for kind in ("key", "value"))
        if word == "ssm_out":
            return replace(tensor, runs=_transposed(heads, heads // keys, keys))
        if word in ("attn_qkv", "attn_gate", "ssm_conv1d"):
            values = heads * self._config["linear_value_head_dim"]
        elif word in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            values = heads
        else:
            return tensor
        start = tensor.shape[0] - values  # Queries and keys come first.
        order = start + _transposed(values, heads // keys, keys)
        return tensor.take(np.concatenate([np.arange(start), order]))


def _transposed(count: int, outer: int, inner: int) -> Indices:
    """The indices that turn `count` items from [outer, inner, rest] to [inner, outer, rest]."""
    return np.arange(count).reshape(outer, inner, -1).swapaxes(0, 1).ravel()


def _groups(pattern: re.Pattern[str], name: str) -> tuple[str, ...]:
    match = pattern.fullmatch(name)
    assert match  # Both patterns fit any name.
    return match.groups("")
