"""How models write reasoning, answers and tool calls. The parser and the grammar both read these.

A model's formats are inferred from its template. The tables hold those that a template cannot
show: it leaves out earlier reasoning or calls, or its model also writes other spellings.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from tokenmill import schemas
from tokenmill.text.tools import NAME

# Slots: in a call's framing, each stands for text that differs from call to call.
ID, INDEX, RECIPIENT = "\ue000", "\ue001", "\ue002"  # The last is the tool's name, said twice.
SLOTS = {ID: re.compile("[a-zA-Z0-9_-]{1,64}"), INDEX: re.compile("[0-9]{1,6}"), RECIPIENT: NAME}


@functools.lru_cache(256)
def split_at_slots(framing: str) -> tuple[str, ...]:
    """Its slots, and the fixed text between them."""
    return tuple(filter(None, re.split(f"([{''.join(SLOTS)}])", framing)))


def fill_slots(framing: str, name: str, index: int = 0) -> str:
    return framing.replace(ID, f"{index:09}").replace(INDEX, str(index)).replace(RECIPIENT, name)


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    open: str
    close: str
    before_close: str = ""
    after_close: str = ""  # Whitespace, or markup that always follows, such as the next role.
    wrapper: tuple[str, str] | None = None  # Around the answer that follows.

    def occurs_in(self, text: str) -> bool:
        return self.close in text and "".join(self.wrapper or ()) in text

    def write(self, thought: str) -> str:
        padded = self.before_close + thought + self.before_close
        return self.open + padded + self.close + self.after_close


REASONING_FORMATS = {
    "think_response": ReasoningFormat("<think>", "</think>", wrapper=("<response>", "</response>")),
    "think": ReasoningFormat("<think>", "</think>", "\n", "\n\n"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "granite": ReasoningFormat(
        "Here is my thought process:", "Here is my response:", "\n\n", "\n\n"
    ),
}


@dataclass(frozen=True)
class AnswerFormat:
    """The markup around the text that the user sees. Most models have none."""

    header: str = ""  # It stands where reasoning or a call might open instead.
    preamble: str = ""  # The header of text before a call, if that has its own.
    ends: tuple[str, ...] = ()  # Before a call, another header or the turn's end. Longest first.

    @property
    def headers(self) -> list[str]:
        return list(filter(None, [self.header, self.preamble]))


@dataclass(frozen=True)
class Arguments:
    """The syntax of a call's arguments: open, key[0] NAME key[1] VALUE after, comma, ..., close."""

    kind: Literal["json", "python", "xml"]
    key: tuple[str, str]
    open: str = ""
    comma: str = ""
    close: str = ""
    python_values: bool = False  # Values may be spelled as in Python too.
    # In JSON, a marker on both sides of a string. Nothing is then escaped, and keys are bare.
    quote: str = ""
    # In XML a string is bare. It ends at `end`, and has one `pad` on either side.
    end: str = ""
    pad: str = ""
    after: str = ""
    cdata: tuple[str, str] = ("", "")  # May stand around a string.
    labels: tuple[tuple[str, str], ...] = ()  # Each JSON type, and what says so after the key.

    def types_by_label(self) -> dict[str, frozenset[str]]:
        return {
            label: frozenset(type for type, own in self.labels if own == label)
            for _, label in self.labels
        }

    def write(self, values: Mapping[str, Any]) -> str:
        return self.open + self.comma.join(self._pair(*one) for one in values.items()) + self.close

    def _pair(self, name: str, value: Any) -> str:
        key = name.join(self.key) + dict(self.labels).get(schemas.type_of(value), "")
        return key + self.pad + self._value(value) + self.pad + self.end + self.after

    def _value(self, value: Any) -> str:
        match value:
            case str() if self.kind == "xml" or self.quote:
                return self.quote + value + self.quote
            case dict() if self.quote:
                return self.write(value)
            case list() if self.quote:
                return f"[{self.comma.join(map(self._value, value))}]"
        separators = (self.comma, self.colon) if self.kind == "json" else None
        return json.dumps(value, ensure_ascii=False, separators=separators)

    @property
    def colon(self) -> str:
        return self.key[1].lstrip('"')


