"""One model's KV cache, as the engine sees it: a pool of blocks for each cache group."""

from collections.abc import Sequence

from tokenmill.kv_cache.pool import BlockPool
from tokenmill.kv_cache.sliding import SlidingPool, SlidingTable
from tokenmill.kv_cache.sources import SourcePool


class KVCacheManager:
    """The pools of all cache groups. `backends/cache_groups.py` describes the groups.

    With a `short_context`, sequences longer than that have other KV for the same tokens.
    """

    def __init__(
        self,
        full: BlockPool,
        sliding: Sequence[SlidingPool] = (),
        short_context: int = 0,
        sources: SourcePool | None = None,
    ) -> None:
        self.full, self.sliding, self.short_context = full, sliding, short_context
        self.pools = [full, *sliding]  # By group.
        self.sources = sources  # An encoder-decoder's last group, which never leaves the engine.

    def find(self, keys: list[bytes]) -> tuple[list[int], list[SlidingTable]]:
        """The block tables of the longest prefix that a sequence can go on from in every group."""
        blocks = self.full.lookup(keys)
        if self.sliding:
            counts = (pool.resumable(keys[: len(blocks)]) for pool in self.sliding)
            del blocks[max(set.intersection(*counts)) :]
        return blocks, [pool.table(keys[: len(blocks)]) for pool in self.sliding]

    def hold(self, blocks: list[int], tables: list[SlidingTable]) -> None:
        self.full.hold(blocks)
        for pool, table in zip(self.sliding, tables, strict=False):
            pool.hold(table.values())

    def release(self, blocks: list[int], tables: list[SlidingTable]) -> None:
        self.full.release(blocks)
        for pool, table in zip(self.sliding, tables, strict=False):
            pool.release(list(table.values()))
