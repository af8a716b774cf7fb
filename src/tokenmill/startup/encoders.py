"""Where an encoder runs, and the memory that it takes. Its weights have at least 8 bits."""

from dataclasses import dataclass

from tokenmill import host
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Encoder
from tokenmill.options import WEIGHT_BITS, Options
from tokenmill.startup.placement import require
from tokenmill.weights.tensor import Tensors


@dataclass(frozen=True)
class EncoderPlace:
    """`options.device` is not `auto`. A step has up to `rows`, and a sequence up to `context`."""

    options: Options
    graph: Graph
    rows: int
    context: int

    @property
    def blocks(self) -> int:
        return -(-self.rows // BLOCK_SIZE)

    @property
    def weight_bytes(self) -> int:
        if self._native:
            from tokenmill.backends.native import layout

            return layout.weight_bytes(layout.plan_weights(self.graph, self._bits))
        require("torch")
        from tokenmill.backends.torch import loading

        return loading.weight_bytes(self.graph, self._bits)

    @property
    def bytes(self) -> int:
        """With a full step's activations: one float buffer of each width, and two of the widest."""
        widths = {node.width for node in self.graph.nodes}
        return self.weight_bytes + 4 * self.rows * (sum(widths) + 2 * max(widths))

    def open(self, tensors: Tensors) -> Encoder:
        options, graph, bits, blocks = self.options, self.graph, self._bits, self.blocks
        if self._native:
            from tokenmill.backends.native.encoder import NativeEncoder

            rows, threads = blocks * BLOCK_SIZE, options.threads or host.usable_cores()
            return NativeEncoder(
                graph, tensors, bits=bits, blocks=blocks, max_rows=rows, threads=threads
            )
        from tokenmill.backends.torch.encoder import TorchEncoder

        return TorchEncoder(
            graph,
            tensors,
            device=options.device,
            bits=bits,
            blocks=blocks,
            context=self.context,
            eager=options.enforce_eager,
        )

    @property
    def _native(self) -> bool:
        return self.options.device == "cpu" and self.options.backend != "torch"

    @property
    def _bits(self) -> int:
        return max(8, WEIGHT_BITS[self.options.quantization])
