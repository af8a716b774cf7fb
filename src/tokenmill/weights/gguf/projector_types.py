"""What each `clip.projector_type` of an `mmproj` file stands for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenmill.weights.coding import Floats
from tokenmill.weights.gguf.header import GgufHeader
from tokenmill.weights.gguf.metadata import Settings

Files = dict[str, Settings]  # What a Hugging Face folder's JSON files would hold, by their names.


class Conversion(NamedTuple):
    """Undoes more than a new name. `undo` gets the values of the `parts`, as they are stored."""

    parts: tuple[str, ...]
    undo: Callable[..., Floats]


Conversions = Mapping[str, Conversion]  # By the file's names.


@dataclass(frozen=True)
class ProjectorType:
    """How to turn one kind of `mmproj` file back into a folder's settings and tensors."""

    model_types: Mapping[str, str]  # From the text half's to the whole model's.
    token: str  # A model without it was not trained on images, whatever its architecture.
    # From the projector's header and the model's. It raises `SetupError` if they do not fit.
    files: Callable[[GgufHeader, GgufHeader], Files]
    # From patterns for the starts of Hugging Face's names to the file's. All that match apply, in
    # turn, and a tensor that none matches is the model's own.
    names: Mapping[str, str]
    conversions: Callable[[GgufHeader], Conversions] = lambda _: {}


def conversions_by_name(
    undo: Mapping[str, Callable[[Floats], Floats]],
) -> Callable[[GgufHeader], Conversions]:
    """Each is of one tensor, whose whole name matches the pattern."""
    return lambda header: {
        name: Conversion((name,), function)
        for pattern, function in undo.items()
        for name in header.tensors
        if re.fullmatch(pattern, name)
    }


def vision_sizes(header: GgufHeader, **keys: str) -> Settings:
    """Those that all types have, and these. Each is under its usual name in a `vision_config`."""
    keys |= {
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_hidden_layers": "block_count",
        "num_attention_heads": "attention.head_count",
        "image_size": "image_size",
        "patch_size": "patch_size",
    }
    return {name: header.need(f"clip.vision.{key}", int) for name, key in keys.items()}


def image_levels(header: GgufHeader) -> Settings:
    return {x: header.items(f"clip.vision.{x}", float, 3) for x in ("image_mean", "image_std")}


def _idefics3(header: GgufHeader, model: GgufHeader) -> Files:
    """Only its name tells whether a model was trained on video."""
    vision = vision_sizes(header)
    vision["layer_norm_eps"] = header.need("clip.vision.attention.layer_norm_epsilon", float)
    name = f"{model.values.get('general.name')} {model.file.name}"
    config = {
        "model_type": "smolvlm" if re.search("smolvlm2", name, re.IGNORECASE) else "idefics3",
        "vision_config": vision,
        "scale_factor": header.need("clip.vision.projector.scale_factor", int),
        "image_token_id": model.need("tokenizer.ggml.tokens", list).index("<image>"),
    }
    size = {"longest_edge": header.get("clip.vision.preproc_image_size", int)}
    images = image_levels(header) | {"size": size}
    return {"config.json": config, "preprocessor_config.json": images}


