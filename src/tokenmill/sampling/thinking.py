"""When reasoning may close, and when it must."""

import math

from tokenmill.text.chat_format import ChatFormat, TokenKind
from tokenmill.text.formats import ReasoningFormat
from tokenmill.text.splitter import FENCE

GRACE = 64  # Tokens past the budget, the closing ones included.
_LAST_RESORT = 24  # With so few of them left, a word's end will do for a sentence's.


def completes(tokens: list[int], marker: list[int]) -> bool:
    """Whether the marker's last token would complete it."""
    return tokens[len(tokens) - len(marker) + 1 :] == marker[:-1]


def at_sentence_end(chat_format: ChatFormat, tokens: list[int], length: int) -> bool:
    """Whether one ends after so many tokens. A full stop after a digit may be a decimal point."""
    if not chat_format.kind(tokens[length - 1]) & TokenKind.SENTENCE_END.value:
        return False
    point = length > 1 and chat_format.tokenizer.token_bytes(tokens[length - 1]) == b"."
    return not (point and chat_format.kind(tokens[length - 2]) & TokenKind.NUMERIC.value)


class Thinking:
    """Enforces a thinking budget. Its methods take the reply's tokens, all reasoning so far."""

    def __init__(
        self, chat_format: ChatFormat, format: ReasoningFormat, budget: int | None
    ) -> None:
        self._chat_format, self._format = chat_format, format
        self._marker = chat_format.encode(format.close)
        # Models sometimes write a marker again where the answer should start.
        both = chat_format.encode(format.open + format.close)
        self.markers = [id for id in both if id in chat_format.marker_ids]
        self._budget = math.inf if budget is None else budget
        self._begun = False

    def cut_short(self, tokens: list[int]) -> None:
        self._budget = min(self._budget, len(tokens))

    def banned(self, tokens: list[int]) -> list[int]:
        before = len(tokens) - len(self._marker)
        mid_word = before >= 0 and self._chat_format.kind(tokens[before]) & TokenKind.MID_WORD.value
        return self._marker[-1:] if mid_word and completes(tokens, self._marker) else []

    def closing(self, tokens: list[int], fenced: bool) -> list[int]:
        """The tokens that close the reasoning, if the time has come."""
        just_opened, self._begun = not self._begun, True
        if len(tokens) < self._budget:
            return []
        chat_format, format = self._chat_format, self._format
        fence = f"\n{FENCE}" if fenced else ""
        closing = chat_format.encode(fence + format.before_close + format.close)
        # A token from now, a fence may have opened.
        left = self._budget + GRACE - len(tokens) - len(closing) - len(FENCE) - 2
        if just_opened or left <= 0:
            return closing
        mid_word = chat_format.kind(tokens[-1]) & TokenKind.MID_WORD.value
        word_end = left < _LAST_RESORT and not mid_word
        at_boundary = word_end or at_sentence_end(chat_format, tokens, len(tokens))
        return closing if at_boundary and not fenced else []
