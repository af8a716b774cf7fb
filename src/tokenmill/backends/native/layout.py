"""How each node's matrices are held in memory. It needs no weights."""

import functools
import itertools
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
        outputs, half = (
            before + np.arange(self.matrices[index].outputs, dtype=np.int64),
            self.outputs // 2,
        )
        return outputs + (outputs >= half) * (padded(half) - half) if self.gated else outputs


# A node has several layouts where a file stores its matrices in different ways. A mixture has two
# for each expert, or three where gate and up are stored in different ways.
WeightPlan = dict[Node, list[Layout]]


def plan_weights(
    graph: Graph, bits: int = 16, codings: Mapping[str, Coding] | None = None
) -> WeightPlan:
    """With 16 `bits`, tensors keep their `codings`. Otherwise the embedding and head get 8.

    So do grouped products, which have no calibration. Routers stay as they are: they are small,
    and their errors change which experts run.
    """
    precise = graph.precise
    # Only a product can take its inputs in another order, so a table that has one is decoded.
    tables = {f"{node.table.name}.weight" for node in graph.nodes if isinstance(node, EmbedNode)}
    kept = {n: c for n, c in (codings or {}).items() if not (c.ordered and n in tables)}

    def place(node: Node, matrices: tuple[Matrix, ...], gated: bool = False) -> list[Layout]:
        if bits == 16 or node in precise:
            return _as_stored(matrices, gated, kept if bits == 16 else {})
        wide = isinstance(node, LinearNode) and (node.groups > 1 or node is graph.head)
        wide |= isinstance(node, EmbedNode)
        return [Layout(matrices, gated, _rotated(8 if wide else bits, matrices[0]))]

    plan: WeightPlan = {}
    for node in graph.nodes:
        if isinstance(node, EmbedNode):
            plan[node] = place(node, (node.table,))
        elif isinstance(node, LinearNode):
            plan[node] = place(node, node.matrices, node.gated)
        elif isinstance(node, ExpertsNode):
            inner = [place(node, one.inputs, len(one.inputs) > 1) for one in node.experts.each]
            apart, plan[node] = any(len(own) > 1 for own in inner), []
            for own, (inputs, down) in zip(inner, node.experts.each, strict=True):
                plan[node] += place(node, inputs[:1]) + place(node, inputs[1:]) if apart else own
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
    """Neighbours with one coding share a layout, unless each has its own order of inputs."""
    parts: list[Layout] = []
    for matrix in matrices:
        coding = codings.get(f"{matrix.name}.weight", BF16)
        joins = parts and parts[-1].coding == coding and not coding.ordered
        parts.append(Layout((*(parts.pop().matrices if joins else ()), matrix), False, coding))
    if len(parts) == 1:
        return [Layout(matrices, gated, parts[0].coding)]
    separable = gated or all(part.outputs % PANEL == 0 for part in parts[:-1])
    return parts if separable else [Layout(matrices, gated, BF16)]


def layouts(plan: WeightPlan) -> list[Layout]:
    """In the order of use. A tied head has the embedding's layout, and so is packed once."""
    return list(dict.fromkeys(itertools.chain(*plan.values())))


def linear_layouts(plan: WeightPlan) -> list[Layout]:
    """Those that an adapter has a place for."""
    return layouts({node: own for node, own in plan.items() if isinstance(node, LinearNode)})


def weight_bytes(plan: WeightPlan) -> int:
    return 4 * sum(layout.words for layout in layouts(plan))
