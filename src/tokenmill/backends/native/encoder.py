"""Runs an encoder's steps on the CPU."""

from tokenmill.backends.graph import FeaturesNode, Graph
from tokenmill.backends.interface import EncoderBatch, Rows
from tokenmill.backends.native.backend import build_weights
from tokenmill.backends.native.caches import NativeCache
from tokenmill.backends.native.layout import plan_weights
from tokenmill.backends.native.machine import open_machine
from tokenmill.backends.native.program import Program
from tokenmill.weights.tensor import Tensors


class NativeEncoder:
    def __init__(
        self, graph: Graph, tensors: Tensors, *, bits: int, blocks: int, max_rows: int, threads: int
    ) -> None:
        given = [node for node in graph.nodes if isinstance(node, FeaturesNode)]
        self._last = last = graph.nodes[-1]
        self._program = Program(
            [node for node in graph.nodes if node not in given],
            given,
            [*given, last],
            machine=open_machine(threads),
            weights=build_weights(graph, plan_weights(graph, bits), tensors, [], threads),
            caches=NativeCache.scratch(graph, blocks),
            rows=max_rows,
        )

    def encode(self, step: EncoderBatch) -> Rows:
        rows = sum(span.length for span in step.spans)
        for node, buffer in self._program.inputs.items():
            buffer[:rows, : node.width] = step.features
        self._program.run(rows, step.tokens, step.spans, step.types)
        return self._program.buffers[self._last][:rows, : self._last.width]
