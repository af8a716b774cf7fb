"""Turns recorded nodes into a program that C++ replays in one call."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill import numerics
from tokenmill.backends.layers import Attention, Convolution, DeltaRule, Norm
from tokenmill.backends.native import _kernels
from tokenmill.backends.native._kernels import (
    MAX_GROUP,
    PANEL,
    Epilogue,
    Function,
    Index,
    Weighting,
)
from tokenmill.backends.native.caches import NativeCache
from tokenmill.backends.native.layout import linear_layouts
from tokenmill.backends.native.machine import padded, zeros
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.nodes import (
    EmbedNode,
    ExpertsNode,
    LinearNode,
    MixerNode,
    Node,
    NormNode,
    RowNode,
)
from tokenmill.backends.row_ops import Parameter
from tokenmill.weights.tensor import all_floats

Buffer = NDArray[np.float32]
_PASS_COLUMNS = 1024  # At a time, in a row pass with no reduction. They stay in the nearest cache.


def fused_norm(node: Node) -> Norm | None:
    """A linear does the RMS norm that it reads."""
    x = node.inputs[0] if isinstance(node, LinearNode) else None
    return x.norm if isinstance(x, NormNode) and not x.norm.centred and not x.residual else None


def reads(node: Node) -> list[Node]:
    """The values that a node's kernel reads."""
    return [*node.inputs[0].inputs, *node.inputs[1:]] if fused_norm(node) else list(node.inputs)


