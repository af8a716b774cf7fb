"""Tiny checkpoints as GGUF files, written by the `gguf` package."""

import functools
import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from support import VOCABULARY, ids, run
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
# GGUF's names for model types and settings, where they differ.
KINDS = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
}
SETTINGS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_local_experts num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
}
SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
}


IN_BF16 = functools.partial(LLM, dtype="bfloat16")  # For a float32 copy of a bf16 model.


def logprobs(model, engine=LLM):
    llm = engine(model, max_logprobs=VOCABULARY)
    rows = run(llm, ids(40), max_tokens=0, prompt_logprobs=VOCABULARY).prompt_logprobs[1:]
    return np.array([[row[token].logprob for token in range(VOCABULARY)] for row in rows])


def weights_of(model):
    """Its tensors as a backend reads them: decoded, and from their codes where they have any."""
    tensors = open_source(str(model)).tensors(read_graph(str(model)).tensor_shapes())
    coded = {
        name: np.vstack([c.floats(t.coding) for _, c in t.codes()])
        for name, t in tensors.items()
        if t.coding
    }
    return {name: all_floats(tensor) for name, tensor in tensors.items()}, coded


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


def save_gguf(folder, file, types="F32", *, values=None, extra=None, joined=None, tensors_a_part=0):
    """Converts a folder from `save_tiny`. Gives the decoded weights, by Hugging Face's names.

    `types` is the matrices' type, or a function from such a name to one. A matrix whose type the
    package cannot quantise to is replaced by random blocks of the same deviation. `values` changes
    metadata, where None removes a key. `extra` adds tensors, and `joined` makes one of several.
    """
    config = json.loads((folder / "config.json").read_text())
    kind = KINDS.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(file, kind, split_max_tensors=tensors_a_part)
    metadata = {f"{kind}.{key}": value for key, value in _settings(kind, config).items()}
    metadata |= vocabulary_of(folder, config["vocab_size"]) | (values or {})
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        if value is not None and value != []:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    tensors, origins = _converted(kind, config, load_file(folder / "model.safetensors"))
    decoded = {}
    for whole, parts in (joined or {}).items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            own = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], whole)] = np.concatenate(own, max(own[0].ndim - 2, 0))
    for seed, (name, weights) in enumerate(tensors.items()):
        origin = origins.get(name, name)
        plain = weights.ndim == 1 or re.search(r"exps\.bias|conv1d|gate_inp", name)
        type = Type["F32" if plain else types(origin) if callable(types) else types]
        try:
            stored = gguf.quantize(np.ascontiguousarray(weights), type)
        except NotImplementedError:
            stored = random_blocks(type.name, weights.shape, weights.std(), seed)
        decoded[origin] = gguf.dequantize(stored, type)
        if (rows := _interleaving(kind, config, origin, len(stored))) is not None:
            decoded[origin] = decoded[origin][rows.argsort()]
        writer.add_tensor(name, stored, raw_dtype=type)
    for name, weights in (extra or {}).items():
        writer.add_tensor(name, weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded


def _converted(kind, config, originals):
    """The tensors under the package's names, with llama.cpp's layouts; and their first names."""
    architecture = next(one for one, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names, tensors, experts = gguf.get_tensor_name_map(architecture, 64), {}, {}
    origins = {}
    for original, tensor in originals.items():
        for name, weights in _laid_out(kind, config, original, tensor.float().numpy()).items():
            if expert := re.fullmatch(r"(.*\.experts)\.(\d+)(.*)", name):
                name = expert[1] + expert[3]
                name = name.replace("model.", "") if "block_sparse_moe" in name else name
                own = experts.setdefault(
                    name := name.replace("block_sparse_moe", "feed_forward"), {}
                )
                own[int(expert[2])] = weights
                weights = np.stack([own[index] for index in sorted(own)])
            stored = names.get_name(name, (".weight", ".bias"))
            tensors[stored], origins[stored] = weights, name
    for length in "long", "short":
        if factors := config.get("rope_parameters", {}).get(f"{length}_factor"):
            tensors[f"rope_factors_{length}.weight"] = np.array(factors, np.float32)
    return tensors, origins


def _interleaving(kind, config, name, rows):
    if kind in ("llama", "smollm3", "granite") and re.search("[qk]_proj", name):
        row, size = np.arange(rows), config["head_dim"]
        return row - row % size + row % size // 2 + row % 2 * size // 2
    return None


def _laid_out(kind, config, name, x):
    if (rows := _interleaving(kind, config, name, len(x))) is not None:
        return {name: x[rows]}
    if "linear_attn" in name:
        return _delta_net(kind, config, name, x)
    if kind.startswith(("gemma", "qwen35", "qwen3next")) and name.endswith("norm.weight"):
        return {name: x + 1}
    if re.search(r"\.c_\w+\.weight", name):
        return {name: x.T}
    if stacked := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name):
        x = x.swapaxes(1, 2) if kind == "gpt-oss" and not stacked[3] else x
        halves = (x[:, ::2], x[:, 1::2]) if kind == "gpt-oss" else np.split(x, 2, 1)
        parts = {"down": x} if stacked[2] == "down" else {"gate": halves[0], "up": halves[1]}
        suffix = "bias" if stacked[3] else "weight"
        return {f"{stacked[1]}.{part}_proj.{suffix}": own for part, own in parts.items()}
    return {name.replace("sinks", "sinks.weight"): x[0] if "expert_gate" in name else x}


def _delta_net(kind, config, name, x):
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_dim, dim = config["linear_key_head_dim"], config["linear_value_head_dim"]
    if "qkvz" in name:
        ends = np.cumsum([key_dim, key_dim, heads // keys * dim])
        *qkv, z = (np.vstack(one) for one in np.split(np.stack(np.split(x, keys)), ends, 1))
        return {name.replace("qkvz", "qkv"): np.vstack(qkv), name.replace("qkvz", "z"): z}
    x = -np.exp(x) if "A_log" in name else x.squeeze()
    if kind != "qwen3next" and "norm" not in name:
        x = x.T if "out_proj" in name else x
        shared, values = np.split(x, [2 * keys * key_dim if re.search("qkv|conv", name) else 0])
        each = np.split(values, heads)
        x = np.concatenate(
            [shared, *(h for i in range(heads // keys) for h in each[i :: heads // keys])]
        )
        x = x.T if "out_proj" in name else x
    return {name.replace("dt_bias", "dt_proj.bias"): x}


def _settings(kind, config):
    def found(source, names):
        each = {key: map(source.get, own.split()) for key, own in names.items()}
        return {key: next((v for v in own if v is not None), None) for key, own in each.items()}

    rope = config.get("rope_parameters", {})
    local, rope = rope.get("sliding_attention", {}), rope.get("full_attention", rope)
    settings = found(config, SETTINGS) | {"rope.freq_base_swa": local.get("rope_theta")}
    settings["rope.freq_base"] = float(rope.get("rope_theta", 0)) or None
    if rope.get("rope_type") in ("linear", "yarn"):
        settings |= found(rope, SCALING)
    if share := rope.get("partial_rotary_factor"):
        settings["rope.dimension_count"] = int(share * config["head_dim"])
    if kind == "phi3":
        settings["rope.scaling.original_context_length"] = config[
            "original_max_position_embeddings"
        ]
    if kind == "gpt2":
        settings |= {"feed_forward_length": 4 * config["n_embd"], "attention.key_length": None}
    if kind == "gpt-oss":
        settings["expert_feed_forward_length"] = config["intermediate_size"]
    if heads := config.get("linear_num_value_heads"):
        settings["ssm.inner_size"] = heads * config["linear_value_head_dim"]
    if layers := config.get("layer_types"):
        key = "attention.recurrent_layers" if heads else "attention.sliding_window_pattern"
        settings[key] = [layer != "full_attention" for layer in layers]
    return settings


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
