"""Runs steps on the CPU."""

import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import (
    ABSENT_LOGIT,
    Backend,
    Batch,
    Pages,
    Results,
    Rows,
    SampledToken,
    SampleRequest,
    Span,
)
from tokenmill.backends.native import _kernels
from tokenmill.backends.native._kernels import GIVEN
from tokenmill.backends.native.adapters import pack_adapter
from tokenmill.backends.native.caches import NativeCache, block_bytes
from tokenmill.backends.native.machine import padded
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.native.program import NativeProgram, reads
from tokenmill.backends.nodes import EmbedNode, MixerNode, ReaderNode
from tokenmill.backends.passes import Adapted, among, passes, spans_of, sub_batch
from tokenmill.weights.adapter import LoRAAdapter
from tokenmill.weights.draft_heads import TokenIds

# Logits are made for this many rows at a time, which bounds their memory when scoring a prompt.
_SLICE_ROWS = 60


class _Lowered(NamedTuple):
    """An adapter's LoRA pairs, and the programs that run its rows: the base's, or its own."""

    pairs: _kernels.Adapter
    body: NativeProgram
    tail: NativeProgram


class NativeBackend:
    """The `Backend` of the C++ kernels. It runs a model as two programs.

    The body ends with the last layer that writes a cache. The tail runs only for sampled rows.
    """

    runs_ahead = False
    fault: str | None = None

    def __init__(
        self,
        graph: Graph,
        weights: PackedWeights,
        digest: str | None,
        machine: _kernels.Machine,
        max_rows: int,
        usable_ids: int,
        cache_bits: int,
    ) -> None:
        self._graph, self._weights, self.digest, self._machine = graph, weights, digest, machine
        self._max_rows, self._cache_bits = max_rows, cache_bits
        self._vocabulary = graph.vocab_size, usable_ids
        self._head, self._routed = graph.nodes[-1], graph.routed
        self.block_bytes = block_bytes(graph.cache_layout(), cache_bits)
        self._places: dict[int, int] = {}  # Of the rows that the tail's buffers hold.
        self._lowered = weakref.WeakKeyDictionary[LoRAAdapter, _Lowered]()
        self._adapted: Adapted = []
        self._spans: list[Span] = []
        self._ids: TokenIds | None = None  # Of a draft head's logits.

    def draft_for(self, target: Backend, ids: TokenIds | None) -> None:
        """Makes it a draft head, before it has a cache."""
        assert isinstance(target, NativeBackend)
        self._weights.borrow(self._graph.borrowed, target._weights)
        self._ids, self._vocabulary = ids, target._vocabulary

    def trial_step(self) -> int:
        return 0

    def allocate(self, counts: list[int]) -> None:
        self._lower_onto(NativeCache(self._graph.cache_layout(), counts, self._cache_bits))

    def share_cache(self, other: Backend) -> None:
        assert isinstance(other, NativeBackend)
        self._lower_onto(other.cache)

    def _lower_onto(self, cache: NativeCache) -> None:
        self.cache = cache
        tail, taps = self._graph.tail, self._graph.taps
        features = [node] if (node := self._graph.features) else []
        apart = {*tail, *features}
        body = [node for node in self._graph.nodes if node not in apart]
        wanted = [*(x for node in tail for x in reads(node)), *taps]
        self._carried = list(dict.fromkeys(x for x in wanted if x in body))
        self._tail_attends = any(isinstance(node, MixerNode | ReaderNode) for node in tail)
        program = partial(NativeProgram, machine=self._machine, cache=cache)
        self._new_body = partial(program, body, features, self._carried, rows=self._max_rows)
        outputs = [*taps, self._head]
        self._new_tail = partial(program, tail, self._carried, outputs, rows=_SLICE_ROWS)
        self._body = self._new_body(weights=self._weights)
        self._tail = self._new_tail(weights=self._weights)
        if tail:  # A pipeline's earlier stages have none.
            self._logits = self._tail.buffers[self._head]
        if self._ids is not None:
            shape = _SLICE_ROWS, padded(self._vocabulary[0])
            self._logits = np.full(shape, ABSENT_LOGIT, np.float32)
        if taps:
            end = max((tail.index(tap) + 1 for tap in taps if tap in tail), default=0)
            nodes = tail[:end], self._carried, taps
            self._to_taps = program(*nodes, weights=self._weights, rows=_SLICE_ROWS)

    def touch_blocks(self, first: int) -> Iterator[None]:
        return self.cache.touch(first)

    def forward(self, batch: Batch) -> None:
        for group, source, target in batch.copies:
            views = self.cache.views(group, source), self.cache.views(group, target)
            for original, copy in zip(*views, strict=True):
                copy[:] = original
        rows = len(batch.tokens)
        self._places, self._adapted = {}, batch.adapted
        if self._tail_attends:  # Before sampling, tables lose blocks, but nothing writes to those.
            self._spans = [
                span._replace(blocks=span.blocks.copy(), sliding=list(map(dict, span.sliding)))
                for span in batch.spans
            ]
        if batch.features is not None:
            [(node, buffer)] = self._body.inputs.items()
            buffer[:rows, : node.width], buffer[:rows, node.width :] = batch.features, 0
        # A pass writes its program's first rows, so the last goes first, and moves out of the way.
        for some, adapter in reversed(passes(batch.adapted, rows, lambda one: one.replaced)):
            body = self._lower(adapter).body if adapter else self._body
            own = sub_batch(batch, some)
            body.prepare(own.tokens, own.spans)
            body.run(len(some), self._embed(body, own), own.spans, (), self._pairs(own.adapted))
            self._body.take(body, some)
        # Then the head's weights are read once.
        if batch.has_drafts and rows <= _SLICE_ROWS and self._graph.rank.is_last:
            self.logits(list(range(rows)))

    def sample(self, requests: list[SampleRequest]) -> Results:
        results, routes = [], []
        for rows in self._slices(list(dict.fromkeys(request.row for request in requests))):
            some = [request for request in requests if rows[0] <= request.row <= rows[-1]]
            places = [self._places[request.row] for request in some]
            results += self._machine.sample(self._logits, *self._vocabulary, places, some)
            routes += [self._routes(request.row) if request.routes else None for request in some]
        return lambda: [
            SampledToken(*result, own) if result[0] >= 0 else None
            for result, own in zip(results, routes, strict=True)
        ]

    def hidden(self, rows: Sequence[int]) -> Rows:
        """For rows with no logits, the tail runs as far as the taps, and without adapters."""

        def taps(program: NativeProgram, places: Sequence[int]) -> Rows:
            return np.hstack(
                [program.buffers[tap][places, : tap.width] for tap in self._graph.taps]
            )

        if self._places.keys() >= set(rows):
            return taps(self._tail, [self._places[row] for row in rows])
        parts = []
        for first in range(0, len(rows), _SLICE_ROWS):
            some = list(rows[first : first + _SLICE_ROWS])
            self._run_tail(self._to_taps, some, [])
            parts.append(taps(self._to_taps, range(len(some))))
        return np.concatenate(parts)

    def logits(self, rows: list[int]) -> Rows:
        adapted = among(self._adapted, rows)
        for some, adapter in reversed(passes(adapted, len(rows), lambda a: a.head or a.replaced)):
            tail = self._lower(adapter).tail if adapter else self._tail
            self._run_tail(tail, rows[some.start : some.stop], among(adapted, some))
            self._tail.take(tail, some)
        if self._ids is not None:
            own = self._tail.buffers[self._head]
            self._logits[: len(rows), self._ids] = own[: len(rows), : len(self._ids)]
        self._places = {row: place for place, row in enumerate(rows)}
        return self._logits[: len(rows), : self._vocabulary[0]]

    def wait(self) -> None:
        pass

    def read_blocks(self, group: int, blocks: list[int]) -> Pages:
        pages = np.empty((len(blocks), self.block_bytes[group]), np.uint8)
        for view, place in self.cache.views_in(group, blocks, pages):
            place[:] = view
        return pages

    def write_blocks(self, group: int, blocks: list[int], pages: Pages) -> None:
        for view, place in self.cache.views_in(group, blocks, pages):
            view[:] = place

    def _run_tail(self, tail: NativeProgram, rows: list[int], adapted: Adapted) -> None:
        for node in self._carried:
            tail.inputs[node][: len(rows)] = self._body.buffers[node][rows]
        spans = spans_of(self._spans, rows) if self._tail_attends else []
        tail.run(len(rows), [], spans, (), self._pairs(adapted))

    def _routes(self, row: int) -> list[list[int]]:
        body, tail, place = self._body.routes, self._tail.routes, self._places[row]
        return [(body[n][row] if n in body else tail[n][place]).tolist() for n in self._routed]

    def _embed(self, body: NativeProgram, batch: Batch) -> list[int]:
        """Writes the rows of images and of adapters' own embeddings. Gives the tokens to run."""
        node, tokens = self._graph.nodes[0], batch.tokens.copy()
        if not isinstance(node, EmbedNode):  # It is a pipeline's later stage.
            return []
        own = [
            (some.start, table.rows(tokens[some.start : some.stop]) * np.float32(node.scale))
            for some, adapter in batch.adapted
            if (table := adapter.embedding)
        ]
        if node.shares:
            tokens = node.shares.places[tokens].tolist()
        for row, values in own + batch.embeddings:
            values, more = np.split(values, [node.width], 1)
            if body.media is not None:
                body.media[row : row + len(more), : more.shape[1]] = more
            padding = (0, 0), (0, body.embedded[node].shape[1] - values.shape[1])
            body.embedded[node][row : row + len(values)] = np.pad(values, padding)
            tokens[row : row + len(values)] = [GIVEN] * len(values)
        return tokens

    def _pairs(self, adapted: Adapted) -> list[tuple[int, int, _kernels.Adapter]]:
        return [(some.start, len(some), self._lower(adapter).pairs) for some, adapter in adapted]

    def _lower(self, adapter: LoRAAdapter) -> _Lowered:
        if adapter in self._lowered:
            return self._lowered[adapter]
        graph, weights, body, tail = self._graph, self._weights, self._body, self._tail
        if adapter.replaced:
            matrices = {name for name, one in adapter.replaced.items() if len(one.shape) == 2}
            repacked = graph.only(graph.readers(matrices))
            weights = weights.replacing(repacked, adapter.replaced, self._machine)
            body = self._new_body(weights=weights)
        if adapter.head:  # Only after the body is built, whose embedding may be tied to it.
            head = {(graph.whole or graph).adaptable.head: adapter.head}
            weights = weights.replacing(graph.only([graph.head]), head, self._machine)
        if weights is not self._weights:
            tail = self._new_tail(weights=weights)
        pairs = pack_adapter(adapter, weights.plan, self._machine)
        return self._lowered.setdefault(adapter, _Lowered(pairs, body, tail))

    def _slices(self, rows: list[int]) -> Iterator[list[int]]:
        """Some of the rows at a time, each time with their logits made."""
        for first in range(0, len(rows), _SLICE_ROWS):
            some = rows[first : first + _SLICE_ROWS]
            if not self._places.keys() >= set(some):
                self.logits(some)
            yield some
