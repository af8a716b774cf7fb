"""How each node's matrices are held in memory. It needs no weights."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.graph import EmbedNode, Graph, LinearNode, Node
from tokenmill.backends.native._kernels import PANEL, ROTATION
from tokenmill.backends.native.machine import padded
from tokenmill.backends.ops import Matrix
from tokenmill.weights.tensor import Coding


class Format(NamedTuple):
    """The kernels' `Coding`. We rotate what we quantise, and never a file's own integers."""

    bits: int = 16
    group: int = 0
    rotated: bool = False


@dataclass(frozen=True)
class Layout:
    """Matrices packed as one: side by side. After a gate, the next starts on a new panel."""

    matrices: tuple[Matrix, ...]
    gated: bool
    format: Format

    @property
    def depth(self) -> int:
        return padded(self.matrices[0].inputs)

    @property
    def shape(self) -> tuple[int, int, int]:
        side_by_side = padded(sum(matrix.outputs for matrix in self.matrices))
        width = 2 * padded(self.matrices[0].outputs) if self.gated else side_by_side
        bits, group, _ = self.format
        lines = -(-self.depth // group) * (1 + group * bits // 32) if group else self.depth // 2
        return width // PANEL, lines, PANEL

    @property
    def calibrated(self) -> bool:
        """If so, a scale for each input follows the panels."""
        return self.format.rotated and self.format.bits == 4

    @property
    def words(self) -> int:
        return math.prod(self.shape) + self.calibrated * self.depth

    def columns(self, index: int) -> NDArray[np.int64]:
        """The packed column of each output of one of the matrices."""
        before = sum(matrix.outputs for matrix in self.matrices[:index])
        outputs = np.arange(self.matrices[index].outputs, dtype=np.int64)
        return outputs + (padded(before) if self.gated else before)


# A node has several layouts where a file stores its matrices in different ways.
Plan = dict[Node, list[Layout]]


def plan_weights(graph: Graph, bits: int = 16, codings: Mapping[str, Coding] | None = None) -> Plan:
    """With 16 `bits`, tensors keep their `codings`. Otherwise the embedding and head get 8."""
    plan: Plan = {}
    matrices: tuple[Matrix, ...]
    for node in graph.nodes:
        if isinstance(node, EmbedNode):
            matrices, gated = (node.table,), False
        elif isinstance(node, LinearNode):
            matrices, gated = node.matrices, node.gated
        else:
            continue
        if bits == 16:
            plan[node] = _as_stored(matrices, gated, codings or {})
        else:
            outer = isinstance(node, EmbedNode) or node is graph.nodes[-1]
            plan[node] = [Layout(matrices, gated, _rotated(8 if outer else bits, matrices[0]))]
    return plan


def _rotated(bits: int, matrix: Matrix) -> Format:
    """At 8 bits there is accuracy to spare for longer groups, which are faster."""
    runs = -(-matrix.inputs // ROTATION)
    length = next(n for n in (3, 2, 1) if runs % n == 0) if bits == 8 else 1
    return Format(bits, length * ROTATION, rotated=True)


def _as_stored(
    matrices: tuple[Matrix, ...], gated: bool, codings: Mapping[str, Coding]
) -> list[Layout]:
    runs = itertools.groupby(matrices, lambda matrix: codings.get(f"{matrix.name}.weight", ()))
    parts = [Layout(tuple(run), gated, Format(*coding)) for coding, run in runs]
    separable = not gated and all(matrix.outputs % PANEL == 0 for matrix in matrices)
    return parts if len(parts) == 1 or separable else [Layout(matrices, gated, Format())]


def layouts(plan: Plan) -> list[Layout]:
    """In the order of use. A tied head has the embedding's layout, and so is packed once."""
    return list(dict.fromkeys(itertools.chain(*plan.values())))


def weight_bytes(plan: Plan) -> int:
    return 4 * sum(layout.words for layout in layouts(plan))
