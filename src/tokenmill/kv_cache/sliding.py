"""The cache groups of windows and states, which need only the end of a sequence."""

from dataclasses import dataclass

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.host import ceil_div
from tokenmill.kv_cache.pool import BlockPool

SlidingTable = dict[int, int]  # A block table with gaps: each block by its index in the sequence.


@dataclass(frozen=True)
class Retention:
    """Which of a sequence's blocks a sliding group keeps."""

    lookback: int  # So many tokens before a step's first are read.
    checkpoint_interval: int  # Of the blocks that a step only passes through, one in so many stays.
    step: int  # The most tokens in a step.

    def read(self, position: int) -> range:
        """By a step that starts there."""
        return range(max(0, position - self.lookback) // BLOCK_SIZE, ceil_div(position, BLOCK_SIZE))

    def written(self, start: int, end: int) -> list[int]:
        """By a step. A sequence can go on from its end, and from the token before."""
        last, touched = self.read(end - 1).start, range(start // BLOCK_SIZE, self.read(end).stop)
        return [i for i in touched if i >= last or self.is_checkpoint(i)] if end > start else []

    def is_checkpoint(self, index: int) -> bool:
        return (index + 1) % self.checkpoint_interval == 0

    @property
    def max_held(self) -> int:
        """The most blocks that one sequence holds during a step."""
        near = ceil_div(self.lookback, BLOCK_SIZE) + 1
        ends = 1 if self.checkpoint_interval == 1 else 2  # With gaps, a step's ends lie apart.
        return near * ends + ceil_div(self.step, BLOCK_SIZE * self.checkpoint_interval) + 1


class SlidingPool(BlockPool):
    """The blocks of one sliding group. Each has the key of the same positions' block in group 0."""

    def __init__(self, size: int, retention: Retention) -> None:
        super().__init__(size)
        self.retention = retention

    def growth(self, table: SlidingTable, computed: int, known: int) -> int:
        """The most blocks that a sequence takes at once, on its way to its last known token."""
        if computed == known:
            return 0
        index = computed // BLOCK_SIZE
        own = self.holders(table.get(index, -1)) == 1
        lacking = ceil_div(known, BLOCK_SIZE) - index - own
        return min(lacking, self.retention.max_held - len(table) + 1)

    def resumable(self, keys: list[bytes]) -> set[int]:
        """The counts of these blocks that a step could start after, since all it reads is here."""
        counts, run, depth = {0}, 0, ceil_div(self.retention.lookback, BLOCK_SIZE)
        for count, key in enumerate(keys, 1):
            run = run + 1 if key in self._block_of else 0
            if run >= min(count, depth):
                counts.add(count)
        return counts

    def table(self, keys: list[bytes]) -> SlidingTable:
        """What a step reads that starts after these blocks, which must be `resumable`."""
        return {i: self._block_of[keys[i]] for i in self.retention.read(len(keys) * BLOCK_SIZE)}

    def slide(
        self, table: SlidingTable, keys: list[bytes], first: int, computed: int, prompt_length: int
    ) -> None:
        """After a step from block `first`: indexes what is worth keeping, and drops what is behind.

        A later request may well part from this one where its prompt ends, so that is kept too.
        """
        retention = self.retention
        at_prompt_end = range(retention.read(prompt_length - 1).start, prompt_length // BLOCK_SIZE)
        for index in range(first, min(len(keys), computed // BLOCK_SIZE)):
            if index in table and (retention.is_checkpoint(index) or index in at_prompt_end):
                table[index] = self.publish(table[index], keys[index])
        oldest = retention.read(computed).start
        for index in [index for index in table if index < oldest]:
            self.release([table.pop(index)])
