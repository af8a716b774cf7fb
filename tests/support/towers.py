"""Tiny random Gemmas and Mistrals with towers, and what transformers makes of their media."""

import functools
import importlib
import itertools
import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
from transformers.models.gemma4_unified.processing_gemma4_unified import Gemma4UnifiedProcessor
from transformers.models.pixtral import image_processing_pil_pixtral
from transformers.video_utils import VideoMetadata, default_sample_indices_fn

from support import SHAPE, VOCABULARY, save_tokenizer
from support.families import GEMMA3, GEMMA4, K_AS_V
from support.poolers import spread
from tokenmill.multimodal.video import video_frames, video_header

FRAMES = 3
GEMMA3_TOKENS = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
GEMMA4_TOKENS = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
GEMMA4_TOKENS |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
MISTRAL_TOKENS = {"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"}

_VISION = {"hidden_size": 40, "intermediate_size": 90, "num_attention_heads": 2, "patch_size": 4}
_VISION |= {"num_hidden_layers": 3}  # llama.cpp's converter needs so many for Pixtral.
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 20}
_GEMMA4_VISION |= {"position_embedding_size": 840}
_AUDIO = {"hidden_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_AUDIO |= {"subsampling_conv_channels": [128, 6], "output_proj_dims": 50}
_BOTH_WAYS = GEMMA4 | {"use_bidirectional_attention": "vision", "pad_token_id": 7}
_MISTRAL = {"text_config": {"model_type": "mistral"}, "tie_word_embeddings": False}
CASES = {
    "gemma3": {
        "model_type": "gemma3",
        "text_config": GEMMA3,
        "vision_config": _VISION | {"image_size": 112, "vision_use_head": False},
        "mm_tokens_per_image": 49,
    },
    "gemma4, clipped, with audio": {
        "model_type": "gemma4",
        "text_config": GEMMA4 | {"num_kv_shared_layers": 2, "pad_token_id": 0},
        "vision_config": _GEMMA4_VISION | {"use_clipped_linears": True},
        "audio_config": _AUDIO,
    },
    "gemma4, both ways": {
        "model_type": "gemma4",
        "text_config": _BOTH_WAYS | K_AS_V | {"hidden_size_per_layer_input": 0},
        "vision_config": _GEMMA4_VISION | {"standardize": True},
    },
    "gemma4, both ways, shared KV": {
        "model_type": "gemma4",
        "text_config": _BOTH_WAYS | {"num_kv_shared_layers": 2},
        "vision_config": _GEMMA4_VISION | {"num_key_value_heads": 1, "pooling_kernel_size": 2},
    },
    "gemma4_unified": {
        "model_type": "gemma4_unified",
        "text_config": {k: v for k, v in _BOTH_WAYS.items() if "per_layer" not in k},
        "vision_config": {"patch_size": 4, "mm_embed_dim": 50, "output_proj_dims": 50},
        "audio_config": {},
    },
    "mistral3": {
        "model_type": "mistral3",
        **_MISTRAL,
        "vision_config": _VISION | {"image_size": 72, "hidden_act": "silu"},
    },
    "mistral3, GELU": {
        "model_type": "mistral3",
        **_MISTRAL,
        "vision_config": _VISION | {"image_size": 72, "hidden_act": "gelu"},
        "multimodal_projector_bias": True,
    },
}


def save_towers(folder, case, image_tokens=140, **text):
    """`image_tokens` is Gemma 4's budget, and `text` changes the text half's settings."""
    settings = CASES[case].copy()
    kind = settings.pop("model_type")
    names = {"gemma3": GEMMA3_TOKENS, "mistral3": MISTRAL_TOKENS}.get(kind, GEMMA4_TOKENS)
    markers = {"image": names["boi"]} if kind == "gemma3" else names
    save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens={f"{name}_token": text for name, text in names.items()}
    )
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        f"{{{{ {markers}.get(part.type, part.text) }}}}"
        "{% endfor %}{{ eos_token }}{% endfor %}assistant: "
    )
    tokenizer.save_pretrained(folder)
    for name in names.keys() - {"image_break", "image_end"}:
        ending = "id" if kind.startswith("gemma4") and name != "eoa" else "index"
        settings[f"{name}_token_{ending}"] = tokenizer.convert_tokens_to_ids(names[name])

    torch.manual_seed(0)
    settings["text_config"] = SHAPE | settings["text_config"] | text
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = spread(transformers.AutoModelForImageTextToText.from_config(config))
    for name, values in model.state_dict().items():
        if name.endswith(("_min", "_max")):  # So that some values are clipped.
            values.uniform_(1.5, 2.5).mul_(-1 if name.endswith("_min") else 1)
        elif kind != "gemma3" and name.endswith("k_norm.weight"):  # Nothing else scales scores.
            values.uniform_(0.1, 0.3)
        elif re.search(r"(layer_scalar|std_scale|ln(\d|_pre)\.weight)$", name):
            values.uniform_(0.5, 1.5)
        elif re.search("std_bias|position_embedding_table|pos_embedding", name):
            values.normal_(0, 0.5)
    model.save_pretrained(folder)
    if kind == "gemma3":  # As it is published.
        tensors = load_file(file := folder / "model.safetensors").items()
        save_file({k.replace("tower.", "tower.vision_model."): v for k, v in tensors}, file)
    _save_processor(folder, config, image_tokens)
    return folder


