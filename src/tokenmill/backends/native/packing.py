"""A checkpoint's tensors, laid out as the kernels read them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.graph import EmbedNode, Graph, LinearNode
from tokenmill.backends.native import _kernels
from tokenmill.backends.native._kernels import PANEL
from tokenmill.backends.native.machine import padded, zeros
from tokenmill.backends.ops import Matrix, Norm
from tokenmill.weights.dummy import Tensors


@dataclass(frozen=True)
class Layout:
    """Matrices packed as one: side by side. After a gate, the next starts on a new panel."""

    matrices: tuple[Matrix, ...]
    gated: bool = False

    @classmethod
    def of(cls, node: EmbedNode | LinearNode) -> "Layout":
        return cls((node.table,)) if isinstance(node, EmbedNode) else cls(node.matrices, node.gated)

    @property
    def shape(self) -> tuple[int, int, int]:
        first = self.matrices[0]
        side_by_side = padded(sum(matrix.outputs for matrix in self.matrices))
        width = 2 * padded(first.outputs) if self.gated else side_by_side
        return width // PANEL, padded(first.inputs) // 2, PANEL

    def columns(self, index: int) -> NDArray[np.int64]:
        """The packed column of each output of one of the matrices."""
        before = sum(matrix.outputs for matrix in self.matrices[:index])
        outputs = np.arange(self.matrices[index].outputs, dtype=np.int64)
        return outputs + (padded(before) if self.gated else before)


def layouts(graph: Graph) -> list[Layout]:
    """In the order of use. A tied head has the embedding's layout, and so is packed once."""
    nodes = (node for node in graph.nodes if isinstance(node, EmbedNode | LinearNode))
    return list(dict.fromkeys(map(Layout.of, nodes)))


def weight_bytes(graph: Graph) -> int:
    return 4 * sum(math.prod(layout.shape) for layout in layouts(graph))


class PackedWeights:
    def __init__(self, graph: Graph, tensors: Tensors, machine: _kernels.Machine) -> None:
        self._tensors = tensors
        self.panels: dict[Layout, NDArray[np.uint32]] = {}
        free = zeros((weight_bytes(graph) // 4,), np.uint32)
        for layout in layouts(graph):
            words, free = np.split(free, [math.prod(layout.shape)])
            self.panels[layout] = panels = words.reshape(layout.shape)
            for index, matrix in enumerate(layout.matrices):
                tensor, columns = tensors[f"{matrix.name}.weight"], layout.columns(index)
                for first, rows in tensor.slices():
                    dtype = _kernels.Dtype[tensor.dtype]
                    machine.pack(rows, dtype, columns[first : first + len(rows)], panels)

    def bias(self, layout: Layout) -> NDArray[np.float32] | None:
        if not any(matrix.bias for matrix in layout.matrices):
            return None
        bias = np.zeros(layout.shape[0] * PANEL, np.float32)
        for index, matrix in enumerate(layout.matrices):
            if matrix.bias:
                bias[layout.columns(index)] = self._tensors[f"{matrix.name}.bias"].floats()
        return bias

    def norm(self, norm: Norm | None) -> tuple[NDArray[np.float32], int, float] | None:
        if norm is None:
            return None
        weight = np.zeros(padded(norm.size), np.float32)
        weight[: norm.size] = self._tensors[f"{norm.name}.weight"].floats()
        return weight, norm.size, norm.epsilon
