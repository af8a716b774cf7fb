"""A model's description, which a worker sends to its router."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers

from tokenmill.engine.interface import Engine, Request
from tokenmill.frontend.service import Service, WeightsIdentity
from tokenmill.multimodal import ProcessorSpec
from tokenmill.options import Options
from tokenmill.params import LoRARequest
from tokenmill.sampling.finish import Limits
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.adapter import LoRAAdapter

# The options that bear on text.
OPTIONS = (
    "reasoning_parser",
    "tool_call_parser",
    "loop_guard",
    "stop_at_tool_response",
    "trust_request_chat_template",
)


@dataclass(frozen=True)
class ModelInfo:
    """What a router needs to prepare a model's requests and write its replies.

    Workers for which it is equal are replicas, whatever their precision or device.
    """

    vocabulary: str  # As in tokenizer.json. Random weights may have none.
    named_tokens: dict[str, str]
    template: str | None
    options: dict[str, Any]
    defaults: dict[str, Any]
    limits: Limits
    processor: ProcessorSpec | None  # If the model reads media.

    def open(self, engine: Engine[Request], media_hosts: Sequence[str]) -> Service:
        """The service reads no adapter: it takes each one's `lora_path` for its digest."""

        def adapter(lora: LoRARequest) -> LoRAAdapter:
            return LoRAAdapter({}, lora.lora_path, lora.lora_name)

        options = Options("", allowed_media_hosts=media_hosts, **self.options)
        tokenizer = Tokenizer(self if self.vocabulary else None)
        parsers = options.reasoning_parser, options.tool_call_parser
        template = ChatTemplate(self.template, tokenizer) if self.template else None
        chat_format = ChatFormat(tokenizer, template, *parsers)
        return Service(
            engine, chat_format, options, self.defaults, WeightsIdentity(), adapter, self.processor
        )

    def tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.vocabulary)

    def tokenizer_config(self) -> dict[str, Any]:
        return self.named_tokens
