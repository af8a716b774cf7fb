"""What an encoder-decoder's generation config forces and forbids, as transformers applies it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tokenmill.host import ceil_div


@dataclass(frozen=True)
class TimestampRules:
    """Whisper's rules: each segment lies between two timestamps, and time never runs back."""

    first: int  # Timestamps are the last tokens. The one before them is <|notimestamps|>.
    end: int  # The end token, which is the first after those of text.
    vocabulary: int
    latest_start: int  # Of the first segment, in timestamps.

    def mask(self, output: Sequence[int]) -> bytes:
        """The tokens that may come next, as `Draw.mask` has them."""
        text, end = range(self.first - 1), range(self.end, self.first - 1)
        times = [token for token in output if token >= self.first]
        if not times:
            allowed = [range(self.first, self.first + self.latest_start + 1)]
        elif output[-1] < self.first:  # Within a segment.
            allowed = [text, range(times[-1] + 1, self.vocabulary)]
        elif len(output) > 1 and output[-2] < self.first:  # One has just ended.
            allowed = [end, range(times[-1], self.vocabulary)]
        else:
            allowed = [text]
        bits = sum((1 << min(one.stop, self.vocabulary)) - (1 << one.start) for one in allowed)
        return bits.to_bytes(4 * ceil_div(self.vocabulary, 32), "little")


@dataclass(frozen=True)
class OutputRules:
    """Rules on the decoder's tokens, its prompt included. By default there are none."""

    forced_first: int | None = None  # Follows a lone start token.
    forced_last: int | None = None  # Is the last token that the length limit allows.
    min_length: int = 0  # No end token comes while there are fewer tokens.
    no_repeat_ngram_size: int = 0  # No run of so many tokens comes twice.
    early_stopping: bool = False  # A beam search ends once it has enough finished beams.
    timestamps: TimestampRules | None = None

    def forced(self, length: int, is_last: bool) -> int | None:
        """The token after so many, if the model has no say in it."""
        if is_last and self.forced_last is not None:
            return self.forced_last
        return self.forced_first if length == 1 else None

    def banned(
        self, prompt: Sequence[int], output: Sequence[int], end_tokens: Collection[int]
    ) -> list[int]:
        """The tokens that may not come next."""
        banned = list(end_tokens) if len(prompt) + len(output) < self.min_length else []
        if size := self.no_repeat_ngram_size:
            tokens = [*prompt, *output]
            starts = range(len(tokens) - size + 1)
            last = tokens[len(starts) :]
            banned += (tokens[at + size - 1] for at in starts if tokens[at : at + size - 1] == last)
        return banned
