"""Ops on entries: rows that a layer caches whole, so that any one of them is cheap to read.

They make up the kinds of attention that paged KV cannot: latent, sparse and compressed.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.backends.cache_groups import CacheGroup, CacheSpec
from tokenmill.backends.row_ops import Value


@dataclass(frozen=True)
class Entries:
    """A cache of rows in 16 bits. Entry `i` is the row of position `(i + 1) * every - 1`.

    A token sees the entries up to its own position, and with a `window` only those of that many
    positions. A window still keeps the whole of the token's own block.
    """

    width: int
    every: int = 1
    window: int | None = None

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec("entries", (self.width, self.every), CacheGroup(self.window))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}


@dataclass(frozen=True)
class Pooling:
    """Gives the last of each `size` tokens the mean of their entries, and the others zeros.

    With a `bias`, an entry is values and then as many gates. Each column's mean is then weighted
    by the softmax of its gates, each plus the bias's row for its token's place among the `size`.
    With `overlaps`, values, gates and biases have two halves: a token's second half counts among
    its own `size` tokens, and its first half with the next ones.
    """

    width: int
    size: int
    bias: str | None = None
    overlaps: bool = False

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {self.bias: (self.size, (1 + self.overlaps) * self.width)} if self.bias else {}


@dataclass(frozen=True)
class Indexer:
    """Chooses the `budget` entries that a token scores highest, and of equal ones the earliest.

    A score is the sum over the heads of weight * relu(query . entry). The result lists the chosen
    entries' numbers, in order. It is undefined for a token that sees no more than `budget`.
    """

    heads: int
    head_dim: int
    budget: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}


@dataclass(frozen=True)
class EntryAttention:
    """Attention over entries. Queries and keys come normalised and rotated.

    An entry starts with each KV head's key, and has their values from `values_at` on. At 0, as in
    latent attention, a key's first columns are its value.
    """

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    values_at: int
    scale: float
    sinks: str | None = None  # A tensor with one more score for each head, which has no value.

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {self.sinks: (self.heads,)} if self.sinks else {}


ReadingOp = Pooling | Indexer | EntryAttention


class Reading(NamedTuple):
    """What attention reads of one cache: all that a token sees, or what an indexer has `chosen`.

    One of the indexer's entries may stand for a run of these. Then a token also reads those that
    follow the last whole run.
    """

    stored: Value
    chosen: Value | None = None
