"""Quantises a model a matrix at a time, so that only one is ever held in 16 bits."""

import copy
from dataclasses import replace

import numpy as np

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Rows
from tokenmill.backends.native import _kernels
from tokenmill.backends.native.caches import NativeCache
from tokenmill.backends.native.layout import Layout
from tokenmill.backends.native.machine import Words, padded, zeros
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.native.program import NativeProgram, fused_norm, reads, with_kernels
from tokenmill.backends.native.resuming import QuantisingProgress
from tokenmill.backends.native.rounding import Activations, observe, round_matrix
from tokenmill.backends.nodes import EmbedNode, ExpertsNode, Node
from tokenmill.backends.ops import Ops
from tokenmill.host import ceil_div
from tokenmill.numerics import Doubles
from tokenmill.weights.coding import BF16

_SEQUENCE_TOKENS = 512
# A wider model has larger Hessians, which take more rows to estimate.
TOKENS_A_COLUMN, MOST_TOKENS = 6, 12288
_LAYER_ROWS = 8  # In an expert's statistics, those of its layer count for so many rows.
# Toy models, up to this width, and random weights read fewer tokens and get no error feedback.
_TOY_WIDTH, _TOY_TOKENS = 256, 1024


def quantise(
    graph: Graph, weights: PackedWeights, machine: _kernels.Machine, calibration: list[int]
) -> None:
    """Fills `weights`, or what an interrupted call left. Any tokens calibrate those of 4 bits."""
    for layout, panels in weights.panels.items():
        if not layout.coding.rotated:
            weights.pack_layout(layout, machine)
        elif not layout.calibrated:
            machine.quantise(_in_bf16(layout, weights, machine), None, layout.coding, panels)
        elif not calibration:
            (scales := weights.input_scales[layout])[:] = 1
            machine.quantise(_in_bf16(layout, weights, machine), scales, layout.coding, panels)
    if weights.input_scales and calibration:
        _Calibration(graph, weights, machine, calibration).run()


def _in_bf16(layout: Layout, weights: PackedWeights, machine: _kernels.Machine) -> Words:
    plain = PackedWeights({Node(0, ()): [replace(layout, coding=BF16)]}, weights.tensors)
    plain.pack(machine)
    [panels] = plain.panels.values()
    return panels


