"""Fetches, decodes and resizes a request's images, on the thread that prepares the request."""

from dataclasses import dataclass
from typing import Any

from tokenmill.multimodal.idefics3 import Idefics3Processor
from tokenmill.multimodal.processor import MediaProcessor

# By the `model_type` of config.json.
PROCESSORS: dict[str, type[MediaProcessor]] = {"idefics3": Idefics3Processor}


@dataclass(frozen=True)
class ProcessorSpec:
    """A media processor as plain data, from which a router rebuilds a worker's."""

    family: str
    settings: dict[str, Any]  # The arguments of its class.

    def build(self) -> MediaProcessor:
        return PROCESSORS[self.family](**self.settings)
