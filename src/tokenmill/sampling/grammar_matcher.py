"""A choice's place in its grammars: the tokens that they force next, or else allow.

llguidance follows forced text to its end in one call, however far that is, and a small grammar can
force gigabytes. So a *scout* goes first. It is the same grammar over single bytes, with forcing
turned off, and it counts its steps.
"""

import collections
import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.text.limits import stop_if_abandoned

if TYPE_CHECKING:
    from llguidance import LLMatcher

GRAMMAR_FAILED = "the grammar failed"  # How the detail of such an end starts.
MAX_FORCED_BYTES = 32_768  # In a row, with no choice among them.
SLOW_SECONDS = 0.002  # Of CPU time. An ordinary mask takes under a millisecond.
_TOO_LONG = f"it forces more than {MAX_FORCED_BYTES:,} bytes in a row"
SCOUT_TOKENS = [*(bytes([byte]) for byte in range(255)), b"<end>"]  # UTF-8 has no byte 255.
_ONLY_BYTE = {1 << byte: byte for byte in range(255)}  # By the scout's mask.


class GrammarFailed(ValueError):
    """A grammar is not valid, or has met a limit."""


def check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("<backtrace>")[0]
        raise GrammarFailed(" ".join(cause.split())[:300])


@dataclass(slots=True)
class GrammarParser:
    """One grammar, part of the way through a text. Without a scout, it forces nothing."""

    matcher: "LLMatcher"
    scout: "LLMatcher | None"
    token_bytes: Callable[[int], bytes]
    lead: int = 0  # The forced bytes that the scout has read and the matcher has not.

    def copy(self) -> "GrammarParser":
        scout = self.scout and self.scout.deep_copy()
        return GrammarParser(self.matcher.deep_copy(), scout, self.token_bytes, self.lead)

    def consume(self, token: int) -> bool:
        if not self.matcher.consume_token(token):
            return False
        text = self.token_bytes(token)
        if self.scout and len(text) > self.lead:
            self.scout.consume_tokens(list(text[self.lead :]))
        self.lead = max(self.lead - len(text), 0)
        return True

    def forced(self) -> list[int]:
        self._scout_ahead()
        tokens = self.matcher.compute_ff_tokens() if self.lead else []
        check(self.matcher)
        return tokens

    def mask(self) -> bytes:
        self._scout_ahead()  # A mask, too, starts by following the forced text.
        mask = self.matcher.compute_bitmask()
        check(self.matcher)
        return mask

    def _scout_ahead(self) -> None:
        if not (scout := self.scout) or self.matcher.is_stopped():
            return
        while (mask := int.from_bytes(scout.compute_bitmask(), "little")) in _ONLY_BYTE:
            if self.lead == MAX_FORCED_BYTES:
                raise GrammarFailed(_TOO_LONG)
            stop_if_abandoned()
            scout.consume_token(_ONLY_BYTE[mask])
            self.lead += 1
        check(scout)


class Grammar:
    """A compiled grammar with its first step worked out.

    All copies of its parser share one lexer, which grows as they use it, and fails for them all.
    """

    def __init__(self, parser: GrammarParser) -> None:
        self.parser, self.forced, self.mask = parser, parser.forced(), parser.mask()
        self.failed = False
        self.growing_seconds = 0.0  # Spent on slow masks: the only sign of the lexer's size.


class GrammarMatcher:
    """Tracks a text that must follow one of some grammars. Each drops out when a token breaks it.

    `advance` only notes a token. The slow work is in `find_forced` and `find_mask`, which another
    thread may run beforehand. Meanwhile the forced tokens that it has found may be taken.
    """

    def __init__(self, grammars: Iterable[Grammar], end_token: int) -> None:
        self._grammars, self._end_token = list(grammars), end_token
        self._parsers: list[GrammarParser] = []
        first, *others = self._grammars
        self._forced = collections.deque(() if others else first.forced)
        self._unread = list(self._forced)  # Tokens, taken or forced, that the parsers have not had.
        self._has_choice = not self._forced  # Whether it is known that no more will be forced.
        self._mask = None if self._forced else _union([one.mask for one in self._grammars])
        self._ended = False  # Whether the end token is among the forced ones.
        self._failure: str | None = None

    @property
    def has_work(self) -> bool:
        """Whether `find_forced` and `find_mask` have anything to do."""
        return self._mask is None and not self._ended

    @property
    def knows_forced(self) -> bool:
        """Whether `forced` has no work to do."""
        return bool(self._forced) or self._has_choice

    @property
    def ready(self) -> bool:
        """Whether neither `forced` nor `mask` has work to do."""
        return bool(self._forced) or self._mask is not None

    def begin_with(self, tokens: list[int]) -> bool:
        """Reads the few tokens that came before the grammar applied. False if they break it."""
        if tokens:
            self._forced.clear()
            self._unread, self._has_choice, self._mask = [], False, None
        return all(map(self._consume, tokens))

    def forced(self) -> int | None:
        """The next token, if there is no choice."""
        if not self.knows_forced:
            self.find_forced()
        return self._forced[0] if self._forced else None

    def mask(self) -> bytes | None:
        """None if the next token is forced."""
        if not self.ready:
            self.find_mask()
        return None if self._forced else self._mask

    def advance(self, token: int) -> None:
        """`token` is the forced one, or one that the mask allows."""
        if self._forced:
            self._forced.popleft()
        else:
            self._unread.append(token)
            self._has_choice, self._mask = False, None

    def failure(self) -> str | None:
        """Why the next token is the end token, if that is because a grammar met a limit."""
        return self._failure if list(self._forced) == [self._end_token] else None

    def find_forced(self) -> None:
        """Finds all the tokens up to the next choice, or up to the end."""
        if self._has_choice or self._ended:
            return
        found: list[int] = []
        try:
            tokens, self._unread = self._unread, []
            while True:
                if not all(map(self._consume, tokens)):
                    check(self._parsers[0].matcher)
                parser, *rivals = self._own_parsers()
                if not rivals and parser.matcher.is_stopped():
                    found.append(self._end_token)
                    self._ended = True
                    break
                if rivals or not (tokens := parser.forced()):
                    self._has_choice = True
                    break
                found += tokens
        except GrammarFailed as error:
            self._fail(error)
        else:
            self._forced += found

    def find_mask(self) -> None:
        """Finds the mask of the next choice, which follows any forced tokens."""
        self.find_forced()
        if self._has_choice and self.has_work:
            started = time.thread_time()
            try:
                self._mask = _union([parser.mask() for parser in self._own_parsers()])
            except GrammarFailed as error:
                self._fail(error)
            if (spent := time.thread_time() - started) > SLOW_SECONDS:
                for grammar in self._grammars:
                    grammar.growing_seconds += spent

    def _fail(self, error: GrammarFailed) -> None:
        for grammar in self._grammars:
            grammar.failed = True
        self._ended, self._failure = True, f"{GRAMMAR_FAILED}: {error}"
        self._forced.append(self._end_token)

    def _own_parsers(self) -> list[GrammarParser]:
        self._parsers = self._parsers or [grammar.parser.copy() for grammar in self._grammars]
        return self._parsers

    def _consume(self, token: int) -> bool:
        takers = [parser for parser in self._own_parsers() if parser.consume(token)]
        self._parsers = takers or self._parsers
        return bool(takers)


def _union(masks: list[bytes]) -> bytes:
    if len(masks) == 1:
        return masks[0]
    return functools.reduce(np.bitwise_or, (np.frombuffer(m, np.uint8) for m in masks)).tobytes()
