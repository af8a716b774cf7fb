"""Runs steps on the CPU."""

import weakref
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from tokenmill.backends.contract import Batch, Pages, Pick, Picked, Results
from tokenmill.backends.graph import AttentionNode, DeltaNode, Graph
from tokenmill.backends.native import _kernels
from tokenmill.backends.native._kernels import GIVEN
from tokenmill.backends.native.adapters import pack_adapter
from tokenmill.backends.native.caches import Caches, page_bytes
from tokenmill.backends.native.layout import Plan, layouts, weight_bytes
from tokenmill.backends.native.machine import instruction_set, open_machine
from tokenmill.backends.native.packing import PackedWeights, Words
from tokenmill.backends.native.program import Program, fused_norm, reads
from tokenmill.backends.native.quantising import quantise
from tokenmill.backends.native.weight_cache import cached
from tokenmill.weights.adapter import Adapter
from tokenmill.weights.quantised.tensor import QuantisedTensor
from tokenmill.weights.tensor import Tensors, all_floats

# Logits are made for this many rows at a time, which bounds their memory when scoring a prompt.
_SLICE_ROWS = 60


def build_weights(
    graph: Graph, plan: Plan, tensors: Tensors, sample: list[int], threads: int
) -> PackedWeights:
    weights, machine = PackedWeights(plan, tensors), open_machine(threads)
    if min(layout.format for layout in layouts(plan)).rotated:
        quantise(graph, weights, machine, sample)
    else:
        weights.pack(machine)
    return weights


def load_weights(
    graph: Graph,
    plan: Plan,
    tensors: Tensors,
    sample: list[int],
    threads: int,
    *,
    if_cached: bool = False,
) -> tuple[PackedWeights, str | None]:
    """Quantised weights from files go through the disk cache, and have a digest.

    With `if_cached`, weights that are not there raise `NotCached`.
    """
    formats = {layout.format for layout in layouts(plan)}
    bits, rotated = min(formats).bits, min(formats).rotated

    def build() -> Words:
        return build_weights(graph, plan, tensors, sample, threads).words

    files = [tensor.file for tensor in tensors.values() if tensor.file]
    if bits == 16 or not files:
        return PackedWeights(plan, tensors, build()), None
    # Calibration runs the model, so all of its settings count, and the instruction set.
    variant = f"int{bits}-{instruction_set()}" if rotated else "stored"
    schemes = {one.scheme for one in tensors.values() if isinstance(one, QuantisedTensor)}
    recipe = repr((layouts(plan), graph.settings, sample, *schemes))
    words, digest = cached(files, variant, recipe, weight_bytes(plan), None if if_cached else build)
    whole = xxh3_128(digest + recipe.encode())
    packed = {f"{matrix.name}.weight" for layout in layouts(plan) for matrix in layout.matrices}
    for name in graph.tensor_shapes():
        if name not in packed:
            whole.update(all_floats(tensors[name]).data)
    return PackedWeights(plan, tensors, words), whole.hexdigest()


