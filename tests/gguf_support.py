"""Tiny checkpoints as GGUF files, written by the `gguf` package."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

# Sizes that every type's blocks divide, for `save_tiny`.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
# Each type's float16 fields: the byte at which each starts, and a ratio that centres the weights.
HALVES = {
    "Q8_0": {0: 1},
    "Q4_0": {0: 1},
    "Q4_1": {0: 1, 2: -7.5},
    "Q5_0": {0: 1},
    "Q5_1": {0: 1, 2: -15.5},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "IQ4_NL": {0: 1},
    "IQ4_XS": {0: 1},
}


def random_blocks(kind, shape, deviation=1.0, seed=0):
    """[rows, bytes] of a quantised matrix, with scales of either sign."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    scales = generator.normal(size=(len(blocks), 1))
    for _ in range(2):  # The first pass finds the deviation that these scales give.
        for start, ratio in HALVES[kind].items():
            halves = scales * ratio * generator.uniform(0.9, 1.1, scales.shape)
            blocks[:, start : start + 2] = halves.astype(np.float16).view(np.uint8)
        scales *= deviation / gguf.dequantize(blocks, Type[kind]).std()
    return blocks.reshape(shape[0], -1)


def save_gguf(folder, file, types="F32", *, values=None, extra=None, tensors_a_part=0):
    """Converts a folder from `save_tiny`. Gives the decoded weights, by Hugging Face's names.

    `types` is the matrices' type, or a function from such a name to one. A matrix whose type the
    package cannot quantise to is replaced by random blocks of the same deviation. `values` changes
    metadata, where None removes a key. `extra` adds tensors.
    """
    config = json.loads((folder / "config.json").read_text())
    kind = config["model_type"].replace("mistral", "llama")
    writer = gguf.GGUFWriter(file, kind, split_max_tensors=tensors_a_part)
    metadata = {f"{kind}.{key}": value for key, value in _settings(config).items()}
    metadata |= vocabulary_of(folder, config["vocab_size"]) | (values or {})
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        if value is not None and value != []:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config["num_hidden_layers"])
    decoded = {}
    for seed, (name, tensor) in enumerate(load_file(folder / "model.safetensors").items()):
        weights = tensor.float().numpy()
        type = Type["F32" if weights.ndim == 1 else types(name) if callable(types) else types]
        try:
            stored = gguf.quantize(weights, type)
        except NotImplementedError:
            stored = random_blocks(type.name, weights.shape, weights.std(), seed)
        decoded[name] = gguf.dequantize(stored, type)
        if kind in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            row, size = np.arange(len(stored)), config["head_dim"]
            stored = stored[row - row % size + row % size // 2 + row % 2 * size // 2]
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored, raw_dtype=type)
    for name, weights in (extra or {}).items():
        writer.add_tensor(name, weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded


def _settings(config):
    rope = config["rope_parameters"]
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
    } | (
        {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            "rope.scaling.yarn_attn_factor": rope.get("attention_factor"),
        }
        if rope["rope_type"] in ("linear", "yarn")
        else {}
    )


def vocabulary_of(folder, rows, pre="gpt-2"):
    """The metadata for a folder's byte-level tokenizer, padded to `rows`."""
    source = json.loads((folder / "tokenizer.json").read_text())
    tokens, types = [f"[PAD{id}]" for id in range(rows)], [gguf.TokenType.UNUSED] * rows
    for token, id in source["model"]["vocab"].items():
        tokens[id], types[id] = token, gguf.TokenType.NORMAL
    for added in source["added_tokens"]:
        type = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], type
    special = gguf.SpecialVocab(folder, load_merges=True)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.merges": special.merges,
        "tokenizer.ggml.add_bos_token": special.add_special_token.get("bos", False),
        "tokenizer.chat_template": special.chat_template,
        **{
            f"tokenizer.ggml.{name}_token_id": special.special_token_ids.get(name)
            for name in ("bos", "eos")
        },
    }
