"""Which of a prefix's blocks go into which file on disk."""

from collections.abc import Callable
from typing import NamedTuple

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.kv_cache.manager import KVCacheManager

RUN_BLOCKS = 16
_STATE_BLOCKS = 64  # From one saved state to the next. One is as large as thousands of tokens' KV.


class Run(NamedTuple):
    """One file's blocks: neighbours in one cache group, by their places in a sequence."""

    group: int
    blocks: range


class RunLayout:
    """Cuts prefixes into runs. A run ends at every 16th block, and at each *stop*.

    A stop is where a later prompt is likely to go on: the end of a prompt or of a reply. A sliding
    group's run has only the blocks that a step after its end would read.
    """

    def __init__(self, cache: KVCacheManager) -> None:
        self._retentions = [pool.retention for pool in cache.sliding]

    def to_save(self, start: int, end: int, is_stop: bool) -> list[Run]:
        """The runs that end after `start` blocks, up to `end`."""
        runs = []
        for at in _ends(start, end):
            runs.append(self._run(0, at))
            has_state = at % _STATE_BLOCKS == 0 or (is_stop and at == end)
            for group, retention in enumerate(self._retentions, 1):
                if has_state or retention.checkpoint_interval == 1:
                    runs.append(self._run(group, at))
        return runs

    def to_resume(self, start: int, end: int) -> list[Run]:
        """What takes a sequence from `start` blocks to `end`. Group 0's runs come last."""
        return [*self._sliding(end), *(self._run(0, at) for at in _ends(start, end))]

    def reach(self, start: int, limit: int, exists: Callable[[Run], bool]) -> int:
        """How many blocks a sequence can have, up to `limit`, if it has `start`."""
        end = start - start % RUN_BLOCKS
        while end + RUN_BLOCKS <= limit and exists(self._run(0, end + RUN_BLOCKS)):
            end += RUN_BLOCKS
        if end > start:  # So most misses cost one look.
            for at in range(min(end + RUN_BLOCKS - 1, limit), start, -1):
                if all(map(exists, [self._run(0, at), *self._sliding(at)])):
                    return at
        return start

    def needed(self, group: int, end: int) -> range:
        """The blocks of a group that a step reads, which starts after `end` blocks."""
        return self._retentions[group - 1].read(end * BLOCK_SIZE) if group else range(end)

    def _sliding(self, end: int) -> list[Run]:
        groups = range(1, len(self._retentions) + 1)
        return [self._run(g, at) for g in groups for at in _ends(self.needed(g, end).start, end)]

    def _run(self, group: int, end: int) -> Run:
        first = (end - 1) // RUN_BLOCKS * RUN_BLOCKS
        return Run(group, range(max(first, self.needed(group, end).start), end))


def _ends(start: int, end: int) -> list[int]:
    return [*range(start - start % RUN_BLOCKS + RUN_BLOCKS, end, RUN_BLOCKS), end]
