"""From output tokens to text that is safe to send: whole characters, and no part of a stop."""

import codecs
from collections.abc import Sequence

from tokenmill.params import SamplingParams
from tokenmill.text.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, prompt: Sequence[int]) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._stops = params.stop or ()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # A prompt of token ids may end inside a character, which has at most four bytes.
        self._decoder.decode(b"".join(map(tokenizer.token_bytes, prompt[-3:])))
        self._held = ""
        self._tokens = 0
        self.stopped_by: str | None = None

    def push(self, token: int) -> str:
        self._tokens += 1
        if self._params.skip_special_tokens and token in self._tokenizer.control_ids:
            return ""
        text = self._held + self._decoder.decode(self._tokenizer.token_bytes(token))
        if not self._stops:
            return text
        if self._tokens > self._params.min_tokens and (found := self._find_stop(text)):
            end, start = found
            self.stopped_by, self._held = text[start:end], ""
            self._decoder.reset()
            return text[: end if self._params.include_stop_str_in_output else start]
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, now that no more is coming."""
        return self._held + self._decoder.decode(b"", final=True)

    def _find_stop(self, text: str) -> tuple[int, int] | None:
        """The end and start of the stop string that the new text completes first."""
        starts = ((s, text.find(s, max(0, len(self._held) - len(s) + 1))) for s in self._stops)
        return min(((at + len(stop), at) for stop, at in starts if at >= 0), default=None)
