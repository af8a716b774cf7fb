"""Reference-counted blocks, and the index that finds full ones again."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from tokenmill.backends.interface import Pages
from tokenmill.kv_cache.events import AllBlocksCleared, BlockRemoved, KVEventLog


class BlockPool:
    """One cache group's blocks.

    A block that nobody holds is empty, or idle: still indexed, until its room is needed.
    """

    def __init__(self, size: int, event_log: KVEventLog | None = None) -> None:
        self.size, self.event_log = size, event_log or KVEventLog("")
        self._holders: dict[int, int] = {}
        self.first_unused = 0  # Blocks from here on were never used.
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._copying: bytes | None = None  # The key that `copy` reads, until it is evicted.
        self.event_log.reset(self._block_of)

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self.first_unused < self.size:
            block = self.first_unused
            self.first_unused += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[key := self._key_of.pop(block)]
            if key == self._copying:
                self._copying = None
            self.event_log.tell(BlockRemoved(key))
        self._holders[block] = 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self.holders(block) + 1

    def release(self, blocks: list[int]) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest indexed prefix."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def publish(self, block: int, key: bytes) -> int:
        """Indexes a full block, and returns the one to hold from now on.

        Blocks with one key have the same bits, so a second copy is traded for the first.
        """
        first = self._block_of.setdefault(key, block)
        self._key_of[first] = key
        self.hold([first])
        self.release([block])
        return first

    def copy(self, key: bytes, read: Callable[[int], Pages]) -> Pages | None:
        """For one other thread: reads a key's block without a hold. None if it was evicted."""
        self._copying = key
        if (block := self._block_of.get(key)) is None:
            return None
        pages = read(block)
        return pages if self._copying else None

    def clear(self) -> None:
        """Empties the index. Sequences keep the blocks that they hold."""
        self._empty += self._idle
        for table in self._idle, self._block_of, self._key_of:
            table.clear()
        self._copying = None
        self.event_log.tell(AllBlocksCleared())
