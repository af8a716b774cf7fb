"""All that the scheduler knows of a choice."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.backends.contract import BLOCK_SIZE
from tokenmill.cache.journal import Stored
from tokenmill.cache.keys import Marks, extend_keys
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
    marks: Marks = field(default_factory=Marks)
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
        if self.root and len(keys) < known // BLOCK_SIZE:
            extend_keys(keys, self.root, self.tokens, known, self.marks.media)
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
            own, self.blocks[index] = self.blocks[index], pool.publish(self.blocks[index], key)
            if own == self.blocks[index] and pool.journal.followers:
                parent, start = self._keys[index - 1] if index else None, index * BLOCK_SIZE
                tokens = self.tokens[start : start + BLOCK_SIZE]
                pool.journal.tell(Stored(key, parent, start, tokens, self.marks))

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
            self.marks,
            self._keys.copy(),
        )
