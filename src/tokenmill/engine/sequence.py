"""All that the scheduler knows of a choice."""

import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.backends.interface import BLOCK_SIZE, Span
from tokenmill.kv_cache.events import Stored
from tokenmill.kv_cache.keys import Marks, extend_keys, long_root
from tokenmill.kv_cache.pool import BlockPool
from tokenmill.kv_cache.recent import Entries, RecentPool


class Rank(NamedTuple):
    """The lowest rank is served first and preempted last."""

    priority: int
    arrival: int
    choice: int = 0


@dataclass(eq=False, slots=True)
class Sequence:
    rank: Rank
    tokens: list[int]  # The last is a placeholder, below zero, while it is being drawn.
    root: bytes | None  # The key that its first block follows. None keeps it out of the index.
    needs_logits_from: int | None = None  # Rows from here on must run, even if they are cached.
    computed: int = 0  # Tokens whose KV is in `blocks`.
    blocks: list[int] = field(default_factory=list)
    marks: Marks = field(default_factory=Marks)
    _keys: list[bytes] = field(default_factory=list)
    recent: Entries = field(default_factory=dict)
    prompt: int = 0  # Its length. A later request may well part from it just there.
    is_long: bool = False  # Whether its blocks and keys are those of LongRoPE's long factors.
    tenant: str = ""  # Ranks order only one tenant's sequences.
    choices: int = 1  # So many sequences will it be, once it has forked at its prompt's end.
    displaced_at: tuple[int, ...] = ()  # Its lengths when other tenants took its blocks.
    paused: bool = False  # It keeps its blocks and sits steps out, while its mask is being made.

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def blocks_needed(self) -> int:
        return -(-len(self.tokens) // BLOCK_SIZE)

    def keys(self) -> list[bytes]:
        """The keys of its full blocks."""
        keys, known = self._keys, len(self.tokens) - (self.tokens[-1] < 0)
        if self.root and len(keys) < known // BLOCK_SIZE:
            root = long_root(self.root) if self.is_long else self.root
            extend_keys(keys, root, self.tokens, known, self.marks.media)
        return keys

    def reusable_keys(self) -> list[bytes]:
        """The keys of the blocks that it need not compute itself. The last token always runs."""
        first = len(self.tokens) - 1 if self.needs_logits_from is None else self.needs_logits_from
        return self.keys()[: first // BLOCK_SIZE]

    def span(self, position: int, length: int) -> Span:
        return Span(position, length, self.blocks, self.recent, self.is_long)

    def has_stale_factors(self, pool: BlockPool) -> bool:
        """Whether its length has crossed the end of LongRoPE's short context, either way."""
        return self.is_long != (0 < pool.short_context < len(self.tokens))

    def choose_factors(self, pool: BlockPool) -> None:
        """Takes the factors that its length calls for. It must hold no blocks."""
        if self.has_stale_factors(pool):
            self.is_long, self._keys = not self.is_long, []

    def room(self, pool: BlockPool) -> int:
        """How many forced or draft tokens can follow its own in one span.

        A span has one set of factors, so a short sequence's must end within the short context.
        """
        left = pool.short_context - len(self.tokens)
        return left if left >= 0 else sys.maxsize

    def resume(self, blocks: list[int], recent: Entries, pool: BlockPool) -> None:
        """Starts after a cached prefix."""
        pool.hold_all(blocks, recent)
        self.blocks, self.recent, self.computed = blocks, recent, len(blocks) * BLOCK_SIZE

    def release(self, pool: BlockPool) -> None:
        """Leaves its cache to whichever sequence goes on from here."""
        if pool.recent:
            self._publish(list(self.recent), pool.recent)
        pool.release_all(self.blocks, self.recent)
        self.blocks, self.recent, self.computed = [], {}, 0

    def advance(self, count: int, pool: BlockPool) -> None:
        """Records that a step computed `count` more tokens."""
        first = self.computed // BLOCK_SIZE
        self.computed += count
        for index, key in enumerate(self.keys()[first : self.computed // BLOCK_SIZE], first):
            own, self.blocks[index] = self.blocks[index], pool.publish(self.blocks[index], key)
            if own == self.blocks[index] and pool.event_log.followers:
                parent, start = self._keys[index - 1] if index else None, index * BLOCK_SIZE
                tokens = self.tokens[start : start + BLOCK_SIZE]
                pool.event_log.tell(Stored(key, parent, start, tokens, self.marks))
        if pool.recent:
            self._move_recent(first, pool.recent)

    def _move_recent(self, first: int, pool: RecentPool) -> None:
        reach, filled = pool.reach, range(first, self.computed // BLOCK_SIZE)
        parting = range(reach.read(self.prompt - 1).start, self.prompt // BLOCK_SIZE)
        self._publish([i for i in filled if reach.is_checkpoint(i) or i in parting], pool)
        oldest = reach.read(self.computed).start
        for index in [index for index in self.recent if index < oldest]:
            pool.release([self.recent.pop(index)])

    def _publish(self, indices: list[int], pool: RecentPool) -> None:
        keys = self.keys()
        for index in indices:
            if index in self.recent and index < min(len(keys), self.computed // BLOCK_SIZE):
                self.recent[index] = pool.publish(self.recent[index], keys[index])

    def reserve(self, guesses: int, pool: BlockPool) -> bool:
        """Takes blocks for its tokens and so many more, if enough are free."""
        end = len(self.tokens) + guesses
        lacking = -(-end // BLOCK_SIZE) - len(self.blocks)
        if lacking > pool.free or not self.cover(len(self.tokens), end, pool):
            return False
        self.blocks += (pool.allocate() for _ in range(lacking))
        return True

    def cover(self, start: int, end: int, pool: BlockPool) -> bool:
        """Takes the recent entries that a span writes, if enough are free."""
        if recent := pool.recent:
            lacking = [i for i in recent.reach.written(start, end) if i not in self.recent]
            if len(lacking) > recent.free:
                return False
            self.recent |= {index: recent.allocate() for index in lacking}
        return True

    def trim(self, pool: BlockPool) -> None:
        """Gives back the blocks that only guesses were in."""
        needed = self.blocks_needed
        spare = {i: self.recent.pop(i) for i in range(needed, len(self.blocks)) if i in self.recent}
        pool.release_all(self.blocks[needed:], spare)
        del self.blocks[needed:]

    def truncate(self, length: int) -> None:
        """Keeps only the whole blocks before the last token, and none if they need entries."""
        kept, self.recent = 0 if self.recent else min(self.computed, length - 1) // BLOCK_SIZE, {}
        del self.tokens[length:], self.blocks[kept:], self._keys[kept:]
        self.computed = kept * BLOCK_SIZE

    def fork(self, choice: int) -> "Sequence":
        return Sequence(
            self.rank._replace(choice=choice),
            self.tokens.copy(),
            self.root,
            self.needs_logits_from,
            self.computed,
            self.blocks.copy(),
            self.marks,
            self._keys.copy(),
            self.recent.copy(),
            self.prompt,
            self.is_long,
            self.tenant,
        )
