"""The projector types of Gemma 3 and Gemma 4."""

from collections.abc import Mapping

import numpy as np

from tokenmill import numerics
from tokenmill.weights.coding import Floats
from tokenmill.weights.gguf.header import GgufHeader
from tokenmill.weights.gguf.metadata import Settings
from tokenmill.weights.gguf.projector_types import (
    SIGLIP_NAMES,
    Files,
    ProjectorType,
    conversions_by_name,
    image_levels,
    vision_sizes,
)

_POOLING = "clip.vision.projector.scale_factor"  # Only an unusual one is written.
_GEMMA4_TOKENS = {
    "boi_token_id": "<|image>",
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
    "eoi_token_id": "<image|>",
    "boa_token_id": "<|audio>",
    "audio_token_id": "<|audio|>",
    "eoa_token_index": "<audio|>",
}


def _gemma3(header: GgufHeader, model: GgufHeader) -> Files:
    """Some files lack the token that an image's embeddings replace. Padding serves as well."""
    vision = vision_sizes(header)
    vision["layer_norm_eps"] = header.need("clip.vision.attention.layer_norm_epsilon", float)
    token_pixels = max(vision["patch_size"] * (header.get(_POOLING, int) or 4), 1)
    config = {
        "vision_config": vision,
        "mm_tokens_per_image": (vision["image_size"] // token_pixels) ** 2,
        **_ids(model, {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"}),
        **_ids(model, {"image_token_index": "<pad>"}),
        **_ids(model, {"image_token_index": "<image_soft_token>"}),
    }
    return {"config.json": config, "preprocessor_config.json": image_levels(header)}


def _gemma4(header: GgufHeader, model: GgufHeader) -> Files:
    vision = vision_sizes(header)
    heads = vision["num_attention_heads"]
    vision |= {
        "num_key_value_heads": heads,
        "head_dim": vision["hidden_size"] // max(heads, 1),
        "position_embedding_size": _size(header, "v.position_embd.weight", 1),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in header.tensors,
        "standardize": "v.std_bias" in header.tensors,
    }
    audio = None
    if header.get("clip.has_audio_encoder", bool):
        audio = {
            "hidden_size": header.need("clip.audio.embedding_length", int),
            "num_hidden_layers": header.need("clip.audio.block_count", int),
            "num_attention_heads": header.need("clip.audio.attention.head_count", int),
            "subsampling_conv_channels": [_size(header, f"a.conv1d.{i}.weight", 0) for i in (0, 1)],
            "conv_kernel_size": _size(header, "a.blk.0.conv_dw.weight", 1),
            "output_proj_dims": _size(header, "a.pre_encode.out.weight", 0),
            "use_clipped_linears": "a.blk.0.attn_q.input_min" in header.tensors,
        }
    return _gemma4_files(header, model, "gemma4_text", vision, audio)


def _gemma4_unified(header: GgufHeader, model: GgufHeader) -> Files:
    vision = {
        "patch_size": header.need("clip.vision.patch_size", int),
        "mm_embed_dim": header.need("clip.vision.embedding_length", int),
        "mm_posemb_size": _size(header, "v.position_embd.weight", 1),
    }
    samples = header.get("clip.audio.embedding_length", int)
    audio = {"audio_embed_dim": samples} if samples else None
    return _gemma4_files(header, model, "gemma4_unified_text", vision, audio)


def _gemma4_files(
    header: GgufHeader, model: GgufHeader, text_type: str, vision: Settings, audio: Settings | None
) -> Files:
    """No file says whether images attend both ways. They do in all models but the small ones."""
    is_small = model.get("gemma4.embedding_length_per_layer_input", int)
    text = {"model_type": text_type, "use_bidirectional_attention": None if is_small else "vision"}
    config = {
        "text_config": text,
        "vision_config": vision | {"pooling_kernel_size": header.get(_POOLING, int)},
        "audio_config": audio,
        **_ids(model, _GEMMA4_TOKENS),
    }
    return {"config.json": config, "preprocessor_config.json": image_levels(header)}


def _ids(model: GgufHeader, tokens: Mapping[str, str]) -> Settings:
    """Of those that the model has."""
    known = model.need("tokenizer.ggml.tokens", list)
    return {name: known.index(token) for name, token in tokens.items() if token in known}


def _size(header: GgufHeader, name: str, axis: int) -> int:
    if name not in header.tensors or len(shape := header.tensors[name].shape) <= axis:
        raise header.damaged(f"it lacks the matrix {name}")
    return shape[axis]


def _channels_last(values: Floats) -> Floats:
    """Of a vector, or of each row of a matrix."""
    rows = len(values) if values.ndim > 1 else 1
    return values.reshape(rows, 3, -1).swapaxes(1, 2)


def _before_softplus(values: Floats) -> Floats:
    return numerics.log((numerics.exp(values) - 1).clip(1e-30)).astype(np.float32)


_EMBEDDERS = {
    r"model\.embed_vision\.embedding_projection": "mm.input_projection",
    r"model\.embed_audio\.embedding_projection": "mm.a.input_projection",
}
# Within a layer of either tower.
_LAYER_WORDS = {
    r"self_attn\.([qkv])_proj": r"attn_\2",
    r"self_attn\.([qk])_norm": r"attn_\2_norm",
    r"self_attn\.(o_proj|post)": "attn_out",
    r"self_attn\.relative_k_proj": "attn_k_rel",
    r"self_attn\.per_dim_scale": "per_dim_scale.weight",
    r"mlp\.(\w+)_proj": r"ffn_\2",
    "input_layernorm": "ln1",
    "(pre_feedforward_layernorm|norm_out)": "ln2",
    "(post_attention_layernorm|norm_post_attn)": "attn_post_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
    "norm_pre_attn": "attn_pre_norm",
    **{
        rf"feed_forward{number}\.{ours}": f"ffn_{theirs}{ending}"
        for number, ending in ((1, ""), (2, "_1"))
        for ours, theirs in {
            "pre_layer_norm": "norm",
            "ffw_layer_1": "up",
            "ffw_layer_2": "down",
            "post_layer_norm": "post_norm",
        }.items()
    },
    r"lconv1d\.pre_layer_norm": "conv_norm",
    r"lconv1d\.linear_start": "conv_pw1",
    r"lconv1d\.depthwise_conv1d": "conv_dw",
    r"lconv1d\.conv_norm": "norm_conv",
    r"lconv1d\.linear_end": "conv_pw2",
    r"(\w+)\.linear": r"\2",
}
_GEMMA4_NAMES = {
    **_EMBEDDERS,
    r"model\.(?:(v)ision|(a)udio)_tower": r"\1\2",
    r"v\.patch_embedder\.input_proj": "v.patch_embd",
    r"v\.patch_embedder\.position_embedding_table": "v.position_embd.weight",
    r"a\.subsample_conv_projection\.layer(\d)(\.conv)?": r"a.conv1d.\1",
    r"a\.subsample_conv_projection\.input_proj_linear": "a.input_projection",
    r"a\.output_proj": "a.pre_encode.out",
    r"([av])\.(encoder\.)?layers": r"\1.blk",
    **{rf"([av]\.blk\.\d+)\.{ours}": rf"\1.{theirs}" for ours, theirs in _LAYER_WORDS.items()},
}

GEMMA_TYPES = {
    "gemma3": ProjectorType(
        {"gemma3_text": "gemma3"},
        "<start_of_image>",
        _gemma3,
        {
            r"model\.vision_tower": "v",
            r"model\.multi_modal_projector\.mm_": "mm.",
            r"mm\.input_projection_weight": "mm.input_projection.weight",
            **SIGLIP_NAMES,
        },
        conversions_by_name({r"mm\.soft_emb_norm\.weight": lambda values: values - 1}),
    ),
    "gemma4v": ProjectorType(
        {"gemma4_text": "gemma4"},
        "<|image|>",
        _gemma4,
        _GEMMA4_NAMES,
        conversions_by_name(
            {
                r"v\.patch_embd\.weight": _channels_last,
                r".*\.per_dim_scale\.weight": _before_softplus,
                r".*put_(min|max)": np.squeeze,
            }
        ),
    ),
    "gemma4uv": ProjectorType(
        {"gemma4_text": "gemma4_unified"},
        "<|image|>",
        _gemma4_unified,
        {
            **_EMBEDDERS,
            r"model\.vision_embedder": "v",
            r"v\.patch_dense": "v.patch_embd",
            r"v\.pos_embedding": "v.position_embd.weight",
            r"v\.patch_ln": "v.patch_norm.",
            r"v\.pos_norm": "v.patch_norm.3",
        },
        conversions_by_name(
            {
                r"v\.patch_embd\.weight|v\.patch_norm\.1\..*": _channels_last,
                r"v\.position_embd\.weight": lambda table: table.swapaxes(0, 1),
            }
        ),
    ),
}
