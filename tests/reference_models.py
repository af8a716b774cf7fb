"""Writes the tiny models of the reference runs. Their bytes depend on no machine and no library."""

import json
import math
import struct
import zlib

import numpy as np
import tokenizers

from tokenmill.options import Options
from tokenmill.startup.loader import find_model, outline_model
from tokenmill.weights.dummy import random_checkpoint
from tokenmill.weights.latents import as_stored
from tokenmill.weights.tensor import all_floats

# Sizes that are no multiple of a vector, a panel or a tile.
SHAPE = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 640,
}
_ORIGINAL = {"factor": 2.5, "original_max_position_embeddings": 256}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 44, "num_experts": 5}
_WINDOW = {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]}
_BERT = {"model_type": "bert", "head_dim": None, "num_key_value_heads": None}
CONFIGS = {
    "dense": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
        | _ORIGINAL,
    },
    "windowed": {
        "model_type": "gemma2",
        "query_pre_attn_scalar": 40,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 4.0,
        **_WINDOW,
    },
    "experts": {"model_type": "qwen3_moe", "norm_topk_prob": True, **_EXPERTS},
    "sinks": {
        "model_type": "gpt_oss",
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "yarn", "truncate": False} | _ORIGINAL,
        **_WINDOW,
    },
    "hybrid": {
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 36,
        "shared_expert_intermediate_size": 58,
        **_EXPERTS,
    },
    "convolution": {"model_type": "lfm2", "full_attn_idxs": [1], "block_multiple_of": 10},
    "centred": {"model_type": "cohere", "use_qk_norm": True, "logit_scale": 0.5},
    "sparse": {
        "model_type": "qwen4_moe_text",
        "layer_types": ["linear_attention", "indexed_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 36,
        "shared_expert_intermediate_size": 58,
        "hc_lowrank": 20,
        "indexer_head_dim": 20,
        "indexer_budget": 256,
        "ple_layer_ids": [1],
        "ple_embed_dim": 48,
        "ngram_vocab_size_base": 50,
        "eos_token_id": 32,
        **_EXPERTS,
    },
    "compressed": {
        "model_type": "deepseek_v4",
        "num_key_value_heads": 1,
        "q_lora_rank": 40,
        "qk_rope_head_dim": 6,
        "o_groups": 2,
        "o_lora_rank": 16,
        "compress_ratios": [4, 128],
        "num_hash_layers": 0,
        "index_n_heads": 5,
        "index_head_dim": 20,
        "index_topk": 30,
        "swiglu_limit": 1.5,
        **_EXPERTS,
    },
    "latent": {
        "model_type": "glm5_next_text",
        "layer_types": ["indexed_attention", "linear_attention"],
        "first_k_dense_replace": 1,
        "q_lora_rank": 40,
        "kv_lora_rank": 48,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
        "index_n_heads": 5,
        "index_head_dim": 20,
        "index_topk": 96,
        "linear_num_heads": 3,
        "linear_head_dim": 20,
        **_EXPERTS,
    },
    "embedder": _BERT,
    "classifier": _BERT | {"architectures": ["BertForSequenceClassification"]},
    "reranker": _BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {0: "a"}},
    "image": {
        "model_type": "idefics3",
        "text_config": SHAPE,
        "vision_config": {
            "hidden_size": 40,
            "intermediate_size": 90,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
            "image_size": 32,
            "patch_size": 4,
        },
        "image_token_id": 256,
    },
    "axes": {
        "model_type": "qwen3_vl",
        "text_config": SHAPE | {"rope_parameters": {"mrope_section": [4, 4, 4]}},
        "vision_config": {
            "hidden_size": 40,
            "intermediate_size": 90,
            "num_heads": 2,
            "depth": 1,
            "out_hidden_size": 72,
            "num_position_embeddings": 25,
            "deepstack_visual_indexes": [0],
        },
        "image_token_id": 256,
        "video_token_id": 257,
        "vision_start_token_id": 258,
        "vision_end_token_id": 259,
    },
    "source": {
        "model_type": "t5",
        "d_model": 72,
        "d_kv": 10,
        "d_ff": 90,
        "num_heads": 5,
        "num_layers": 1,
        "decoder_start_token_id": 0,
    },
    "two-way windows": _BERT | {"model_type": "modernbert", "local_attention": 18},
}
_FILES = {
    "axes": {"preprocessor_config.json": {"size": {"shortest_edge": 1024, "longest_edge": 16384}}},
    "embedder": {
        "1_Pooling/config.json": {
            "pooling_mode": ["cls", "max", "mean", "mean_sqrt_len", "weightedmean"]
        }
    },
    "image": {
        "preprocessor_config.json": {
            "size": {"longest_edge": 96},
            "max_image_size": {"longest_edge": 32},
            "image_std": [0.3, 0.2, 0.25],
        }
    },
}
_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())

