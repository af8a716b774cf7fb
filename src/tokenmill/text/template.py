"""Chat templates, rendered in a sandbox with the names that transformers gives them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.errors import RequestError, SetupError
from tokenmill.text import harmony
from tokenmill.text.formats import CALL_FORMATS, CallFormat, ReasoningFormat
from tokenmill.text.history import Message, Shown, adapt, read_message
from tokenmill.text.parts import as_parts
from tokenmill.text.tokenizer import SHIELD, Tokenizer
from tokenmill.text.tools import Toolbox
from tokenmill.weights.files import read_text
from tokenmill.weights.source import Source

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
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
_ALL = Shown()
_CUT = f"{SHIELD}{SHIELD}0"  # Marks where a continued message ends.


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool | None = None  # By default, unless the last message is continued.
    continue_final_message: bool = False
    documents: Sequence[Mapping[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    toolbox: Toolbox = field(default_factory=Toolbox)
    reasoning_effort: str | None = None

    def variables(self) -> dict[str, Any]:
        """The request's own, for the template."""
        if (effort := self.reasoning_effort) is None:
            return dict(self.template_kwargs)
        if effort not in _EFFORTS:
            choices = ", ".join(_EFFORTS)
            raise RequestError(f"reasoning_effort must be one of {choices}", "reasoning_effort")
        own = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        return {**own, **self.template_kwargs}

    def last_text(self) -> str:
        last = len(self.messages) - 1
        return str(read_message(last, self.messages[last])["content"]) if self.messages else ""


class ChatTemplate:
    """If the model `sees`, its template takes each message's content as a list of parts."""

    def __init__(self, source: str, tokenizer: Tokenizer, sees: bool = False) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"the chat template has an error on line {error.lineno} ({error.message}); "
                "give a working one with --chat-template"
            ) from error
        self.source, self._tokenizer, self._sees = source, tokenizer, sees
        self.marks_generation = bool(re.search(r"{%[-+]?\s*generation\b", source))
        self._knows_developer = "'developer'" in source or '"developer"' in source

    @classmethod
    def find(
        cls, source: Source, tokenizer: Tokenizer, file: str | None, sees: bool = False
    ) -> "ChatTemplate | None":
        """The template in `file`, or else the model's own."""
        text = source.chat_template() if file is None else read_text(Path(file).expanduser())
        if text is None or not (text or file):
            return None
        if "messages" not in text:
            raise SetupError(
                f"{file or 'the chat template'} never uses `messages`; "
                "give a Jinja chat template with --chat-template"
            )
        return cls(text, tokenizer, sees)

    def render(
        self,
        chat: Chat,
        shown: Shown = _ALL,
        calls: CallFormat = CALL_FORMATS["hermes"],
        reasoning: ReasoningFormat | None = None,
        *,
        marked: bool = False,
    ) -> str:
        """The prompt, shielded: only the template's own control tokens will be read as such."""
        if not chat.messages:
            raise RequestError("messages must not be empty", "messages")
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false",
                "continue_final_message",
            )
        if reserved := sorted(_RESERVED & chat.template_kwargs.keys()):
            raise RequestError(
                f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs"
            )
        messages = [read_message(index, message) for index, message in enumerate(chat.messages)]
        for message in messages:
            if message["role"] == "developer" and not self._knows_developer:
                message["role"] = "system"
        toolbox = chat.toolbox
        tools = [tool.declaration() for tool in toolbox.declared if toolbox.callable]
        variables = chat.variables() | {"documents": chat.documents}
        if "enable_thinking" in variables:  # Granite's name for it.
            variables.setdefault("thinking", variables["enable_thinking"])
        try:
            messages, tools, variables = self._shield([messages, tools, variables])
        except RecursionError:
            raise RequestError("messages are nested too deeply", "messages") from None
        if reasoning is harmony.REASONING:
            harmony.for_template(messages, tools, variables)
        messages = adapt(messages, tools, shown, calls, reasoning)
        if chat.continue_final_message:
            messages[-1]["content"] += _CUT + " "
        prompts = not chat.continue_final_message and chat.add_generation_prompt is not False
        variables |= {
            "messages": messages,
            "add_generation_prompt": prompts,
            "generation_mark": MARK * marked,
        }
        text = self._render(variables | {"tools": tools if tools and shown.tools else None})
        return _cut(text) if chat.continue_final_message else text

    def probe(self, messages: list[Message], tools: list[Message] | None = None) -> str:
        """The prompt for these messages as they are, or "" if the template refuses them."""
        try:
            return self._render(
                {"messages": messages, "tools": tools, "add_generation_prompt": True}
            )
        except RequestError:
            return ""

    def _render(self, variables: dict[str, Any]) -> str:
        if self._sees:
            messages = [
                one | {"content": as_parts(one["content"])} for one in variables["messages"]
            ]
            variables = variables | {"messages": messages}
        try:
            return self._template.render(self._tokenizer.named_tokens | variables)
        except Exception as error:  # A template can fail in any way on input that it dislikes.
            reason = str(error).replace(SHIELD, "")
            raise RequestError(f"the chat template refused: {reason}", "messages") from error

    def _shield(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.shield(value)
        if isinstance(value, Mapping):
            return {self._shield(key): self._shield(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._shield(item) for item in value]
        return value


def _cut(text: str) -> str:
    before, found, after = text.rpartition(_CUT)
    if not found:
        raise RequestError(
            "the chat template drops the last message, so it cannot be continued",
            "continue_final_message",
        )
    # A template that trimmed the space after the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        marks = (jinja2.nodes.Output([jinja2.nodes.Name("generation_mark", "load")]) for _ in "ab")
        return [next(marks), *body, next(marks)]


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
