"""A rank's place among the others, and how it reaches them."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# A contiguous numpy array, or a torch tensor on the device. Its bytes move, whatever its type.
Array = Any
Held = NDArray[np.bool_]  # [shards, items]: whether each shard has each item.


class Rank(NamedTuple):
    """One tensor shard of one pipeline stage."""

    shard: int = 0
    shards: int = 1
    stage: int = 0
    stages: int = 1

    @property
    def is_last(self) -> bool:
        """Whether it has the logits."""
        return self.stage == self.stages - 1


class Peers(Protocol):
    """The other ranks. On a GPU the calls only queue work, on the current stream."""

    def gather(self, own: Array, every: Array) -> None:
        """Among a stage's shards: `every[i]` becomes the `own` of shard i."""

    def send(self, values: Array) -> None:
        """To the same shard of the next stage."""

    def receive(self, values: Array) -> None:
        """From the same shard of the stage before."""


@dataclass(frozen=True, eq=False)
class Shares:
    """Which of some columns, tokens or experts each shard has. Several may have the same one."""

    held: Held
    shard: int  # This rank's.
    peers: Peers

    @functools.cached_property
    def owners(self) -> NDArray[np.intp]:
        """For each item, the first shard that has it."""
        return np.asarray(self.held.argmax(0))

    @functools.cached_property
    def places(self) -> NDArray[np.intp]:
        """For each item, its place among this shard's own, or 0 if it is not one of them."""
        own = self.held[self.shard]
        return np.asarray((own.cumsum() - 1) * own)

    @functools.cached_property
    def most(self) -> int:
        """That a shard has."""
        return int(self.held.sum(1).max())

    @functools.cached_property
    def runs(self) -> list[tuple[int, slice]]:
        """All items in order: for each run of them, a shard, and their places among its own."""
        starts = np.flatnonzero(np.diff(self.owners, prepend=-1)).tolist()
        runs = []
        for start, end in itertools.pairwise([*starts, len(self.owners)]):
            shard = int(self.owners[start])
            first = int(self.held[shard, :start].sum())
            runs.append((shard, slice(first, first + end - start)))
        return runs
