"""Runs steps on the CPU."""

import itertools
import math
from functools import partial

import numpy as np

from tokenmill.backends.contract import BLOCK_SIZE, Batch, Pick, Picked, Results
from tokenmill.backends.graph import AttentionNode, Graph
from tokenmill.backends.native._kernels import MAX_GROUP, MAX_HEAD_DIM, SLAB
from tokenmill.backends.native.machine import open_machine, padded, zeros
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.native.program import Program, reads
from tokenmill.errors import SetupError
from tokenmill.weights.dummy import Tensors

# Logits are made for this many rows at a time, which bounds their memory when scoring a prompt.
_SLICE_ROWS = 60


def _cache_shape(graph: Graph, blocks: int) -> tuple[int, ...]:
    """Slabs keep a head's pages together, and still let the cache fill from one end."""
    layers = graph.attentions
    first = layers[0]
    if first.head_dim > MAX_HEAD_DIM or first.heads > MAX_GROUP * first.kv_heads:
        raise SetupError(
            f"head_dim is at most {MAX_HEAD_DIM} and a KV head serves at most {MAX_GROUP} heads; "
            "use another model"
        )
    page = padded(first.head_dim) * BLOCK_SIZE // 2
    return -(-blocks // SLAB), len(layers), first.kv_heads, 2, SLAB, page


def block_bytes(graph: Graph) -> int:
    return 4 * math.prod(_cache_shape(graph, SLAB)) // SLAB


class NativeBackend:
    """What follows the last attention writes no KV, so it runs only for the rows that are picked.

    Ids from `usable_ids` on are never drawn.
    """

    runs_ahead = False

    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        *,
        blocks: int,
        max_rows: int,
        usable_ids: int,
        threads: int,
    ) -> None:
        self._machine = open_machine(threads)
        self._vocabulary = graph.vocab_size, usable_ids
        self._cache = zeros(_cache_shape(graph, blocks), np.uint32)
        weights = PackedWeights(graph, tensors, self._machine)

        split = 1 + max(i for i, node in enumerate(graph.nodes) if isinstance(node, AttentionNode))
        body, tail = graph.nodes[:split], graph.nodes[split:]
        self._carried = list(dict.fromkeys(x for node in tail for x in reads(node) if x in body))
        program = partial(Program, machine=self._machine, weights=weights, cache=self._cache)
        self._body = program(body, [], self._carried, rows=max_rows)
        self._tail = program(tail, self._carried, tail[-1:], rows=_SLICE_ROWS)
        self.logits = self._tail.buffers[tail[-1]]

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
            chosen = rows[number * _SLICE_ROWS : (number + 1) * _SLICE_ROWS]
            for node in self._carried:
                self._tail.inputs[node][: len(chosen)] = self._body.buffers[node][chosen]
            self._tail.run(len(chosen), [], [])
            some = list(group)
            places = [place[pick.row] % _SLICE_ROWS for pick in some]
            results += self._machine.sample(self.logits, *self._vocabulary, places, some)
        return lambda: [Picked(*result) if result[0] >= 0 else None for result in results]
