"""A checkpoint's tensors, laid out as the kernels read them."""

import math

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import Norm
from tokenmill.backends.native import _kernels
from tokenmill.backends.native._kernels import PANEL
from tokenmill.backends.native.layout import Layout, WeightPlan, layouts, plan_weights, weight_bytes
from tokenmill.backends.native.machine import padded, zeros
from tokenmill.weights.tensor import Codes, Tensors

Words = NDArray[np.uint32]


class PackedWeights:
    """A model's matrices as panels in `words`, or in zeros for `pack` or `quantise` to fill."""

    def __init__(self, plan: WeightPlan, tensors: Tensors, words: Words | None = None) -> None:
        self.plan, self.tensors = plan, tensors
        self.words = zeros((weight_bytes(plan) // 4,), np.uint32) if words is None else words
        self.panels: dict[Layout, Words] = {}
        self.input_scales: dict[Layout, NDArray[np.float32]] = {}
        self.pager: _kernels.Pager | None = None  # If some stay on disk.
        free = self.words
        for layout in layouts(plan):
            panels, scales, free = np.split(free, [math.prod(layout.shape), layout.words])
            self.panels[layout] = panels.reshape(layout.shape)
            if layout.calibrated:
                self.input_scales[layout] = scales.view(np.float32)

    def pack(self, machine: _kernels.Machine) -> None:
        for layout, panels in self.panels.items():
            for index, matrix in enumerate(layout.matrices):
                tensor, columns = self.tensors[f"{matrix.name}.weight"], layout.columns(index)
                if layout.format.bits == 16:
                    for first, rows in tensor.slices():
                        dtype = _kernels.Dtype[tensor.dtype]
                        machine.pack(rows, dtype, columns[first : first + len(rows)], panels)
                else:
                    for first, codes in tensor.codes():
                        _pack_codes(codes, layout.format.bits, columns[first:], panels)

    def replacing(
        self, part: Graph, tensors: Tensors, machine: _kernels.Machine
    ) -> "PackedWeights":
        """A view with other tensors. The matrices of `part` are packed anew, in 16 bits."""
        view = PackedWeights(plan_weights(part), {**self.tensors, **tensors})
        view.pack(machine)
        view.plan, view.panels = self.plan | view.plan, self.panels | view.panels
        view.input_scales, view.pager = self.input_scales, self.pager
        return view

    def product(self, layout: Layout) -> "_kernels._Product":
        return self.input_scales.get(layout), self.panels[layout], layout.format, self._bias(layout)

    def _bias(self, layout: Layout) -> NDArray[np.float32] | None:
        if not any(matrix.bias for matrix in layout.matrices):
            return None
        bias = np.zeros(layout.shape[0] * PANEL, np.float32)
        for index, matrix in enumerate(layout.matrices):
            if matrix.bias:
                bias[layout.columns(index)] = self.tensors[f"{matrix.name}.bias"].floats()
        return bias

    def norm(self, norm: Norm | None) -> tuple[NDArray[np.float32], int, float] | None:
        if not norm:
            return None
        return self.vector(f"{norm.name}.weight", norm.offset), norm.size, norm.epsilon

    def vector(self, name: str, offset: float = 0) -> NDArray[np.float32]:
        values = self.tensors[name].floats() + np.float32(offset)
        return np.pad(values, (0, padded(len(values)) - len(values)))


def _pack_codes(source: Codes, bits: int, columns: NDArray[np.int64], panels: Words) -> None:
    """csrc/kernels.h describes the groups."""
    rows, groups = source.scales.shape
    panel, column = np.divmod(columns[:rows], PANEL)
    words = np.ascontiguousarray(source.codes).view(np.uint32).reshape(rows, groups, -1)
    lines = panels.reshape(len(panels), groups, -1, PANEL)
    lines[panel, :, 1:, column] = words[..., ::2] | words[..., 1::2] << 4 if bits == 4 else words
    headers = lines.view(np.float16)[:, :, 0]
    headers[panel, :, column], headers[panel, :, PANEL + column] = source.scales, source.offsets