def _qwen(header: GgufHeader, model: GgufHeader) -> Files:
    """A file has no bounds on pixels, so these are the published ones."""
    vision = vision_sizes(header, spatial_merge_size="spatial_merge_size")
    taps = tapped_blocks(header)
    kind = model.need("general.architecture", str)
    if len(taps) != (wanted := model.get(f"{kind}.n_deepstack_layers", int) or 0):
        raise header.unsupported(f"a deep stack of {len(taps)} for a model's of {wanted}")
    vision |= {
        "depth": vision.pop("num_hidden_layers"),
        "num_heads": vision.pop("num_attention_heads"),
        "num_position_embeddings": (vision["image_size"] // max(vision["patch_size"], 1)) ** 2,
        "deepstack_visual_indexes": taps,
    }
    levels = image_levels(header)
    return {
        "config.json": {"vision_config": vision},
        "preprocessor_config.json": levels | {"min_pixels": 1 << 16, "max_pixels": 1 << 24},
        "video_preprocessor_config.json": levels | {"min_pixels": 1 << 12, "max_pixels": 3 << 23},
    }


def _pixtral(header: GgufHeader, model: GgufHeader) -> Files:
    vision = vision_sizes(header)
    vision["hidden_act"] = "silu" if header.get("clip.use_silu", bool) else "gelu"
    if not (merged := header.get("clip.vision.spatial_merge_size", int)):
        raise header.unsupported("the first Pixtral's projector")
    config = {
        "vision_config": vision,
        "spatial_merge_size": merged,
        "multimodal_projector_bias": "mm.1.bias" in header.tensors,
        "image_token_index": model.need("tokenizer.ggml.tokens", list).index("[IMG]"),
    }
    images = image_levels(header) | {"size": {"longest_edge": vision["image_size"]}}
    return {"config.json": config, "preprocessor_config.json": images}


def _pixtral_conversions(header: GgufHeader) -> Conversions:
    """A file has the rows of each rotary pair next to each other."""
    heads = header.need("clip.vision.attention.head_count", int)

    def in_halves(rows: Floats) -> Floats:
        return rows.reshape(heads, -1, 2, rows.shape[1]).swapaxes(1, 2)

    return conversions_by_name({r".*\.attn_[qk]\.weight": in_halves})(header)


def tapped_blocks(header: GgufHeader) -> list[int]:
    """Those that feed a deep stack."""
    flags = header.get("clip.vision.is_deepstack_layers", list) or []
    return [block for block, is_tapped in enumerate(flags) if is_tapped]


SIGLIP_NAMES = {
    r"v\.embeddings\.patch_embedding": "v.patch_embd",
    r"v\.embeddings\.position_embedding": "v.position_embd",
    r"v\.post_layernorm": "v.post_ln",
    r"v\.encoder\.layers": "v.blk",
    r"(v\.blk\.\d+)\.self_attn\.(\w+)_proj": r"\1.attn_\2",
    r"(v\.blk\.\d+)\.layer_norm": r"\1.ln",
    r"(v\.blk\.\d+)\.mlp\.fc1": r"\1.ffn_up",
    r"(v\.blk\.\d+)\.mlp\.fc2": r"\1.ffn_down",
}
_QWEN_NAMES = {
    r"model\.visual": "v",
    r"v\.patch_embed\.proj": "v.patch_embd",
    r"v\.pos_embed": "v.position_embd",
    r"v\.blocks": "v.blk",
    r"(v\.blk\.\d+)\.attn\.qkv": r"\1.attn_qkv",
    r"(v\.blk\.\d+)\.attn\.proj": r"\1.attn_out",
    r"(v\.blk\.\d+)\.norm": r"\1.ln",
    r"(v\.blk\.\d+)\.mlp\.linear_fc1": r"\1.ffn_up",
    r"(v\.blk\.\d+)\.mlp\.linear_fc2": r"\1.ffn_down",
    r"v\.merger\.norm": "v.post_ln",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    r"v\.deepstack_merger_list\.(\d+)\.(linear_)?": r"v.deepstack.\1.",
}
_PIXTRAL_NAMES = {
    r"model\.vision_tower": "v",
    r"v\.patch_conv": "v.patch_embd",
    r"v\.ln_pre": "v.pre_ln",
    r"v\.transformer\.layers": "v.blk",
    r"(v\.blk\.\d+)\.attention\.([qkv])_proj": r"\1.attn_\2",
    r"(v\.blk\.\d+)\.attention\.o_proj": r"\1.attn_out",
    r"(v\.blk\.\d+)\.attention_norm": r"\1.ln1",
    r"(v\.blk\.\d+)\.ffn_norm": r"\1.ln2",
    r"(v\.blk\.\d+)\.feed_forward\.(\w+)_proj": r"\1.ffn_\2",
    r"model\.multi_modal_projector\.(linear_)?": "mm.",
    r"mm\.norm": "mm.input_norm",
    r"mm\.patch_merger\.merging_layer": "mm.patch_merger",
}
_PATCHES = "v.patch_embd.weight"

PROJECTOR_TYPES = {
    "idefics3": ProjectorType(
        {"llama": "idefics3"},
        "<image>",
        _idefics3,
        {
            r"model\.vision_model": "v",
            r"model\.connector\.modality_projection\.proj": "mm.model.fc",
            **SIGLIP_NAMES,
        },
    ),
    "pixtral": ProjectorType(
        dict.fromkeys(["llama", "mistral", "ministral3"], "mistral3"),
        "[IMG]",
        _pixtral,
        _PIXTRAL_NAMES,
        _pixtral_conversions,
    ),
    "qwen3vl_merger": ProjectorType(
        {
            f"{kind}_text": kind
            for kind in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp")
        },
        "<|image_pad|>",
        _qwen,
        _QWEN_NAMES,
        # Each frame's share is a tensor of its own.
        lambda _: {
            _PATCHES: Conversion((_PATCHES, f"{_PATCHES}.1"), lambda *frames: np.stack(frames, 2))
        },
    ),
}
