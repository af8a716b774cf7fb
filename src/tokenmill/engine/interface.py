"""The engine as its callers see it: tokens and parameters in, token events out."""

import functools
import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.interface import Pages, Rows, SampledToken
from tokenmill.errors import RequestError
from tokenmill.kv_cache.keys import ExtraKeys, root_key, source_root
from tokenmill.kv_cache.leases import Lease
from tokenmill.outputs import RequestMetrics
from tokenmill.params import SamplingParams
from tokenmill.sampling.constraints import ConstraintSpec, Retries
from tokenmill.sampling.finish import Finish, Limits
from tokenmill.sampling.sampling_state import Progress
from tokenmill.text.content_parts import MediaInput
from tokenmill.text.template import Chat
from tokenmill.weights.adapter import LoRAAdapter

DEFAULT_VERSION = "default"  # Of the weights that an engine starts on, as in vLLM.


@dataclass(frozen=True)
class Piece:
    """The part of an item that its tower encodes in one pass, such as a tile or a frame."""

    digest: str  # Of its inputs.
    places: list[int]  # In the prompt: the tokens whose embeddings it replaces. They may have gaps.
    inputs: NDArray[Any]
    both_ways: bool = False  # Whether its tokens, with no gaps then, all attend to one another.
    # [tokens, 3]: time, row and column, as offsets from the position of its first token. The text
    # after it goes on from the largest of them plus one. With None, it counts as text does.
    positions: NDArray[np.int32] | None = None


@dataclass(frozen=True)
class MediaItem:
    """An image, a video or a recording in a prompt."""

    file: MediaInput
    digest: str  # Of its pieces.
    place: range  # Of its placeholder.
    pieces: list[Piece]


@dataclass(frozen=True, eq=False)
class EncoderInput:
    """An encoder-decoder's source: tokens, or for Whisper a window of log-mel features."""

    length: int  # The positions that the encoder makes of it.
    tokens: list[int] = field(default_factory=list)
    features: Rows | None = None
    text: str | None = None

    @functools.cached_property
    def digest(self) -> bytes:
        content = array("i", self.tokens) if self.features is None else self.features
        return hashlib.sha256(content.tobytes()).digest()


class PullFailed(Exception):
    """Another engine's blocks could not be read. `code` names the cause in metrics."""

    def __init__(self, code: str, why: str) -> None:
        super().__init__(why)
        self.code = code


class RemoteBlocks(Protocol):
    """Another engine's lease of a prompt's first blocks. Both calls block."""

    @property
    def blocks(self) -> int: ...

    def read(
        self, identity: str, keys: list[bytes], first: int, sizes: list[int]
    ) -> Generator[Pages]:
        """The pages from `first` on, in runs that have been checked. It may raise `PullFailed`."""

    def release(self) -> None: ...


@dataclass(frozen=True)
class Request:
    """A generation request in tokens, already checked against the engine's limits."""

    id: str
    prompt: list[int]
    params: SamplingParams
    priority: int = 0
    cache_salt: str | None = None
    constraint_spec: ConstraintSpec | None = None
    label: str | None = None  # Its name in the trace.
    prediction: list[int] = field(default_factory=list)  # What the output may resemble.
    adapter: LoRAAdapter | None = None
    media: tuple[MediaItem, ...] = ()
    tenant: str = ""
    chat: Chat | None = None  # What its constraints were made from.
    # From a router, which can move it to another engine: each open choice's output so far, or
    # nothing at the start. If this engine gives up, it keeps back the tokens that are not final.
    resume_from: dict[int, Progress] | None = None
    context: int | None = None  # The router's, which all its workers must keep to.
    hands_over: bool = False  # It ends after its first token, with a lease of its prompt's blocks.
    remote_blocks: RemoteBlocks | None = None  # That lease, once it has been handed over.
    encoder_input: EncoderInput | None = None  # With one, `prompt` is the decoder's.

    @property
    def choices(self) -> list[int]:
        """Those that are still to end."""
        return list(self.resume_from or range(self.params.n))

    @property
    def encoder_tokens(self) -> list[int]:
        return self.encoder_input.tokens if self.encoder_input else []

    @property
    def pieces(self) -> list[Piece]:
        return [piece for item in self.media for piece in item.pieces]

    @property
    def salt(self) -> str | None:
        return repr((self.tenant, self.cache_salt)) if self.tenant else self.cache_salt

    def within(self, limits: Limits) -> Limits:
        if not self.context:
            return limits
        return replace(limits, context=min(self.context, limits.context))

    def root(self, model: str) -> bytes:
        root = root_key(model, self.salt, self.adapter.digest if self.adapter else None)
        return source_root(root, self.encoder_input.digest) if self.encoder_input else root

    def extra_keys(self) -> ExtraKeys:
        media = [(item.place, item.digest) for item in self.media]
        return ExtraKeys(self.adapter.name if self.adapter else None, self.cache_salt, media)


@dataclass(frozen=True)
class PoolingRequest:
    """One input of an embedder or a classifier, already checked."""

    id: str
    prompt: list[int]
    types: list[int]
    rows: range  # The positions whose states it needs.
    reduce: Callable[[Rows], Rows]  # From those states to its result.
    priority: int = 0
    tenant: str = ""


class WeightsLabel(NamedTuple):
    """What replies say of the weights that wrote them."""

    version: str = DEFAULT_VERSION  # A trainer's name for them.
    fingerprint: str | None = None


@dataclass(slots=True)
class Event:
    """A token of one choice, its end, or both. Every choice ends exactly once."""

    request_id: str
    choice: int
    sampled: SampledToken | None
    finish: Finish | None
    prompt_scores: list[SampledToken] | None  # Of each token but the first, once all are known.
    cached_tokens: int
    metrics: RequestMetrics
    pooled: Rows | None = None
    retries: Retries | None = None  # The choice's, as they stood after this token.
    error: RequestError | None = None  # A remote engine could not serve the request at all.
    lease: Lease | None = None  # On the ends of a request that is handed over.
    fingerprint: str | None = None  # Of the weights, or the workers, that it has had so far.
    weight_version: str = DEFAULT_VERSION  # Of those that gave this token.


def failure(error: BaseException) -> Finish:
    """How an exception ends a request."""
    return Finish("error", detail=f"{type(error).__name__}: {error}")


RequestT = TypeVar("RequestT", Request, PoolingRequest, contravariant=True)
Sink = Callable[[Event], None]


@dataclass(slots=True)
class Stats:
    """An engine's load and totals, for metrics and routers."""

    blocks: int
    used_blocks: int = 0
    running: int = 0
    waiting: int = 0
    # Totals since the start.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    disk_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    transfers: Counter[tuple[str, str]] = field(default_factory=Counter)  # By state and code.


class Engine(Protocol[RequestT]):
    """A running model, here or on workers. Any thread may call it, and only `close` blocks."""

    limits: Limits

    def submit(self, requests: Sequence[RequestT], sink: Sink) -> None:
        """Events reach `sink` on another thread. Ids must differ from those of open requests."""

    def abort(self, request_ids: list[str] | None = None) -> None:
        """Ends these requests if they are open; by default, all."""

    def stats(self) -> Stats: ...

    def problem(self) -> str | None:
        """Why the engine cannot serve, if it cannot."""

    def close(self) -> None: ...