def save_as_published(folder, case):
    """With the settings that llama.cpp's converter takes for granted."""
    text = {}
    if case.startswith("gemma"):  # The converter drops rows that have no token.
        text["vocab_size"] = VOCABULARY + len(GEMMA3_TOKENS if case == "gemma3" else GEMMA4_TOKENS)
        text["pad_token_id"] = 0
    if case == "gemma3":
        text |= {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 24}
    elif CASES[case]["text_config"].get("hidden_size_per_layer_input"):
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    return save_towers(folder, case, 280, **text)


def _save_processor(folder, config, image_tokens):
    if config.model_type == "gemma3":
        transformers.Gemma3ImageProcessorPil(
            size={"height": 112, "width": 112}, image_seq_length=49
        ).save_pretrained(folder)
    elif config.model_type == "mistral3":
        transformers.PixtralImageProcessorPil(size={"longest_edge": 72}).save_pretrained(folder)
    else:
        parts = {
            "image_processor": _gemma4_images(config.vision_config, image_tokens).to_dict(),
            "video_processor": {"num_frames": FRAMES},
            "feature_extractor": _gemma4_audio(config).to_dict(),
        }
        (folder / "processor_config.json").write_text(json.dumps(parts, default=np.ndarray.tolist))


def _gemma4_images(vision, tokens):
    """The processors of video and of the unified model need torchvision, and do as this does."""
    patch, pooling = vision.patch_size, vision.pooling_kernel_size
    if "unified" in vision.model_type:
        patch, pooling = patch * pooling, 1
    return transformers.Gemma4ImageProcessorPil(
        patch_size=patch, pooling_kernel_size=pooling, max_soft_tokens=tokens
    )


def _gemma4_audio(config):
    if config.model_type == "gemma4_unified":
        return transformers.Gemma4UnifiedAudioFeatureExtractor()
    return transformers.Gemma4AudioFeatureExtractor()


def their_inputs(folder, text, images, video=None, recordings=()):
    """The prompt's tokens, and the model's other arguments."""
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if config.model_type.startswith("gemma4"):
        text, inputs = _gemma4_inputs(config, text, images, video, recordings)
    elif config.model_type == "gemma3":
        pixels = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
        processor = transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=49)
        given = processor([images], text, return_tensors="pt", add_special_tokens=False)
        return given.input_ids[0].tolist(), {"pixel_values": given.pixel_values}
    else:
        pixels = transformers.PixtralImageProcessorPil.from_pretrained(folder)
        inputs = dict(pixels(images, patch_size=8, return_tensors="pt"))
        text = _expand(_pixtral_processor(), MISTRAL_TOKENS, text, "image", inputs)
    return tokenizer.encode(text, add_special_tokens=False), inputs


def _pixtral_processor():
    """Its module imports the image processor that needs torchvision."""
    package = "transformers.models.pixtral"
    with pytest.MonkeyPatch.context() as patch:
        name = f"{package}.image_processing_pixtral"
        patch.setitem(sys.modules, name, image_processing_pil_pixtral)
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def _expand(processor, tokens, text, kind, inputs):
    """By a method of a processor that cannot be made without torchvision."""
    settings = {f"{name}_token": token for name, token in tokens.items()}
    own = SimpleNamespace(**settings, patch_size=4, spatial_merge_size=2)
    replace, indices = getattr(processor, f"replace_{kind}_token"), itertools.count()
    return re.sub(re.escape(tokens[kind]), lambda _: replace(own, inputs, next(indices)), text)


def _gemma4_inputs(config, text, images, video, recordings):
    processor = Gemma4Processor if config.model_type == "gemma4" else Gemma4UnifiedProcessor
    expand = functools.partial(_expand, processor, GEMMA4_TOKENS)
    inputs = dict(_gemma4_images(config.vision_config, 140)(images, return_tensors="pt"))
    text = expand(text, "image", {"num_soft_tokens_per_image": inputs["num_soft_tokens_per_image"]})
    del inputs["num_soft_tokens_per_image"]
    if video:
        header = video_header(video, 999)
        metadata = VideoMetadata(header.length, header.rate)
        metadata.frames_indices = default_sample_indices_fn(metadata, FRAMES).tolist()
        frames = list(video_frames(video, header, metadata.frames_indices))
        given = _gemma4_images(config.vision_config, 70)(frames, return_tensors="pt")
        counts = given.num_soft_tokens_per_image
        text = expand(
            text, "video", {"num_soft_tokens_per_video": counts, "video_metadata": [metadata]}
        )
        inputs["pixel_values_videos"] = given.pixel_values
        inputs["video_position_ids"] = given.image_position_ids
        inputs["num_frames_per_video"] = torch.tensor([FRAMES])
    if recordings:
        inputs |= _gemma4_audio(config)(recordings, return_tensors="pt")
        text = expand(text, "audio", inputs)
    return text, inputs


def their_logprobs(folder, dtype, tokens, inputs):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    config, ids = model.config, torch.tensor([tokens])
    is_image = (ids == config.image_token_id).long()
    if config.model_type == "gemma3":
        inputs = inputs | {"token_type_ids": is_image}
    elif config.model_type != "mistral3":
        # The masks of `generate`. The unified model's `forward` opens global layers both ways too.
        types, embeddings = (
            is_image + 2 * (ids == config.video_token_id),
            torch.zeros(*ids.shape, 1),
        )
        masks = model.create_masks_for_generate(
            config, embeddings.to(dtype), None, None, None, mm_token_type_ids=types
        )
        inputs = inputs | {"attention_mask": masks}
    with torch.no_grad():
        return model(input_ids=ids, **inputs).logits[0].float().log_softmax(-1)
