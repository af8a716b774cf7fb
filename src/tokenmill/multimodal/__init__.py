"""Fetches, decodes and resizes a request's media, on the thread that prepares the request."""

from dataclasses import dataclass
from typing import Any

from tokenmill.multimodal.idefics3 import Idefics3Processor
from tokenmill.multimodal.processor import MediaProcessor
from tokenmill.multimodal.smolvlm import SmolVLMProcessor
from tokenmill.text.content_parts import MediaKind

DECODED_CACHE_BYTES = 128 << 20
# By the `model_type` of config.json.
PROCESSORS: dict[str, type[MediaProcessor]] = {
    "idefics3": Idefics3Processor,
    "smolvlm": SmolVLMProcessor,
}


@dataclass(frozen=True)
class ProcessorSpec:
    """A media processor as plain data, from which a router rebuilds a worker's."""

    family: str
    settings: dict[str, Any]  # The arguments of its class.
    kinds: tuple[MediaKind, ...]  # Those for which the model has a tower.

    def build(self) -> MediaProcessor:
        return PROCESSORS[self.family](**self.settings)
