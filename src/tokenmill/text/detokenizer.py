"""From output tokens to text that is safe to send: whole characters, and no part of a stop."""

import codecs
import sys
from collections.abc import Sequence

from tokenmill.params import SamplingParams
from tokenmill.text import harmony
from tokenmill.text.splitter import Phase, ReplyFormat, Splitter
from tokenmill.text.tokenizer import Tokenizer


class Detokenizer:
    """Turns one choice's tokens into text as they come, and finds its stop strings.

    With a `reply`, the text is the answer alone, and `splitter` has the other parts.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        prompt: Sequence[int],
        reply: ReplyFormat | None = None,
    ) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._stops = params.stop or ()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # A prompt of token ids may end inside a character, which has at most four bytes.
        self._decoder.decode(b"".join(map(tokenizer.token_bytes, prompt[-3:])))
        self._reply = reply or ReplyFormat()
        reader = harmony.ChannelSplitter if self._reply.reasoning is harmony.REASONING else Splitter
        self.splitter = reader(reply) if reply else None
        self._held = ""
        self._stand_ins: dict[str, str] = {}  # By a control token's text.
        self._tokens = self.reasoning_tokens = 0
        self.stopped_by: str | None = None

    @property
    def thinking(self) -> bool:
        return self.splitter is not None and self.splitter.phase is Phase.THINKING

    @property
    def undecoded(self) -> bytes:
        """The start of a character."""
        return self._decoder.getstate()[0]

    def push(self, token: int) -> str:
        self._tokens += 1
        hidden = self._params.skip_special_tokens and token in self._tokenizer.control_ids
        piece = self._tokenizer.token_bytes(token)
        was_thinking = self.thinking
        marker = piece.decode() if token in self._reply.marker_ids else ""
        watched = hidden and (self._reply.plain or not marker) and self._may_stop(piece.decode())
        if hidden and not marker and not watched:
            text = ""
        else:
            text = self._split(self._decoder.decode(piece), marker=marker)
        if was_thinking or self.thinking:
            self.reasoning_tokens = self._tokens
        if hidden and not watched and self._reply.plain and not self._reply.constrained:
            return ""
        if watched and text.endswith(control := piece.decode()):
            text = text.removesuffix(control) + self._stand_in(control)
        return self._until_stop(text)

    def flush(self, cut_short: bool = False) -> str:
        """What was held back, now that no more is coming. Half of some markup is dropped."""
        if self.stopped_by:
            return ""
        splitter = self.splitter
        dropped = splitter and not self._reply.plain and splitter.ends_in_markup(cut_short)
        text = self._split(self._decoder.decode(b"", final=True), last=True)
        return self._until_stop("" if dropped else text) + self._shown(self._held)

    def _may_stop(self, control: str) -> bool:
        """Whether a stop string has this control token's text, and applies here."""
        stops = self._params.stop or ()
        answering = not self.splitter or self.splitter.phase in (Phase.START, Phase.ANSWER)
        return (answering or self._reply.plain) and any(control in stop for stop in stops)

    def _stand_in(self, control: str) -> str:
        """A private character for a hidden token. Stop strings match it, and it is never sent."""
        if control not in self._stand_ins:
            self._stand_ins[control] = chr(sys.maxunicode - len(self._stand_ins))
            stops = list(self._params.stop or ())
            for text, stand_in in self._stand_ins.items():
                stops = [stop.replace(text, stand_in) for stop in stops]
            self._stops = [*(self._params.stop or ()), *stops]
        return self._stand_ins[control]

    def _shown(self, text: str, *, with_hidden: bool = False) -> str:
        for control, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, control if with_hidden else "")
        return text

    def _split(self, text: str, *, last: bool = False, marker: str = "") -> str:
        if not self.splitter:
            return text
        answer = self.splitter.feed(text, last=last, marker=marker)
        return text if self._reply.plain else answer

    def _until_stop(self, new: str) -> str:
        text = self._held + new
        if self._stops and self._tokens > self._params.min_tokens and (found := self._find(text)):
            end, start = found
            self.stopped_by, self._held = self._shown(text[start:end], with_hidden=True), ""
            included = self.stopped_by if self._params.include_stop_str_in_output else ""
            return self._shown(text[:start]) + included
        safe = 0 if self._stops else len(text)
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return self._shown(text[:safe])

    def _find(self, text: str) -> tuple[int, int] | None:
        """The end and start of the stop string that the new text completes first."""
        starts = ((s, text.find(s, max(0, len(self._held) - len(s) + 1))) for s in self._stops)
        return min(((at + len(stop), at) for stop, at in starts if at >= 0), default=None)
