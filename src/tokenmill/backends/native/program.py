"""Turns recorded nodes into a program that C++ replays in one call."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.interface import Rows, Span
from tokenmill.backends.layers import Norm
from tokenmill.backends.native import _kernels, exchanges
from tokenmill.backends.native._kernels import (
    MAX_GROUP,
    PANEL,
    Epilogue,
    Function,
    Index,
)
from tokenmill.backends.native.caches import NativeCache
from tokenmill.backends.native.experts import add_experts
from tokenmill.backends.native.layout import layouts
from tokenmill.backends.native.machine import padded, zeros
from tokenmill.backends.native.mixers import add_mixer, add_reader
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.nodes import (
    EmbedNode,
    ExpertsNode,
    GatherNode,
    LinearNode,
    LookupNode,
    MediaNode,
    MixerNode,
    Node,
    NormNode,
    PositionsNode,
    ReaderNode,
    ReceiveNode,
    RowNode,
    SendNode,
)
from tokenmill.backends.row_ops import Constants, Parameter

_PASS_COLUMNS = 1024  # At a time, in a row pass with no reduction. They stay in the nearest cache.


def fused_norm(node: Node) -> Norm | None:
    """A linear does the RMS norm that it reads."""
    x = node.inputs[0] if isinstance(node, LinearNode) and node.groups == 1 else None
    return x.norm if isinstance(x, NormNode) and not x.norm.centred and not x.residual else None


def reads(node: Node) -> list[Node]:
    """The values that a node's kernel reads."""
    return [*node.inputs[0].inputs, *node.inputs[1:]] if fused_norm(node) else list(node.inputs)


