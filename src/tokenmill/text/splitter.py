"""Splits a reply into reasoning, answer and tool calls, as it is written."""

import enum
import re
from dataclasses import dataclass

from tokenmill.text.calls import ToolCallParser
from tokenmill.text.formats import CallFormat, ReasoningFormat
from tokenmill.text.stream_buffer import Parsing, StreamBuffer
from tokenmill.text.tools import Tool

FENCE = "```"
# Every marker starts with one of these characters. Whitespace just before a marker is dropped.
_PLAIN_TEXT = re.compile(r"(?:\s*[^\s<\[\]{`H])*")


@dataclass(frozen=True)
class ReplyFormat:
    """How to parse one reply: the parts that it may hold, and where its prompt left off."""

    reasoning: ReasoningFormat | None = None
    thinking: bool = False  # The prompt has opened the reasoning.
    calls: CallFormat | None = None
    tools: tuple[Tool, ...] = ()
    hard_stops: tuple[str, ...] = ()
    constrained: bool = False  # The answer has a grammar, so only its start can be a call.
    plain: bool = False  # No chat: the text is watched, and given whole.
    marker_ids: frozenset[int] = frozenset()  # Are read as text, even if they are control tokens.
    answering: bool = False  # The prompt has the answer's header, in a format with such.
    any_name: bool = False  # A call may name a tool that is not among `tools`.


class Phase(enum.Enum):
    """The part of a reply that is being written."""

    START = enum.auto()  # The reasoning may yet open.
    THINKING = enum.auto()
    ANSWER = enum.auto()
    CALLS = enum.auto()  # From the first call on.


class Splitter:
    """The streaming parser of one reply's reasoning, answer and tool calls."""

    def __init__(self, turn: ReplyFormat) -> None:
        self._turn, self._buffer = turn, StreamBuffer()
        self.calls = turn.calls and ToolCallParser(
            self._buffer, turn.calls, turn.tools, turn.any_name, self._open_calls
        )
        self.phase = Phase.THINKING if turn.thinking else Phase.START
        if turn.answering:
            self.phase = Phase.ANSWER
        self.fenced = False
        self.opening = ""  # Of the calls, in its usual spelling.
        self.stopped_by: str | None = None
        self.reasoning = ""  # What is new, for the caller to take.
        self._answer, self._phase_start = "", 0
        self._wrapper_end = ""
        self._parser = self._read()

    def feed(self, text: str, *, last: bool = False, marker: str = "") -> str:
        """Gives what is new of the answer. If the text ends in a `marker`, that was one token."""
        self._buffer.text += text
        if marker:
            self._buffer.marks.add(len(self._buffer.text) - len(marker))
        self._buffer.ended = last
        next(self._parser, None)
        answer, self._answer = self._answer, ""
        return answer

    @property
    def mid_call(self) -> bool:
        """Whether the text ends in a call, or in two or more characters that may open one."""
        start = self.calls.reading_from if self.calls else None
        return start is not None and len(self._buffer.text) > start + 1

    def since_marker(self) -> str:
        """The text after that which began this phase."""
        return self._buffer.text[self._phase_start :]

    def _enter(self, phase: Phase) -> None:
        self.phase, self._phase_start, self.fenced = phase, self._buffer.at, False

    def _open_calls(self, opening: str) -> None:
        if self.phase is not Phase.CALLS:
            self._enter(Phase.CALLS)
            self.opening = opening

    def _read(self) -> Parsing[None]:
        buffer, reasoning = self._buffer, self._turn.reasoning
        if reasoning:
            yield from buffer.skip()
            if (yield from buffer.take(reasoning.open)):
                self._enter(Phase.THINKING)
            else:
                buffer.at = 0
        if reasoning and self.phase is Phase.THINKING:
            if not (yield from self._read_reasoning(reasoning)):
                return
            self._enter(Phase.ANSWER)
            for newline in reasoning.after_close:
                yield from buffer.take(newline)
            if not self._turn.constrained:  # A grammar's text may start with more.
                yield from buffer.skip("\n")
                if reasoning.wrapper and (yield from buffer.take_any(reasoning.wrapper[:1])):
                    self._wrapper_end = reasoning.wrapper[1]
        else:
            self._enter(Phase.ANSWER)
        yield from self._read_answer()

    def _read_reasoning(self, format: ReasoningFormat) -> Parsing[bool]:
        """Whether it closes."""
        buffer, calls = self._buffer, self._turn.calls
        yield from buffer.skip("\n")
        while True:
            start = buffer.at
            yield from buffer.skip()
            if (yield from buffer.take(format.close)):
                return True
            may_call = calls and calls.ends_thinking and not self._quoting()
            if calls and may_call and (yield from buffer.take(calls.marker)):
                buffer.at -= len(calls.marker)
                return True
            if not (text := (yield from self._pass(start))):
                return False
            self.reasoning += text

    def _read_answer(self) -> Parsing[None]:
        buffer, turn, first = self._buffer, self._turn, self._buffer.at
        while True:
            start = buffer.at
            if self._wrapper_end and (yield from buffer.take(self._wrapper_end)):
                yield from buffer.skip()
                if not (yield from buffer.peek()):
                    return
                buffer.at = start
            if self.calls:
                yield from buffer.skip()
            if not self._quoting():
                may_call = start == first or not turn.constrained
                expected = start == first and not turn.constrained
                if self.calls and may_call and (yield from self.calls.read(expected)):
                    yield from buffer.skip()
                    first = buffer.at
                    continue
                for stop in turn.hard_stops:
                    if (yield from buffer.take(stop)):
                        self.stopped_by = stop
                        return
            if not (text := (yield from self._pass(start))):
                return
            if not (self.calls and self.calls.begun):  # Only a call cut short can follow a call.
                self._answer += text

    def _quoting(self) -> bool:
        return self.fenced or self._buffer.text.endswith("`", 0, self._buffer.at)

    def _pass(self, start: int) -> Parsing[str]:
        """Passes a character, and any that cannot start a marker. Gives all from `start`."""
        buffer = self._buffer
        if (yield from buffer.next()) == "`" and buffer.text.endswith(FENCE, 0, buffer.at):
            begins, ticks_end = buffer.at - len(FENCE), buffer.at
            if not buffer.text.endswith("`", 0, begins):
                self.fenced = not self.fenced and (yield from self._opens_fence(begins))
            buffer.at = ticks_end
        buffer.run(_PLAIN_TEXT)
        return buffer.text[start : buffer.at]

    def _opens_fence(self, begins: int) -> Parsing[bool]:
        """Backticks do so at the start of a line, or with only a language's name after them."""
        buffer = self._buffer
        line_start = max(self._phase_start, buffer.text.rfind("\n", 0, begins))
        if not buffer.text[line_start:begins].strip():
            return True
        while (char := (yield from buffer.next())).isalnum():
            pass
        return char == "\n"