class _Calibration:
    """Runs text through the model a node at a time, and rounds each matrix just before it runs.

    So a matrix sees what the quantised layers before it give, and resuming needs only those.
    """

    def __init__(
        self, graph: Graph, weights: PackedWeights, machine: _kernels.Machine, tokens: list[int]
    ) -> None:
        self._graph, self._machine, self._progress = graph, machine, QuantisingProgress(weights)
        self._weights = copy.copy(weights)  # It has the scales that `_progress` holds back.
        self._weights.input_scales = dict(weights.input_scales)
        is_real = any(tensor.files for tensor in weights.tensors.values())
        self._feedback = is_real and graph.nodes[0].width > _TOY_WIDTH
        count = min(TOKENS_A_COLUMN * graph.nodes[0].width, MOST_TOKENS)
        self._sequences = _sequences(graph, tokens[: count if self._feedback else _TOY_TOKENS])
        self._blocks = ceil_div(len(self._sequences[0]), BLOCK_SIZE)  # For each sequence.
        layout = graph.cache_layout(scratch=True)
        # A cache that later layers read must keep every sequence.
        self._is_shared = bool(graph.entry_readers) or any(one.cache_of for one in graph.mixers)
        copies = len(self._sequences) if self._is_shared else 1
        self._cache = NativeCache(layout, layout.scratch_counts(copies * self._blocks))
        self._values: dict[Node, Rows] = {}

    def run(self) -> None:
        nodes = with_kernels(self._graph.nodes, self._graph.nodes[-1:])
        last_reader = {x: node for node in nodes for x in reads(node)}
        for node in nodes:
            layouts = [one for one in self._weights.plan.get(node, []) if one.calibrated]
            if not all(map(self._progress.is_finished, layouts)):
                self._round_node(node)
            if node is not nodes[-1]:
                self._values[node] = self._forward(node)
            self._values = {
                x: v for x, v in self._values.items() if last_reader.get(x, x) is not node
            }
        self._progress.save()

    def _round_node(self, node: Node) -> None:
        if isinstance(node, ExpertsNode):
            return self._round_experts(node)
        [layout], norm = self._weights.plan[node], self._weights.norm(fused_norm(node))
        return self._round(layout, observe(self._machine, self._values[reads(node)[0]], norm))

    def _round(self, layout: Layout, seen: Activations) -> None:
        if not self._progress.is_finished(layout):
            source = _in_bf16(layout, self._weights, self._machine)
            panels = self._weights.panels[layout]
            scales = round_matrix(self._machine, seen, source, panels, self._feedback)
            self._weights.input_scales[layout] = scales
            self._progress.finish(layout, scales)

    def _round_experts(self, node: ExpertsNode) -> None:
        x, scores = self._values[node.inputs[0]], self._values[node.inputs[1]]
        best_first = np.argsort(-scores[:, : len(node.experts.each)], kind="stable")
        routes = best_first[:, : node.experts.chosen]
        layouts, layer = self._weights.plan[node], observe(self._machine, x).squares
        inner = []
        for index, layout in enumerate(layouts[::2]):
            rows = x[(routes == index).any(1)]
            self._round(layout, _with_prior(observe(self._machine, rows), layer))
            inner.append(observe(self._machine, self._gated(node, layout, rows)))
        layer = sum((one.squares * len(one.rows) for one in inner), np.zeros(1)) / routes.size
        for layout, seen in zip(layouts[1::2], inner, strict=True):
            self._round(layout, _with_prior(seen, layer))

    def _gated(self, node: ExpertsNode, layout: Layout, x: Rows) -> Rows:
        """What an expert's last matrix reads."""
        ops, experts = Ops(), node.experts
        source = ops.computed(ops.features(node.width))
        gated = ops.computed(ops.expand(source, layout.matrices, experts.gate, experts.limit))
        if not len(x):
            return np.zeros((0, padded(gated.width)), np.float32)
        program = self._program(gated, [layout], len(x))
        program.inputs[source][:] = x
        program.run(len(x), [], [])
        return program.buffers[gated].copy()

    def _forward(self, node: Node) -> Rows:
        layouts, at = self._weights.plan.get(node, []), 0
        program = self._program(node, layouts, len(self._sequences[0]))
        output = zeros((sum(map(len, self._sequences)), padded(node.width)), np.float32)
        for index, tokens in enumerate(self._sequences):
            rows, first = len(tokens), index * self._blocks if self._is_shared else 0
            for x, buffer in program.inputs.items():
                buffer[:rows] = self._values[x][at : at + rows]
            blocks = list(range(first, first + ceil_div(rows, BLOCK_SIZE)))
            spans = [self._cache.layout.scratch_span(rows, blocks)]
            program.prepare(tokens, spans)
            program.run(rows, tokens, spans)
            output[at : at + rows] = program.buffers[node][:rows]
            at += rows
        return output

    def _program(self, node: Node, layouts: list[Layout], rows: int) -> NativeProgram:
        machine, cache, weights = self._machine, self._cache, copy.copy(self._weights)
        weights.plan = {node: layouts}
        return NativeProgram(
            [node], reads(node), [node], machine=machine, weights=weights, cache=cache, rows=rows
        )


def _sequences(graph: Graph, tokens: list[int]) -> list[list[int]]:
    """Each starts with the first token, since many models need their BOS."""
    tables = (node for node in graph.nodes if isinstance(node, EmbedNode) and node.by == "position")
    step = min([_SEQUENCE_TOKENS, *(node.table.outputs - node.offset for node in tables)]) - 1
    starts = range(1, max(len(tokens), 2), max(step, 1))
    return [tokens[:1] + tokens[at : at + step] for at in starts]


def _with_prior(seen: Activations, layer: Doubles) -> Activations:
    rows = len(seen.rows)
    return seen._replace(squares=(rows * seen.squares + _LAYER_ROWS * layer) / (rows + _LAYER_ROWS))
