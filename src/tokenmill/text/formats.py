"""How models write reasoning and tool calls. The parser and the grammar both read these rows."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

WILDCARD = "~"  # In a call's framing, any letter or digit.
_ID = WILDCARD * 9


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    open: str
    close: str
    before_close: str = ""
    after_close: str = ""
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
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    "granite": ReasoningFormat(
        "Here is my thought process:", "Here is my response:", "\n\n", "\n\n"
    ),
}


@dataclass(frozen=True)
class Arguments:
    """The syntax of a call's arguments: open, key[0] NAME key[1] VALUE after, comma, ..., close."""

    kind: Literal["json", "python", "xml"]
    key: tuple[str, str]
    open: str = ""
    comma: str = ""
    close: str = ""
    # In XML a string is bare. It ends at `end`, and has one `pad` on either side.
    end: str = ""
    pad: str = ""
    after: str = ""


JSON_ARGUMENTS = Arguments("json", ('"', '": '), "{", ", ", "}")
_PYTHON = Arguments("python", ("", "="), comma=", ")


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
    between: str
    other_betweens: tuple[str, ...] = ()
    close: str = ""
    ends_thinking: bool = False  # Whether the marker counts inside reasoning.

    def framing(self) -> str:
        return " ".join(
            [self.marker, self.open, *self.middle, self.between, self.close, self.arguments.end]
        )

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        """Names and arguments, as the model would write them."""
        each = (
            self.head[0] + name + self.middle[0] + _write(self.arguments, values) + self.tail[0]
            for name, values in calls
        )
        return self.marker * self.needs_marker + self.open + self.between.join(each) + self.close


def _write(style: Arguments, values: Mapping[str, Any]) -> str:
    def pair(name: str, value: Any) -> str:
        bare = style.kind == "xml" and isinstance(value, str)
        text = value if bare else json.dumps(value, ensure_ascii=False)
        return name.join(style.key) + style.pad + text + style.pad + style.end + style.after

    return style.open + style.comma.join(pair(*item) for item in values.items()) + style.close


_HERMES = CallFormat(
    marker="<tool_call>",
    open="\n",
    head=('{"name": "',),
    middle=('", "arguments": ',),
    tail=("}",),
    between="\n</tool_call>\n<tool_call>\n",
    close="\n</tool_call>",
)
_LISTED = replace(_HERMES, marker="<|tool_call|>", open="[", between=", ", close="]")
_PYTHONIC = CallFormat(
    needs_marker=False,
    open="[",
    middle=("(",),
    arguments=_PYTHON,
    tail=(")",),
    between=", ",
    close="]",
)

CALL_FORMATS = {
    "hermes": _HERMES,
    "qwen3_coder": replace(
        _HERMES,
        head=("<function=",),
        middle=(">\n",),
        arguments=Arguments("xml", ("<parameter=", ">"), end="</parameter>", pad="\n", after="\n"),
        tail=("</function>",),
        unique_head=True,
        other_betweens=("\n</tool_call>\n", "\n"),
        ends_thinking=True,
    ),
    "minimax_m2": CallFormat(
        marker="<minimax:tool_call>",
        open="\n",
        head=('<invoke name="',),
        middle=('">\n',),
        arguments=Arguments("xml", ('<parameter name="', '">'), end="</parameter>", after="\n"),
        tail=("</invoke>",),
        unique_head=True,
        between="\n",
        close="\n</minimax:tool_call>",
        ends_thinking=True,
    ),
    "mistral": CallFormat(
        marker="[TOOL_CALLS]", middle=("[ARGS]", f"[CALL_ID]{_ID}[ARGS]"), between="[TOOL_CALLS]"
    ),
    "mistral_json": replace(
        _HERMES,
        marker="[TOOL_CALLS]",
        open="[",
        tail=("}", f', "id": "{_ID}"}}'),
        between=", ",
        close="]",
    ),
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
        between="; ",
    ),
    "pythonic": _PYTHONIC,
}

ROLE_OPENERS = (
    *("<|im_start|>", "<|start_header_id|>", "<|start_of_role|>", "<start_of_turn>"),
    *("[INST]", "<|user|>", "<\uff5cUser\uff5c>", "]~b]"),
)
TOOL_RESPONSE = "<tool_response>"
