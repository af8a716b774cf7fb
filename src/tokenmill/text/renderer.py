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
            variables["generation_mark"] = MARK if marked else ""
            prefill = ""
            if chat.continue_final_message:
                conversation, prefill = _continued(conversation)
            text = fit(conversation, lambda one: self._render(one, variables))
        except RecursionError:
            raise RequestError("messages are nested too deeply", "messages") from None
        if self.reasoning is harmony.REASONING:
            text = harmony.with_preambles(text)
        text = self.tokenizer.start_chat(text)
        if prefill and self.reasoning:
            return _without_empty_thought(text.rpartition(_CUT)[0], self.reasoning) + prefill
        return _cut(text) if chat.continue_final_message else text

    def _read(self, chat: Chat) -> tuple[Conversation, dict[str, Any]]:
        """What is given to the template, unless it falls short on this very conversation."""
        tools = [tool.declaration() for tool in chat.toolbox.listed]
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
        variables["add_generation_prompt"] = chat.opens_reply

        # The template of gpt-oss refuses a reply that has its reasoning in its text.
        reasoning = None if self.reasoning is harmony.REASONING else self.reasoning
        conversation = Conversation(messages, tools, documents, self.calls, reasoning)
        if not self.template.names("developer"):  # Many write out any role, known or not.
            conversation = rewrites.developer_as_system(conversation)
        if not self.support.shows_tools:
            conversation = rewrites.tools_as_text(conversation)
        if not self.support.calls:
            conversation = rewrites.calls_as_text(conversation)
        if self.support.text_last:
            conversation = rewrites.text_apart_from_calls(conversation)
        return conversation, variables

    def _render(self, chat: Conversation, variables: dict[str, Any]) -> str:
        messages, tools = self.support.adapt(chat.messages), chat.tools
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
    # Reasoning need not have an opening marker, since the prompt may have had that.
    opened = thought.lstrip().startswith(format.open)
    in_prose = not opened and (format.open in thought or thought.endswith(tuple(" \"'(")))
    if "reasoning" in message or in_prose or thought.endswith("`"):
        close = rewrites.with_quoted_close(close, format)
    return message | {"content": thought + close + rewrites.with_quoted_close(answer, format)}


def _continued(chat: Conversation) -> tuple[Conversation, str]:
    """Marks the end of the last message, and returns apart any text that must follow the prompt.

    That is a reply that starts with its own reasoning, which templates drop, or open a second time.
    """
    *earlier, last = chat.messages
    shown, prefill = last["content"], ""
    is_plain_reply = last["role"] == "assistant" and "reasoning" not in last
    if chat.reasoning and is_plain_reply and shown.lstrip().startswith(chat.reasoning.open):
        shown, prefill = "", shown
    last = last | {"content": f"{shown}{_CUT} "}
    return replace(chat, messages=[*earlier, last], continued=True), prefill


def _without_empty_thought(text: str, format: ReasoningFormat) -> str:
    """Takes off the markers that a template puts before a reply that has no reasoning."""
    for marker in format.close, format.open:
        if text.rstrip().endswith(marker):
            text = text.rstrip().removesuffix(marker)
    return text


def _cut(text: str) -> str:
    before, found, after = text.rpartition(_CUT)
    if not found:
        raise RequestError(
            "the chat template drops the last message, so it cannot be continued",
            "continue_final_message",
        )
    # A template that trimmed the space after the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()
