"""Runs an encoder's steps with torch."""

from array import array
from collections.abc import Generator

import torch

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Batch, EncoderBatch, Rows
from tokenmill.backends.nodes import EmbedNode
from tokenmill.backends.torch.backend import Runtime, TorchBackend
from tokenmill.backends.torch.caches import TorchCache
from tokenmill.backends.torch.dry_run import dry_run
from tokenmill.backends.torch.graphs import step_sizes
from tokenmill.backends.torch.program import Extras, TorchProgram
from tokenmill.backends.torch.staging import upload
from tokenmill.backends.torch.step import StepWriter
from tokenmill.backends.torch.weights import empty_rows
from tokenmill.weights.tensor import Tensors


class TorchEncoder:
    """The `Encoder` of the Triton kernels and their reference."""

    def __init__(
        self,
        runtime: Runtime,
        graph: Graph,
        tensors: Tensors,
        context: int,
        blocks: int,
        decoder: TorchBackend | None = None,
    ) -> None:
        self._runtime, device, layout = runtime, runtime.device, graph.cache_layout(scratch=True)
        tables = (node for node in graph.nodes if isinstance(node, EmbedNode))
        self._sizes = {node.by: node.table.outputs - node.offset for node in tables}
        vocabulary = self._sizes.get("token", 1)
        with runtime.on_stream():
            weights = runtime.load(graph, tensors, context)
            self._program = TorchProgram(graph, weights, runtime.kernels)
            self._writer = StepWriter.of(graph, layout.groups, vocabulary, context, device)
            self._cache = TorchCache(layout, layout.scratch_counts(blocks), runtime.dtype, device)
        self._decoder = decoder
        if decoder:
            self._cache.borrow_sources(decoder.cache)
        if runtime.warms_up:
            self._warm_up(blocks * BLOCK_SIZE, graph.features.width if graph.features else 0)

    def encode_in_pieces(self, step: EncoderBatch) -> Generator[None, None, Rows]:
        """In one piece, since a GPU takes about as long over it as over a prompt's step."""
        yield from ()
        return self.encode(step)

    def encode(self, step: EncoderBatch) -> Rows:
        lengths, types, features = [span.length for span in step.spans], None, None
        # A bad index would take the device down, and every request with it.
        if max(lengths) > self._sizes.get("position", max(lengths)):
            raise ValueError("a position is outside the model")
        if not all(0 <= kind < self._sizes.get("type", 1) for kind in set(step.types)):
            raise ValueError("a token type is outside the model")
        spans = self._cache.layout.encoder_spans(step.spans)
        if self._decoder:
            self._decoder.wait()  # Its step in flight may read these blocks' last source.
        with self._runtime.on_stream():
            if step.types:
                types = upload(array("i", step.types), self._runtime.device)
            if step.features is not None:
                rows, width = step.features.shape
                features = empty_rows(rows, width, self._runtime.dtype, self._runtime.device)
                features.copy_(torch.from_numpy(step.features))
            batch = Batch(step.tokens or [0] * sum(lengths), spans, [])
            counts, tensors = self._cache.counts, self._program.weights.tensors
            written = self._writer.write(batch, sum(lengths), counts, torch.empty(0), tensors)
            extras = Extras(types, features)
            states = self._program.run(written, self._cache, extras).cpu().float().numpy()
            if self._decoder and self._runtime.stream:  # There are no states to wait for.
                self._runtime.stream.synchronize()
        return states

    def _warm_up(self, max_rows: int, width: int) -> None:
        """Compiles what steps will need, on one token and padding. No kernel runs."""
        runtime, tensors = self._runtime, self._program.weights.tensors
        batch = Batch([0], [self._cache.layout.scratch_span(1, [0])], [])
        for rows in step_sizes(max_rows):
            with runtime.on_stream(), dry_run():
                step = self._writer.write(batch, rows, self._cache.counts, torch.empty(0), tensors)
                types = torch.zeros_like(step.positions)
                features = empty_rows(rows, width, runtime.dtype, runtime.device)
                self._program.run(step, self._cache, Extras(types, features))
