"""The records that the engine and a backend exchange. A step is `forward`, then `sample`.

A sequence has a block for each 16 positions, with the KV of the layers that see all of them. Layers
that look back only a short way use entries of a second cache, for its recent blocks alone:

- With a window, an entry is those layers' KV, laid out as a block is.
- With delta nets, it is their inputs for the block's tokens and, once the block is full, their
  state at its end. A span starts from the state in the entry before its first block, and replays
  that block's earlier inputs. So a guess that fails leaves nothing to undo. A block that a span
  only passes through may have no entry.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.weights.adapter import LoRAAdapter

BLOCK_SIZE = 16
Rows = NDArray[np.float32]
Pages = NDArray[np.uint8]  # A row for each block, in the backend's own layout.


class Span(NamedTuple):
    """One sequence's rows in a step."""

    position: int
    length: int
    blocks: list[int]
    recent: Mapping[int, int] = {}  # Entries, by index of block. An encoder has none.
    is_long: bool = False  # Whether its sequence has outgrown the short context of `ops.LongRope`.


@dataclass(slots=True)
class Batch:
    tokens: list[int]  # A placeholder, ~i, stands for the token of the last `sample`'s pick i.
    spans: list[Span]
    copies: list[tuple[int, int]]  # Blocks to copy first, in order: (from, to).
    has_drafts: bool = False  # If so, calls of `sample` may go on to pick any row.
    adapted: list[tuple[range, LoRAAdapter]] = field(default_factory=list)  # In order of row.
    embeddings: list[tuple[int, Rows]] = field(default_factory=list)  # In place of tokens' own.
    recent_copies: list[tuple[int, int]] = field(default_factory=list)  # Of entries.


@dataclass(slots=True)
class EncoderBatch:
    """An encoder's step: whole sequences, as tokens and their types, or as features."""

    spans: list[Span]
    tokens: list[int] = field(default_factory=list)
    types: list[int] = field(default_factory=list)
    features: Rows | None = None


@dataclass(slots=True)
class Draw:
    """How to choose a token. The rules apply in the order of the fields."""

    allowed: Sequence[int] | None
    bias: dict[int, float]
    repetition_penalty: float  # Scales the logits of `seen`, whose values are then subtracted.
    seen: dict[int, float]
    temperature: float  # 0 takes the largest logit.
    min_p: float
    top_k: int
    top_p: float
    key: int  # With a token's id, this gives its Gumbel noise.
    mask: bytes | None = None  # Narrows `allowed`: a bit for each token, in words of 32, low first.


@dataclass(slots=True)
class SampleRequest:
    """What to take from one row's logits."""

    row: int
    token: int | Draw  # A known token to score, or how to choose one.
    top: int  # How many of the likeliest tokens to list.
    routes: bool = False  # Whether to list the experts that the row went to.


class SampledToken(NamedTuple):
    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]
    routes: list[list[int]] | None = None  # For each layer that routes, the best first.


# Waits for the picks. A result is None where the logits were not finite.
Results = Callable[[], list[SampledToken | None]]


class DeviceFault(Exception):
    """The device will run no more steps for this process."""


class Backend(Protocol):
    # Whether calls only queue work. If so, a step's `forward` comes before the results of the step
    # before, and takes placeholders.
    runs_ahead: bool
    block_bytes: int
    entry_bytes: int

    def forward(self, batch: Batch) -> None: ...

    def sample(self, requests: list[SampleRequest]) -> Results:
        """Picks come in order of row."""

    def hidden(self, rows: Sequence[int]) -> Rows:
        """What the output head reads, for rising rows of the last `forward`."""

    def logits(self, rows: list[int]) -> Rows:
        """For measuring accuracy: those of up to 60 rising rows, valid until the next call."""

    def read_blocks(self, blocks: list[int], recent: bool = False) -> Pages:
        """Another thread may call this and the next, on blocks or entries that no step writes."""

    def write_blocks(self, blocks: list[int], pages: Pages, recent: bool = False) -> None: ...


class Encoder(Protocol):
    """A model that keeps nothing between steps. Its layers take turns in one layer's blocks."""

    def encode(self, step: EncoderBatch) -> Rows:
        """The last states, valid until the next call."""
