"""The second cache, for layers that look back only a short way. See `backends.contract`."""

from dataclasses import dataclass

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.kv_cache.pool import BlockPool

Entries = dict[int, int]  # By the index of their blocks in a sequence.


@dataclass(frozen=True)
class Reach:
    """Which of a sequence's blocks must have an entry."""

    tokens: int  # So many before a step's first are read.
    every: int  # Of the blocks that a step only passes through, one in so many keeps an entry.
    step: int  # The most tokens in a step.

    def read(self, position: int) -> range:
        """By a step that starts there."""
        return range(max(0, position - self.tokens) // BLOCK_SIZE, -(-position // BLOCK_SIZE))

    def written(self, start: int, end: int) -> list[int]:
        """By a step. A sequence can go on from its end, and from the token before."""
        last, touched = self.read(end - 1).start, range(start // BLOCK_SIZE, self.read(end).stop)
        return [i for i in touched if i >= last or self.is_checkpoint(i)] if end > start else []

    def is_checkpoint(self, index: int) -> bool:
        return (index + 1) % self.every == 0

    @property
    def most(self) -> int:
        """That one sequence holds during a step, at most."""
        near = -(-self.tokens // BLOCK_SIZE) + 1
        return near * (1 + (self.every > 1)) + -(-self.step // (BLOCK_SIZE * self.every)) + 1


class RecentPool(BlockPool):
    """An entry has the key of its block."""

    def __init__(self, size: int, reach: Reach) -> None:
        super().__init__(size)
        self.reach = reach

    def growth(self, held: Entries, computed: int, known: int) -> int:
        """The most entries that a sequence takes at once, on its way to its last known token."""
        if computed == known:
            return 0
        index = computed // BLOCK_SIZE
        own = self.holders(held.get(index, -1)) == 1
        return min(-(-known // BLOCK_SIZE) - index - own, self.reach.most - len(held) + 1)

    def resumable(self, keys: list[bytes]) -> tuple[int, Entries]:
        """The most of these blocks that a step can start after, and the entries that it reads."""
        found, count, run = [self._block_of.get(key, -1) for key in keys], 0, 0
        depth = -(-self.reach.tokens // BLOCK_SIZE)
        for end, entry in enumerate(found, 1):
            run = run + 1 if entry >= 0 else 0
            if run >= min(end, depth):
                count = end
        return count, {index: found[index] for index in self.reach.read(count * BLOCK_SIZE)}
