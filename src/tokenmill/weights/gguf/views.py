"""A file's tensors as a model asks for them: llama.cpp's conversion, undone."""

import functools
import re
from dataclasses import replace

import numpy as np

from tokenmill import numerics
from tokenmill.weights.coding import Floats
from tokenmill.weights.gguf.architectures import Architecture
from tokenmill.weights.gguf.header import GgufHeader
from tokenmill.weights.gguf.matching import Matcher
from tokenmill.weights.gguf.metadata import Settings
from tokenmill.weights.gguf.names import Name, stored_name
from tokenmill.weights.gguf.tensor import GgufTensor, transposed
from tokenmill.weights.tensor import Shapes, Tensor


class Views:
    """Maps a file's tensors to Hugging Face's names and layouts, without reading them."""

    def __init__(self, header: GgufHeader, architecture: Architecture, config: Settings) -> None:
        self._header, self._architecture, self._config = header, architecture, config

    def tensors(self, shapes: Shapes) -> dict[str, Tensor]:
        names = {ours: stored_name(ours, self._architecture.words) for ours in shapes}
        wanted = {names[ours]: shape for ours, shape in shapes.items()}
        spare = f"output|{self._architecture.spare}"  # An embedder has no use for the head.
        tensors = Matcher(self._header, self._config, spare, wanted).tensors()
        for name, tensor in tensors.items():
            if isinstance(tensor, GgufTensor):
                tensors[name] = self._restored(name, tensor)
        return {ours: tensors[theirs] for ours, theirs in names.items()}

    def _restored(self, name: str, tensor: GgufTensor) -> GgufTensor:
        architecture, word = self._architecture, Name.parse(name).word
        if architecture.interleaved and word in ("attn_q", "attn_k"):
            size = self._config["head_dim"]
            starts = np.arange(0, tensor.shape[0], size)[:, None]
            return tensor.take((starts + transposed(size, size // 2, 2)).ravel())
        if re.fullmatch(architecture.plus_one, word):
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
            return replace(tensor, runs=transposed(heads, heads // keys, keys))
        if word in ("attn_qkv", "attn_gate", "ssm_conv1d"):
            values = heads * self._config["linear_value_head_dim"]
        elif word in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            values = heads
        else:
            return tensor
        start = tensor.shape[0] - values  # Queries and keys come first.
        order = start + transposed(values, heads // keys, keys)
        return tensor.take(np.concatenate([np.arange(start), order]))