# Each type's number, weights and bytes to a block, and float16 scales by the byte they start at.
_BLOCKS = {
    "Q4_0": (2, 32, 18, {0: 1e-2}),
    "Q8_0": (8, 32, 34, {0: 7e-4}),
    "Q4_K": (12, 256, 144, {0: 2e-4, 2: 1.5e-3}),
    "Q6_K": (14, 256, 210, {208: 4e-5}),
    "Q5_0": (6, 32, 22, {0: 5e-3}),
    "IQ1_S": (19, 256, 50, {0: 8e-3}),
    "IQ2_XS": (17, 256, 74, {0: 1e-3}),
    "IQ3_S": (21, 256, 110, {0: 4e-4}),
    "IQ4_XS": (23, 256, 136, {0: 4e-5}),
    "F8_E4M3": (43, 1, 1, {}),
}
_GGUF_WIDTH = 256


def random_bytes(name, *shape):
    words = np.random.PCG64(zlib.crc32(name.encode())).random_raw(math.prod(shape))
    return (words >> 56).astype(np.uint8).reshape(shape)


def random_tensors(shapes):
    tensors = {name: all_floats(one) for name, one in random_checkpoint(shapes).items()}
    for name, values in tensors.items():
        if name.endswith("bias"):
            values -= 1
        elif name.endswith("A_log"):  # States that last from a few tokens to hundreds.
            values[:] = 5 * values - 7.5
    return tensors


def shapes_of(folder):
    options = Options(str(folder), load_format="dummy")
    return outline_model(options, find_model(options)).shapes


def save_model(folder, name):
    for file, content in {"config.json": SHAPE | CONFIGS[name], **_FILES.get(name, {})}.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    vocabulary = {piece: id for id, piece in enumerate(_ALPHABET)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    cells = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    idefics = ["<image>", "<fake_token_around_image>", "<global-img>", *cells]
    qwen = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer.add_special_tokens(qwen if name == "axes" else idefics)
    tokenizer.save(str(folder / "tokenizer.json"))
    _save_tensors(folder / "model.safetensors", random_tensors(as_stored(shapes_of(folder))))
    return folder


def save_adapter(folder, base, rank=5):
    """Its pair for the embedding is merged in Python, and the others run in the kernels."""
    shapes = {}
    for name, shape in shapes_of(base).items():
        module = f"base_model.model.{name.removesuffix('.weight')}"
        if "embed_tokens" in name:
            shapes[f"{module}.lora_embedding_A"] = rank, shape[0]
            shapes[f"{module}.lora_embedding_B"] = shape[1], rank
        elif "proj" in name:
            shapes[f"{module}.lora_A.weight"] = rank, shape[1]
            shapes[f"{module}.lora_B.weight"] = shape[0], rank
    folder.mkdir()
    config = {"peft_type": "LORA", "lora_alpha": 1, "use_rslora": True}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    _save_tensors(folder / "adapter_model.safetensors", random_tensors(shapes))
    return folder


def _save_tensors(file, tensors):
    header, end = {}, 0
    for name, values in tensors.items():
        offsets = [end, end := end + values.nbytes]
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": offsets}
    file.write_bytes(
        _text(json.dumps(header)) + b"".join(map(np.ndarray.tobytes, tensors.values()))
    )


def save_gguf(file, attention_type, other_type):
    """A Llama of one layer, whose matrices are random blocks of those types."""
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 640,
        "llama.embedding_length": _GGUF_WIDTH,
        "llama.feed_forward_length": _GGUF_WIDTH,
        "llama.attention.head_count": 4,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*_ALPHABET, "ab"],
        "tokenizer.ggml.token_type": [1] * 257,
        "tokenizer.ggml.merges": ["a b"],
    }
    tensors = {"token_embd": _blocks("token_embd", other_type, 257)}
    for name in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down":
        kind = attention_type if "attn" in name else other_type
        tensors[f"blk.0.{name}"] = _blocks(name, kind, _GGUF_WIDTH)
    norms = dict.fromkeys(["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"], (_GGUF_WIDTH,))
    tensors |= {name: (0, one.shape, one) for name, one in random_tensors(norms).items()}

    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)), b""
    header += b"".join(_text(key) + b"".join(_value(value)) for key, value in metadata.items())
    for name, (number, shape, stored) in tensors.items():
        header += _text(f"{name}.weight")
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, number, len(data))
        data += stored.tobytes() + bytes(-stored.nbytes % 32)
    file.write_bytes(header + bytes(-len(header) % 32) + data)
    return file


def _blocks(name, kind, rows):
    number, weights, size, scales = _BLOCKS[kind]
    blocks = random_bytes(name, rows * _GGUF_WIDTH // weights, size)
    if kind == "F8_E4M3":
        blocks &= 0x9F  # Below an eighth.
    for start, scale in scales.items():
        halves = (scale * (0.75 + blocks[:, start, None] / 512)).astype(np.float16)
        blocks[:, start : start + 2] = halves.view(np.uint8)
    return number, (_GGUF_WIDTH, rows), blocks


def _value(value):
    """The bytes of its GGUF type, and its own."""
    if isinstance(value, list):
        kinds, items = zip(*map(_value, value), strict=True)
        return struct.pack("<I", 9), kinds[0] + struct.pack("<Q", len(items)) + b"".join(items)
    if isinstance(value, str):
        return struct.pack("<I", 8), _text(value)
    number, code = (6, "<f") if isinstance(value, float) else (5, "<i")
    return struct.pack("<I", number), struct.pack(code, value)


def _text(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()
