"""The backend and the scheduler of an embedder or a classifier: for whole inputs, or for chunks."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Batch, EncoderBatch, Rows
from tokenmill.engine.pooling import Encode, WholeInputScheduler
from tokenmill.engine.scheduler import Scheduler
from tokenmill.host import ceil_div
from tokenmill.kv_cache.sizes import CacheSizes
from tokenmill.models.decoder import Decoder
from tokenmill.options import Options
from tokenmill.startup.devices import backend_factory
from tokenmill.startup.placement import EncoderPlacement, activation_bytes, without_int4
from tokenmill.weights.coding import Coding
from tokenmill.weights.tensor import Tensors


def _step_rows(options: Options) -> int:
    return options.max_num_batched_tokens or (512 if options.device == "cpu" else 8192)


class WholeInputs:
    """Places a model that attends both ways. An input is one step, and leaves no KV."""

    def __init__(
        self, options: Options, graph: Graph, codings: Mapping[str, Coding], context: int
    ) -> None:
        self._rows, self._running = _step_rows(options), options.max_num_seqs
        self._place = EncoderPlacement(options, graph, max(self._rows, context), context, codings)
        self.factory, self.bytes = self._place.factory, self._place.bytes

    def open(self, tensors: Tensors) -> tuple[Encode, Scheduler]:
        encoder = self._place.open(tensors)
        scheduler = WholeInputScheduler(self._place.blocks, self._rows, self._running)
        return lambda step, rows: encoder.encode(step)[rows], scheduler


class ChunkedInputs:
    """Places a causal model. It runs as a generator does, with a KV cache, but samples nothing."""

    def __init__(
        self, options: Options, model: Decoder, codings: Mapping[str, Coding], context: int
    ) -> None:
        rows, self._context, self._running = _step_rows(options), context, options.max_num_seqs
        options = replace(without_int4(options), max_num_batched_tokens=rows)
        if options.kv_cache_dtype == "auto":
            options = replace(options, kv_cache_dtype="bfloat16")
        # A generator's graph must end in a head. A tied one takes no memory, and it never runs.
        graph = Graph(replace(model, head=model.embedding))
        self._vocabulary, states = graph.vocab_size, graph.nodes[-1].inputs[0]
        self.factory = factory = backend_factory(options, graph.tapped([states]), codings)
        self._cache = CacheSizes.of(graph, factory.block_bytes, factory.max_rows)
        # By default the longest input leaves as much again for the others.
        tokens = max(context, options.kv_cache_tokens or 2 * max(context, rows))
        self._blocks = ceil_div(tokens, BLOCK_SIZE)
        working = activation_bytes(graph.only(graph.nodes[:-1]), rows)
        self.bytes = factory.weight_bytes + self._cache.bytes(self._blocks) + working

    def open(self, tensors: Tensors) -> tuple[Encode, Scheduler]:
        backend = self.factory.open(tensors, self._context, self._vocabulary, [])
        backend.allocate(self._cache.counts(self._blocks))

        def encode(step: EncoderBatch, rows: list[int]) -> Rows:
            backend.forward(Batch(step.tokens, step.spans, []))
            backend.sample([])()  # That ends the step.
            return backend.hidden(rows) if rows else np.empty(0, np.float32)

        cache = self._cache.manager(self._blocks)
        return encode, Scheduler(cache, self.factory.max_rows, self._running)
