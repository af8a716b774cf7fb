"""Tiny checkpoints as GGUF files, written by the `gguf` package."""

import functools
import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from support import VOCABULARY, ids, run
from support.gguf_converter import published_config, published_tensors
from support.gguf_settings import kind_of, settings_of
from support.gguf_tensors import converted, interleaving
from tokenmill import LLM
from tokenmill.bench.runner import read_graph
from tokenmill.weights.source import open_source
from tokenmill.weights.tensor import all_floats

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
    **{f"IQ{kind}": {0: 1} for kind in ("1_S", "2_XXS", "2_XS", "2_S", "3_XXS", "3_S", "4_XS")},
    "TQ1_0": {52: 1},
    "TQ2_0": {64: 1},
}
IN_BF16 = functools.partial(LLM, dtype="bfloat16")  # For a float32 copy of a bf16 model.


def logprobs(model, engine=LLM, count=40):
    llm = engine(model, max_logprobs=VOCABULARY)
    rows = run(llm, ids(count), max_tokens=0, prompt_logprobs=VOCABULARY).prompt_logprobs[1:]
    return np.array([[row[token].logprob for token in range(VOCABULARY)] for row in rows])


def weights_of(model):
    """Its tensors as a backend reads them: decoded, and from their codes where they have any."""
    graph = read_graph(str(model))
    tensors = open_source(str(model)).tensors(graph.tensor_shapes())
    coded = {
        name: np.vstack([c.floats(t.coding) for _, c in t.codes()])
        for name, t in tensors.items()
        if t.coding
    }
    tables = {f"{node.lookup.table.name}.weight" for node in graph.lookups}
    return {
        name: tensor.gather(np.arange(tensor.shape[0])) if name in tables else all_floats(tensor)
        for name, tensor in tensors.items()
    }, coded


def random_blocks(kind, shape, deviation=1.0, seed=0):
    """[rows, bytes] of a quantised matrix, with scales of either sign."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = generator.integers(115, 130, len(blocks))
    elif kind == "NVFP4":
        blocks[:, :4] &= 127
    elif kind == "IQ1_M":  # The scale's top four bits.
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x20
    if kind not in HALVES:
        return blocks.reshape(*shape[:-1], -1)
    scales = generator.normal(size=(len(blocks), 1))
    for _ in range(2):  # The first pass finds the deviation that these scales give.
        for start, ratio in HALVES[kind].items():
            halves = scales * ratio * generator.uniform(0.9, 1.1, scales.shape)
            blocks[:, start : start + 2] = halves.astype(np.float16).view(np.uint8)
        scales *= deviation / gguf.dequantize(blocks, Type[kind]).std()
    return blocks.reshape(*shape[:-1], -1)


def save_gguf(
    folder,
    file,
    types="F32",
    *,
    values=None,
    extra=None,
    joined=None,
    tensors_a_part=0,
    whole_latents=False,
):
    """Converts a folder from `save_tiny`. Gives the decoded weights, by Hugging Face's names.

    `types` is the matrices' type, or a function from such a name to one. A matrix whose type the
    package cannot quantise to is replaced by random blocks of the same deviation. `values` changes
    metadata, where None removes a key. `extra` adds tensors, and `joined` makes one of several.
    With `whole_latents`, `kv_b_proj` is not split, as in older files.
    """
    config, originals = published_config(folder), published_tensors(folder)
    kind = kind_of(config)
    writer = gguf.GGUFWriter(file, kind, split_max_tensors=tensors_a_part)
    metadata = {f"{kind}.{key}": v for key, v in settings_of(kind, config, originals).items()}
    metadata |= vocabulary_of(folder, config["vocab_size"]) | (values or {})
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        if value is not None and value != []:
            items = gguf.GGUFValueType.UINT64 if key.endswith("multipliers") else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), items)

    tensors, origins = converted(kind, config | {"whole_latents": whole_latents}, originals)
    decoded = {}
    for whole, parts in (joined or {}).items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            own = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], whole)] = np.concatenate(own, max(own[0].ndim - 2, 0))
    for seed, (name, weights) in enumerate(tensors.items()):
        origin = origins.get(name, name)
        if weights.dtype == np.int32:
            writer.add_tensor(name, weights)
            continue
        plain = weights.ndim == 1 or re.search(
            r"exps\.bias|conv(1d|\.conv)|gate_inp|_[ad]$|_norm", name
        )
        type = Type["F32" if plain else types(origin) if callable(types) else types]
        try:
            stored = gguf.quantize(np.ascontiguousarray(weights), type)
        except NotImplementedError:
            stored = random_blocks(type.name, weights.shape, weights.std(), seed)
        except gguf.QuantError:  # Its blocks do not divide the rows.
            type, stored = Type.F32, weights
        decoded[origin] = gguf.dequantize(stored, type)
        if (rows := interleaving(kind, config, origin, len(stored))) is not None:
            decoded[origin] = decoded[origin][rows.argsort()]
        writer.add_tensor(name, stored, raw_dtype=type)
    for name, weights in (extra or {}).items():
        writer.add_tensor(name, weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded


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