def with_kernels(nodes: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """All but the norms that only linears read."""
    wanted = {*outputs, *(x for node in nodes for x in reads(node))}
    return [node for node in nodes if node in wanted]


class NativeProgram:
    """Runs `nodes` on the buffers of `inputs`, and leaves `outputs` in theirs."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        *,
        machine: _kernels.Machine,
        weights: PackedWeights,
        cache: NativeCache,
        rows: int,
    ) -> None:
        self._native = _kernels.Program(machine, rows)
        if weights.pager:
            self._native.page(weights.pager)
        self.run = self._native.run
        self._weights, self._cache, self._rows = weights, cache, rows
        self._outputs = outputs
        # Buffers are reused only at the same width, so that their padding stays zero.
        self._free: dict[int, list[Buffer]] = defaultdict(list)
        self.inputs = {node: self._buffer(node) for node in dict.fromkeys(inputs)}
        self.buffers = dict(self.inputs)
        self.embedded: dict[Node, Buffer] = {}  # A row that is `GIVEN` is written here first.
        self.routes: dict[Node, NDArray[np.int32]] = {}  # [rows, chosen]
        self._numbers = {one: number for number, one in enumerate(linear_layouts(weights.plan))}

        nodes = with_kernels(nodes, outputs)
        depth = max((padded(x.width) for node in nodes for x in node.inputs), default=0)
        self._operands = zeros(((rows + PANEL) * (depth + MAX_GROUP),), np.float32)
        last_reader = {x: node for node in nodes for x in reads(node) if x not in outputs}
        for node in nodes:
            spent = [x for x in dict.fromkeys(reads(node)) if last_reader.get(x) is node]
            if (residual := node.residual) and residual in spent:  # Kernels add to it in place.
                spent.remove(residual)
                self.buffers[node] = self.buffers[residual]
            else:
                self.buffers[node] = output = self._buffer(node)
                if residual:
                    copy = Function.load, 0, 0, 0.0, self.buffers[residual], 0, None
                    self._native.row_pass([copy], node.width, node.width, output)
            self._emit(node)
            for x in spent:
                self._free[x.width].append(self.buffers.pop(x))

    def take(self, other: "NativeProgram", rows: range) -> None:
        """Puts the results of a program of the same nodes, or its own, in these rows."""
        if other is self and not rows.start:
            return
        for node in self._outputs:
            self.buffers[node][rows.start : rows.stop] = other.buffers[node][: len(rows)]
        for node, routes in self.routes.items():
            routes[rows.start : rows.stop] = other.routes[node][: len(rows)]

    def _buffer(self, node: Node) -> Buffer:
        free = self._free[node.width]
        return free.pop() if free else zeros((self._rows, padded(node.width)), np.float32)

    def _emit(self, node: Node) -> None:
        weights, output = self._weights, self.buffers[node]
        inputs = [self.buffers[x] for x in reads(node)]
        match node:
            case EmbedNode():
                [layout] = weights.plan[node]
                how = Index[node.by], node.offset, bool(node.residual), node.scale
                self._native.embed(weights.panels[layout], layout.format, node.width, output, *how)
                self.embedded[node] = output
            case NormNode(norm=norm):
                bias = weights.vector(f"{norm.name}.bias") if norm.centred else None
                self._native.normalise(
                    inputs[0], weights.norm(norm), bias, output, bool(node.residual)
                )
            case LinearNode():
                self._linear(node, inputs[0], output)
            case RowNode():
                self._row_pass(node, inputs, output)
            case MixerNode():
                self._mixer(node, inputs, output)
            case ExpertsNode(experts=experts):
                products = list(map(weights.product, weights.plan[node]))
                each = list(zip(products[::2], products[1::2], strict=True))
                routes = self.routes[node] = np.zeros((self._rows, experts.chosen), np.int32)
                kinds = Weighting[experts.weighting], Epilogue[experts.gate]
                self._native.experts(inputs[0], inputs[1], *kinds, each, routes, output)
            case _:
                raise NotImplementedError(f"no native kernel for {type(node).__name__}")

    def _linear(self, node: LinearNode, x: Buffer, output: Buffer) -> None:
        plain = "add" if node.residual else "capped" if node.cap else "store"
        weights, column = self._weights, 0
        for layout in weights.plan[node]:
            self._native.linear(
                x,
                weights.norm(fused_norm(node)),
                weights.product(layout),
                Epilogue[node.activation or node.gate or plain],
                output,
                column,
                self._operands,
                self._numbers[layout],
                node.scale,
                node.cap or 0,
            )
            column += layout.shape[0] * PANEL

    def _row_pass(self, node: RowNode, inputs: list[Buffer], output: Buffer) -> None:
        lines = []
        for function, operands, number, source, columns in node.instructions:
            values, start, indices = None, 0, None
            if isinstance(source, Parameter):  # Its columns are taken now. ZERO is the last.
                values = np.append(self._floats(source.name), np.float32(0))[list(columns)][None]
            elif source is not None and isinstance(columns, range):
                values, start = inputs[source], columns.start
            elif source is not None:
                values, indices = inputs[source], np.array(columns, np.int32)
            first, second, *_ = *operands, 0, 0
            lines.append((Function[function], first, second, number, values, start, indices))
        group = node.group or min(node.width, _PASS_COLUMNS)
        self._native.row_pass(lines, node.width, group, output)

    def _mixer(self, node: MixerNode, inputs: list[Buffer], output: Buffer) -> None:
        op, layout, array = node.op, self._cache.layout, self._cache.arrays[node.op.cache]
        named = zip(node.parts.items(), inputs, strict=True)
        parts = {name: (buffer, columns.start) for (name, columns), buffer in named}
        place, states = (layout.number(op.cache), layout.index[node]), array.view(np.float32)
        match op:
            case Attention():
                norms = self._weights.norm(op.query_norm), self._weights.norm(op.key_norm)
                sinks, bits = self._floats(op.sinks) if op.sinks else None, self._cache.bits
                self._native.attention(parts, op, *norms, sinks, bits, array, *place, output)
            case Convolution():
                taps = np.zeros((op.taps, padded(op.channels)), np.float32)
                taps[:, : op.channels] = self._floats(f"{op.name}.weight").T
                self._native.convolution(parts, op.channels, taps, op.silu, states, *place, output)
            case DeltaRule():
                rates = numerics.exp(self._floats(f"{op.name}.A_log")).astype(np.float32)
                biases = self._floats(f"{op.name}.dt_bias")
                sizes = op.key_heads, op.key_dim, op.value_dim
                self._native.delta_rule(parts, *sizes, rates, biases, states, *place, output)

    def _floats(self, name: str) -> Buffer:
        return np.array(all_floats(self._weights.tensors[name]))