def with_kernels(nodes: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """All but the norms that only linears read."""
    wanted = {*outputs, *(x for node in nodes for x in reads(node))}
    return [node for node in nodes if node in wanted or not isinstance(node, NormNode)]


class NativeProgram:
    """Runs `nodes` on the buffers of `inputs`, and leaves `outputs` in theirs.

    With `pauses`, it is cut after each of those nodes, and its caller runs the `pieces` in turn.
    """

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
        pauses: Collection[Node] = (),
    ) -> None:
        self._native = _kernels.Program(machine, rows)
        if weights.pager:
            self._native.page(weights.pager)
        self.run, self.pieces = self._native.run, [self._native]
        self._weights, self._cache, self._rows = weights, cache, rows
        self._outputs = outputs
        # Buffers are reused only at the same width, so that their padding stays zero.
        self._free: dict[int, list[Rows]] = defaultdict(list)
        self.inputs = {node: self._buffer(node) for node in dict.fromkeys(inputs)}
        self._hosted = {
            x: self._buffer(x)
            for x in nodes
            if isinstance(x, PositionsNode | LookupNode | MediaNode)
        }
        self.media = next((b for x, b in self._hosted.items() if isinstance(x, MediaNode)), None)
        self.buffers = self.inputs | self._hosted
        self._indices = functools.cache(lambda columns: np.array(columns, np.int32))
        self.embedded: dict[Node, Rows] = {}  # A row that is `GIVEN` is written here first.
        self.routes: dict[Node, NDArray[np.int32]] = {}  # [rows, chosen]
        self._tokens = np.zeros((rows, 1), np.int32)  # For a shard of the embedding.
        self._results = functools.cache(lambda width: zeros((rows, width), np.float32))  # Experts'.
        # Each layout's place in an adapter.
        self._numbers = {one: at for at, one in enumerate(layouts(weights.plan, LinearNode))}

        nodes = [node for node in with_kernels(nodes, outputs) if node not in self._hosted]
        linears = (node for node in nodes if isinstance(node, LinearNode))
        depth = max((padded(n.inputs[0].width) + n.groups * MAX_GROUP for n in linears), default=0)
        self._operands = zeros(((rows + PANEL) * depth,), np.float32)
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
            if node in pauses and node is not nodes[-1]:
                self._native = _kernels.Program(machine, rows)
                self.pieces.append(self._native)

    def prepare(self, tokens: list[int], spans: list[Span]) -> None:
        """Before `run`: writes the rows that the host works out."""
        if len(tokens) > self._rows:
            raise ValueError("the row count is outside the buffers")
        self._tokens[: len(tokens), 0] = tokens
        for node, buffer in self._hosted.items():
            if isinstance(node, LookupNode):
                rows = node.lookup.read(self._weights.tensors, tokens, spans)
                buffer[: len(rows), : node.width] = rows
            elif isinstance(node, MediaNode):
                buffer[: len(tokens)] = 0
            else:
                at = [row for span in spans for row in span.places(node.width)]
                buffer[: len(at), : node.width] = at
            # A later node may have left NaN in the padding.
            buffer[: sum(span.length for span in spans), node.width :] = 0

    def take(self, other: "NativeProgram", rows: range) -> None:
        """Puts the results of a program of the same nodes, or its own, in these rows."""
        if other is self and not rows.start:
            return
        for node in self._outputs:
            self.buffers[node][rows.start : rows.stop] = other.buffers[node][: len(rows)]
        for node, routes in self.routes.items():
            routes[rows.start : rows.stop] = other.routes[node][: len(rows)]

    def _buffer(self, node: Node) -> Rows:
        free = self._free[node.width]
        return free.pop() if free else zeros((self._rows, padded(node.width)), np.float32)

    def _emit(self, node: Node) -> None:
        weights, output = self._weights, self.buffers[node]
        inputs = [self.buffers[x] for x in reads(node)]
        match node:
            case EmbedNode():
                [layout] = weights.plan[node]
                how = Index[node.by], node.offset, bool(node.residual), node.scale
                self._native.embed(
                    weights.panels[layout], weights.coding(layout), node.width, output, *how
                )
                self.embedded[node] = output
                if node.shares:
                    self._exchange(exchanges.gather_rows, node.shares, self._tokens, output)
            case NormNode(norm=norm):
                self._native.normalise(
                    inputs[0],
                    weights.norm(norm),
                    weights.norm_bias(norm),
                    output,
                    bool(node.residual),
                )
            case LinearNode():
                self._linear(node, inputs[0], output)
            case RowNode():
                self._row_pass(node, inputs, output)
            case MixerNode():
                add_mixer(self._native, node, weights, self._cache, inputs, output)
            case ReaderNode():
                add_reader(self._native, node, weights, self._cache, inputs, output)
            case ExpertsNode():
                self._experts(node, inputs, output)
            case GatherNode():
                self._exchange(exchanges.gather_columns, node.shares, inputs[0], output, node.adds)
            case SendNode():
                self._exchange(exchanges.send, node.peers, inputs[0])
            case ReceiveNode():
                self._exchange(exchanges.receive, node.peers, output)
            case _:
                raise NotImplementedError(f"no native kernel for {type(node).__name__}")

    def _exchange(self, function: Callable[..., None], *arguments: object) -> None:
        self._native.exchange(functools.partial(function, *arguments))

    def _linear(self, node: LinearNode, x: Rows, output: Rows) -> None:
        plain = "add" if node.residual else "capped" if node.cap else "store"
        epilogue = Epilogue[node.activation or node.gate or plain]
        weights, column = self._weights, 0
        # Where gate and up run apart, the first stores its results, and the second reads them.
        apart = node.gated and len(weights.plan[node]) > 1
        for index, layout in enumerate(weights.plan[node]):
            self._native.linear(
                x,
                weights.norm(fused_norm(node)),
                weights.product(layout),
                Epilogue.store if apart and index == 0 else epilogue,
                output,
                column,
                self._operands,
                self._numbers[layout],
                node.scale,
                node.cap or 0,
                has_gates=apart and index > 0,
                groups=node.groups,
            )
            column += 0 if apart else layout.shape[0] * PANEL

    def _experts(self, node: ExpertsNode, inputs: list[Rows], output: Rows) -> None:
        experts, shard = node.experts, None
        routes = self.routes[node] = np.zeros((self._rows, experts.chosen), np.int32)
        if node.shares:
            results = self._results(experts.chosen * output.shape[1])
            gather = functools.partial(exchanges.gather_rows, node.shares, routes, results)
            shard = experts.first, node.inputs[1].width, results, gather
        add_experts(self._native, node, self._weights, inputs, routes, output, node.adds, shard)

    def _row_pass(self, node: RowNode, inputs: list[Rows], output: Rows) -> None:
        lines = []
        for function, operands, number, source, columns in node.instructions:
            values, start, indices = None, 0, None
            if isinstance(source, Parameter | Constants):
                own = (
                    self._weights.floats(source.name) + np.float32(source.offset)
                    if isinstance(source, Parameter)
                    else source.values
                )
                # Its columns are taken now. ZERO is the last.
                values = np.append(own, 0).astype(np.float32)[self._indices(columns)][None]
            elif source is not None and isinstance(columns, range):
                values, start = inputs[source], columns.start
            elif source is not None:
                values, indices = inputs[source], self._indices(columns)
            first, second, *_ = *operands, 0, 0
            lines.append((Function[function], first, second, number, values, start, indices))
        group = node.group or min(node.width, _PASS_COLUMNS)
        self._native.row_pass(lines, node.width, group, output)
