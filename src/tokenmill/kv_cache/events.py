"""Tells routers which blocks one model's prefix index gains and loses."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from tokenmill.kv_cache.keys import ExtraKeys


class BlockStored(NamedTuple):
    """A full block has entered the index."""

    key: bytes
    parent: bytes | None
    start: int  # Its first token's position.
    tokens: list[int]
    extra_keys: ExtraKeys


class BlockRemoved(NamedTuple):
    """A block has been evicted."""

    key: bytes


class AllBlocksCleared(NamedTuple):
    """The index has been emptied."""


Change = BlockStored | BlockRemoved | AllBlocksCleared
Follower = Callable[[str, Change], None]  # With the model's name.


class KVEventLog:
    """One model's KV events, across its loads. Followers are called on the engine's thread."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.followers: tuple[Follower, ...] = ()
        self._index: Collection[bytes] = ()

    def follow(self, follower: Follower) -> list[bytes]:
        """The keys so far. Apply them first: the changes may overlap them, but leave none out."""
        self.followers += (follower,)
        return list(self._index)

    def unfollow(self, follower: Follower) -> None:
        self.followers = tuple(one for one in self.followers if one != follower)

    def reset(self, index: Collection[bytes] = ()) -> None:
        """`index` is a new pool's, which is empty yet."""
        self._index = index
        self.tell(AllBlocksCleared())

    def tell(self, change: Change) -> None:
        """Once the index has changed."""
        for follower in self.followers:
            follower(self.model, change)
