"""Finds loops: a run of tokens that repeats exactly, or with only its numbers changed.

Tables, addresses and sums repeat with changed numbers too. They differ in having few words for each
number. Tokens are kept as the characters of a string, whose searches are quick.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenmill.text.chat_format import TokenKind

_LONGEST_PERIOD = 400
_TAIL = 24  # Tokens whose earlier places suggest a period.
_CANDIDATES = 16
_NUMBER = chr(0x10FFFF)
_WORDS_FOR_A_NUMBER = 4


class _Threshold(NamedTuple):
    """How much must repeat, after the first copy."""

    copies: int
    tokens: int


_EXACT = _Threshold(1, 80)
_NUMBERED = _Threshold(5, 80)
_DATA = _Threshold(2, 512)  # Exact, but like a rule, a table or a matrix of zeros.


class Loop(NamedTuple):
    """A repeating run, by positions among the tokens that were pushed."""

    second_copy: int
    period: int


class LoopFinder:
    """Watches a stream of tokens, and reports when its end is a loop."""

    def __init__(self, kind: Callable[[int], int]) -> None:
        self._kind = kind
        self._exact = self._masked = ""  # In the second, each number is one character.
        self._places: list[int] = []  # Of the second's characters in the first.

    def push(self, token: int) -> Loop | None:
        self._exact += chr(token)
        symbol = _NUMBER if self._kind(token) & TokenKind.NUMERIC.value else chr(token)
        if symbol != _NUMBER or not self._masked.endswith(_NUMBER):
            self._masked += symbol
            self._places.append(len(self._exact) - 1)

        for period in _periods(self._exact, _EXACT):
            if self._is_prose(self._exact[-period:], 0) or _repeats(self._exact, period, _DATA):
                return Loop(_start(self._exact, period) + period, period)
        for period in _periods(self._masked, _NUMBERED):
            unit = self._masked[-period:]
            if _NUMBER in unit and self._is_prose(unit.replace(_NUMBER, ""), unit.count(_NUMBER)):
                second = _start(self._masked, period) + period
                place = self._places[second]
                return Loop(place, self._places[second + period] - place)
        return None

    def _is_prose(self, unit: str, numbers: int) -> bool:
        kinds = [TokenKind(self._kind(ord(token))) for token in unit]
        words = sum(TokenKind.WORD in kind for kind in kinds)
        in_table = any(TokenKind.TABLE in kind for kind in kinds)
        return not in_table and words >= max(1, _WORDS_FOR_A_NUMBER * numbers)


def _periods(text: str, threshold: _Threshold) -> Iterator[int]:
    """Those with which the text's end repeats enough."""
    tail, end = text[-_TAIL:], len(text) - 1
    for _ in range(_CANDIDATES if len(text) >= threshold.tokens else 0):
        at = text.rfind(tail, -_TAIL - _LONGEST_PERIOD, end)
        if at < 0:
            return
        if _repeats(text, period := len(text) - _TAIL - at, threshold):
            yield period
            return
        end = at + _TAIL - 1


def _repeats(text: str, period: int, threshold: _Threshold) -> bool:
    span = period + max(threshold.copies * period, threshold.tokens)
    return len(text) >= span and text[period - span :] == text[-span:-period]


def _start(text: str, period: int) -> int:
    at = len(text) - period
    while at and text[at - 1] == text[at - 1 + period]:
        at -= 1
    return at
