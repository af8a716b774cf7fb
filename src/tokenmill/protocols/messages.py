"""Anthropic's /v1/messages: the request."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.errors import RequestError, check_range
from tokenmill.params import INT_MAX
from tokenmill.protocols.fields import Generation, Json, SamplingBody, flat_format
from tokenmill.protocols.items import tool_name
from tokenmill.protocols.messages_history import as_messages, content_blocks, read_blocks
from tokenmill.protocols.typed_tools import anthropic_functions, refuse_hosted
from tokenmill.schemas import bounded_copy
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tools import Toolbox

_BILLING = "x-anthropic-billing-header:"  # It changes with each call, and would spoil the cache.


class MessagesBody(SamplingBody):
    messages: list[Json]
    system: str | list[Json] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[Json] = []
    tool_choice: Json = {"type": "auto"}
    thinking: Json = {}
    output_config: Json = {}
    output_format: Json | None = None
    chat_template_kwargs: Json = {}
    thread: Json = {}
    mcp_servers: list[Json] = []
    compaction: Json | None = None

    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        if self.thread.get("type") == "continue":
            raise RequestError("thread is not supported; send the whole history", "thread")
        if self.compaction is not None:
            raise RequestError("compaction is not supported; ask for a summary", "compaction")
        types = [tool.get("type") for tool in self._tools] + ["mcp_servers"] * len(self.mcp_servers)
        if types and not self.own_tools and self.tool_choice.get("type") != "none":
            raise refuse_hosted(types)
        if (budget := self.thinking.get("budget_tokens")) is not None:
            check_range("thinking.budget_tokens", budget, -1, INT_MAX)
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
        system = read_blocks(self.system, "system")
        if system and str(system[0].get("text")).startswith(_BILLING):
            rest = system[0]["text"].partition("\n")[2].lstrip()
            system = read_blocks(rest, "system") + system[1:]
        if not (messages := as_messages(self.messages)):
            raise RequestError("messages must not be empty", "messages")
        if system:
            messages.insert(0, {"role": "system", "content": system})
        last = messages[-1]
        continued = last["role"] == "assistant" and not last["tool_calls"]
        if continued and not last["content"]:
            continued, messages = False, messages[:-1]

        kind = self.thinking.get("type")
        variables = {"enable_thinking": kind != "disabled"} if kind else {}
        effort = self.output_config.get("effort")
        for message in self.messages:
            match message:
                case {"role": "system", "output_config": {"effort": str(later)}}:
                    effort = later
        chat = Chat(
            messages,
            continue_final_message=continued,
            template_kwargs=variables | self.chat_template_kwargs,
            toolbox=self._toolbox(),
            reasoning_effort=None if kind == "disabled" else effort,
        )
        return Prompt(chat, False, self.cache_salt, "output_config.format")

    @functools.cached_property
    def _tools(self) -> list[Json]:
        """Those of `tools`, with the additions and removals of the history."""
        defined, removed = {_key(tool): tool for tool in self.tools}, set()
        if len(defined) < len(self.tools):
            twice = next(_key(one) for one in self.tools if defined[_key(one)] is not one)
            raise RequestError(f"tools declares {twice[:128]} twice", "tools")
        for change in _tool_changes(self.messages):
            match change:
                case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                    defined[_key(tool)] = tool
                    removed.discard(_key(tool))
                case {"type": "tool_addition", "tool": {"type": "tool_reference"} as reference}:
                    removed.discard(_key(reference))
                case {"type": "tool_removal", "tool": {"type": "tool_reference"} as reference}:
                    removed.add(_key(reference))
        return [tool for key, tool in defined.items() if key not in removed]

    @functools.cached_property
    def own_tools(self) -> dict[str, Json]:
        """The functions that the client runs, by the name that the model knows."""
        functions = (function for tool in self._tools for function in _functions(tool))
        return {str(tool_name(one)): one | {"name": tool_name(one)} for one in functions}

    def _toolbox(self) -> Toolbox:
        tools = [{"function": function} for function in self.own_tools.values()]
        choice: Any = self.tool_choice.get("type")
        if choice not in ("auto", "any", "tool", "none"):
            raise RequestError("tool_choice.type must be auto, any, tool or none", "tool_choice")
        named = {"type": "function", "function": self.tool_choice}
        choice = {"any": "required", "tool": named}.get(choice, choice)
        return Toolbox.read(tools, choice, not self.tool_choice.get("disable_parallel_tool_use"))


def _key(tool: Json) -> str:
    """A toolset has no name."""
    return str(tool.get("name") or tool.get("mcp_server_name") or tool.get("type"))


def _tool_changes(messages: list[Json]) -> Iterator[Any]:
    for blocks in content_blocks(messages):
        for block in blocks:
            compacted = block.get("tool_changes")
            yield from compacted if isinstance(compacted, list) else [block]


def _functions(tool: Json) -> list[Json]:
    """None for a hosted tool."""
    if tool.get("type") not in (None, "custom"):
        return anthropic_functions(tool)
    function = tool | {"parameters": tool.get("input_schema")}
    if examples := bounded_copy(tool.get("input_examples"), "tools"):
        shown = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}"
        function["description"] = f"{tool.get('description') or ''}\n{shown}".lstrip()
    return [function]