class NativeBackend:
    """What follows the last layer that writes a cache runs only for the rows that are picked.

    Ids from `usable_ids` on are never drawn. `caches` are another backend's, to work on.
    """

    runs_ahead = False

    def __init__(
        self,
        graph: Graph,
        weights: PackedWeights,
        *,
        blocks: int,
        max_rows: int,
        usable_ids: int,
        threads: int,
        entries: int = 0,
        cache_bits: int = 16,
        caches: Caches | None = None,
    ) -> None:
        self._machine = open_machine(threads)
        self._vocabulary = graph.vocab_size, usable_ids
        self.block_bytes, self.entry_bytes = page_bytes(graph, cache_bits)
        self.caches = caches or Caches.of(graph, blocks, entries, cache_bits)

        split = 1 + max(
            i for i, n in enumerate(graph.nodes) if isinstance(n, AttentionNode | DeltaNode)
        )
        body, tail = graph.nodes[:split], graph.nodes[split:]
        self._carried = list(dict.fromkeys(x for node in tail for x in reads(node) if x in body))
        program = partial(Program, machine=self._machine, weights=weights, caches=self.caches)
        self._body = program(body, [], self._carried, rows=max_rows)
        self._head, self._routed = tail[-1], graph.routed
        self._tail = program(tail, self._carried, [*reads(tail[-1]), tail[-1]], rows=_SLICE_ROWS)
        self._logits, self._weights = self._tail.buffers[tail[-1]], weights
        self._places: dict[int, int] = {}  # Of the rows that the tail's buffers hold.
        self._packed = weakref.WeakKeyDictionary[Adapter, _kernels.Adapter]()
        self._adapted: list[tuple[int, int, _kernels.Adapter]] = []

    def forward(self, batch: Batch) -> None:
        for recent, copies in (False, batch.copies), (True, batch.recent_copies):
            for source, target in copies:
                self.caches.page(target, recent)[:] = self.caches.page(source, recent)
        self._places, rows, tokens = {}, len(batch.tokens), batch.tokens.copy()
        for row, values in batch.embeddings:
            [embedded] = self._body.embedded.values()
            padding = (0, 0), (0, embedded.shape[1] - values.shape[1])
            embedded[row : row + len(values)] = np.pad(values, padding)
            tokens[row : row + len(values)] = [GIVEN] * len(values)
        self._adapted = [(some.start, len(some), self._pack(one)) for some, one in batch.adapted]
        self._body.run(rows, tokens, batch.spans, (), self._adapted)
        if batch.has_drafts and rows <= _SLICE_ROWS:  # Then the head's weights are read once.
            self.logits(list(range(rows)))

    def sample(self, picks: list[Pick]) -> Results:
        results, routes = [], []
        for rows in self._slices(list(dict.fromkeys(pick.row for pick in picks))):
            some = [pick for pick in picks if rows[0] <= pick.row <= rows[-1]]
            places = [self._places[pick.row] for pick in some]
            results += self._machine.sample(self._logits, *self._vocabulary, places, some)
            routes += [self._routes(pick.row) if pick.routes else None for pick in some]
        return lambda: [
            Picked(*result, own) if result[0] >= 0 else None
            for result, own in zip(results, routes, strict=True)
        ]

    def hidden(self, rows: Sequence[int]) -> NDArray[np.float32]:
        [node] = reads(self._head)
        stream = self._tail.buffers[node][:, : node.width]
        parts = [stream[[self._places[row] for row in some]] for some in self._slices(list(rows))]
        x = np.concatenate([stream[:0], *parts])
        if norm := self._weights.norm(fused_norm(self._head)):
            weight, size, epsilon = norm
            x *= weight[:size] / np.sqrt(np.square(x).mean(1, keepdims=True) + epsilon)
        return x

    def logits(self, rows: list[int]) -> NDArray[np.float32]:
        for node in self._carried:
            self._tail.inputs[node][: len(rows)] = self._body.buffers[node][rows]
        runs = (
            (bisect_left(rows, first), bisect_left(rows, first + count), adapter)
            for first, count, adapter in self._adapted
        )
        self._tail.run(len(rows), [], [], (), [(a, b - a, one) for a, b, one in runs if b > a])
        self._places = {row: place for place, row in enumerate(rows)}
        return self._logits[: len(rows), : self._vocabulary[0]]

    def read_blocks(self, blocks: list[int], recent: bool = False) -> Pages:
        pages = np.stack([self.caches.page(block, recent) for block in blocks])
        return pages.reshape(len(blocks), pages[0].size).view(np.uint8)

    def write_blocks(self, blocks: list[int], pages: Pages, recent: bool = False) -> None:
        for block, data in zip(blocks, pages, strict=True):
            page = self.caches.page(block, recent)
            page[:] = data.view(np.uint32).reshape(page.shape)

    def _routes(self, row: int) -> list[list[int]]:
        body, tail, place = self._body.routes, self._tail.routes, self._places[row]
        return [(body[n][row] if n in body else tail[n][place]).tolist() for n in self._routed]

    def _pack(self, adapter: Adapter) -> _kernels.Adapter:
        if adapter not in self._packed:
            self._packed[adapter] = pack_adapter(adapter, self._weights.plan, self._machine)
        return self._packed[adapter]

    def _slices(self, rows: list[int]) -> Iterator[list[int]]:
        """Some of the rows at a time, each time with their logits made."""
        for first in range(0, len(rows), _SLICE_ROWS):
            some = rows[first : first + _SLICE_ROWS]
            if not self._places.keys() >= set(some):
                self.logits(some)
            yield some
