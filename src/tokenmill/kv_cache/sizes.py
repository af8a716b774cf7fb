"""How large each group of a model's cache is, for a count of blocks in group 0."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.host import ceil_div
from tokenmill.kv_cache.events import KVEventLog
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.pool import BlockPool
from tokenmill.kv_cache.sliding import Retention, SlidingPool
from tokenmill.kv_cache.sources import SourcePool

CHECKPOINT_BLOCKS = 16  # From one kept state to the next.
_SOURCE_SHARE = 4  # Sources get so many blocks for each in group 0, since outputs are shorter.
_IDLE_SOURCES = 4  # So many of the longest stay cached once nothing reads them.


@dataclass(frozen=True)
class CacheSizes:
    """The bytes of a block in each cache group, and what the sliding groups keep."""

    block_bytes: Sequence[int] = (0,)
    retentions: Sequence[Retention] = ()
    short_context: int = 0
    source_blocks: int = 0  # Of an encoder-decoder's longest source.

    @classmethod
    def of(cls, graph: Graph, block_bytes: list[int], step: int) -> "CacheSizes":
        retentions = [
            Retention(group.lookback or 0, CHECKPOINT_BLOCKS if group.is_state else 1, step)
            for group in graph.cache_layout().groups[1:]
            if not group.is_source
        ]
        source_blocks = ceil_div(graph.longest_source, BLOCK_SIZE)
        return cls(block_bytes, retentions, graph.short_context, source_blocks)

    def counts(self, blocks: int) -> list[int]:
        """A window gets one block for every four, and states get as many bytes as group 0 has.

        A window gets fewer where those would take twice the bytes of group 0, as the tokens do that
        a model has yet to compress. Each has a floor, so that a few sequences can run and any
        one of them fits.
        """
        counts, full = [blocks], self.block_bytes[0]
        for retention, size in zip(self.retentions, self.block_bytes[1:], strict=False):
            if retention.checkpoint_interval == 1:
                share = min(blocks // 4, 2 * blocks * full // size) if full else blocks // 4
                counts.append(min(blocks, max(4 * retention.max_held, share)))
            else:  # With no attention, there is room for each checkpoint.
                share = blocks * full // size if full else blocks // retention.checkpoint_interval
                counts.append(max(retention.max_held + 8, share))
        if self.source_blocks:
            counts.append(max(self.source_blocks, _SOURCE_SHARE * blocks))
        return counts

    def bytes(self, blocks: int) -> int:
        return sum(map(operator.mul, self.counts(blocks), self.block_bytes))

    def manager(self, blocks: int, event_log: KVEventLog | None = None) -> KVCacheManager:
        counts, most_idle = self.counts(blocks), _IDLE_SOURCES * self.source_blocks
        sliding = list(map(SlidingPool, counts[1:], self.retentions))
        sources = SourcePool(counts[-1], most_idle) if self.source_blocks else None
        return KVCacheManager(BlockPool(blocks, event_log), sliding, self.short_context, sources)
