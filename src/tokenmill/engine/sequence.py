"""All that the scheduler knows of a choice."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.backends.interface import BLOCK_SIZE, MAX_PRECEDING, Span
from tokenmill.engine.coordinates import Coordinates
from tokenmill.host import ceil_div
from tokenmill.kv_cache.events import BlockStored
from tokenmill.kv_cache.keys import ExtraKeys, extend_keys, long_root
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.sliding import SlidingTable
from tokenmill.kv_cache.sources import SourceBlocks, SourceKey


class QueueOrder(NamedTuple):
    """Where a sequence stands among its tenant's. The lowest is served first and preempted last."""

    priority: int
    arrival: int
    choice: int = 0


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice's tokens, and its block table in each cache group."""

    order: QueueOrder
    tokens: list[int]  # The last is pending, and below zero, while it is being drawn.
    root: bytes | None  # The key that its first block follows. None keeps it out of the index.
    needs_logits_from: int | None = None  # Rows from here on must run, even if they are cached.
    computed: int = 0  # Tokens whose KV is in `blocks`.
    blocks: list[int] = field(default_factory=list)  # In group 0.
    extra_keys: ExtraKeys = field(default_factory=ExtraKeys)
    _keys: list[bytes] = field(default_factory=list)
    sliding: list[SlidingTable] = field(default_factory=list)  # In the others, while it runs.
    prompt_length: int = 0
    is_long: bool = False  # Whether its blocks and keys are those of LongRoPE's long factors.
    tenant: str = ""
    slots: int = 1  # The sequences that it becomes, once it has forked at its prompt's end.
    displaced_at: tuple[int, ...] = ()  # Its lengths when other tenants took its blocks.
    paused: bool = False  # It keeps its blocks and sits steps out, while its mask is being made.
    is_loading: bool = False  # Likewise, while its blocks are filled from disk.
    both_ways: tuple[tuple[int, int], ...] = ()  # As in a `Span`.
    coordinates: Coordinates | None = None  # If its media have positions of their own.
    awaited_media: range = range(0)  # It sits steps out until the media here have been encoded.
    source_key: SourceKey | None = None  # In an encoder-decoder.
    source: SourceBlocks | None = None  # While it runs.

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def awaits_encoder(self) -> bool:
        return not self.source.is_encoded if self.source else bool(self.awaited_media)

    @property
    def is_ready(self) -> bool:
        """Whether a step can compute any of its tokens."""
        if self.paused or self.is_loading or self.computed == len(self.tokens):
            return False
        return not (self.source or self.awaited_media) or not self.awaits_encoder

    @property
    def blocks_needed(self) -> int:
        return ceil_div(len(self.tokens), BLOCK_SIZE)

    def keys(self) -> list[bytes]:
        """The keys of its full blocks."""
        keys, known = self._keys, len(self.tokens) - (self.tokens[-1] < 0)
        if self.root and len(keys) < known // BLOCK_SIZE:
            root = long_root(self.root) if self.is_long else self.root
            extend_keys(keys, root, self.tokens, known, self.extra_keys.media)
        return keys

    def reusable_keys(self) -> list[bytes]:
        """The keys of the blocks that it need not compute itself. The last token always runs."""
        first = len(self.tokens) - 1 if self.needs_logits_from is None else self.needs_logits_from
        return self.keys()[: first // BLOCK_SIZE]

    def span(self, position: int, length: int, drafted: Iterable[int] = ()) -> Span:
        """`drafted` has any draft tokens that come between its own tokens and the span."""
        if source := self.source:
            tables = [*self.sliding, source.table]
            return Span(position, length, self.blocks, tables, source_length=source.key.length)
        first = position - MAX_PRECEDING if position > MAX_PRECEDING else 0
        preceding, runs = self.tokens[first:position], self.both_ways
        if drafted:
            preceding = [*preceding, *drafted][-MAX_PRECEDING:]
        if runs:
            runs = tuple(run for run in runs if run[0] < position + length and position < run[1])
        span = Span(position, length, self.blocks, self.sliding, self.is_long, preceding, runs)
        return self.with_coordinates(span, position) if self.coordinates else span

    def run_cut_at(self, end: int) -> tuple[int, int] | None:
        """The run that attends both ways, and that a step would split by ending there."""
        return next((run for run in self.both_ways if run[0] < end < run[1]), None)

    def with_coordinates(self, span: Span, position: int) -> Span:
        """The span, with the coordinates of this sequence's tokens from `position` on."""
        if not self.coordinates:
            return span
        return span._replace(coordinates=self.coordinates.rows(position, span.length))

    def has_stale_factors(self, cache: KVCacheManager) -> bool:
        """Whether its length has crossed the end of LongRoPE's short context, either way."""
        return self.is_long != (0 < cache.short_context < len(self.tokens))

    def choose_factors(self, cache: KVCacheManager) -> None:
        """Takes the factors that its length calls for. It must hold no blocks."""
        if self.has_stale_factors(cache):
            self.is_long, self._keys = not self.is_long, []

    def room(self, cache: KVCacheManager) -> int:
        """How many forced or draft tokens can follow its own in one span.

        A span has one set of factors, so a short sequence's must end within the short context.
        """
        left = cache.short_context - len(self.tokens)
        return left if left >= 0 else sys.maxsize

    def resume(self, blocks: list[int], sliding: list[SlidingTable], cache: KVCacheManager) -> None:
        """Starts after a cached prefix, which may be empty."""
        cache.hold(blocks, sliding)
        self.blocks, self.sliding, self.computed = blocks, sliding, len(blocks) * BLOCK_SIZE

    def release(self, cache: KVCacheManager) -> None:
        """Leaves its cache to whichever sequence goes on from here."""
        for pool, table in zip(cache.sliding, self.sliding, strict=False):
            full = min(len(self.keys()), self.computed // BLOCK_SIZE)
            table |= {i: pool.publish(table[i], self._keys[i]) for i in table if i < full}
        cache.release(self.blocks, self.sliding)
        if cache.sources and self.source:
            cache.sources.release(self.source)
        self.blocks, self.sliding, self.computed, self.source = [], [], 0, None
        self.awaited_media = range(0)

    def share_source(self, other: "Sequence", cache: KVCacheManager) -> None:
        """Holds the source of the sequence that it has forked from, if it is to run."""
        if cache.sources and other.source and self.blocks:
            self.source = cache.sources.hold(other.source)

    def advance(self, count: int, cache: KVCacheManager) -> None:
        """Records that a step computed `count` more tokens."""
        first = self.computed // BLOCK_SIZE
        self.computed += count
        if first == self.computed // BLOCK_SIZE and not self.sliding:
            return
        keys, pool = self.keys(), cache.full
        for index, key in enumerate(keys[first : self.computed // BLOCK_SIZE], first):
            own, self.blocks[index] = self.blocks[index], pool.publish(self.blocks[index], key)
            if own == self.blocks[index] and pool.event_log.followers:
                parent, start = keys[index - 1] if index else None, index * BLOCK_SIZE
                tokens = self.tokens[start : start + BLOCK_SIZE]
                pool.event_log.tell(BlockStored(key, parent, start, tokens, self.extra_keys))
        for sliding, table in zip(cache.sliding, self.sliding, strict=False):
            sliding.slide(table, keys, first, self.computed, self.prompt_length)

    def reserve(self, draft_tokens: int, cache: KVCacheManager) -> bool:
        """Takes blocks for its tokens and so many more, if enough are free."""
        end = len(self.tokens) + draft_tokens
        lacking = ceil_div(end, BLOCK_SIZE) - len(self.blocks)
        if lacking > cache.full.free or not self.reserve_sliding(len(self.tokens), end, cache):
            return False
        self.blocks += (cache.full.allocate() for _ in range(lacking))
        return True

    def reserve_sliding(self, start: int, end: int, cache: KVCacheManager) -> bool:
        """Takes the blocks that a span writes in the sliding groups, if all have enough free."""
        if not cache.sliding:
            return True
        lacking = [
            (pool, table, [i for i in pool.retention.written(start, end) if i not in table])
            for pool, table in zip(cache.sliding, self.sliding, strict=True)
        ]
        if any(len(indices) > pool.free for pool, _, indices in lacking):
            return False
        for pool, table, indices in lacking:
            table |= {index: pool.allocate() for index in indices}
        return True

    def trim(self, cache: KVCacheManager) -> None:
        """Gives back the blocks that only draft tokens were in."""
        spare = range(self.blocks_needed, len(self.blocks))
        tables = [{i: table.pop(i) for i in spare if i in table} for table in self.sliding]
        cache.release(self.blocks[spare.start :], tables)
        del self.blocks[spare.start :]

    def truncate(self, length: int) -> None:
        """Keeps the whole blocks before the last token, or none if a sliding group has moved on."""
        kept = 0 if self.sliding else min(self.computed, length - 1) // BLOCK_SIZE
        del self.tokens[length:], self.blocks[kept:], self._keys[kept:]
        self.sliding, self.computed = [], kept * BLOCK_SIZE

    def fork(self, choice: int) -> "Sequence":
        return Sequence(
            self.order._replace(choice=choice),
            self.tokens.copy(),
            self.root,
            self.needs_logits_from,
            self.computed,
            self.blocks.copy(),
            self.extra_keys,
            self._keys.copy(),
            [table.copy() for table in self.sliding],
            self.prompt_length,
            self.is_long,
            self.tenant,
            both_ways=self.both_ways,
            coordinates=self.coordinates,
            source_key=self.source_key,
        )
