"""Text that is still arriving.

A parser is a generator that reads the buffer as if it were whole, and yields when it has to wait.
So the way that the text was cut into chunks cannot change what it finds.
"""

import re
from collections.abc import Generator, Iterable
from typing import TypeVar

from tokenmill.text.formats import SLOTS, split_at_slots

T = TypeVar("T")
Parsing = Generator[None, None, T]
WHITESPACE = " \t\r\n"


class StreamBuffer:
    """The text so far, and a parser's position in it."""

    def __init__(self, controls: Iterable[str] = ()) -> None:
        self._controls = tuple(controls)  # The markers that are control tokens.
        self.text, self.at, self.ended = "", 0, False
        self.marks: set[int] = set()  # Where markers start that came as their own tokens.

    def peek(self) -> Parsing[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def next(self) -> Parsing[str]:
        char = yield from self.peek()
        self.at += len(char)
        return char

    def run(self, pattern: re.Pattern[str]) -> str:
        """Passes what matches of the text so far. It spares a parser the ordinary characters."""
        match = pattern.match(self.text, self.at)
        self.at = match.end() if match else self.at
        return match[0] if match else ""

    def skip(self, characters: str = WHITESPACE) -> Parsing[None]:
        while (char := (yield from self.peek())) and char in characters:
            self.at += 1

    def take(self, literal: str) -> Parsing[bool]:
        """Passes the literal if it comes next."""
        while not self.text.startswith(literal, self.at):
            if self.ended or not literal.startswith(self.text[self.at : self.at + len(literal)]):
                return False
            yield
        self.at += len(literal)
        return True

    def take_marker(self, marker: str, *, spelled: bool = False) -> Parsing[bool]:
        """Passes a marker, and any whitespace before it. Unless it may be `spelled`, each control
        token in it must have come as that token."""
        start = self.at
        yield from self.skip()
        for piece in split_at_slots(marker.lstrip()):
            if not (yield from (self._take_slot(piece) if piece in SLOTS else self.take(piece))):
                break
        else:
            if spelled or not self.has_spelled_control(start):
                return True
        self.at = start
        return False

    def has_spelled_control(self, start: int) -> bool:
        """Whether the text passed since `start` spells a control token in ordinary tokens."""
        return any(
            found.start() + start not in self.marks
            for control in self._controls
            for found in re.finditer(re.escape(control), self.text[start : self.at])
        )

    def take_any(self, spellings: Iterable[str]) -> Parsing[bool]:
        """Passes the first that comes next, however it is spaced."""
        start = self.at
        for spelling in spellings:
            for char in "".join(spelling.split()):
                yield from self.skip()
                if not (yield from (self._take_slot(char) if char in SLOTS else self.take(char))):
                    self.at = start
                    break
            else:
                return True
        return False

    def _take_slot(self, slot: str) -> Parsing[bool]:
        start = self.at
        while (yield from self.peek()) and SLOTS[slot].fullmatch(self.text, start, self.at + 1):
            self.at += 1
        return self.at > start

    def until(self, literal: str) -> Parsing[str | None]:
        """The text before the literal, which is passed too. None if it never comes."""
        searched = self.at
        while (found := self.text.find(literal, searched)) < 0:
            if self.ended:
                return None
            searched = max(self.at, len(self.text) - len(literal))
            yield
        text, self.at = self.text[self.at : found], found + len(literal)
        return text
