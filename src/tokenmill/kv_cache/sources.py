"""The cache group of cross-attention, whose blocks hold the KV of whole sources."""

from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.host import ceil_div
from tokenmill.kv_cache.pool import BlockPool


class SourceKey(NamedTuple):
    """What a sequence knows of its source. Sources with one key have the same KV."""

    hash: bytes
    length: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.length, BLOCK_SIZE)


@dataclass(eq=False)
class SourceBlocks:
    """A source's block table. Every position depends on all others, so it is cached only whole."""

    key: SourceKey
    table: dict[int, int]
    holders: int = 0
    is_encoded: bool = False


class SourcePool:
    """Shares each source among the sequences that read it, and keeps the latest that none reads.

    Those take at most `most_idle` blocks, so that a long recording's windows do not pile up.
    """

    def __init__(self, size: int, most_idle: int) -> None:
        self._blocks, self._most_idle = BlockPool(size), most_idle
        self._index: dict[SourceKey, SourceBlocks] = {}
        self._idle: dict[SourceBlocks, None] = {}  # Least recently used first.
        self._idle_blocks = 0

    @property
    def free(self) -> int:
        return self._blocks.free + self._idle_blocks

    def fits(self, key: SourceKey) -> bool:
        return key in self._index or key.blocks <= self.free

    def take(self, key: SourceKey) -> SourceBlocks:
        """Holds the source, which must fit. If it is new, it is yet to be encoded."""
        if key not in self._index:
            while self._blocks.free < key.blocks:
                self._evict()
            # In rising order, since attention reads neighbouring blocks fastest.
            blocks = sorted(self._blocks.allocate() for _ in range(key.blocks))
            self._index[key] = SourceBlocks(key, dict(enumerate(blocks)))
        return self.hold(self._index[key])

    def hold(self, source: SourceBlocks) -> SourceBlocks:
        if source in self._idle:
            del self._idle[source]
            self._idle_blocks -= len(source.table)
        source.holders += 1
        return source

    def release(self, source: SourceBlocks) -> None:
        source.holders -= 1
        if source.holders:
            return
        if not (source.is_encoded and self._index.get(source.key) is source):
            return self._drop(source)
        self._idle[source] = None
        self._idle_blocks += len(source.table)
        while self._idle_blocks > self._most_idle:
            self._evict()

    def clear(self) -> None:
        """Empties the index. Sequences keep the sources that they hold."""
        while self._idle:
            self._evict()
        self._index.clear()

    def _evict(self) -> None:
        self._drop(self.hold(next(iter(self._idle))))

    def _drop(self, source: SourceBlocks) -> None:
        if self._index.get(source.key) is source:
            del self._index[source.key]
        self._blocks.release(list(source.table.values()))
