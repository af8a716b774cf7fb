"""What a model's template and vocabulary tell of how it writes, worked out once."""

import contextlib
import copy
import enum
import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

from tokenmill.errors import RequestError, SetupError
from tokenmill.text import harmony
from tokenmill.text.call_inference import infer_calls
from tokenmill.text.formats import (
    CALL_FORMATS,
    REASONING_FORMATS,
    ROLE_OPENERS,
    TOOL_RESPONSE,
    AnswerFormat,
    CallFormat,
    ReasoningFormat,
)
from tokenmill.text.jinja import compile_template, isolated_template
from tokenmill.text.probe import ANSWER, THOUGHT, TemplateProbe, ToolSupport
from tokenmill.text.renderer import Renderer
from tokenmill.text.reply_inference import infer_answer, infer_reasoning
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

T = TypeVar("T")

# vLLM's names for the same formats.
_ALIASES = {"deepseek_r1": "think", "qwen3": "think"}
_ALIASES |= {"openai": "harmony", "openai_gptoss": "harmony"}
# Its names for some that are inferred, and a marker by which each is known.
_INFERRED_NAMES = {
    "qwen3_coder": "<function=",
    "qwen3_xml": "<function=",
    "minimax_m2": "<minimax:tool_call>",
    "mistral": "[TOOL_CALLS]",
    "mistral_json": "[TOOL_CALLS]",
    "seed_oss": "<seed:think>",
}
_REASONING = REASONING_FORMATS | {"harmony": harmony.REASONING}
_CALLS = CALL_FORMATS | {"harmony": harmony.CALLS}
_INFERRED = "the template's own"
_compiled = functools.lru_cache(8)(compile_template)


class TokenKind(enum.IntFlag):
    """What a token's text is like, for the thinking budget and the loop guard."""

    NUMERIC = enum.auto()
    SENTENCE_END = enum.auto()
    MID_WORD = enum.auto()  # A word may go on after it.
    WORD = enum.auto()  # It holds the start of one.
    TABLE = enum.auto()


_KINDS = {
    TokenKind.NUMERIC: re.compile(r"^ ?\d+$"),
    TokenKind.SENTENCE_END: re.compile(r"""[.!?\u3002\uff01\uff1f]["')*]*\s*$|\n\s*$"""),
    TokenKind.MID_WORD: re.compile(r"[\w\ufffd]\Z"),
    TokenKind.WORD: re.compile(r"\s[^\W\d_]|^[A-Z]|[\u2e80-\ud7ff\u0e00-\u0eff]"),
    TokenKind.TABLE: re.compile(r"[|\t]"),
}


class _Found(NamedTuple):
    """What a template tells of its model."""

    support: ToolSupport = ToolSupport()
    reasoning: ReasoningFormat | None = None
    answer: AnswerFormat = AnswerFormat()
    calls: CallFormat | None = None


def _find_formats(probe: TemplateProbe | None, tokenizer: Tokenizer, source: str) -> _Found:
    """Where the template writes no reasoning or no calls, a named format's markers tell."""
    known = source + "".join(tokenizer.added_ids)  # Every marker that the model may have met.
    reasoning = next((f for f in REASONING_FORMATS.values() if f.occurs_in(known)), None)
    if probe is None:
        return _Found(reasoning=reasoning)
    if not (reasoning and reasoning.wrapper):
        reasoning = infer_reasoning(probe) or reasoning
    controls = [text for text, id in tokenizer.added_ids.items() if id in tokenizer.control_ids]
    calls = infer_calls(probe, reasoning, controls)
    answer = infer_answer(probe, reasoning, calls)
    if probe.support.shows_tools and not probe.support.calls:
        marked = (f for f in CALL_FORMATS.values() if f.needs_marker and f.marker in known)
        calls = next((f for f in marked if f.close.strip("]\n") in known), None)
    return _Found(probe.support, reasoning, answer, calls)


