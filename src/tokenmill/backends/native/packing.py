"""A checkpoint's tensors, laid out as the kernels read them."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import Norm
from tokenmill.backends.native import _kernels
from tokenmill.backends.native._kernels import PANEL
from tokenmill.backends.native.layout import Layout, WeightPlan, layouts, plan_weights, weight_bytes
from tokenmill.backends.native.machine import Words, padded, zeros
from tokenmill.backends.native.panels import write_codes
from tokenmill.backends.nodes import Node
from tokenmill.errors import SetupError
from tokenmill.weights.coding import BF16, F16, Coding
from tokenmill.weights.tensor import Indices, Tensors, all_floats


class PackedWeights:
    """A model's matrices as panels in `words`, or in zeros for `pack` or `quantise` to fill."""

    def __init__(
        self,
        plan: WeightPlan,
        tensors: Tensors,
        words: Words | None = None,
        dtype: str = "bfloat16",
    ) -> None:
        self.plan, self.tensors, self._dtype = plan, tensors, dtype
        self.words = zeros((weight_bytes(plan) // 4,), np.uint32) if words is None else words
        self.panels: dict[Layout, Words] = {}
        self.input_scales: dict[Layout, NDArray[np.float32]] = {}
        self._orders: dict[Layout, NDArray[np.int32]] = {}
        self.pager: _kernels.Pager | None = None  # If some stay on disk.
        free = self.words
        for layout in layouts(plan):
            panels, inputs, free = np.split(free, [math.prod(layout.shape), layout.words])
            self.panels[layout] = panels.reshape(layout.shape)
            if layout.calibrated:
                self.input_scales[layout] = inputs.view(np.float32)
            elif layout.coding.ordered:
                self._orders[layout] = inputs.view(np.int32)

    def coding(self, layout: Layout) -> Coding:
        """A plan says only that a matrix has 16 bits. `dtype` and its tensors say which type."""
        if layout.coding.bits < 16 or self._dtype == "bfloat16":
            return layout.coding
        stored = {self.tensors[f"{matrix.name}.weight"].dtype for matrix in layout.matrices}
        return BF16 if self._dtype == "auto" and stored == {"BF16"} else F16

    def pack(self, machine: _kernels.Machine) -> None:
        for layout in self.panels:
            self.pack_layout(layout, machine)

    def pack_layout(self, layout: Layout, machine: _kernels.Machine) -> None:
        coding, panels = self.coding(layout), self.panels[layout]
        for index, matrix in enumerate(layout.matrices):
            tensor, columns = self.tensors[f"{matrix.name}.weight"], layout.columns(index)
            if coding.bits < 16:
                for first, codes in tensor.codes():
                    write_codes(codes, coding, columns[first:], panels)
                if codes.order is not None:
                    self._orders[layout][:] = np.r_[codes.order, matrix.inputs : layout.depth]
                continue
            stored, held = _kernels.Dtype[tensor.dtype], _kernels.Dtype[coding.dtype]
            for first, rows in tensor.slices():
                some = columns[first : first + len(rows)]
                if not machine.pack(rows, stored, some, panels, held) and coding == F16:
                    raise SetupError(
                        f"{matrix.name}.weight is not finite, or too large for float16; "
                        "pass --dtype bfloat16, or use another checkpoint"
                    )

    def copy_part(self, whole: "PackedWeights", rows: Mapping[str, Indices]) -> None:
        """Fills a rank's weights from those of its model. Its `rows` make up whole panels."""
        sources = {layout.key: layout for layout in whole.panels}
        for layout, panels in self.panels.items():
            source = sources[layout.key]
            columns = [
                source.columns(index)[rows.get(f"{matrix.name}.weight", slice(None))]
                for index, matrix in enumerate(source.matrices)
            ]
            panels[:] = whole.panels[source][np.unique(np.concatenate(columns) // PANEL)]
            if layout.calibrated:
                self.input_scales[layout][:] = whole.input_scales[source]

    def replacing(
        self, part: Graph, tensors: Tensors, machine: _kernels.Machine
    ) -> "PackedWeights":
        """A view with other tensors. The matrices of `part` are packed anew, in 16 bits."""
        view = PackedWeights(plan_weights(part), {**self.tensors, **tensors}, dtype=self._dtype)
        view.pack(machine)
        view.plan, view.panels = self.plan | view.plan, self.panels | view.panels
        view.input_scales, view._orders, view.pager = self.input_scales, self._orders, self.pager
        return view

    def borrow(self, nodes: Mapping[Node, Node], other: "PackedWeights") -> None:
        """Gives each of the `nodes` the very panels that its partner has in `other`."""
        for own, theirs in nodes.items():
            self.plan = self.plan | {own: other.plan[theirs]}
            self.tensors = {**self.tensors, **{name: other.tensors[name] for name in own.shapes()}}
            for layout in other.plan[theirs]:
                self.panels[layout] = other.panels[layout]
                if layout in other._orders:
                    self._orders[layout] = other._orders[layout]

    def product(self, layout: Layout) -> "_kernels._Product":
        inputs = self.input_scales.get(layout), self._orders.get(layout)
        return *inputs, self.panels[layout], self.coding(layout), self._bias(layout)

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

    def norm_bias(self, norm: Norm) -> NDArray[np.float32] | None:
        """The kernel centres a norm that has one, so a layer norm with none gets zeros."""
        if not norm.centred:
            return None
        if not norm.bias:
            return np.zeros(padded(norm.size), np.float32)
        return self.vector(f"{norm.name}.bias")

    def floats(self, name: str) -> NDArray[np.float32]:
        return np.array(all_floats(self.tensors[name]))

    def vector(self, name: str, offset: float = 0) -> NDArray[np.float32]:
        values = self.tensors[name].floats() + np.float32(offset)
        return np.pad(values, (0, padded(len(values)) - len(values)))
