"""OpenAI's /v1/responses: the request."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.errors import RequestError, check_range
from tokenmill.protocols.fields import Generation, Json, SamplingBody, flat_format
from tokenmill.protocols.items import (
    as_messages,
    check_text,
    checked_metadata,
    read_items,
    tool_name,
)
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tools import GRAMMAR_KEYWORD, Toolbox

# The fields that a response repeats.
ECHOED = (
    *("background", "instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "reasoning", "store", "temperature", "text", "tool_choice", "tools"),
    "top_p",
)


class ResponsesBody(SamplingBody):
    input: str | list[Json] = []  # noqa: RUF012 (pydantic copies it)
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = []  # noqa: RUF012
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = {}  # noqa: RUF012
    text: Json = {"format": {"type": "text"}}  # noqa: RUF012
    metadata: dict[str, str] = {}  # noqa: RUF012
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    store: bool = True
    background: bool = False
    include: list[str] = []  # noqa: RUF012
    top_logprobs: int = 0
    prompt: Any = None
    max_tokens: Any = None
    response_format: Any = None
    chat_template_kwargs: Json = {}  # noqa: RUF012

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

    def check(self) -> None:
        checked_metadata(self.metadata)
        for name in ECHOED:
            check_text(getattr(self, name), name)
        if not all(isinstance(tool.get("type"), str) for tool in self.tools):
            raise RequestError("each of tools needs a type", "tools")
        for name, instead in (
            ("max_tokens", "max_output_tokens"),
            ("response_format", "text.format"),
        ):
            if getattr(self, name) is not None:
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
            check_range("max_output_tokens", self.max_output_tokens, 0, 2**63 - 1)

    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        messages = as_messages(self.items)
        if not messages:
            raise RequestError("input must not be empty", "input")
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        chat = Chat(
            messages,
            template_kwargs=self.chat_template_kwargs,
            toolbox=self._toolbox(),
            reasoning_effort=self.reasoning.get("effort"),
        )
        return self._generation(
            [Prompt(chat, False, self.cache_salt, "text.format", chat_field="input")],
            {"max_tokens": None, **defaults},
            max_tokens=self.max_output_tokens,
            structured_outputs=flat_format(self.text.get("format"), "text.format"),
        )

    def own_tools(self) -> Iterator[Json]:
        """Those that the client runs, each with its namespace. Hosted ones are left out."""
        for tool in self.tools:
            members = [tool]
            if tool.get("type") == "namespace" and isinstance(inner := tool.get("tools"), list):
                members = [
                    one | {"namespace": tool.get("name")} for one in inner if isinstance(one, dict)
                ]
            yield from (one for one in members if one.get("type") in ("function", "custom"))

    def _toolbox(self) -> Toolbox:
        def reference(tool: Any) -> Json:
            name = tool_name(tool) if isinstance(tool, dict) else None
            return {"type": "function", "function": {"name": name}}

        choice = self.tool_choice
        match choice:
            case {"type": "allowed_tools", "mode": mode, "tools": list(some)}:
                own = [
                    reference(tool) for tool in some if isinstance(tool, dict) and "name" in tool
                ]
                choice = (
                    {"allowed_tools": {"mode": mode, "tools": own}}
                    if own or mode != "auto"
                    else "none"
                )
            case dict():
                choice = reference(choice)
        tools = [{"function": _function(tool)} for tool in self.own_tools()]
        return Toolbox.read(tools, choice, self.parallel_tool_calls)


def _function(tool: Json) -> Json:
    """A custom tool is a function of one string."""
    function = tool | {"name": tool_name(tool)}
    if tool["type"] == "function":
        return function
    text: Json = {"type": "string"}
    match tool.get("format"):
        case {"syntax": "lark", "definition": str(grammar)}:
            text[GRAMMAR_KEYWORD] = grammar
        case {"syntax": "regex", "definition": str(regex)}:
            text["pattern"], function["strict"] = f"^(?:{regex})$", True
        case None | {"type": "text"}:
            pass
        case _:
            raise RequestError("in tools, a format is text, or a grammar in lark or regex", "tools")
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function | {"parameters": parameters}
