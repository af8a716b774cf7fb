"""Splits a reply into reasoning, answer and tool calls, as it is written."""

import enum
import re
from dataclasses import dataclass, field

from tokenmill.text.calls import ToolCallParser
from tokenmill.text.formats import AnswerFormat, CallFormat, ReasoningFormat
from tokenmill.text.stream_buffer import Parsing, StreamBuffer
from tokenmill.text.tools import Tool

FENCE = "```"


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
    answer: AnswerFormat = field(default_factory=AnswerFormat)
    controls: tuple[str, ...] = ()  # The markers that count only as their own, control tokens.


class Phase(enum.Enum):
    """The part of a reply that is being written."""

    START = enum.auto()  # The reasoning may yet open, or a header is due.
    THINKING = enum.auto()
    ANSWER = enum.auto()
    CALLS = enum.auto()  # From the first call on.


def _mid_text_openings(reply: ReplyFormat) -> list[str]:
    """What may open a call within an answer. Where answers have a header, only markup may."""
    openings = [one.lstrip() for one in reply.calls.openings()] if reply.calls else []
    return [one for one in openings if not reply.answer.header or one.startswith(("<", "["))]


class Splitter:
    """The streaming parser of one reply's reasoning, answer and tool calls."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._reply, self._buffer = reply, StreamBuffer(reply.controls)
        self.calls = reply.calls and ToolCallParser(
            self._buffer, reply.calls, reply.tools, reply.any_name, self._open_calls
        )
        self.phase = Phase.THINKING if reply.thinking else Phase.START
        if reply.answering:
            self.phase = Phase.ANSWER
        self.fenced = False
        self.opening = ""  # Of the calls, in its usual spelling.
        self.stopped_by: str | None = None
        self.reasoning = ""  # What is new, for the caller to take.
        self._answer, self._phase_start = "", 0
        self._ends = list(reply.answer.ends)
        self._undecided = 0  # Where the text starts that may yet be markup.
        self._gap = ""  # What joins the next message's text to the last one's.
        openings = _mid_text_openings(reply)
        self._calls_anywhere = any(openings)
        reasoning = [reply.reasoning.close] if reply.reasoning else []
        firsts = {one[:1] for one in [*reasoning, *self._ends, *openings, *reply.hard_stops]}
        # Whitespace just before a marker is dropped.
        self._plain_text = re.compile(rf"(?:\s*[^\s<`{re.escape(''.join(sorted(firsts)))}])*")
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

    def ends_in_markup(self, cut_short: bool) -> bool:
        """Whether the text that is still held back is a part of some markup."""
        buffer = self._buffer
        if self.phase is Phase.CALLS or any(mark >= self._undecided for mark in buffer.marks):
            return True
        if self.phase is Phase.START and self._reply.answer.header:
            return cut_short
        start = self.calls.reading_from if self.calls else None
        return cut_short and start is not None and len(buffer.text) > start + 1

    def since_marker(self) -> str:
        """The text after that which began this phase."""
        return self._buffer.text[self._phase_start :]

    def _enter(self, phase: Phase) -> None:
        self.phase, self._phase_start, self.fenced = phase, self._buffer.at, False
        self._undecided = self._buffer.at

    def _open_calls(self, opening: str) -> None:
        if self.phase is not Phase.CALLS:
            self._enter(Phase.CALLS)
            self.opening = opening

    def _read(self) -> Parsing[None]:
        while not self._reply.reasoning or (yield from self._read_thought(self._reply.reasoning)):
            if self._reply.answer.header:
                yield from self._read_header()
            if self.phase is Phase.START:
                self._enter(Phase.ANSWER)
            if not (yield from self._read_answer()):
                return

    def _take_opening(self, marker: str) -> Parsing[bool]:
        """Where a grammar holds the text, a marker counts however it was cut into tokens."""
        spelled = self._reply.constrained or bool(self._reply.answer.header)
        return self._buffer.take_marker(marker, spelled=spelled)

    def _read_thought(self, format: ReasoningFormat) -> Parsing[bool]:
        """Passes any reasoning that comes next. False if the text ends in it."""
        buffer, reply = self._buffer, self._reply
        if (yield from self._take_opening(format.open)):
            self._enter(Phase.THINKING)
        if self.phase is not Phase.THINKING:
            # Some models say that they will not think by closing what they never opened.
            if format.close[0] == "<" and not format.after_close.strip() and not reply.constrained:
                yield from buffer.take_marker(format.close)
            return True
        if not (yield from self._read_reasoning(format)):
            return False
        self._enter(Phase.START if reply.answer.header else Phase.ANSWER)
        for char in format.after_close:
            self._undecided = buffer.at
            yield from buffer.take(char)
        self._undecided = buffer.at
        if not reply.constrained:  # A grammar's text may start with more.
            yield from buffer.skip("\n")
            if format.wrapper and (yield from buffer.take_any(format.wrapper[:1])):
                self._ends.append(format.wrapper[1])
        return True

    def _read_reasoning(self, format: ReasoningFormat) -> Parsing[bool]:
        """Whether it closes."""
        buffer, calls = self._buffer, self._reply.calls
        yield from buffer.skip("\n")
        while True:
            start = self._undecided = buffer.at
            yield from buffer.skip()
            if (yield from buffer.take_marker(format.close)):
                return True
            may_call = calls and calls.ends_thinking and not (yield from self._quoting())
            begins = buffer.at
            if calls and may_call and (yield from buffer.take_marker(calls.marker)):
                buffer.at = begins
                return True
            if not (text := (yield from self._pass(start))):
                return False
            self.reasoning += text

    def _read_header(self) -> Parsing[None]:
        """Passes the answer's header, or the calls that come in its place."""
        for header in self._reply.answer.headers:
            if (yield from self._take_opening(header)):
                return
        if self.calls:
            yield from self.calls.read(spelled=True)

    def _read_answer(self) -> Parsing[bool]:
        """Whether another header follows it."""
        buffer, reply, first = self._buffer, self._reply, self._buffer.at
        while True:
            start = self._undecided = buffer.at
            if (yield from self._read_end()):
                self._gap = "\n\n" if start > first else self._gap
                return self.phase is not Phase.CALLS and bool((yield from buffer.peek()))
            if self.calls:
                yield from buffer.skip()
            if not (yield from self._quoting()):
                at_start = start == first and not reply.answer.header
                if (yield from self._read_calls(at_start=at_start)):
                    yield from buffer.skip()
                    first = buffer.at
                    continue
                for stop in reply.hard_stops:
                    if (yield from buffer.take(stop)):
                        self.stopped_by = stop
                        return False
            if not (text := (yield from self._pass(start))):
                return False
            if not (self.calls and self.calls.begun):  # Only a call cut short can follow a call.
                self._answer, self._gap = self._answer + self._gap + text, ""

    def _read_calls(self, *, at_start: bool) -> Parsing[bool]:
        """Passes the calls that come next in the answer, if any may and do."""
        held = self._reply.constrained
        if not self.calls or not (at_start or (self._calls_anywhere and not held)):
            return False
        return (yield from self.calls.read(expected=at_start and not held, spelled=held))

    def _read_end(self) -> Parsing[bool]:
        """Passes the end of the answer's text, if only calls, a header or nothing follows it."""
        buffer, reply, start = self._buffer, self._reply, self._buffer.at
        headers = [] if reply.constrained else reply.answer.headers
        headers += [reply.reasoning.open] if headers and reply.reasoning else []
        for end in self._ends:
            if (yield from buffer.take_marker(end)):
                yield from buffer.skip()
                after = buffer.at
                if not (yield from buffer.peek()):
                    return True
                for header in headers:
                    if (yield from self._take_opening(header)):
                        buffer.at = after
                        return True
                may_call = not reply.constrained
                if self.calls and may_call and (yield from self.calls.read(expected=False)):
                    return True
                buffer.at = start
        return False

    def _quoting(self) -> Parsing[bool]:
        """Whether what comes next is in a code fence, or starts inline code.

        A control token never is, since a model that quotes one spells it out.
        """
        buffer = self._buffer
        yield from buffer.peek()
        text, at = buffer.text, buffer.at
        if at in buffer.marks and text.startswith(self._reply.controls, at):
            return False
        if self.fenced or not text.endswith("`", 0, at) or text.endswith(FENCE, 0, at):
            return self.fenced
        line_start = max(self._phase_start, text.rfind("\n", 0, at))
        return text.endswith("``", 0, at) or text.count("`", line_start, at) % 2 == 1

    def _pass(self, start: int) -> Parsing[str]:
        """Passes a character, and any that cannot start a marker. Gives all from `start`."""
        buffer = self._buffer
        if (yield from buffer.next()) == "`" and buffer.text.endswith(FENCE, 0, buffer.at):
            begins, ticks_end = buffer.at - len(FENCE), buffer.at
            if not buffer.text.endswith("`", 0, begins):
                self.fenced = not self.fenced and (yield from self._opens_fence(begins))
            buffer.at = ticks_end
        buffer.run(self._plain_text)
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
