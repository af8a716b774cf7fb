"""Runs an encoder's steps with torch."""

import itertools
from array import array

import torch

from tokenmill.backends.contract import Batch, Rows, Whole
from tokenmill.backends.graph import EmbedNode, Graph
from tokenmill.backends.ops import Attention
from tokenmill.backends.torch import backend
from tokenmill.backends.torch.program import Extras, Program
from tokenmill.backends.torch.step import StepWriter, pinned, upload
from tokenmill.backends.torch.weights import Weights, empty_rows
from tokenmill.weights.tensor import Tensors

_NO_ATTENTION = Attention(1, 1, 2, None)


class TorchEncoder:
    def __init__(
        self, graph: Graph, tensors: Tensors, *, device: str, bits: int, blocks: int, context: int
    ) -> None:
        self._device = where = torch.device(device)
        kernels, dtype = backend.kernels_for(where)
        self._stream = torch.cuda.Stream(where) if where.type == "cuda" else None
        self._sizes = {
            n.by: n.table.outputs - n.offset for n in graph.nodes if isinstance(n, EmbedNode)
        }
        shape = next(iter(graph.attentions), _NO_ATTENTION)
        with backend.on_stream(self._stream):
            weights = Weights(graph, tensors, bits=bits, context=context, dtype=dtype, device=where)
            self._program = Program(graph.nodes, weights, kernels)
            self._writer = StepWriter(shape, self._sizes.get("token", 1), where)
            self._cache = torch.empty(backend.layer_shape(shape, blocks), dtype=dtype, device=where)

    def encode(self, step: Whole) -> Rows:
        lengths, types, features = [span.length for span in step.spans], None, None
        # A bad index would take the device down, and every request with it.
        if max(lengths) > self._sizes.get("position", max(lengths)):
            raise ValueError("a position is outside the model")
        if not all(0 <= kind < self._sizes.get("type", 1) for kind in set(step.types)):
            raise ValueError("a token type is outside the model")
        with backend.on_stream(self._stream):
            if step.types:
                types = upload(array("i", step.types), self._device)
            if step.features is not None:
                rows, width = step.features.shape
                features = empty_rows(rows, width, self._cache.dtype, self._device)
                features.copy_(torch.from_numpy(step.features))
            batch = Batch(step.tokens or [0] * sum(lengths), step.spans, [])
            written = self._writer.write(batch, sum(lengths), len(self._cache), torch.empty(0))
            caches, extras = itertools.repeat(self._cache), Extras(types, features)
            states = self._program.run(written, caches, extras).cpu().float().numpy()
        pinned.clear()
        return states
