"""Fetches, decodes and resizes a request's media, on the thread that prepares the request."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from tokenmill.multimodal.processor import MediaProcessor
from tokenmill.text.content_parts import MediaKind

DECODED_CACHE_BYTES = 128 << 20
# By the `model_type` of config.json. Only the one in use is imported.
PROCESSORS: dict[str, str] = {
    "gemma3": "tokenmill.multimodal.gemma3:Gemma3Processor",
    "gemma4": "tokenmill.multimodal.gemma4:Gemma4Processor",
    "gemma4_unified": "tokenmill.multimodal.gemma4:Gemma4UnifiedProcessor",
    "idefics3": "tokenmill.multimodal.idefics3:Idefics3Processor",
    "mistral3": "tokenmill.multimodal.mistral3:Mistral3Processor",
    "smolvlm": "tokenmill.multimodal.smolvlm:SmolVLMProcessor",
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
        "tokenmill.multimodal.qwen_vl:QwenVLProcessor",
    ),
}


def processor_class(family: str) -> type[MediaProcessor]:
    found: type[MediaProcessor] = pkgutil.resolve_name(PROCESSORS[family])
    return found


@dataclass(frozen=True)
class ProcessorSpec:
    """A media processor as plain data, from which a router rebuilds a worker's."""

    family: str
    settings: dict[str, Any]  # The arguments of its class.
    kinds: tuple[MediaKind, ...]  # Those for which the model has a tower.

    def build(self) -> MediaProcessor:
        return processor_class(self.family)(**self.settings)