JSON_ARGUMENTS = Arguments("json", ('"', '": '), "{", ", ", "}")
PYTHON_ARGUMENTS = Arguments("python", ("", "="), comma=", ", python_values=True)


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """The syntax of a model's tool calls.

    They read: marker, open, head NAME middle ARGUMENTS tail, between, head NAME ..., close.
    Of several spellings, the first is the usual one. With no `between`, a turn has one call.
    """

    marker: str = ""
    other_markers: tuple[str, ...] = ()  # Those that a model may write in its place.
    needs_marker: bool = True
    unique_head: bool = False  # Prose never has its head, so that opens a call with no marker.
    open: str = ""
    head: tuple[str, ...] = ("",)
    middle: tuple[str, ...]
    arguments: Arguments = JSON_ARGUMENTS
    tail: tuple[str, ...] = ("",)
    between: tuple[str, ...] = ()
    close: str = ""
    ends_thinking: bool = False  # Whether the marker counts inside reasoning.
    reserved: str = ""  # The recipient that means reasoning, and so never a tool.

    @property
    def usual_opening(self) -> str:
        """What stands before the first call's head."""
        return self.marker + self.open if self.needs_marker else self.open

    def framing(self) -> str:
        """A text with all of its markers."""
        sample = self.write([("f", {"a": "b"})] * 2)
        return " ".join([self.marker, sample, *self.middle, *self.between])

    def openings(self) -> list[str]:
        """Each text with which a call may start."""
        unmarked = self.head if self.unique_head or not self.needs_marker else ()
        markers = filter(None, [self.marker, *self.other_markers])
        return [*markers, *(self.open + head for head in unmarked)]

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        """Names and arguments, as the model would write them."""
        first = self.usual_opening
        later = self.between[0] if self.between else f"{self.close}\n{first}"
        text = ""
        for index, (name, values) in enumerate(calls):
            heading = (later if index else first) + self.head[0] + name + self.middle[0]
            text += fill_slots(heading, name, index) + self.arguments.write(values)
            text += fill_slots(self.tail[0], name, index)
        return text + self.close


_HERMES = CallFormat(
    marker="<tool_call>",
    open="\n",
    head=('{"name": "',),
    middle=('", "arguments": ',),
    tail=("}",),
    between=("\n</tool_call>\n<tool_call>\n",),
    close="\n</tool_call>",
)
_LISTED = replace(_HERMES, marker="<|tool_call|>", open="[", between=(", ",), close="]")
_PYTHONIC = CallFormat(
    needs_marker=False,
    open="[",
    middle=("(",),
    arguments=PYTHON_ARGUMENTS,
    tail=(")",),
    between=(", ",),
    close="]",
)

CALL_FORMATS = {
    "hermes": _HERMES,
    "phi4_mini_json": replace(_LISTED, close="]<|/tool_call|>"),
    "granite": replace(_LISTED, other_markers=("<tool_call>",)),
    "lfm2": replace(
        _PYTHONIC, marker="<|tool_call_start|>", needs_marker=True, close="]<|tool_call_end|>"
    ),
    "llama3_json": CallFormat(
        marker="<|python_tag|>",
        needs_marker=False,
        head=('{"name": "', '{"type": "function", "name": "'),
        middle=('", "parameters": ', '", "arguments": '),
        tail=("}",),
        between=("; ",),
    ),
    "pythonic": _PYTHONIC,
}

ROLE_OPENERS = (
    *("<|im_start|>", "<|start_header_id|>", "<|start_of_role|>", "<start_of_turn>", "<|turn>"),
    *("[INST]", "<|user|>", "<\uff5cUser\uff5c>", "]~b]", "<|START_OF_TURN_TOKEN|>"),
)
TOOL_RESPONSE = "<tool_response>"
