"""A chat request, and the template that turns it into a prompt."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.errors import RequestError, SetupError
from tokenmill.text.content_parts import KINDS, STAND_IN, STAND_INS, MediaKind, as_parts
from tokenmill.text.history import Message, read_message
from tokenmill.text.jinja import Template, compile_template, now
from tokenmill.text.tokenizer import SHIELD, Tokenizer
from tokenmill.text.tools import Toolbox
from tokenmill.weights.files import read_text
from tokenmill.weights.source import ModelSource

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
QUESTION = {"role": "user", "content": "probe_question"}


@dataclass(frozen=True)
class Chat:
    """A chat request's messages, and all else that its template is given."""

    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool | None = None  # By default, unless the last message is continued.
    continue_final_message: bool = False
    documents: Sequence[Mapping[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    toolbox: Toolbox = field(default_factory=Toolbox)
    reasoning_effort: str | None = None
    template: str | None = None  # The text of one to use in place of the model's.

    @property
    def opens_reply(self) -> bool:
        """Whether its prompt ends by opening a new turn for the assistant."""
        return not self.continue_final_message and self.add_generation_prompt is not False

    def variables(self) -> dict[str, Any]:
        """The request's own, for the template."""
        if (effort := self.reasoning_effort) is None:
            return dict(self.template_kwargs)
        if effort not in EFFORTS:
            choices = ", ".join(EFFORTS)
            raise RequestError(f"reasoning_effort must be one of {choices}", "reasoning_effort")
        own = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        return {**own, **self.template_kwargs}

    def last_text(self) -> str:
        last = len(self.messages) - 1
        return str(read_message(last, self.messages[last])["content"]) if self.messages else ""


class ChatTemplate:
    """A compiled chat template. A message with media is given to it as a list of parts."""

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        compiled: Template | None = None,
    ) -> None:
        try:
            self._template = compiled or compile_template(source)
        except ValueError as error:
            raise SetupError(f"the chat template cannot be used: {error}; mend it") from error
        self.source, self._tokenizer = source, tokenizer
        self.marks_generation = bool(re.search(r"{%[-+]?\s*generation\b", source))

    @classmethod
    def find(
        cls,
        source: ModelSource,
        tokenizer: Tokenizer,
        given: str | os.PathLike[str] | None,
    ) -> "ChatTemplate | None":
        """The template that is `given`, as its text or its file, or else the model's own."""
        text, name = source.chat_template() if given is None else given, "the chat template"
        if given is not None and not (isinstance(given, str) and re.search("{[{%]", given)):
            text, name = read_text(Path(given).expanduser()), os.fspath(given)
        if not isinstance(text, str) or not (text or given):
            return None
        if "messages" not in text:
            raise SetupError(
                f"{name} never uses `messages`; give a Jinja chat template with --chat-template"
            )
        return cls(text, tokenizer)

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """The template's text for these messages, just as they are."""
        return self._render(messages, variables, *self._convention)

    def probe(self, messages: list[Message], **variables: Any) -> str:
        """As `render`, with a generation prompt by default. It is "" if the template refuses."""
        try:
            return self.render(messages, {"add_generation_prompt": True} | variables)
        except RequestError:
            return ""

    def names(self, word: str) -> bool:
        """Whether the template has this word as a string of its own."""
        return f"'{word}'" in self.source or f'"{word}"' in self.source

    def nearest_effort(self, effort: str) -> str:
        """The nearest `reasoning_effort` that the template takes. Of two, it is the higher."""
        asked = EFFORTS.index(effort)
        nearest = sorted(EFFORTS[:0:-1], key=lambda other: abs(EFFORTS.index(other) - asked))
        if self.names("high"):  # It would take a level that it does not list as its default.
            nearest = [one for one in nearest if one in EFFORTS[:5] or self.names(one)]
        for candidate in ["none", "no_think", *nearest] if effort == "none" else nearest:
            if self.probe([QUESTION], reasoning_effort=candidate, enable_thinking=asked > 0):
                return candidate
        return effort

    @functools.cached_property
    def _convention(self) -> tuple[bool, bool]:
        """Whether it needs content as parts, and whether it needs tools where there are none."""
        for convention in itertools.product([False, True], [False, True]):
            with contextlib.suppress(RequestError):
                if QUESTION["content"] in self._render([QUESTION], {}, *convention):
                    return convention
        return False, False

    @functools.cached_property
    def _marked_kinds(self) -> list[MediaKind]:
        """The media for which it writes a control token. SmolVLM2's writes nothing for a video."""

        def controls(*kinds: MediaKind) -> int:
            content = as_parts("".join(STAND_INS[kind] for kind in kinds) + "Hi", kinds)
            try:
                text = self._fill([{"role": "user", "content": content}], {}, self._convention[1])
            except RequestError:
                return 0
            return self._tokenizer.count_controls(text, len(text))

        return [kind for kind in KINDS if controls(kind) > controls()]

    def _render(
        self, messages: list[Message], variables: dict[str, Any], parts: bool, needs_tools: bool
    ) -> str:
        def shaped(message: Message) -> Message:
            text = message.get("content") or ""
            kinds = self._marked_kinds if isinstance(text, str) and STAND_IN.search(text) else []
            return message | {"content": as_parts(text, kinds)} if parts or kinds else message

        return self._fill(list(map(shaped, messages)), variables, needs_tools)

    def _fill(self, messages: list[Message], variables: dict[str, Any], needs_tools: bool) -> str:
        defaults: dict[str, Any] = self._tokenizer.named_tokens | {"tools": None, "documents": None}
        if needs_tools:  # The last two are Firefunction's.
            defaults |= {"tools": [], "functions": "", "datetime": f"{now():%b %d %Y}"}
        try:
            return self._template(defaults | variables | {"messages": messages})
        except Exception as error:  # A template can fail in any way on input that it dislikes.
            reason = str(error).replace(SHIELD, "")
            raise RequestError(f"the chat template refused: {reason}", "messages") from error
