"""Runs steps on the CPU."""

import itertools
import math
from functools import partial

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from tokenmill.backends.contract import Batch, Pick, Picked, Results
from tokenmill.backends.graph import AttentionNode, Graph
from tokenmill.backends.native._kernels import SLAB
from tokenmill.backends.native.layout import Plan, layouts, weight_bytes
from tokenmill.backends.native.machine import instruction_set, open_machine, zeros
from tokenmill.backends.native.packing import PackedWeights, Words
from tokenmill.backends.native.program import Program, cache_shape, reads
from tokenmill.backends.native.quantising import quantise
from tokenmill.backends.native.weight_cache import cached
from tokenmill.weights.tensor import Tensors

# Logits are made for this many rows at a time, which bounds their memory when scoring a prompt.
_SLICE_ROWS = 60


def block_bytes(graph: Graph, bits: int) -> int:
    return 4 * math.prod(cache_shape(graph, SLAB, bits)) // SLAB


def load_weights(
    graph: Graph, plan: Plan, tensors: Tensors, sample: list[int], threads: int
) -> tuple[PackedWeights, str | None]:
    """Quantised weights from files go through the disk cache, and have a digest."""
    formats = {layout.format for layout in layouts(plan)}
    bits, rotated = min(formats).bits, min(formats).rotated

    def build() -> Words:
        weights, machine = PackedWeights(plan, tensors), open_machine(threads)
        if rotated:
            quantise(graph, weights, machine, sample)
        else:
            weights.pack(machine)
        return weights.words

    files = [tensor.file for tensor in tensors.values() if tensor.file]
    if bits == 16 or not files:
        return PackedWeights(plan, tensors, build()), None
    # Calibration runs the model, so all of its settings count, and the instruction set.
    variant = f"int{bits}-{instruction_set()}" if rotated else "stored"
    recipe = repr((layouts(plan), graph.attentions, graph.norms, sample))
    words, digest = cached(files, variant, recipe, weight_bytes(plan), build)
    whole = xxh3_128(digest + recipe.encode())
    for name, shape in graph.tensor_shapes().items():
        if len(shape) == 1:  # Norms and biases are not packed.
            whole.update(tensors[name].floats().data)
    return PackedWeights(plan, tensors, words), whole.hexdigest()


class NativeBackend:
    """What follows the last attention writes no KV, so it runs only for the rows that are picked.

    Ids from `usable_ids` on are never drawn.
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
    ) -> None:
        self._machine = open_machine(threads)
        self._vocabulary = graph.vocab_size, usable_ids
        self._cache = zeros(cache_shape(graph, blocks, cache_bits), np.uint32)

        split = 1 + max(i for i, node in enumerate(graph.nodes) if isinstance(node, AttentionNode))
        body, tail = graph.nodes[:split], graph.nodes[split:]
        self._carried = list(dict.fromkeys(x for node in tail for x in reads(node) if x in body))
        program = partial(Program, machine=self._machine, weights=weights, cache=self._cache)
        self._body = program(body, [], self._carried, rows=max_rows, cache_bits=cache_bits)
        self._tail = program(tail, self._carried, tail[-1:], rows=_SLICE_ROWS)
        self._logits = self._tail.buffers[tail[-1]]

    def forward(self, batch: Batch) -> None:
        for source, target in batch.copies:
            pages = self._cache[source // SLAB, ..., source % SLAB, :]
            self._cache[target // SLAB, ..., target % SLAB, :] = pages
        self._body.run(len(batch.tokens), batch.tokens, batch.spans)

    def sample(self, picks: list[Pick]) -> Results:
        rows = list(dict.fromkeys(pick.row for pick in picks))
        place = {row: index for index, row in enumerate(rows)}
        results = []
        for number, group in itertools.groupby(picks, lambda pick: place[pick.row] // _SLICE_ROWS):
            self.logits(rows[number * _SLICE_ROWS : (number + 1) * _SLICE_ROWS])
            some = list(group)
            places = [place[pick.row] % _SLICE_ROWS for pick in some]
            results += self._machine.sample(self._logits, *self._vocabulary, places, some)
        return lambda: [Picked(*result) if result[0] >= 0 else None for result in results]

    def logits(self, rows: list[int]) -> NDArray[np.float32]:
        for node in self._carried:
            self._tail.inputs[node][: len(rows)] = self._body.buffers[node][rows]
        self._tail.run(len(rows), [], [])
        return self._logits[: len(rows), : self._vocabulary[0]]
