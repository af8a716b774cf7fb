"""Fetches, decodes and resizes a request's media, on the thread that prepares the request."""

from dataclasses import dataclass
from typing import Any

from tokenmill.multimodal.gemma3 import Gemma3Processor
from tokenmill.multimodal.gemma4 import Gemma4Processor, Gemma4UnifiedProcessor
from tokenmill.multimodal.idefics3 import Idefics3Processor
from tokenmill.multimodal.mistral3 import Mistral3Processor
from tokenmill.multimodal.processor import MediaProcessor
from tokenmill.multimodal.qwen_vl import QwenVLProcessor
from tokenmill.multimodal.smolvlm import SmolVLMProcessor
from tokenmill.text.content_parts import MediaKind

DECODED_CACHE_BYTES = 128 << 20
# By the `model_type` of config.json.
PROCESSORS: dict[str, type[MediaProcessor]] = {
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "gemma4_unified": Gemma4UnifiedProcessor,
    "idefics3": Idefics3Processor,
    "mistral3": Mistral3Processor,
    "smolvlm": SmolVLMProcessor,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QwenVLProcessor),
    **dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), QwenVLProcessor),
}


@dataclass(frozen=True)
class ProcessorSpec:
    """A media processor as plain data, from which a router rebuilds a worker's."""

    family: str
    settings: dict[str, Any]  # The arguments of its class.
    kinds: tuple[MediaKind, ...]  # Those for which the model has a tower.

    def build(self) -> MediaProcessor:
        return PROCESSORS[self.family](**self.settings)
