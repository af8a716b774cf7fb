"""Turns recorded nodes into a program that C++ replays in one call."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.graph import (
    AttentionNode,
    DeltaNode,
    EmbedNode,
    ExpertsNode,
    LinearNode,
    Node,
    NormNode,
)
from tokenmill.backends.native import _kernels
from tokenmill.backends.native._kernels import MAX_GROUP, PANEL, Epilogue, Index, Weighting
from tokenmill.backends.native.caches import NativeCache, delta_dim
from tokenmill.backends.native.layout import linear_layouts
from tokenmill.backends.native.machine import padded, zeros
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.ops import Norm
from tokenmill.weights.tensor import all_floats

Buffer = NDArray[np.float32]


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


class Program:
    """Runs `nodes` on the buffers of `inputs`, and leaves `outputs` in theirs."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        *,
        machine: _kernels.Machine,
        weights: PackedWeights,
        caches: NativeCache,
        rows: int,
    ) -> None:
        self._native = _kernels.Program(machine, rows)
        self.run = self._native.run
        self._weights, self._caches, self._rows = weights, caches, rows
        self._outputs = outputs
        self._layers = Counter[bool]()  # So far, by whether they are in recent entries.
        # Buffers are reused only at the same width, so that their padding stays zero.
        self._free: dict[int, list[Buffer]] = defaultdict(list)
        self.inputs = {node: self._buffer(node) for node in inputs}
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
            if residual := node.residual:
                assert residual in spent, "a residual is added in place, so it is read last"
                spent.remove(residual)
                self.buffers[node] = self.buffers[residual]
            else:
                self.buffers[node] = self._buffer(node)
            self._emit(node)
            for x in spent:
                self._free[x.width].append(self.buffers.pop(x))

    def take(self, other: "Program", rows: range) -> None:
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
            case AttentionNode():
                self._attention(node, inputs[0], output)
            case DeltaNode():
                self._delta(node, inputs[0], output)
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

    def _attention(self, node: AttentionNode, qkv: Buffer, output: Buffer) -> None:
        weights, caches, attention = self._weights, self._caches, node.attention
        cache = caches.recent if attention.window and caches.recent is not None else caches.blocks
        recent = cache is caches.recent
        self._native.attention(
            qkv,
            attention,
            weights.norm(attention.query_norm),
            weights.norm(attention.key_norm),
            weights.tensors[attention.sinks].floats() if attention.sinks else None,
            cache,
            recent,
            caches.bits,
            self._next_layer(recent) % cache.shape[1],
            output,
        )

    def _delta(self, node: DeltaNode, inputs: Buffer, output: Buffer) -> None:
        net, tensors, recent = node.net, self._weights.tensors, self._caches.recent
        rates, biases = (tensors[f"{net.name}.{name}"].floats() for name in ("A_log", "dt_bias"))
        columns = [net.columns(head, grouped=net.grouped) for head in range(net.value_heads)]
        stored = all_floats(tensors[f"{net.name}.conv1d.weight"])
        taps = np.zeros((net.value_heads, net.taps, 3, delta_dim(net)), np.float32)
        for head, own in enumerate(taps):
            starts = net.columns(head, grouped=False)
            for part, size in enumerate((net.key_dim, net.key_dim, net.value_dim)):
                own[:, part, :size] = stored[starts[part] : starts[part] + size].T
        self._native.delta(
            inputs,
            net.key_dim,
            list(zip(columns, np.exp(rates).tolist(), biases.tolist(), strict=True)),
            taps,
            self._weights.norm(net.norm),
            None if recent is None else recent.view(np.float32),
            self._next_layer(True),
            output,
        )

    def _next_layer(self, recent: bool) -> int:
        self._layers[recent] += 1
        return self._layers[recent] - 1
