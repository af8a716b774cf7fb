"""Runs an encoder's steps with torch."""

from array import array

import torch

from tokenmill.backends.graph import EmbedNode, Graph
from tokenmill.backends.interface import Batch, EncoderBatch, Rows
from tokenmill.backends.torch import backend
from tokenmill.backends.torch.caches import TorchCache
from tokenmill.backends.torch.eager import is_eager
from tokenmill.backends.torch.loading import DeviceWeights
from tokenmill.backends.torch.program import Extras, Program
from tokenmill.backends.torch.step import StepWriter, pinned, upload
from tokenmill.backends.torch.weights import empty_rows
from tokenmill.weights.tensor import Tensors


class TorchEncoder:
    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        *,
        device: str,
        bits: int,
        blocks: int,
        context: int,
        eager: bool = False,
    ) -> None:
        self._device = where = torch.device(device)
        kernels, dtype = backend.kernels_for(where)
        self._stream = torch.cuda.Stream(where) if where.type == "cuda" else None
        self._eager = is_eager() or eager
        self._sizes = {
            n.by: n.table.outputs - n.offset for n in graph.nodes if isinstance(n, EmbedNode)
        }
        self._windowed, vocabulary = bool(graph.windowed), self._sizes.get("token", 1)
        with backend.on_stream(self._stream, self._eager):
            weights = DeviceWeights(
                graph, tensors, bits=bits, context=context, dtype=dtype, device=where
            )
            self._program = Program(graph.nodes, weights, kernels)
            self._writer = StepWriter(graph.attentions, bool(graph.deltas), vocabulary, where)
            self._caches = TorchCache.scratch(graph, blocks, dtype, where)

    def encode(self, step: EncoderBatch) -> Rows:
        lengths, types, features = [span.length for span in step.spans], None, None
        # A bad index would take the device down, and every request with it.
        if max(lengths) > self._sizes.get("position", max(lengths)):
            raise ValueError("a position is outside the model")
        if not all(0 <= kind < self._sizes.get("type", 1) for kind in set(step.types)):
            raise ValueError("a token type is outside the model")
        spans = step.spans
        if self._windowed:
            spans = [span._replace(recent=dict(enumerate(span.blocks))) for span in spans]
        with backend.on_stream(self._stream, self._eager):
            if step.types:
                types = upload(array("i", step.types), self._device)
            if step.features is not None:
                rows, width = step.features.shape
                features = empty_rows(rows, width, self._caches.blocks.dtype, self._device)
                features.copy_(torch.from_numpy(step.features))
            batch = Batch(step.tokens or [0] * sum(lengths), spans, [])
            written = self._writer.write(batch, sum(lengths), self._caches.sizes, torch.empty(0))
            extras = Extras(types, features)
            states = self._program.run(written, self._caches, extras).cpu().float().numpy()
        pinned.clear()
        return states
