"""Runs steps on the CPU."""

import math
import weakref
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from tokenmill.backends.contract import Batch, Pages, Pick, Picked, Results
from tokenmill.backends.graph import AttentionNode, Graph, NormNode
from tokenmill.backends.native import _kernels
from tokenmill.backends.native._kernels import GIVEN, SLAB
from tokenmill.backends.native.adapters import pack_adapter
from tokenmill.backends.native.layout import Plan, layouts, weight_bytes
from tokenmill.backends.native.machine import instruction_set, open_machine, zeros
from tokenmill.backends.native.packing import PackedWeights, Words
from tokenmill.backends.native.program import Program, cache_shape, reads
from tokenmill.backends.native.quantising import quantise
from tokenmill.backends.native.weight_cache import cached
from tokenmill.weights.adapter import Adapter
from tokenmill.weights.tensor import Tensors

# Logits are made for this many rows at a time, which bounds their memory when scoring a prompt.
_SLICE_ROWS = 60


def block_bytes(graph: Graph, bits: int) -> int:
    return 4 * math.prod(cache_shape(graph, SLAB, bits)) // SLAB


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
    recipe = repr((layouts(plan), graph.attentions, graph.norms, sample))
    words, digest = cached(files, variant, recipe, weight_bytes(plan), None if if_cached else build)
    whole = xxh3_128(digest + recipe.encode())
    for name, shape in graph.tensor_shapes().items():
        if len(shape) == 1:  # Norms and biases are not packed.
            whole.update(tensors[name].floats().data)
    return PackedWeights(plan, tensors, words), whole.hexdigest()


class NativeBackend:
    """What follows the last attention writes no KV, so it runs only for the rows that are picked.

    Ids from `usable_ids` on are never drawn. `cache` is another backend's, to work on.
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
        cache_bits: int = 16,
        cache: Words | None = None,
    ) -> None:
        self._machine = open_machine(threads)
        self._vocabulary = graph.vocab_size, usable_ids
        self.block_bytes = block_bytes(graph, cache_bits)
        self.cache = (
            zeros(cache_shape(graph, blocks, cache_bits), np.uint32) if cache is None else cache
        )

        split = 1 + max(i for i, node in enumerate(graph.nodes) if isinstance(node, AttentionNode))
        body, tail = graph.nodes[:split], graph.nodes[split:]
        self._carried = list(dict.fromkeys(x for node in tail for x in reads(node) if x in body))
        program = partial(Program, machine=self._machine, weights=weights, cache=self.cache)
        self._body = program(body, [], self._carried, rows=max_rows, cache_bits=cache_bits)
        [self._norm] = tail[-1].inputs
        self._tail = program(tail, self._carried, [*reads(tail[-1]), tail[-1]], rows=_SLICE_ROWS)
        self._logits, self._weights = self._tail.buffers[tail[-1]], weights
        self._places: dict[int, int] = {}  # Of the rows that the tail's buffers hold.
        self._packed = weakref.WeakKeyDictionary[Adapter, _kernels.Adapter]()
        self._adapted: list[tuple[int, int, _kernels.Adapter]] = []

    def forward(self, batch: Batch) -> None:
        for source, target in batch.copies:
            self._block(target)[:] = self._block(source)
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
        results = []
        for rows in self._slices(list(dict.fromkeys(pick.row for pick in picks))):
            some = [pick for pick in picks if rows[0] <= pick.row <= rows[-1]]
            places = [self._places[pick.row] for pick in some]
            results += self._machine.sample(self._logits, *self._vocabulary, places, some)
        return lambda: [Picked(*result) if result[0] >= 0 else None for result in results]

    def hidden(self, rows: Sequence[int]) -> NDArray[np.float32]:
        node = self._norm
        assert isinstance(node, NormNode)
        stream = self._tail.buffers[node.inputs[0]][:, : node.width]
        parts = [stream[[self._places[row] for row in some]] for some in self._slices(list(rows))]
        x = np.concatenate([stream[:0], *parts])
        x /= np.sqrt(np.square(x).mean(1, keepdims=True) + node.norm.epsilon)
        return x * self._weights.tensors[f"{node.norm.name}.weight"].floats()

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

    def read_blocks(self, blocks: list[int]) -> Pages:
        return np.stack(list(map(self._block, blocks))).reshape(len(blocks), -1).view(np.uint8)

    def write_blocks(self, blocks: list[int], pages: Pages) -> None:
        for block, words in zip(map(self._block, blocks), pages.view(np.uint32), strict=True):
            block[:] = words.reshape(block.shape)

    def _block(self, block: int) -> Words:
        return self.cache[block // SLAB, ..., block % SLAB, :]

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
