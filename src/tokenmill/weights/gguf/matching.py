"""Cuts, joins and reshapes a file's tensors into those that a model asks for. It reads none."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tokenmill.weights.gguf.blocks import QUANTISED
from tokenmill.weights.gguf.header import GgufHeader
from tokenmill.weights.gguf.metadata import Settings
from tokenmill.weights.gguf.names import TABLE, Name
from tokenmill.weights.gguf.rope import ROPE_TENSORS
from tokenmill.weights.gguf.tensor import GgufTensor, transposed
from tokenmill.weights.latents import HeadsPart
from tokenmill.weights.rows import Concatenated
from tokenmill.weights.tensor import Shapes, Tensor, check_shapes

# Matrices that a file may hold as one, in the order of their rows.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ssm_ba": ("ssm_beta", "ssm_alpha"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# And those that it holds apart.
_APART = {
    "ffn_gate_up": ("ffn_gate", "ffn_up"),
    "ffn_gate_up_shexp": ("ffn_gate_shexp", "ffn_up_shexp"),
    "indexer.qk_proj": ("indexer.q_proj", "indexer.k_proj"),
}
# Of activations and KV, which we round ourselves.
_IDLE_SCALES = "input_scale", "k_scale", "v_scale"
_Named = Iterator[tuple[str, GgufTensor]]


class Matcher:
    """Finds the wanted tensors in a file. What does not fit stays as it is, to be refused."""

    def __init__(self, header: GgufHeader, config: Settings, spare: str, wanted: Shapes) -> None:
        """`wanted` has GGUF's names. `spare` is a pattern of the words that may be left over."""
        self._header, self._config, self._spare, self._wanted = header, config, spare, wanted

    def tensors(self) -> dict[str, Tensor]:
        stored = {
            name: self._reshaped(name, part)
            for whole in self._unstacked()
            for name, part in self._parted(*whole)
        }
        tensors: dict[str, Tensor] = {}
        for name in self._wanted:
            if tensor := stored.pop(name, None) or self._assembled(Name.parse(name), stored):
                tensors[name] = tensor
        tensors |= {name: tensor for name, tensor in stored.items() if not self._is_spare(name)}
        remedy = "the file's metadata disagrees with its tensors, so get it again"
        check_shapes(tensors, self._wanted, self._header.file, remedy)
        return tensors

    def _is_spare(self, name: str) -> bool:
        return name not in self._wanted and bool(re.fullmatch(self._spare, Name.parse(name).word))

    def _unstacked(self) -> _Named:
        """With experts one by one, and without what is no part of the model's graph."""
        unused = {f"blk.{layer}." for layer in self._config["unused_layers"]}
        for text, tensor, scale in self._with_scales():
            name = Name.parse(text)
            if text in ROPE_TENSORS or name.block in unused:
                continue
            if name.word.endswith("_exps") and len(tensor.shape) > 1:
                experts = tensor.unstacked()
                factors = self._factors(text, scale, len(experts), tensor.shape[1])
                for index, (one, factor) in enumerate(zip(experts, factors, strict=True)):
                    yield str(name._replace(expert=f".{index}")), replace(one, factor=factor)
            else:
                [factor] = self._factors(text, scale, 1, math.prod(tensor.shape[:-1]))
                yield text, replace(tensor, factor=factor)

    def _with_scales(self) -> list[tuple[str, GgufTensor, GgufTensor | None]]:
        """Each tensor, and a quantised matrix's `.scale` beside it. Gemma 4 asks for two itself."""
        tensors, scales = dict(self._header.tensors), {}
        for name, tensor in self._header.tensors.items():
            module, _, part = name.rpartition(".")
            if part in _IDLE_SCALES:
                del tensors[name]
            elif part == "weight" and tensor.kind in QUANTISED:
                is_wanted = (scale := f"{module}.scale") in self._wanted
                scales[name] = None if is_wanted else tensors.pop(scale, None)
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

    def _parted(self, text: str, tensor: GgufTensor) -> list[tuple[str, GgufTensor]]:
        name, count = Name.parse(text), tensor.shape[0]
        every = [name.with_word(word) for word in _JOINED.get(name.word, ())]
        parts = [part for part in every if not self._is_spare(part)]  # The spare ones come last.
        if not parts or not all(part in self._wanted for part in parts):
            return [(text, tensor)]
        ends = np.cumsum([self._wanted[part][0] for part in parts])
        if ends[-1] > count or (ends[-1] < count and parts == every):
            return [(text, tensor)]
        rows = np.arange(count)
        if name.word == "ssm_ba":  # Each key head has its betas, and then its decays.
            rows = transposed(count, self._config["linear_num_key_heads"], 2)
        return list(zip(parts, map(tensor.take, np.split(rows, ends)), strict=False))

    def _reshaped(self, name: str, tensor: GgufTensor) -> GgufTensor:
        """Writers add and drop axes of 1, give heads or groups an axis, and pad a table."""
        shape, stored = self._wanted.get(name, tensor.shape), tensor.stored
        if shape == tensor.shape or tensor.rows is not None:
            return tensor
        has_rows = shape[-1] == stored[-1] or (len(shape) == 1 and tensor.kind not in QUANTISED)
        count, held = math.prod(shape), math.prod(stored)
        fits = count == held or (count < held and Name.parse(name).word == TABLE)
        return replace(tensor, stored=shape) if has_rows and fits else tensor

    def _assembled(self, name: Name, stored: dict[str, GgufTensor]) -> Tensor | None:
        """One that the file holds in pieces, or within older files' `attn_kv_b`."""
        if name.word in ("attn_k_b", "attn_v_b"):
            whole = stored.get(name.with_word("attn_kv_b"))
            return whole and self._latent_part(whole, is_keys=name.word == "attn_k_b")
        pieces = [name.with_word(word) for word in _APART.get(name.word, ())]
        if len({stored[one].shape[1:] for one in pieces if one in stored}) != 1:
            return None
        return Concatenated([stored.pop(one) for one in pieces if one in stored])

    def _latent_part(self, whole: GgufTensor, is_keys: bool) -> Tensor:
        """The values keep their codes. The keys are transposed, and so are decoded."""
        names = "num_attention_heads", "qk_nope_head_dim", "v_head_dim", "kv_lora_rank"
        heads, key_dim, value_dim, latent = map(self._config.__getitem__, names)
        if whole.shape != (heads * (key_dim + value_dim), latent):
            return whole
        if is_keys:
            return HeadsPart(whole, heads, key_dim, is_keys)
        return whole.take(np.arange(whole.shape[0]).reshape(heads, -1)[:, key_dim:].ravel())
