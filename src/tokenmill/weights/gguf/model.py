"""A GGUF file, or the parts of a split one, as a `Source`."""

import functools
import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from tokenmill.weights.gguf.config import ROPE_DIVISORS, read_config, read_sampling
from tokenmill.weights.gguf.header import read_header
from tokenmill.weights.gguf.tensor import GgufTensor
from tokenmill.weights.gguf.vocabulary import Vocabulary
from tokenmill.weights.tensor import Coding, Shapes, Tensors, check_shapes

# Hugging Face's words, and GGUF's.
_WORDS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
# For these, llama.cpp's rotary turns neighbours, so its converter reorders the rows of Q and K.
_INTERLEAVED = ("llama", "smollm3")


class GgufModel:
    def __init__(self, file: Path) -> None:
        self._header = read_header(file)
        self._config = read_config(self._header)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._header, self._config["vocab_size"])

    def config(self) -> dict[str, Any]:
        return self._config

    def generation_config(self) -> dict[str, Any]:
        return read_sampling(self._header) | {"eos_token_id": self._vocabulary.end_ids()}

    def settings(self, name: str) -> None:
        return None

    def has_tokenizer(self) -> bool:
        return True

    def tokenizer(self) -> tokenizers.Tokenizer:
        return self._vocabulary.tokenizer()

    def tokenizer_config(self) -> dict[str, Any]:
        return self._vocabulary.named_tokens()

    def chat_template(self) -> str | None:
        return self._header.get("tokenizer.chat_template", str)

    def transformers_tokenizer(self) -> Any:
        return importlib.import_module("transformers").PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer(),
            chat_template=self.chat_template(),
            **self.tokenizer_config(),
        )

    def codings(self, shapes: Shapes) -> dict[str, Coding]:
        return {name: t.coding for name, t in self.tensors(shapes).items() if t.coding}

    def tensors(self, shapes: Shapes) -> Tensors:
        check_shapes(
            {name: t for name, t in self._header.tensors.items() if name != ROPE_DIVISORS},
            {_stored_name(name): shape for name, shape in shapes.items()},
            self._header.file,
            "the file's metadata disagrees with its tensors, so get it again",
        )
        return {name: self._tensor(name) for name in shapes}

    def _tensor(self, name: str) -> GgufTensor:
        tensor = self._header.tensors[_stored_name(name)]
        if self._config["model_type"] in _INTERLEAVED and ("q_proj" in name or "k_proj" in name):
            return replace(tensor, interleaved=self._config["head_dim"])
        return tensor


def _stored_name(name: str) -> str:
    for ours, theirs in _WORDS.items():
        name = name.replace(ours, theirs)
    return name
