"""The records that the engine and a backend exchange. A step is `forward`, then `sample`."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.weights.adapter import LoRAAdapter
from tokenmill.weights.draft_heads import TokenIds
from tokenmill.weights.tensor import Tensors

BLOCK_SIZE = 16
MAX_PRECEDING = 7  # The tokens before a span that an n-gram may reach.
ABSENT_LOGIT = -1e4  # Of a token that a draft head's vocabulary lacks.
Rows = NDArray[np.float32]
Pages = NDArray[np.uint8]  # A row for each block, in the backend's own layout.


class Span(NamedTuple):
    """One sequence's rows in a step."""

    position: int
    length: int
    blocks: list[int]  # Its block table in cache group 0. `cache_groups.py` describes the groups.
    sliding: Sequence[Mapping[int, int]] = ()  # Those in the other groups, which have gaps.
    is_long: bool = False  # Whether its sequence has outgrown the short context of a `LongRope`.
    preceding: Sequence[int] = ()  # Up to `MAX_PRECEDING` of the tokens just before it.
    # The starts and ends of its runs of positions that see each other, as an image's may, in order.
    # A span that reaches into one must go on to its end.
    both_ways: Sequence[tuple[int, int]] = ()
    # For each row, what a `Rotary` with axes turns by. With none, every axis has its position.
    coordinates: Sequence[tuple[int, int, int]] = ()
    source_length: int = 0  # The positions that cross-attention sees.

    def places(self, axes: int) -> Sequence[tuple[int, ...]]:
        """The rows of a `PositionsNode` of that width."""
        if axes > 1 and self.coordinates:
            return self.coordinates
        return [(at,) * axes for at in range(self.position, self.position + self.length)]


class BlockCopy(NamedTuple):
    """Gives a sequence its own copy of a shared block, before it writes to it."""

    group: int
    source: int
    target: int


@dataclass(slots=True)
class Batch:
    """A generator's step."""

    tokens: list[int]  # A pending token, ~i, stands for the last `sample`'s result i.
    spans: list[Span]
    copies: list[BlockCopy]  # Are made first, in order.
    has_drafts: bool = False  # If so, calls of `sample` may go on to ask for any row.
    adapted: list[tuple[range, LoRAAdapter]] = field(default_factory=list)  # In order of row.
    # In place of tokens' own. Any further columns are the rows of a `MediaNode`.
    embeddings: list[tuple[int, Rows]] = field(default_factory=list)
    features: Rows | None = None  # For a draft head: a hidden state beside each token.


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
    # Before the temperature: if the tokens from this one on are together likelier than any one
    # before them, only they can be drawn.
    timestamps_from: int = 0


@dataclass(slots=True)
class SampleRequest:
    """What to take from one row's logits."""

    row: int
    token: int | Draw  # A known token to score, or how to choose one.
    top: int  # How many of the likeliest tokens to list.
    routes: bool = False  # Whether to list the experts that the row went to.
    # Whether to score by the logits that the token is drawn from: those after the draw's rules and
    # temperature. Only tokens that could be drawn are then listed, and a known token has no rival.
    processed: bool = False
    logits: bool = False  # Whether to give logits in place of log-probabilities.


class SampledToken(NamedTuple):
    """The answer to a `SampleRequest`."""

    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]
    routes: list[list[int]] | None = None  # For each layer that routes, the best first.


# Waits for a step's tokens. A result is None where the logits were not finite.
Results = Callable[[], list[SampledToken | None]]


class DeviceFault(Exception):
    """The device will run no more steps for this process."""


class Backend(Protocol):
    """A generator's weights and KV cache on a device. It has no cache at first."""

    # Whether calls only queue work. If so, a step's `forward` comes before the results of the step
    # before, and takes pending tokens.
    runs_ahead: bool
    block_bytes: list[int]  # For each cache group.
    digest: str | None  # Of the packed weights, if they are cached on disk.

    @property
    def fault(self) -> str | None:
        """Why it will run no more steps, if it has found that out between them."""

    def trial_step(self) -> int:
        """How much of a GPU's memory it needs beside its cache."""

    def allocate(self, counts: list[int]) -> None:
        """Makes its cache, with so many blocks in each group."""

    def share_cache(self, other: "Backend") -> None:
        """Works on the cache of a backend of the same kind: that of its model, or its target."""

    def touch_blocks(self, first: int) -> Iterator[None]:
        """Has the system map some unused blocks of group 0, from `first` on, a piece at a time."""

    def forward(self, batch: Batch) -> None: ...

    def sample(self, requests: list[SampleRequest]) -> Results:
        """Requests come in order of row."""

    def hidden(self, rows: Sequence[int]) -> Rows:
        """Its graph's `taps` side by side, for rising rows of the last `forward`."""

    def logits(self, rows: list[int]) -> Rows:
        """For measuring accuracy: those of up to 60 rising rows, valid until the next call."""

    def wait(self) -> None:
        """For another thread: returns once the steps so far have written their blocks."""

    def read_blocks(self, group: int, blocks: list[int]) -> Pages:
        """Another thread may call this and the next, on blocks that no step writes."""

    def write_blocks(self, group: int, blocks: list[int], pages: Pages) -> None: ...


class Encoder(Protocol):
    """A model that keeps nothing between steps. Its layers take turns in one layer's blocks."""

    def encode(self, step: EncoderBatch) -> Rows:
        """The last states, valid until the next call."""

    def encode_in_pieces(self, step: EncoderBatch) -> Generator[None, None, Rows]:
        """As `encode`, but it may yield at its model's pauses. A later call abandons it."""


@dataclass
class Pageable:
    """What of a model's weights can stay on disk, in bytes."""

    experts: int
    tables: int
    fixed: int  # The memory that it needs then: the other weights, and room for a step's experts.
    packing: int  # The memory that the first start needs, before any of that.
    resident: int | None = None  # Of the experts. Setting it before `open` turns paging on.


class BackendFactory(Protocol):
    """Opens one model on one backend. Making it needs no weights, and refuses what it can.

    A subclass that neither caches its weights nor pages them can keep the defaults.
    """

    name: str  # For the log.
    kernels: str  # What about it bears on the bits.
    weight_bytes: int
    pageable: Pageable | None = None
    block_bytes: list[int]  # For each cache group.
    cache_bits: int
    max_rows: int  # In a generator's step.

    def hint(self) -> str | None:
        """How the model could run faster."""
        return None

    def expecting(self) -> AbstractContextManager[None]:
        """Says that `open` is about to be called within, so that idle cores may prepare for it."""
        return nullcontext()

    def is_packed(self, tensors: Tensors, calibration: list[int]) -> bool | None:
        """Whether its quantised weights are on disk already. None if they are never kept."""
        return None

    def open(
        self, tensors: Tensors, context: int, usable_ids: int, calibration: list[int]
    ) -> Backend:
        """Ids from `usable_ids` on are never drawn. `calibration` is ordinary text's tokens."""

    def open_head(
        self, tensors: Tensors, context: int, usable_ids: int, target: Backend, ids: TokenIds | None
    ) -> Backend:
        """A draft head, which borrows weights from its `target`. Its logits are those of `ids`."""

    def open_encoder(
        self, tensors: Tensors, context: int, blocks: int, decoder: Backend | None = None
    ) -> Encoder:
        """A step has up to `blocks`, and a sequence up to `context` rows.

        It writes sources into the cache of `decoder`, at the blocks in each span's `sliding`.
        """
