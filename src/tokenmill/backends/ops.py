"""The ops that models are written against. `row_ops.py` has the arithmetic between them."""

from collections.abc import Hashable
from typing import Protocol, cast

from tokenmill.backends.entries import Entries, EntryAttention, Indexer, Pooling, Reading, ReadingOp
from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.layers import (
    GATES,
    Activation,
    Attention,
    Convolution,
    Experts,
    Gate,
    Index,
    Matrix,
    MixingOp,
    Norm,
    Recurrence,
)
from tokenmill.backends.lookups import Lookup
from tokenmill.backends.nodes import (
    EmbedNode,
    EntrySource,
    ExpertsNode,
    FeaturesNode,
    Instruction,
    LinearNode,
    LookupNode,
    MediaNode,
    MixerNode,
    Node,
    NormNode,
    PositionsNode,
    ReaderNode,
    RowNode,
)
from tokenmill.backends.row_ops import Columns, Constants, Expression, Parameter, Value


class Ops:
    """Records a model's calls as `nodes`, in the order in which they are to run."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.shared: dict[Hashable, Value] = {}  # For a model: what a layer leaves for later ones.
        self.streams: list[Value] = []  # A model lists its residual stream here, for draft heads.
        self.pauses: set[Node] = set()
        self._computed: dict[Value, Node] = {}
        self._fused: set[Value] = set()  # The expressions that are part of some pass.

    def features(self, width: int) -> Value:
        """Rows that the caller gives, in place of tokens."""
        return self._add(FeaturesNode(width, ()))

    def positions(self) -> Value:
        return self._once(PositionsNode, 1)

    def coordinates(self) -> Value:
        """Three for each row, as a `Rotary` with axes takes them."""
        return self._once(PositionsNode, 3)

    def media(self, width: int) -> Value:
        """The columns of `Batch.embeddings` past the embedding's own. Every call has one width."""
        return self._once(MediaNode, width)

    def lookup(self, lookup: Lookup) -> Value:
        return self._add_early(LookupNode(lookup.width, (), lookup))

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

    def grouped(self, x: Value, matrix: Matrix) -> Value:
        """Each run of `matrix.inputs` columns, times its own share of the matrix's rows.

        The runs and the shares are multiples of 16.
        """
        groups = x.width // matrix.inputs
        return self._add(LinearNode(matrix.outputs, self._inputs(x), (matrix,), groups=groups))

    def expand(
        self,
        x: Value,
        matrices: tuple[Matrix, ...],
        function: Gate | Activation,
        limit: float | None = None,
    ) -> Value:
        """An MLP's first half. With a `Gate`, the products are the gates and then their `up`."""
        inputs, width = self._inputs(x), sum(matrix.outputs for matrix in matrices)
        if function in GATES:
            node = LinearNode(width // 2, inputs, matrices, cast(Gate, function), cap=limit)
        else:
            node = LinearNode(width, inputs, matrices, activation=cast(Activation, function))
        return self._add(node)

    def experts(
        self,
        x: Value,
        scores: Value,
        experts: Experts,
        weights: Value | None = None,
        *,
        residual: Value | None = None,
    ) -> Value:
        """`weights` has one for each expert, if their weighting is `given`."""
        inputs = self._inputs(x, scores, weights, residual)
        return self._add(ExpertsNode(x.width, inputs, experts, adds=bool(residual)))

    def attention(
        self, op: Attention, query: Value, key: Value, value: Value, gate: Value | None = None
    ) -> Value:
        """Caches the keys and values, and attends. The sigmoid of `gate` scales the result."""
        return self._mix(op, query.width, query=query, key=key, value=value, gate=gate)

    def shared_attention(self, op: Attention, query: Value, earlier: Value) -> Value:
        """Attends over the keys and values that the `earlier` call of `attention` has cached."""
        if not (isinstance(earlier, MixerNode) and earlier.op.cache == op.cache):
            raise ValueError("layers that share a cache need the same KV heads and window")
        return self._mix(op, query.width, earlier.cache_of or earlier, query=query)

    def cross_attention(self, op: Attention, query: Value) -> Value:
        """Attends to the source. The nth call reads what the encoder's nth `write_source` wrote."""
        return self._mix(op, query.width, query=query)

    def write_source(self, op: Attention, key: Value, value: Value) -> Value:
        """In an encoder: caches keys and values in its decoder's blocks. It gives no columns."""
        return self._mix(op, 0, key=key, value=value)

    def pause(self) -> None:
        """In an encoder: other work may run at this point of `Encoder.encode_in_pieces`."""
        self.pauses.add(self.nodes[-1])

    def convolution(self, op: Convolution, x: Value) -> Value:
        return self._mix(op, x.width, x=x)

    def recurrence(
        self,
        op: Recurrence,
        query: Value,
        key: Value,
        value: Value,
        decay: Value,
        beta: Value | None = None,
    ) -> Value:
        return self._mix(op, value.width, query=query, key=key, value=value, beta=beta, decay=decay)

    def store(self, x: Value, *, every: int = 1, window: int | None = None) -> Value:
        """Caches rows as `Entries`. What it gives has no columns: it is for the next two ops."""
        return self._mix(Entries(x.width, every, window), 0, x=x)

    def choose(
        self, op: Indexer, query: Value, stored: Value, weights: Value | None = None
    ) -> Value:
        """Without `weights`, each head has 1."""
        return self._read(op, op.budget, [_source(stored)], query=query, weights=weights)

    def entry_attention(self, op: EntryAttention, query: Value, *readings: Reading) -> Value:
        """Under one softmax, over one cache or two. Only the last may have `chosen` entries."""
        sources = [_source(*reading) for reading in readings]
        width = op.heads * op.value_dim
        return self._read(op, width, sources, query=query, chosen=readings[-1].chosen)

    def pool(self, op: Pooling, x: Value) -> Value:
        is_within_a_block = BLOCK_SIZE % op.size == 0 and not op.overlaps
        stored = self.store(x, window=1 if is_within_a_block else (1 + op.overlaps) * op.size)
        return self._read(op, op.width, [_source(stored)])

    def computed(self, value: Value) -> Node:
        """The node that holds a value. Row ops get a pass for it.

        A model calls this for a value that several passes read, or each would work it out again.
        """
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
            if isinstance(source, Parameter | Constants):
                return Instruction("load", source=source, columns=columns)
            number = inputs.setdefault(self.computed(source), len(inputs))
            return Instruction("load", source=number, columns=columns)

        line(result)
        return RowNode(result.width, tuple(inputs), tuple(instructions), group)

    def _mix(
        self, op: MixingOp, width: int, cache_of: MixerNode | None = None, **parts: Value | None
    ) -> Node:
        inputs, columns = self._parts(parts)
        return self._add(MixerNode(width, inputs, op, columns, cache_of))

    def _read(
        self, op: ReadingOp, width: int, sources: list[EntrySource], **parts: Value | None
    ) -> Node:
        inputs, columns = self._parts(parts)
        return self._add(ReaderNode(width, inputs, op, columns, tuple(sources)))

    def _parts(self, parts: dict[str, Value | None]) -> tuple[tuple[Node, ...], dict[str, slice]]:
        """The nodes that hold them, and their columns there."""
        inputs, columns = [], {}
        for name, part in parts.items():
            if part is None:
                continue
            source, start = part, 0
            if isinstance(part, Columns) and isinstance(part.columns, range):
                source, start = part.source, part.columns.start
            inputs.append(self.computed(source))
            columns[name] = slice(start, start + part.width)
        return tuple(inputs), columns

    def _inputs(self, *values: Value | None) -> tuple[Node, ...]:
        return tuple(self.computed(value) for value in values if value)

    def _once(self, kind: type[Node], width: int) -> Value:
        found = (node for node in self.nodes if type(node) is kind and node.width == width)
        return next(found, None) or self._add_early(kind(width, ()))

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def _add_early(self, node: Node) -> Node:
        """Just after the embedding, where a step still has all of its rows."""
        self.nodes.insert(1, node)
        return node


def _source(stored: Value, chosen: Value | None = None) -> EntrySource:
    assert isinstance(stored, MixerNode)
    if not isinstance(chosen, ReaderNode):
        return EntrySource(stored)
    return EntrySource(stored, chosen.sources[0].entries.every // EntrySource(stored).entries.every)


class Model(Protocol):
    """An architecture, as `Graph` records it."""

    def forward(self, ops: Ops) -> Value:
        """From the step's tokens to their logits, or in an encoder to their states."""
