"""How each node's matrices are held in memory. It needs no weights."""

import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import Matrix
from tokenmill.backends.native._kernels import PANEL, ROTATION, panel_lines
from tokenmill.backends.native.machine import padded
from tokenmill.backends.nodes import EmbedNode, ExpertsNode, LinearNode, Node
from tokenmill.backends.precision import least_bits, shared_runs
from tokenmill.host import ceil_div
from tokenmill.weights.coding import BF16, Coding

_lines = functools.cache(panel_lines)


@dataclass(frozen=True)
class Layout:
    """Matrices packed as one: side by side. If gated, the second half starts on a new panel."""

    matrices: tuple[Matrix, ...]
    gated: bool
    coding: Coding

    @property
    def key(self) -> Hashable:
        """What it has in common with a shard's part of it."""
        return tuple(matrix.name for matrix in self.matrices), self.coding

    @property
    def depth(self) -> int:
        return padded(self.matrices[0].inputs)

    @property
    def outputs(self) -> int:
        return sum(matrix.outputs for matrix in self.matrices)

    @property
    def shape(self) -> tuple[int, int, int]:
        width = 2 * padded(self.outputs // 2) if self.gated else padded(self.outputs)
        return width // PANEL, _lines(self.coding, self.depth), PANEL

    @property
    def calibrated(self) -> bool:
        return self.coding.rotated and self.coding.bits == 4

    @property
    def words(self) -> int:
        """With a scale for each input, or its place in the order, after the panels."""
        return math.prod(self.shape) + (self.calibrated or self.coding.ordered) * self.depth

    def columns(self, index: int) -> NDArray[np.int64]:
        """The packed column of each output of one of the matrices."""
        before = sum(matrix.outputs for matrix in self.matrices[:index])
        columns = before + np.arange(self.matrices[index].outputs, dtype=np.int64)
        if self.gated:
            half = self.outputs // 2
            columns[columns >= half] += padded(half) - half
        return columns


# A node has several layouts where a file stores its matrices in different ways. A mixture has two
# for each expert, or three where gate and up are stored in different ways.
WeightPlan = dict[Node, list[Layout]]


def plan_weights(
    graph: Graph, bits: int = 16, codings: Mapping[str, Coding] | None = None
) -> WeightPlan:
    """With 16 `bits`, tensors keep their `codings`. An embedding keeps at least 8."""
    least = least_bits(graph)
    # Only a product can take its inputs in another order, so a table that has one is decoded.
    tables = {f"{node.table.name}.weight" for node in graph.nodes if isinstance(node, EmbedNode)}
    kept = {n: c for n, c in (codings or {}).items() if not (c.ordered and n in tables)}

    def place(node: Node, matrices: tuple[Matrix, ...], gated: bool = False) -> list[Layout]:
        own = max(bits, least[node], 8 if isinstance(node, EmbedNode) else 0)
        if own == 16:
            return _as_stored(matrices, gated, kept if bits == 16 else {})
        return [Layout(matrices, gated, _rotated(own, matrices[0]))]

    plan: WeightPlan = {}
    for node in graph.nodes:
        if isinstance(node, EmbedNode):
            plan[node] = place(node, (node.table,))
        elif isinstance(node, LinearNode):
            plan[node] = place(node, node.matrices, node.gated)
        elif isinstance(node, ExpertsNode):
            inner = [place(node, one.inputs, len(one.inputs) > 1) for one in node.experts.each]
            is_apart = any(len(own) > 1 for own in inner)  # In any expert, and so in all.
            plan[node] = []
            for own, (inputs, down) in zip(inner, node.experts.each, strict=True):
                plan[node] += place(node, inputs[:1]) + place(node, inputs[1:]) if is_apart else own
                plan[node] += place(node, (down,))
    return plan


def _rotated(bits: int, matrix: Matrix) -> Coding:
    """At 8 bits there is accuracy to spare for longer groups, which are faster."""
    runs = ceil_div(matrix.inputs, ROTATION)
    length = next(n for n in (3, 2, 1) if runs % n == 0) if bits == 8 else 1
    return rotated_coding(bits, length * ROTATION)


def rotated_coding(bits: int, group: int = ROTATION) -> Coding:
    return Coding(bits, group, group, has_offsets=True, rotated=True)


def _as_stored(
    matrices: tuple[Matrix, ...], gated: bool, codings: Mapping[str, Coding]
) -> list[Layout]:
    """In the file's codings. If that would cut a panel in two, they are decoded instead."""
    kinds = [codings.get(f"{matrix.name}.weight", BF16) for matrix in matrices]
    parts = [Layout(matrices[run], False, kinds[run.start]) for run in shared_runs(kinds)]
    if len(parts) == 1:
        return [Layout(matrices, gated, parts[0].coding)]
    separable = gated or all(part.outputs % PANEL == 0 for part in parts[:-1])
    return parts if separable else [Layout(matrices, gated, BF16)]


def layouts(plan: WeightPlan, kind: type[Node] = Node) -> list[Layout]:
    """Those of one kind of node, in the order of use. A tied head has the embedding's."""
    used = (layout for node, own in plan.items() if isinstance(node, kind) for layout in own)
    return list(dict.fromkeys(used))


def weight_bytes(plan: WeightPlan) -> int:
    return 4 * sum(layout.words for layout in layouts(plan))
