"""What a drafter is asked, and what it answers. A bad draft costs time, and changes no output."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tokenmill.engine.interface import Request
from tokenmill.engine.sequence import Sequence
from tokenmill.sampling.sampling_state import SamplingState


class DraftToken(NamedTuple):
    """A drafter's prediction of one token."""

    token: int
    grade: Hashable  # Tokens of one grade are accepted about equally often, which is measured.
    prior: float  # How often, until it is.


@dataclass(eq=False, slots=True)
class Draft:
    """One drafter's draft tokens for one sequence, in one step."""

    sequence: Sequence  # It has blocks for one draft token more.
    request: Request
    sampling: SamplingState
    room: int  # The most draft tokens that it may have.
    proposed: list[DraftToken] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # That each is accepted, and all before it.

    @property
    def tokens(self) -> list[int]:
        return [one.token for one in self.proposed]

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0


class Drafter(Hashable, Protocol):
    """A source of draft tokens."""

    def observe(self, computed: dict[Sequence, range]) -> None:
        """The rows that the last step computed and kept, while the target has their hidden states.

        A step after which the planner has paused goes unobserved.
        """

    def propose(self, drafts: list[Draft]) -> list[list[DraftToken]]:
        """How each draft goes on. An empty answer ends it."""

    def forget(self, sequence: Sequence) -> None:
        """It has ended, or lost its blocks."""


def agreeing(drafted: list[int], tokens: list[int]) -> int:
    """How many of their first tokens are the same."""
    pairs = enumerate(zip(drafted, tokens, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(drafted), len(tokens)))
