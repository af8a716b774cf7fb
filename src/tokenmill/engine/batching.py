"""From the scheduler's output to the batch that a backend runs, with its adapters and media."""

import bisect
import collections
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from tokenmill.backends.interface import Batch, Rows
from tokenmill.engine.interface import Piece, Request
from tokenmill.engine.lru import LRUCache
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.scheduler import SchedulerOutput
from tokenmill.engine.sequence import Sequence
from tokenmill.text.content_parts import MediaKind
from tokenmill.weights.adapter import LoRAAdapter


class EncoderCache:
    """The embeddings of recent pieces of media.

    A piece is encoded once a step would reach it, so one whose blocks are cached never is.
    `capacity` must hold two of the largest.
    """

    def __init__(
        self,
        encode: Callable[[MediaKind, NDArray[Any]], Generator[None, None, Rows]],
        capacity: int,
    ) -> None:
        self._encode, self._cache = encode, LRUCache[Rows](capacity)

    def encoded(self, request: Request, span: range) -> int:
        """How many of these positions come before the first piece that it lacks."""
        for _, piece in _pieces(request, span):
            if self._cache.get((request.salt, piece.digest)) is None:
                return max(piece.places[0] - span.start, 0)
        return len(span)

    def fill(self, request: Request, span: range) -> Iterator[None]:
        """Encodes the pieces among these positions, with pauses, until one could evict another."""
        room = self._cache.capacity // 2
        for kind, piece in _pieces(request, span):
            if (rows := self._cache.get(key := (request.salt, piece.digest))) is None:
                yield
                rows = yield from self._encode(kind, piece.inputs)
                self._cache.put(key, rows, rows.nbytes)
            if (room := room - rows.nbytes) < 0:
                break

    def within(self, request: Request, span: range) -> Iterator[tuple[int, Rows]]:
        """The embeddings among these positions, in runs, each with its place among them."""
        for _, piece in _pieces(request, span):
            rows = self._cache.get((request.salt, piece.digest))
            assert rows is not None, "a step stops before a piece that is not encoded"
            for run in _runs(piece.places, span):
                yield piece.places[run.start] - span.start, rows[run]


def _pieces(request: Request, span: range) -> Iterator[tuple[MediaKind, Piece]]:
    """Those that reach into the span."""
    for item in request.media:
        if item.place.stop <= span.start:
            continue
        for piece in item.pieces:
            if piece.places[0] < span.stop and span.start <= piece.places[-1]:
                yield item.file.kind, piece


def _runs(places: list[int], span: range) -> list[slice]:
    """The slices of the rising `places` that lie within `span` and have no gap."""
    first, end = bisect.bisect_left(places, span.start), bisect.bisect_left(places, span.stop)
    starts = [at for at in range(first, end) if at == first or places[at] != places[at - 1] + 1]
    return list(itertools.starmap(slice, itertools.pairwise([*starts, end])))


def assemble(
    scheduled: SchedulerOutput,
    drafts: dict[Sequence, list[int]],
    states: Mapping[Sequence, RequestState],
    media: EncoderCache | None,
) -> tuple[Batch, dict[Sequence, range]]:
    """Also gives each sequence's rows, less its draft tokens. An adapter's rows stay together."""
    batch, rows = Batch([], [], scheduled.copies, bool(drafts)), dict[Sequence, range]()
    tokens, by_adapter = batch.tokens, collections.defaultdict(list)
    for sequence in scheduled.counts:
        by_adapter[states[sequence].request.adapter].append(sequence)
    # Adapters that run apart come last, so that they do not cut the others' pass in two.
    for adapter in sorted(by_adapter, key=_runs_apart):
        first_row = row = len(tokens)
        for sequence in by_adapter[adapter]:
            start, count = sequence.computed, scheduled.counts[sequence]
            rows[sequence] = range(row, row + count)
            tokens += sequence.tokens[start : start + count]
            if media:
                seen = media.within(states[sequence].request, range(start, start + count))
                batch.embeddings += ((row + at, values) for at, values in seen)
            if sequence in drafts:
                tokens += drafts[sequence]
                count += len(drafts[sequence])
            batch.spans.append(sequence.span(start, count))
            row += count
        if adapter:
            batch.adapted.append((range(first_row, row), adapter))
    return batch, rows


def _runs_apart(adapter: LoRAAdapter | None) -> tuple[bool, bool]:
    """In the model's layers, and in its head."""
    return (bool(adapter.replaced), bool(adapter.head)) if adapter else (False, False)
