"""Anthropic's /v1/messages: the request."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.errors import RequestError, check_range
from tokenmill.params import INT_MAX
from tokenmill.protocols.fields import (
    Generation,
    Json,
    SamplingBody,
    flat_format,
    is_media,
    result_parts,
)
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tools import Toolbox

_BILLING = "x-anthropic-billing-header:"  # It changes with each call, and would spoil the cache.


class MessagesBody(SamplingBody):
    messages: list[Json]
    system: str | list[Json] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[Json] = []  # noqa: RUF012 (pydantic copies it)
    tool_choice: Json = {"type": "auto"}  # noqa: RUF012
    thinking: Json = {}  # noqa: RUF012
    output_config: Json = {}  # noqa: RUF012
    output_format: Json | None = None
    chat_template_kwargs: Json = {}  # noqa: RUF012

    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        if (budget := self.thinking.get("budget_tokens")) is not None:
            check_range("thinking.budget_tokens", budget, 0, INT_MAX)
        format = self.output_config.get("format") or self.output_format
        return self._generation(
            [self.prompt()],
            {"max_tokens": None, **defaults},
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            thinking_token_budget=budget,
            structured_outputs=flat_format(format, "output_config.format"),
        )

    def prompt(self) -> Prompt:
        system = _blocks(self.system, "system")
        if system and str(system[0].get("text")).startswith(_BILLING):
            rest = system[0]["text"].partition("\n")[2].lstrip()
            system = _blocks(rest, "system") + system[1:]
        messages = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += _messages(message, f"messages[{index}]")
        if not self.messages:
            raise RequestError("messages must not be empty", "messages")
        last = messages[-1]
        continued = last["role"] == "assistant" and not last["tool_calls"]
        if continued and not last["content"]:
            continued, messages = False, messages[:-1]

        kind = self.thinking.get("type")
        variables = {"enable_thinking": kind != "disabled"} if kind else {}
        effort = None if kind == "disabled" else self.output_config.get("effort")
        chat = Chat(
            messages,
            continue_final_message=continued,
            template_kwargs=variables | self.chat_template_kwargs,
            toolbox=self._toolbox(),
            reasoning_effort=effort,
        )
        return Prompt(chat, False, self.cache_salt, "output_config.format")

    def _toolbox(self) -> Toolbox:
        """A tool with a type of its own is one that Anthropic defines, and is left out."""
        tools = [
            {"function": tool | {"parameters": tool.get("input_schema")}}
            for tool in self.tools
            if tool.get("type") in (None, "custom")
        ]
        choice: Any = self.tool_choice.get("type")
        if choice not in ("auto", "any", "tool", "none"):
            raise RequestError("tool_choice.type must be auto, any, tool or none", "tool_choice")
        named = {"type": "function", "function": self.tool_choice}
        choice = {"any": "required", "tool": named}.get(choice, choice)
        return Toolbox.read(tools, choice, not self.tool_choice.get("disable_parallel_tool_use"))


def _blocks(content: Any, where: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    if not (isinstance(content, list) and all(isinstance(block, dict) for block in content)):
        raise RequestError(f"{where} must be a string or a list of blocks", where.partition("[")[0])
    return content


def _messages(message: Json, where: str) -> Iterator[Json]:
    """In chat's form, where each tool result is a message."""
    role, parts, thoughts, calls, results = message.get("role"), [], [], [], []
    if role not in ("user", "assistant", "system"):
        raise RequestError(f"{where}.role must be user, assistant or system", "messages")
    for block in _blocks(message.get("content"), f"{where}.content"):
        match block:
            case {"type": "text", "text": str(text)} | {
                "source": {"type": "text", "data": str(text)}
            }:
                parts.append({"type": "text", "text": text})
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "tool_use", "id": str(id), "name": str(name)} if role == "assistant":
                calls.append(
                    {"id": id, "function": {"name": name, "arguments": block.get("input")}}
                )
            case {"type": "tool_result", "tool_use_id": str(id)}:
                content = result_parts(block.get("content"))
                if block.get("is_error"):
                    first = content.pop(0) if content and isinstance(content[0], str) else ""
                    content.insert(0, f"Error: {first}")
                results.append({"role": "tool", "tool_call_id": id, "content": content})
            case _ if role == "user" and is_media(block):
                parts.append(block)
            case {"type": str(kind)} if role == "assistant" and kind not in ("text", "tool_use"):
                pass  # Redacted thinking, or the work of Anthropic's own tools.
            case _:
                kind = json.dumps(block.get("type"))[:40]
                problem = f"has a block of type {kind} that is not supported, or lacks a field"
                raise RequestError(f"{where}.content {problem}", "messages")
    yield from results
    if role == "assistant":
        yield {
            "role": role,
            "content": parts,
            "reasoning": "\n".join(thoughts) or None,
            "tool_calls": calls,
        }
    elif parts or not results:
        yield {"role": role, "content": parts}
