"""Runs an encoder's steps on the CPU."""

from collections.abc import Generator

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, EncoderBatch, Rows
from tokenmill.backends.native._kernels import Machine
from tokenmill.backends.native.caches import NativeCache
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.native.program import NativeProgram
from tokenmill.backends.nodes import FeaturesNode


class NativeEncoder:
    """The `Encoder` of the C++ kernels. With a decoder's cache, its own KV has the same width."""

    def __init__(
        self,
        graph: Graph,
        weights: PackedWeights,
        machine: Machine,
        blocks: int,
        decoder: NativeCache | None = None,
    ) -> None:
        self._layout = layout = graph.cache_layout(scratch=True)
        cache = NativeCache(layout, layout.scratch_counts(blocks), decoder.bits if decoder else 16)
        if decoder:
            cache.arrays |= {s: array for s, array in decoder.arrays.items() if s.group.is_source}
        given = [node for node in graph.nodes if isinstance(node, FeaturesNode)]
        self._last = last = graph.nodes[-1]
        self._program = NativeProgram(
            [node for node in graph.nodes if node not in given],
            given,
            [*given, last],
            machine=machine,
            weights=weights,
            cache=cache,
            rows=blocks * BLOCK_SIZE,
            pauses=graph.pauses,
        )

    def encode(self, step: EncoderBatch) -> Rows:
        for _ in self.encode_in_pieces(step):
            pass
        return self._states(step)

    def encode_in_pieces(self, step: EncoderBatch) -> Generator[None, None, Rows]:
        rows = sum(span.length for span in step.spans)
        for node, buffer in self._program.inputs.items():
            buffer[:rows, : node.width] = step.features
        spans = self._layout.encoder_spans(step.spans)
        self._program.prepare(step.tokens, spans)
        for index, piece in enumerate(self._program.pieces):
            if index:
                yield
            piece.run(rows, step.tokens, spans, step.types)
        return self._states(step)

    def _states(self, step: EncoderBatch) -> Rows:
        rows = sum(span.length for span in step.spans)
        return self._program.buffers[self._last][:rows, : self._last.width]
