"""A rank's place among the others, and how it reaches them."""

from typing import Any, NamedTuple, Protocol

# A contiguous numpy array, or a torch tensor on the device. Its bytes move, whatever its type.
Array = Any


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
