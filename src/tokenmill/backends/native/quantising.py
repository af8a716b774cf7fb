"""Quantises a model a node at a time, so that only one is ever held in 16 bits."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill import numerics
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.native import _kernels
from tokenmill.backends.native.caches import NativeCache
from tokenmill.backends.native.packing import PackedWeights, Words
from tokenmill.backends.native.program import Buffer, NativeProgram, fused_norm, reads, with_kernels
from tokenmill.backends.nodes import EmbedNode, ExpertsNode, LinearNode, Node
from tokenmill.host import ceil_div
from tokenmill.weights.coding import BF16

_SAMPLED_PANELS = 32
_LAYER_ROWS = 8  # In an expert's statistics, those of its layer count for so many rows.
_Squares = NDArray[np.float64]


def quantise(
    graph: Graph, weights: PackedWeights, machine: _kernels.Machine, calibration: list[int]
) -> None:
    """Fills `weights`. If they are calibrated, those tokens go through the model too."""
    nodes = with_kernels(graph.nodes, graph.nodes[-1:])
    last_reader = {x: node for node in nodes for x in reads(node)}
    trial, done = _Calibration(graph, machine, calibration), set()
    for node in nodes:
        layouts = [layout for layout in weights.plan.get(node, []) if layout not in done]
        plan = {node: [replace(layout, coding=BF16) for layout in layouts]}
        plain = PackedWeights(plan, weights.tensors)
        plain.pack(machine)
        seen = trial.run(node, plain) if weights.input_scales and node in last_reader else []
        for index, (layout, panels) in enumerate(zip(layouts, plain.panels.values(), strict=True)):
            if (scales := weights.input_scales.get(layout)) is not None:
                scales[:] = _input_scales(seen[index], panels)
            if layout.coding.rotated:
                machine.quantise(panels, scales, layout.coding, weights.panels[layout])
            else:
                weights.pack_layout(layout, machine)
        done.update(layouts)
        trial.values = {x: rows for x, rows in trial.values.items() if last_reader[x] is not node}


class _Calibration:
    """Runs the calibration text through the model, a node at a time."""

    def __init__(self, graph: Graph, machine: _kernels.Machine, tokens: list[int]) -> None:
        for node in graph.nodes:
            if isinstance(node, EmbedNode) and node.by == "position":
                tokens = tokens[: node.table.outputs]
        self._machine, self._tokens = machine, tokens
        layout, blocks = graph.cache_layout(scratch=True), ceil_div(len(tokens), BLOCK_SIZE)
        self._cache = NativeCache(layout, layout.scratch_counts(blocks))
        self.values: dict[Node, Buffer] = {}

    def run(self, node: Node, weights: PackedWeights) -> list[_Squares]:
        """Gives the mean square of each input, for each of the node's layouts."""
        inputs = [self.values[x] for x in dict.fromkeys(reads(node))]
        program = self._replay(node, weights, inputs, len(self._tokens))
        self.values[node] = program.buffers[node]
        if isinstance(node, ExpertsNode):
            return self._seen_by_experts(node, weights, program.routes[node])
        if not isinstance(node, LinearNode):
            return []
        squares = np.square(inputs[0], dtype=np.float64)
        if norm := weights.norm(fused_norm(node)):
            squares *= np.square(norm[0]) / (numerics.mean(squares)[:, None] + norm[2])
        return [numerics.mean(squares, 0)]

    def _seen_by_experts(
        self, node: ExpertsNode, weights: PackedWeights, routes: NDArray[np.int32]
    ) -> list[_Squares]:
        counts = np.bincount(routes.ravel(), minlength=len(node.experts.each))
        sums, rows = list[_Squares](), Node(node.width, ())
        for index, layout in enumerate(weights.plan[node][::2]):
            x = self.values[node.inputs[0]][(routes == index).any(1)]
            gated = LinearNode(layout.outputs // 2, (rows,), layout.matrices, node.experts.gate)
            weights.plan[gated] = [layout]
            inner = self._replay(gated, weights, [x], len(x)).buffers[gated]
            del weights.plan[gated]
            sums += (numerics.total(np.square(one, dtype=np.float64), 0) for one in (x, inner))
        layer = [sum(sums[part::2]) / routes.size for part in (0, 1)]
        return [
            (own + _LAYER_ROWS * layer[at % 2]) / (counts[at // 2] + _LAYER_ROWS)
            for at, own in enumerate(sums)
        ]

    def _replay(
        self, node: Node, weights: PackedWeights, inputs: list[Buffer], rows: int
    ) -> NativeProgram:
        program = NativeProgram(
            [node],
            reads(node),
            [node],
            machine=self._machine,
            weights=weights,
            cache=self._cache,
            rows=rows,
        )
        for buffer, values in zip(program.inputs.values(), inputs, strict=True):
            buffer[:] = values
        if blocks := list(range(ceil_div(rows, BLOCK_SIZE))):
            program.run(rows, self._tokens, [self._cache.layout.scratch_span(rows, blocks)])
        return program


def _input_scales(activations: NDArray[np.float64], panels: Words) -> NDArray[np.float64]:
    """Inputs are multiplied by these, and weights divided, so that large inputs meet small errors.

    After the rotation a group's weights share one error, and the output's squared error goes as
    sum((w / s)^2) * sum((x * s)^2). That is least where s^2 = |w| / |x|.
    """
    some = panels[:: ceil_div(len(panels), _SAMPLED_PANELS)]
    halves = np.stack([some << 16, some & 0xFFFF0000], 2).view(np.float32)
    weights = numerics.mean(numerics.mean(np.square(halves, dtype=np.float64), 0)).ravel()

    def relative(squares: NDArray[np.float64]) -> NDArray[np.float64]:
        """With a floor, since another text may use an input that this one leaves idle."""
        return np.asarray(np.nan_to_num(squares / np.median(squares), nan=1).clip(0.05, 1e6))

    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(np.sqrt(relative(weights) / relative(activations)))
