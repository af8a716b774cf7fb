"""Anthropic's /v1/messages: the request."""

import functools
from collections.abc import Mapping
from typing import Any

from tokenmill.errors import RequestError, check_range
from tokenmill.params import INT_MAX
from tokenmill.protocols.fields import Generation, Json, SamplingBody, flat_format
from tokenmill.protocols.messages_history import as_messages, read_blocks
from tokenmill.protocols.messages_tools import MessagesTools
from tokenmill.protocols.typed_tools import refuse_hosted
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat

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
        tools = self.active_tools
        types = [tool.get("type") for tool in tools.all] + ["mcp_servers"] * len(self.mcp_servers)
        if types and not tools.own and self.tool_choice.get("type") != "none":
            raise refuse_hosted(types)
        if (budget := self.thinking.get("budget_tokens")) is not None:
            check_range("thinking.budget_tokens", budget, -1, INT_MAX)
        format = self.output_config.get("format") or self.output_format
        return self._generation(
            [self.as_prompt()],
            defaults,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            thinking_token_budget=budget,
            structured_outputs=flat_format(format, "output_config.format"),
        )

    def as_prompt(self) -> Prompt:
        system = read_blocks(self.system, "system")
        if system and str(system[0].get("text")).startswith(_BILLING):
            rest = system[0]["text"].partition("\n")[2].lstrip()
            system = read_blocks(rest, "system") + system[1:]
        toolbox = self.active_tools.toolbox(self.tool_choice)
        if not (messages := as_messages(self.messages, self.active_tools.late.notices(toolbox))):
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
            toolbox=toolbox,
            reasoning_effort=None if kind == "disabled" else effort,
        )
        return Prompt(chat, False, self.cache_salt, "output_config.format")

    @functools.cached_property
    def active_tools(self) -> MessagesTools:
        return MessagesTools(self.tools, self.messages)
