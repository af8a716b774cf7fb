"""All that the scheduler knows of a choice."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.backends.contract import BLOCK_SIZE
from tokenmill.cache.keys import block_key
from tokenmill.cache.pool import BlockPool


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
    media: tuple[tuple[int, str], ...] = ()  # Where each image starts, and its hash.
    _keys: list[bytes] = field(default_factory=list)

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def blocks_needed(self) -> int:
        return -(-len(self.tokens) // BLOCK_SIZE)

    def keys(self) -> list[bytes]:
        """The keys of its full blocks."""
        keys, known = self._keys, len(self.tokens) - (self.tokens[-1] < 0)
        while self.root and (end := (len(keys) + 1) * BLOCK_SIZE) <= known:
            start = end - BLOCK_SIZE
            media = [image for image in self.media if start <= image[0] < end]
            keys.append(block_key(keys[-1] if keys else self.root, self.tokens[start:end], media))
        return keys

    def reusable_keys(self) -> list[bytes]:
        """The keys of the blocks that it need not compute itself. The last token always runs."""
        first = len(self.tokens) - 1 if self.needs_logits_from is None else self.needs_logits_from
        return self.keys()[: first // BLOCK_SIZE]

    def advance(self, count: int, pool: BlockPool) -> None:
        """Records that a step computed `count` more tokens."""
        first = self.computed // BLOCK_SIZE
        self.computed += count
        for index, key in enumerate(self.keys()[first : self.computed // BLOCK_SIZE], first):
            self.blocks[index] = pool.publish(self.blocks[index], key)

    def reserve(self, guesses: int, pool: BlockPool) -> bool:
        """Takes blocks for its tokens and so many more, if enough are free."""
        lacking = -(-(len(self.tokens) + guesses) // BLOCK_SIZE) - len(self.blocks)
        if lacking > pool.free:
            return False
        self.blocks += (pool.allocate() for _ in range(lacking))
        return True

    def trim(self, pool: BlockPool) -> None:
        """Gives back the blocks that only guesses were in."""
        pool.release(self.blocks[self.blocks_needed :])
        del self.blocks[self.blocks_needed :]

    def truncate(self, length: int) -> None:
        """Keeps only the whole blocks before the last token."""
        kept = min(self.computed, length - 1) // BLOCK_SIZE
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
            self.media,
            self._keys.copy(),
        )
