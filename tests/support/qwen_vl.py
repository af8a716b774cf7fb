"""Tiny random Qwens that read images and video, and transformers' processing for them."""

import importlib
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from support import save_tiny
from support.families import DELTA, EXPERTS, NGRAMS, QWEN4, SHARED
from tokenmill.multimodal.video import video_frames, video_header

START, END, IMAGE, VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
IMAGE_ID, VIDEO_ID, VOCABULARY = 260, 261, 262
TEMPLATE = (
    "{{ bos_token }}"
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
PATCHES = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
_VISION = {"depth": 3, "hidden_size": 40, "intermediate_size": 90, "num_heads": 2, "patch_size": 4}
_VISION |= {"out_hidden_size": 72, "num_position_embeddings": 49}
_DEEP = {"deepstack_visual_indexes": [0, 2]}


def _rope(sections, **more):
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections}
    return {"rope_parameters": rope | more}


_HALF = _rope([3, 2, 1], partial_rotary_factor=0.5)
CASES = {
    "qwen3_vl": (_rope([6, 4, 2]), _DEEP),
    "qwen3_vl_moe": (_rope([4, 4, 4]) | EXPERTS | {"num_hidden_layers": 3}, _DEEP),
    "qwen3_5": (DELTA | _HALF, {}),
    "qwen3_5_moe": (DELTA | SHARED | _HALF, {}),
    "qwen4": (QWEN4 | _HALF, {}),
    "qwen4_moe": (QWEN4 | SHARED | NGRAMS | _HALF | {"ple_layer_ids": [1]}, {}),
    "qwen4_exp": (QWEN4 | SHARED | _HALF | {"output_gate_type": "sigmoid"}, {}),
}


def case(kind):
    """The arguments of `save_tiny`."""
    text, vision = CASES[kind]
    whole = {"image_token_id": IMAGE_ID, "video_token_id": VIDEO_ID}
    whole |= {"auto": transformers.AutoModelForImageTextToText}
    return {"kind": kind, "text_config": dict(text), "vision_config": _VISION | vision, **whole}


def save_qwen(folder, kind):
    save_tiny(folder, **case(kind))
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        if name.endswith("patch_embed.proj.weight"):
            tensors[name] /= 8  # Or it would drown the positions.
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")) and "vl" in kind:
            tensors[name] = _as_published(tensors[name], name)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens([START, END, IMAGE, VIDEO], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    for name, least, most in ("preprocessor", 1 << 9, 1 << 13), ("video_preprocessor", 256, 12_000):
        settings = PATCHES | LEVELS | {"size": {"shortest_edge": least, "longest_edge": most}}
        (folder / f"{name}_config.json").write_text(json.dumps(settings))
    return folder


def _as_published(stack, name):
    """[experts, inputs, outputs]."""
    hidden_axis = 1 if name.endswith("gate_up_proj") else 2
    return stack if stack.shape[hidden_axis] == 72 else stack.mT.contiguous()


class _VideoBase:
    """Stands in for the base of transformers' video processors, which needs torchvision."""

    def __init__(self, **settings):
        vars(self).update(settings)

    def resize(self, image, size, resample):
        frames = (Image.fromarray(one.permute(1, 2, 0).numpy()) for one in image[0])
        resized = [np.asarray(one.resize((size.width, size.height), resample)) for one in frames]
        return torch.tensor(np.stack(resized)).permute(0, 3, 1, 2)[None].contiguous()


def video_processor(folder):
    with pytest.MonkeyPatch.context() as patch:
        base = SimpleNamespace(BaseVideoProcessor=_VideoBase)
        patch.setitem(sys.modules, "transformers.video_processing_utils", base)
        patch.setattr(transformers.utils, "auto_docstring", lambda documented: documented)
        module = importlib.import_module("transformers.models.qwen3_vl.video_processing_qwen3_vl")
    settings = json.loads((folder / "video_preprocessor_config.json").read_text())
    return module.Qwen3VLVideoProcessor(**settings | {"size": SimpleNamespace(**settings["size"])})


def their_video(folder, data):
    """Its placeholder, its patches and their grid."""
    own, header = video_processor(folder), video_header(data, 3600)
    metadata = SimpleNamespace(total_num_frames=header.length, fps=header.rate)
    metadata.frames_indices = own.sample_frames(metadata)
    frames = np.stack(list(video_frames(data, header, metadata.frames_indices)))
    frames = torch.tensor(frames).permute(0, 3, 1, 2)[None]
    frames = own.resize(frames, own.size, own.resample, 8, 2, cap_pixels_per_frame=True)
    mean, deviation = (torch.tensor(one)[:, None, None] for one in LEVELS.values())
    [patches], *grid = own.patchify((frames / 255 - mean) / deviation, *PATCHES.values())
    whole = object.__new__(transformers.Qwen3VLProcessor)
    names = {"vision_start_token": START, "vision_end_token": END, "video_token": VIDEO}
    vars(whole).update(names, video_processor=own)
    inputs = {"video_grid_thw": torch.tensor([grid]), "video_metadata": [metadata]}
    return whole.replace_video_token(inputs, 0), patches, inputs["video_grid_thw"]
