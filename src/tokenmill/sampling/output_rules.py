"""What an encoder-decoder's generation config forces and forbids, as transformers applies it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class OutputRules:
    """Rules on the decoder's tokens, its prompt included. By default there are none."""

    forced_first: int | None = None  # Follows a lone start token.
    forced_last: int | None = None  # Is the last token that the length limit allows.
    min_length: int = 0  # No end token comes while there are fewer tokens.
    no_repeat_ngram_size: int = 0  # No run of so many tokens comes twice.
    early_stopping: bool = False  # A beam search ends once it has enough finished beams.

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
