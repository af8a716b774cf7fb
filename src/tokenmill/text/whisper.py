"""Whisper's tokens: the prompt that names a task, and the timestamps that divide a reply."""

import itertools
import re
from typing import NamedTuple

from tokenmill.errors import RequestError
from tokenmill.text.tokenizer import Tokenizer

_ENGLISH_ONLY_VOCABULARY = 51_864  # Those models have the languages' tokens, but never read them.
_FRAMES_A_TIMESTAMP = 2


class TimedTokens(NamedTuple):
    """A segment's tokens, and its place in a window's frames."""

    start: int
    end: int
    tokens: list[int]


class WhisperTokens:
    """The special tokens of one model. They follow its text tokens, in a fixed order."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        def id(name: str) -> int:
            if (found := tokenizer.token_id(f"<|{name}|>")) is None:
                raise RequestError(f"this model's tokenizer lacks Whisper's <|{name}|>", "model")
            return found

        self._tokenizer, self._end, self.start = tokenizer, id("endoftext"), id("startoftranscript")
        self._translate, self._transcribe = id("translate"), id("transcribe")
        self._previous = id("startofprev")
        self.no_speech, self._first_timestamp = id("notimestamps") - 1, id("notimestamps") + 1
        self.is_multilingual = vocabulary != _ENGLISH_ONLY_VOCABULARY
        known = range(self.start + 1, self._translate) if self.is_multilingual else [id("en")]
        self.languages = {tokenizer.spelling(one).strip("<|>"): one for one in known}

    def language(self, tag: str) -> str:
        """The code of a tag such as `pt` or `pt-BR`."""
        code = re.split("[-_]", tag.strip().lower())[0]
        if code not in self.languages:
            codes = ", ".join(sorted(self.languages))
            raise RequestError(f"language must be one of {codes}, not {tag[:40]!r}", "language")
        return code

    def context(self, text: str, most: int) -> list[int]:
        """Up to `most` tokens, which present the end of `text` as what was said before."""
        if not text.strip() or most < 2:
            return []
        tokenizer = self._tokenizer.with_controls(range(self._end, self._tokenizer.size))
        tokens = tokenizer.encode(tokenizer.shield(" " + text.strip()))
        return [self._previous, *tokens[1 - most :]]

    def task(self, language: str, translate: bool) -> list[int]:
        if not self.is_multilingual:
            return [self.start]
        task = self._translate if translate else self._transcribe
        return [self.start, self.languages[language], task]

    def words(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token < self._end]

    def text(self, tokens: list[int]) -> str:
        pieces = map(self._tokenizer.token_bytes, self.words(tokens))
        return b"".join(pieces).decode(errors="replace")

    def split(self, reply: list[int], length: int) -> tuple[list[TimedTokens], int]:
        """A reply's segments, and how many of the window's `length` frames they account for.

        Two timestamps in a row end one segment and begin another. If that is left unfinished,
        the window has cut it short, and the next window has it whole.
        """
        tokens = [token for token in reply if token != self._end]
        is_time = [token >= self._first_timestamp for token in tokens]
        cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        is_closed = is_time[-2:] == [False, True]
        is_whole = is_closed or not cuts
        has_more = not is_whole or (is_closed and self._end not in reply)  # It ran out of tokens.

        def frame(at: int, default: int) -> int:
            own = (tokens[at] - self._first_timestamp) * _FRAMES_A_TIMESTAMP
            return min(own, length) if is_time[at] else default

        edges = [0, *cuts, len(tokens)] if is_whole else [0, *cuts]
        segments = [
            TimedTokens(frame(first, 0), frame(stop - 1, length), tokens[first:stop])
            for first, stop in itertools.pairwise(edges)
            if stop > first
        ]
        return segments, segments[-1].end if has_more else length
