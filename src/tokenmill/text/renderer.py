"""From a chat request to its prompt's text."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.text import harmony, rewrites
from tokenmill.text.fitting import fit
from tokenmill.text.formats import CallFormat, ReasoningFormat
from tokenmill.text.history import Message, read_history
from tokenmill.text.probe import ToolSupport
from tokenmill.text.rewrites import Conversation
from tokenmill.text.template import EFFORTS, Chat, ChatTemplate
from tokenmill.text.tokenizer import SHIELD, Tokenizer

_RESERVED = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "documents",
    "generation_mark",
    "messages",
    "tools",
}
MARK = f"{SHIELD}{SHIELD}1"  # On request, stands on both sides of a `generation` block.
_CUT = f"{SHIELD}{SHIELD}0"  # Marks where a continued message ends.


@dataclass(frozen=True)
class Renderer:
    """A template, with what it shows of tools and the formats in which its model writes."""

    template: ChatTemplate
    tokenizer: Tokenizer
    support: ToolSupport
    calls: CallFormat
    reasoning: ReasoningFormat | None

    def render(self, chat: Chat, *, marked: bool = False) -> str:
        """The prompt, shielded: only the template's own control tokens will be read as such."""
        _check(chat)
        try:
            conversation, variables = self._read(chat)
            variables["generation_mark"] = MARK * marked
            text = fit(conversation, lambda one: self._render(one, variables))
        except RecursionError:
            raise RequestError("messages are nested too deeply", "messages") from None
        if self.reasoning is harmony.REASONING:
            text = harmony.with_preambles(text)
        text = self.tokenizer.start_chat(text)
        return _cut(text) if chat.continue_final_message else text

    def _read(self, chat: Chat) -> tuple[Conversation, dict[str, Any]]:
        """What is given to the template, unless it falls short on this very conversation."""
        tools = [tool.declaration() for tool in chat.toolbox.declared if chat.toolbox.callable]
        messages, tools, documents, variables = self._shield(
            [read_history(chat.messages), tools, chat.documents or [], chat.variables()]
        )
        if self.reasoning is harmony.REASONING:
            messages = harmony.for_template(messages, tools, variables)
        elif self.reasoning:
            messages = [_with_quoted_markers(message, self.reasoning) for message in messages]
        if "enable_thinking" in variables:  # Granite's name for it.
            variables.setdefault("thinking", variables["enable_thinking"])
        if (effort := variables.get("reasoning_effort")) in EFFORTS:
            variables["reasoning_effort"] = self.template.nearest_effort(effort)
        variables["add_generation_prompt"] = (
            not chat.continue_final_message and chat.add_generation_prompt is not False
        )

        written = (
            None if self.reasoning is harmony.REASONING else self.reasoning
        )  # It refuses that.
        conversation = Conversation(messages, tools, documents, self.calls, written)
        if not self.template.names("developer"):  # Many write out any role, known or not.
            conversation = rewrites.developer_as_system(conversation)
        if not (self.support.tools or self.support.system_tools):
            conversation = rewrites.tools_as_text(conversation)
        if not self.support.calls:
            conversation = rewrites.calls_as_text(conversation)
        if chat.continue_final_message:
            *earlier, last = conversation.messages
            last = last | {"content": f"{last['content']}{_CUT} "}
            conversation = replace(conversation, messages=[*earlier, last], continued=True)
        return conversation, variables

    def _render(self, chat: Conversation, variables: dict[str, Any]) -> str:
        messages, tools = chat.messages, chat.tools
        if tools and not self.support.tools:
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            messages, tools = rewrites.with_system(messages, tools=listed), []
        lists = {"tools": tools, "documents": chat.documents}
        return self.template.render(messages, variables | {k: v for k, v in lists.items() if v})

    def _shield(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.tokenizer.shield(value)
        if isinstance(value, Mapping):
            return {self._shield(key): self._shield(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._shield(item) for item in value]
        return value


def _check(chat: Chat) -> None:
    if not chat.messages:
        raise RequestError("messages must not be empty", "messages")
    if chat.add_generation_prompt and chat.continue_final_message:
        raise RequestError(
            "continue_final_message needs add_generation_prompt to be false",
            "continue_final_message",
        )
    if reserved := sorted(_RESERVED & chat.template_kwargs.keys()):
        raise RequestError(f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")


def _with_quoted_markers(message: Message, format: ReasoningFormat) -> Message:
    """Hides the ends of reasoning that a reply only speaks of. Templates cut all before them."""
    thought, close, answer = message["content"].partition(format.close)
    if not close or message["role"] != "assistant":
        return message
    quoted = close[0] + SHIELD + close[1:]
    if "reasoning" in message or thought.lstrip().find(format.open) > 0 or thought.endswith("`"):
        close = quoted
    return message | {"content": thought + close + answer.replace(format.close, quoted)}


def _cut(text: str) -> str:
    before, found, after = text.rpartition(_CUT)
    if not found:
        raise RequestError(
            "the chat template drops the last message, so it cannot be continued",
            "continue_final_message",
        )
    # A template that trimmed the space after the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()
