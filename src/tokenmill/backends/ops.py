"""The ops that models are written against. `row_ops.py` has the arithmetic between them."""

from typing import Protocol

from tokenmill.backends.layers import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    Gate,
    Index,
    Matrix,
    MixingOp,
    Norm,
)
from tokenmill.backends.nodes import (
    EmbedNode,
    ExpertsNode,
    FeaturesNode,
    Instruction,
    LinearNode,
    MixerNode,
    Node,
    NormNode,
    RowNode,
)
from tokenmill.backends.row_ops import Columns, Expression, Parameter, Value


class Ops:
    """Records a model's calls as `nodes`, in the order in which they are to run."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._computed: dict[Value, Node] = {}
        self._fused: set[Value] = set()  # The expressions that are part of some pass.

    def features(self, width: int) -> Value:
        """Rows that the caller gives, in place of tokens."""
        return self._add(FeaturesNode(width, ()))

    def embed(
        self,
        table: Matrix,
        by: Index = "token",
        *,
        offset: int = 0,
        scale: float = 1.0,
        residual: Value | None = None,
    ) -> Value:
        inputs, adds = self._inputs(residual), bool(residual)
        return self._add(EmbedNode(table.inputs, inputs, table, by, offset, scale, adds=adds))

    def norm(self, x: Value, norm: Norm, *, residual: Value | None = None) -> Value:
        return self._add(NormNode(x.width, self._inputs(x, residual), norm, adds=bool(residual)))

    def linear(
        self,
        x: Value,
        *matrices: Matrix,
        scale: float = 1.0,
        cap: float | None = None,
        residual: Value | None = None,
    ) -> Value:
        """The products side by side, scaled, and then either capped or added to the residual."""
        inputs, width = self._inputs(x, residual), sum(matrix.outputs for matrix in matrices)
        node = LinearNode(width, inputs, matrices, scale=scale, cap=cap, adds=bool(residual))
        return self._add(node)

    def gated(self, x: Value, *matrices: Matrix, gate: Gate = "swiglu") -> Value:
        """The first half of the products is the gate, and the second its `up`."""
        width = sum(matrix.outputs for matrix in matrices) // 2
        return self._add(LinearNode(width, self._inputs(x), matrices, gate))

    def activated(self, x: Value, matrix: Matrix, activation: Activation) -> Value:
        return self._add(LinearNode(matrix.outputs, self._inputs(x), (matrix,), None, activation))

    def experts(self, x: Value, scores: Value, experts: Experts, *, residual: Value) -> Value:
        inputs = self._inputs(x, scores, residual)
        return self._add(ExpertsNode(x.width, inputs, experts, adds=True))

    def attention(
        self, op: Attention, query: Value, key: Value, value: Value, gate: Value | None = None
    ) -> Value:
        """Caches the keys and values, and attends. The sigmoid of `gate` scales the result."""
        gates = {"gate": gate} if gate else {}
        return self._mix(op, query.width, {"query": query, "key": key, "value": value, **gates})

    def shared_attention(self, op: Attention, query: Value, earlier: Value) -> Value:
        """Attends over the keys and values that the `earlier` call of `attention` has cached."""
        if not (isinstance(earlier, MixerNode) and earlier.op.cache == op.cache):
            raise ValueError("layers that share a cache need the same KV heads and window")
        return self._mix(op, query.width, {"query": query}, earlier.cache_of or earlier)

    def convolution(self, op: Convolution, x: Value) -> Value:
        return self._mix(op, x.width, {"x": x})

    def delta_rule(
        self, op: DeltaRule, query: Value, key: Value, value: Value, beta: Value, decay: Value
    ) -> Value:
        parts = {"query": query, "key": key, "value": value, "beta": beta, "decay": decay}
        return self._mix(op, value.width, parts)

    def computed(self, value: Value) -> Node:
        """The node that holds a value. Row ops get a pass for it."""
        if isinstance(value, Node):
            return value
        if value not in self._computed:
            self._computed[value] = self._add(self._fuse(value))
        return self._computed[value]

    def _fuse(self, result: Value) -> RowNode:
        inputs: dict[Node, int] = {}
        lines: dict[Value, int] = {}
        instructions: list[Instruction] = []
        group: int | None = None
        # An expression that a second pass needs gets a pass of its own, or a stream of row ops
        # would be computed from its start in each layer.
        apart = self._computed.keys() if result in self._fused else self._fused

        def line(value: Value) -> int:
            if value not in lines:
                instructions.append(instruction(value))
                lines[value] = len(instructions) - 1
            return lines[value]

        def instruction(value: Value) -> Instruction:
            nonlocal group
            if isinstance(value, Columns):
                return load(value.source, value.columns)
            if not isinstance(value, Expression) or (value in apart and value.operands):
                return load(value, range(value.width))
            if group and value.group not in (None, group):  # A pass has one size of group.
                return load(value, range(value.width))
            group = group or value.group
            self._fused.add(value)
            return Instruction(value.function, tuple(map(line, value.operands)), value.number)

        def load(source: Value, columns: range | tuple[int, ...]) -> Instruction:
            if isinstance(source, Parameter):
                return Instruction("load", source=source, columns=columns)
            number = inputs.setdefault(self.computed(source), len(inputs))
            return Instruction("load", source=number, columns=columns)

        line(result)
        return RowNode(result.width, tuple(inputs), tuple(instructions), group)

    def _mix(
        self,
        op: MixingOp,
        width: int,
        parts: dict[str, Value],
        cache_of: MixerNode | None = None,
    ) -> Node:
        inputs, columns = [], {}
        for name, part in parts.items():
            source, start = part, 0
            if isinstance(part, Columns) and isinstance(part.columns, range):
                source, start = part.source, part.columns.start
            inputs.append(self.computed(source))
            columns[name] = slice(start, start + part.width)
        return self._add(MixerNode(width, tuple(inputs), op, columns, cache_of))

    def _inputs(self, *values: Value | None) -> tuple[Node, ...]:
        return tuple(self.computed(value) for value in values if value)

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node


class Model(Protocol):
    def forward(self, ops: Ops) -> Value:
        """From the step's tokens to their logits, or in an encoder to their states."""
