"""Tables that stay in the checkpoint's files. The host reads the few rows that a step needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.interface import MAX_PRECEDING, Rows, Span
from tokenmill.backends.layers import Matrix
from tokenmill.weights.tensor import Tensors


@dataclass(frozen=True)
class NGramHash:
    """Hashes the last 2, 3, ... tokens. Each length has equally many heads, in that order.

    The hash is the exclusive or of each token times its multiplier, from the newest token back. A
    head takes it modulo its size, in its own part of the table. `boundary` stands for the tokens
    before the first, and for those before an earlier `boundary`.
    """

    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    boundary: int

    def rows(self, preceding: Sequence[int], tokens: Sequence[int]) -> NDArray[np.int64]:
        """[tokens, heads]"""
        history = np.array([*[self.boundary] * MAX_PRECEDING, *preceding, *tokens], np.int64)
        hashes, is_cut = [history[-len(tokens) :] * self.multipliers[0]], np.False_
        for back, multiplier in enumerate(self.multipliers[1:], 1):
            earlier = history[-len(tokens) - back : -back]
            is_cut = is_cut | (earlier == self.boundary)
            hashes.append(hashes[-1] ^ np.where(is_cut, self.boundary, earlier) * multiplier)
        sizes = np.array(self.sizes, np.int64)
        by_head = np.stack(hashes[1:], 1).repeat(len(sizes) // len(hashes[1:]), 1)
        return np.asarray(by_head % sizes + (sizes.cumsum() - sizes))


@dataclass(frozen=True)
class Lookup:
    """A token's row of the table, or side by side the rows of its n-grams."""

    table: Matrix
    ngrams: NGramHash | None = None
    aliases: tuple[tuple[int, int], ...] = ()  # Tokens, each with another whose row it takes.

    @property
    def width(self) -> int:
        return self.table.inputs * (len(self.ngrams.sizes) if self.ngrams else 1)

    def read(self, tensors: Tensors, tokens: list[int], spans: list[Span]) -> Rows:
        """For a step. None of `tokens` is pending."""
        indices, row = [], 0
        if aliases := dict(self.aliases):
            tokens = [aliases.get(token, token) for token in tokens]
        for span in spans:
            own, row = tokens[row : row + span.length], row + span.length
            indices.append(self.ngrams.rows(span.preceding, own) if self.ngrams else np.array(own))
        distinct, places = np.unique(np.concatenate(indices), return_inverse=True)
        table = tensors[f"{self.table.name}.weight"]
        return table.gather(distinct)[places].reshape(len(tokens), -1)
