"""How large a model's caches are, for a count of blocks."""

from dataclasses import dataclass

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.kv_cache.events import KVEventLog
from tokenmill.kv_cache.pool import BlockPool
from tokenmill.kv_cache.recent import Reach, RecentPool

CHECKPOINT_BLOCKS = 16  # From one kept state of the delta nets to the next.


@dataclass(frozen=True)
class CacheSizes:
    block_bytes: int = 0
    entry_bytes: int = 0
    reach: Reach | None = None
    short_context: int = 0

    @classmethod
    def of(cls, graph: Graph, block_bytes: int, entry_bytes: int, step: int) -> "CacheSizes":
        window = max((attention.window or 0 for attention in graph.attentions), default=0)
        reach = Reach(window - 1, 1, step) if window else None
        if graph.deltas:
            reach = Reach(BLOCK_SIZE, CHECKPOINT_BLOCKS, step)
        return cls(block_bytes, entry_bytes, reach, graph.short_context)

    def entries(self, blocks: int) -> int:
        """Windows get one for every fourth block, and states as many bytes as the blocks have.

        Each has a floor, so that a few sequences can run and any one of them fits.
        """
        if not self.reach:
            return 0
        if self.reach.every == 1:
            return min(blocks, max(4 * self.reach.most, blocks // 4))
        return max(self.reach.most + 8, blocks * self.block_bytes // self.entry_bytes)

    def bytes(self, blocks: int) -> int:
        return blocks * self.block_bytes + self.entries(blocks) * self.entry_bytes

    def pool(self, blocks: int, event_log: KVEventLog | None = None) -> BlockPool:
        recent = RecentPool(self.entries(blocks), self.reach) if self.reach else None
        return BlockPool(blocks, event_log, recent, self.short_context)