class ChatFormat:
    """A model's tokenizer and template, with its formats for reasoning and tool calls."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        reasoning_parser: str = "auto",
        tool_call_parser: str = "auto",
    ) -> None:
        self.tokenizer, self.template = tokenizer, template
        source, added = template.source if template else "", tokenizer.added_ids
        probe = self._probe()
        support, found, self.answer, calls = _find_formats(probe, tokenizer, source)
        names = {_ALIASES.get(name, name) for name in (reasoning_parser, tool_call_parser)}
        if "harmony" in names or (harmony.FINAL in source and harmony.BODY in added):
            found, self.answer, calls = harmony.REASONING, harmony.ANSWERS, harmony.CALLS
        calls = _named("tool_call_parser", tool_call_parser, _CALLS, calls)
        # A model whose format we do not know is told of one that we can read.
        self.support = support if calls else ToolSupport()
        self.calls = calls or CALL_FORMATS["hermes"]

        self.reasoning = None
        if reasoning_parser != "none":
            self.reasoning = _named("reasoning_parser", reasoning_parser, _REASONING, found)
        self.harmony = self.reasoning is harmony.REASONING
        if self.harmony != (self.calls is harmony.CALLS):
            raise SetupError(
                "harmony is one format for both reasoning and calls; "
                "leave out reasoning_parser and tool_call_parser, or name it in both"
            )
        if self.harmony and (lacked := [text for text in harmony.TOKENS if text not in added]):
            raise SetupError(
                f"harmony needs the token {lacked[0]}, which this model lacks; "
                "name other formats in reasoning_parser and tool_call_parser"
            )

        framing = [self.calls.framing(), TOOL_RESPONSE, *self.answer.headers, *self.answer.ends]
        markup = " ".join([*framing, self.reasoning.write("") if self.reasoning else ""])
        self._markers = {
            text: id
            for text, id in added.items()
            if len(text) > 2 and text in markup and (text[0] in "<[" or id in tokenizer.control_ids)
        }
        self.marker_ids = frozenset(self._markers.values())
        self.controls = tuple(
            text for text in self._markers if added[text] in tokenizer.control_ids
        )
        openers = [text for text in ROLE_OPENERS if text in source]
        self.hard_stop_ids = frozenset(added[text] for text in openers if text in added)
        self.hard_stops = tuple(text for text in openers if text not in added)
        self.turn_end_ids = self._turn_end_ids(probe)
        self.kind = functools.cache(self._kind)  # The masks fill in as their tokens are met.

    def render(self, chat: Chat, *, marked: bool = False) -> str:
        if self.template is None:
            raise RequestError(
                "this model has no chat template; give one with --chat-template "
                "(chat_template in Python), or send a plain prompt",
                "messages",
            )
        renderer = Renderer(self.template, self.tokenizer, self.support, self.calls, self.reasoning)
        return renderer.render(chat, marked=marked)

    @contextlib.contextmanager
    def with_template(self, source: str, *, trusted: bool) -> Iterator["ChatFormat"]:
        """A copy with a request's own template. Replies keep the model's formats."""
        with contextlib.ExitStack() as stack:
            try:
                if trusted:
                    compiled = _compiled(source)
                else:
                    compiled = stack.enter_context(isolated_template(source))
            except ValueError as error:
                raise RequestError(f"chat_template: {error}", "chat_template") from error
            own = copy.copy(self)
            own.template = ChatTemplate(source, self.tokenizer, compiled)
            probe = own._probe()
            found = _find_formats(probe, self.tokenizer, source)
            writes_same_calls = self.harmony or found.calls == self.calls
            own.support = found.support if writes_same_calls else ToolSupport()
            own.turn_end_ids = own._turn_end_ids(probe)
            yield own

    def _probe(self) -> TemplateProbe | None:
        eos = self.tokenizer.named_tokens.get("eos_token", "")
        return TemplateProbe(self.template, eos) if self.template else None

    def _turn_end_ids(self, probe: TemplateProbe | None) -> frozenset[int]:
        """The token with which the template ends a reply. A fine-tune's files may not list it."""
        if probe is None or self.harmony or not self.tokenizer.size:
            return frozenset()
        reply = probe.turn(answer=ANSWER, thought=THOUGHT)
        inner = self.tokenizer.encode(reply.partition(ANSWER)[0].partition(THOUGHT)[2])
        added = {id for text, id in self.tokenizer.added_ids.items() if text.strip()}
        last = [id for id in self.tokenizer.encode(probe.ending) if id in added][-1:]
        return frozenset(last) - self.marker_ids - set(inner)

    def describe(self) -> str:
        reasoning = "none"
        if own := self.reasoning:
            named = (
                n for n, f in _REASONING.items() if (f.open, f.wrapper) == (own.open, own.wrapper)
            )
            reasoning = next(named, _INFERRED)
        calls = next((name for name, format in _CALLS.items() if format == self.calls), _INFERRED)
        how = "" if self.support.shows_tools else ", described in the system message"
        return f"reasoning format: {reasoning}; tool-call format: {calls}{how}"

    def encode(self, text: str) -> list[int]:
        """Tokens that spell exactly this text in mid-reply, with markers as their own tokens."""
        markers = self._markers
        pieces = re.split(f"({'|'.join(map(re.escape, markers)) or '(?!)'})", text)
        each = ([markers[p]] if p in markers else self.tokenizer.spell(p) for p in pieces)
        return [id for ids in each for id in ids]

    def _kind(self, token: int) -> int:
        text = self.tokenizer.token_text(token)
        return sum(kind.value for kind, pattern in _KINDS.items() if pattern.search(text))


def _named(option: str, name: str, formats: Mapping[str, T], inferred: T | None) -> T | None:
    if named := formats.get(_ALIASES.get(name, name)):
        return named
    if name == "auto" or (name in _INFERRED_NAMES and _INFERRED_NAMES[name] in repr(inferred)):
        return inferred
    if name in _INFERRED_NAMES:
        raise SetupError(
            f"{option} is {name}, which the chat template does not write; "
            "leave it out, or give a template that does with --chat-template"
        )
    raise SetupError(
        f"{option} must be one of auto, {', '.join(formats)}, not {name!r}; "
        "leave it out, and any other format is inferred from the chat template"
    )
