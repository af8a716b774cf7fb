"""OpenAI's /v1/responses: the request."""

import functools
from collections.abc import Mapping
from typing import Any

from tokenmill.errors import RequestError, check_range
from tokenmill.params import MAX_TOKENS_RANGE
from tokenmill.protocols.fields import Generation, Json, SamplingBody, flat_format
from tokenmill.protocols.items import checked_metadata, is_tool_item, read_items
from tokenmill.protocols.responses_history import as_messages, asks_for_compaction
from tokenmill.protocols.responses_tools import ResponsesTools
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat

# The fields that a response repeats.
ECHOED = (
    *("background", "instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "reasoning", "store", "temperature", "text", "tool_choice", "tools"),
    "top_p",
)


class ResponsesBody(SamplingBody):
    input: str | list[Json] = []
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = {}
    text: Json = {"format": {"type": "text"}}
    metadata: dict[str, str] = {}
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    store: bool = True
    background: bool = False
    include: list[str] = []
    top_logprobs: int = 0
    prompt: Any = None
    max_tokens: Any = None
    response_format: Any = None
    chat_template_kwargs: Json = {}

    @functools.cached_property
    def items(self) -> list[Json]:
        """Whoever has a store puts earlier items before these, and follows their references."""
        return read_items(self.input, "input")

    @property
    def conversation_id(self) -> str | None:
        named = self.conversation
        return str(named.get("id")) if isinstance(named, dict) else named or None

    def needs_store(self) -> bool:
        references = any(item["type"] == "item_reference" for item in self.items)
        return bool(references or self.previous_response_id or self.conversation)

    def can_be_compacted(self) -> bool:
        """Whether it has replies for a summary to replace. A request for one has no tools."""
        replies = (
            one.get("role") == "assistant" or is_tool_item(one["type"]) for one in self.items
        )
        return bool(self.active_tools.own) and any(replies)

    def check(self) -> None:
        checked_metadata(self.metadata)
        for name, instead in (
            ("max_tokens", "max_output_tokens"),
            ("response_format", "text.format"),
        ):
            if getattr(self, name) not in (None, -1):
                raise RequestError(f"{name} belongs to chat; use {instead}", name)
        if isinstance(format := self.text.get("format"), dict) and "schema" in format:
            format.setdefault("name", "response")
        if self.previous_response_id and self.conversation:
            raise RequestError(
                "give previous_response_id or conversation, not both", "conversation"
            )
        if self.background and not self.store:
            raise RequestError("background needs store to be true", "background")
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            name = "top_logprobs" if self.top_logprobs else "include"
            raise RequestError(f"{name}: log-probabilities need /v1/chat/completions", name)
        if self.prompt:
            raise RequestError("prompt templates are not supported; use instructions", "prompt")
        if self.max_output_tokens is not None:
            check_range("max_output_tokens", self.max_output_tokens, *MAX_TOKENS_RANGE)

    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        format = None if asks_for_compaction(self.items) else self._setting("text", "format")
        return self._generation(
            [self.as_prompt()],
            defaults,
            max_tokens=self.max_output_tokens,
            structured_outputs=flat_format(format, "text.format"),
        )

    def as_prompt(self) -> Prompt:
        choice = "none" if asks_for_compaction(self.items) else self.tool_choice
        toolbox = self.active_tools.toolbox(choice, self.parallel_tool_calls)
        if not (messages := as_messages(self.items, self.active_tools.late.notices(toolbox))):
            raise RequestError("input must not be empty", "input")
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        chat = Chat(
            messages,
            template_kwargs=self.chat_template_kwargs,
            toolbox=toolbox,
            reasoning_effort=self._setting("reasoning", "effort"),
        )
        return Prompt(chat, False, self.cache_salt, "text.format", chat_field="input")

    @functools.cached_property
    def active_tools(self) -> ResponsesTools:
        """Read it only once `items` has the whole history."""
        return ResponsesTools(self.tools, self.items)

    def _setting(self, field: str, key: str) -> Any:
        """The request's, unless a `configuration_update` in the history has replaced it."""
        updates = (one.get(field) for one in self.items if one["type"] == "configuration_update")
        values = [one.get(key) for one in (getattr(self, field), *updates) if isinstance(one, dict)]
        return next((value for value in reversed(values) if value is not None), None)
