"""From the scheduler's output to the batch that a backend runs, with its adapters and images."""

import collections
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.interface import Batch, Rows
from tokenmill.engine.interface import Request
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.scheduler import SchedulerOutput
from tokenmill.engine.sequence import Sequence
from tokenmill.weights.adapter import LoRAAdapter

TILE_CACHE_BYTES = 64 << 20


class EncoderCache:
    """The embeddings of recent images' tiles.

    The first step that reaches a tile encodes it, so other requests go on between tiles.
    """

    def __init__(self, encode: Callable[[NDArray[np.uint8]], Rows], tokens: int) -> None:
        self._encode, self._tokens = encode, tokens
        self._cache = collections.OrderedDict[tuple[str | None, str, int], Rows]()

    def within(self, request: Request, span: range) -> Iterator[tuple[int, Rows]]:
        """The embeddings among these positions, in runs, each with its place among them."""
        for image in request.images:
            for start, pixels in image.tiles.items():
                first, end = max(start, span.start), min(start + self._tokens, span.stop)
                if first < end:
                    key = request.salt, image.digest, start - image.place.start
                    yield first - span.start, self._rows(key, pixels)[first - start : end - start]

    def _rows(self, key: tuple[str | None, str, int], pixels: NDArray[np.uint8]) -> Rows:
        if key not in self._cache:
            self._cache[key] = self._encode(pixels)
        self._cache.move_to_end(key)
        rows = self._cache[key]
        if len(self._cache) * rows.nbytes > TILE_CACHE_BYTES:
            self._cache.popitem(last=False)
        return rows


def assemble(
    scheduled: SchedulerOutput,
    drafts: dict[Sequence, list[int]],
    states: Mapping[Sequence, RequestState],
    tiles: EncoderCache | None,
) -> tuple[Batch, dict[Sequence, range]]:
    """Also gives each sequence's rows, less its draft tokens. An adapter's rows stay together."""
    batch, rows = Batch([], [], scheduled.copies, bool(drafts)), dict[Sequence, range]()
    by_adapter = collections.defaultdict(list)
    for sequence in scheduled.counts:
        by_adapter[states[sequence].request.adapter].append(sequence)
    # Adapters that run apart come last, so that they do not cut the others' pass in two.
    for adapter in sorted(by_adapter, key=_runs_apart):
        first_row = len(batch.tokens)
        for sequence in by_adapter[adapter]:
            row, start, count = len(batch.tokens), sequence.computed, scheduled.counts[sequence]
            rows[sequence] = range(row, row + count)
            batch.tokens += sequence.tokens[start : start + count]
            batch.tokens += drafts.get(sequence, ())
            batch.spans.append(sequence.span(start, len(batch.tokens) - row))
            if tiles:
                seen = tiles.within(states[sequence].request, range(start, start + count))
                batch.embeddings += ((row + at, values) for at, values in seen)
        if adapter:
            batch.adapted.append((range(first_row, len(batch.tokens)), adapter))
    return batch, rows


def _runs_apart(adapter: LoRAAdapter | None) -> tuple[bool, bool]:
    """In the model's layers, and in its head."""
    return (bool(adapter.replaced), bool(adapter.head)) if adapter else (False, False)
