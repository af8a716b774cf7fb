"""Runs an encoder's steps on the CPU."""

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, EncoderBatch, Rows
from tokenmill.backends.native._kernels import Machine
from tokenmill.backends.native.caches import NativeCache
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.native.program import NativeProgram
from tokenmill.backends.nodes import FeaturesNode


class NativeEncoder:
    """The `Encoder` of the C++ kernels."""

    def __init__(self, graph: Graph, weights: PackedWeights, machine: Machine, blocks: int) -> None:
        self._layout = graph.cache_layout(scratch=True)
        given = [node for node in graph.nodes if isinstance(node, FeaturesNode)]
        self._last = last = graph.nodes[-1]
        self._program = NativeProgram(
            [node for node in graph.nodes if node not in given],
            given,
            [*given, last],
            machine=machine,
            weights=weights,
            cache=NativeCache(self._layout, self._layout.scratch_counts(blocks)),
            rows=blocks * BLOCK_SIZE,
        )

    def encode(self, step: EncoderBatch) -> Rows:
        rows = sum(span.length for span in step.spans)
        for node, buffer in self._program.inputs.items():
            buffer[:rows, : node.width] = step.features
        spans = [
            self._layout.scratch_span(span.length, span.blocks)._replace(
                coordinates=span.coordinates
            )
            for span in step.spans
        ]
        self._program.prepare(step.tokens, spans)
        self._program.run(rows, step.tokens, spans, step.types)
        return self._program.buffers[self._last][:rows, : self._last.width]
