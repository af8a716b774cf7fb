"""Runs an encoder's steps with torch."""

from array import array

import torch

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import Batch, EncoderBatch, Rows
from tokenmill.backends.nodes import EmbedNode
from tokenmill.backends.torch import backend
from tokenmill.backends.torch.caches import TorchCache
from tokenmill.backends.torch.eager import is_eager
from tokenmill.backends.torch.loading import DeviceWeights
from tokenmill.backends.torch.program import Extras, TorchProgram
from tokenmill.backends.torch.step import StepWriter, pinned, upload
from tokenmill.backends.torch.weights import empty_rows
from tokenmill.weights.tensor import Tensors


class TorchEncoder:
    """The `Encoder` of the Triton kernels and their reference."""

    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        bits: int,
        context: int,
        blocks: int,
        *,
        device: str,
        eager: bool = False,
    ) -> None:
        self._device = where = torch.device(device)
        kernels, dtype = backend.kernels_for(where)
        self._stream = torch.cuda.Stream(where) if where.type == "cuda" else None
        self._eager = is_eager() or eager
        self._sizes = {
            n.by: n.table.outputs - n.offset for n in graph.nodes if isinstance(n, EmbedNode)
        }
        layout, self._dtype = graph.cache_layout(scratch=True), dtype
        ops, vocabulary = [node.op for node in graph.mixers], self._sizes.get("token", 1)
        with backend.on_stream(self._stream, self._eager):
            weights = DeviceWeights(
                graph, tensors, bits=bits, context=context, dtype=dtype, device=where
            )
            self._program = TorchProgram(graph, weights, kernels)
            self._writer = StepWriter(ops, layout.groups, vocabulary, where)
            self._cache = TorchCache(layout, layout.scratch_counts(blocks), dtype, where)

    def encode(self, step: EncoderBatch) -> Rows:
        lengths, types, features = [span.length for span in step.spans], None, None
        # A bad index would take the device down, and every request with it.
        if max(lengths) > self._sizes.get("position", max(lengths)):
            raise ValueError("a position is outside the model")
        if not all(0 <= kind < self._sizes.get("type", 1) for kind in set(step.types)):
            raise ValueError("a token type is outside the model")
        spans = [self._cache.layout.scratch_span(one.length, one.blocks) for one in step.spans]
        with backend.on_stream(self._stream, self._eager):
            if step.types:
                types = upload(array("i", step.types), self._device)
            if step.features is not None:
                rows, width = step.features.shape
                features = empty_rows(rows, width, self._dtype, self._device)
                features.copy_(torch.from_numpy(step.features))
            batch = Batch(step.tokens or [0] * sum(lengths), spans, [])
            written = self._writer.write(batch, sum(lengths), self._cache.counts, torch.empty(0))
            extras = Extras(types, features)
            states = self._program.run(written, self._cache, extras).cpu().float().numpy()
        pinned.clear()
        return states
