"""Rewrites a stage's nodes as one tensor shard runs them."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.entries import EntryAttention
from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import Attention, Convolution, Matrix, Recurrence
from tokenmill.backends.nodes import (
    EmbedNode,
    ExpertsNode,
    GatherNode,
    Instruction,
    LinearNode,
    MixerNode,
    Node,
    ReaderNode,
    RowNode,
    rewired,
)
from tokenmill.backends.row_ops import ZERO, compact
from tokenmill.backends.shards.ranks import Held, Peers, Rank, Shares
from tokenmill.backends.shards.shares import Heads, even_rows, evenly, needs, plan_columns
from tokenmill.weights.tensor import Indices

Mask = NDArray[np.bool_]


class Shard:
    """One shard's `nodes`, and for each tensor of which it has only a part, its `rows`."""

    def __init__(self, stage: Graph, rank: Rank, peers: Peers) -> None:
        self.nodes: list[Node] = []
        self.rows: dict[str, Indices] = {}
        self._rank, self._peers = rank, peers
        self._own: dict[Node, Node] = {}  # What stands for each of the stage's nodes here.
        self._places: dict[Node, Indices] = {}  # Of each of that node's columns in its stand-in.
        rewritten: dict[Node, Node] = {}
        held, gathered = plan_columns(stage.nodes, stage.precise, rank.shards)
        for node in stage.nodes:
            columns = held[node][rank.shard]
            own = rewired(self._rewrite(node, held[node]), rewritten)
            if node in gathered:
                residual = (own.residual,) if own.residual else ()
                inputs = own.inputs[:-1] if residual else own.inputs
                part = rewritten[node] = self._add(replace(own, inputs=inputs, adds=False))
                shares, columns = self._shares(held[node]), np.ones_like(columns)
                own = GatherNode(node.width, (part, *residual), shares, adds=node.adds)
            rewritten.setdefault(node, self._add(own))
            self._own[node], self._places[node] = own, columns.cumsum() - 1

    def _rewrite(self, node: Node, held: Held) -> Node:
        columns = held[self._rank.shard]
        read = [some[self._rank.shard] for some in needs(node, held)]
        own = replace(
            node, width=int(columns.sum()), inputs=tuple(self._own[x] for x in node.inputs)
        )
        match own:
            case EmbedNode(by="token", adds=False):
                rows = even_rows([own.table.outputs], self._rank.shards)  # As a tied head has them.
                table = self._matrix(own.table, rows[self._rank.shard])
                return replace(own, table=table, shares=self._shares(rows))
            case LinearNode():
                inputs = tuple(map(self._take, node.inputs, read))
                return replace(self._linear(own, columns), inputs=inputs)
            case ExpertsNode() if len(own.experts.each) > 1:
                return self._experts(own)
            case RowNode():
                lines = (self._instruction(node, one, columns) for one in own.instructions)
                return replace(own, instructions=tuple(lines))
            case MixerNode() | ReaderNode() if node.inputs:
                inputs, slices = zip(*map(self._part, node.inputs, read), strict=True)
                parts = dict(zip(own.parts, slices, strict=True))
                return self._mixer(replace(own, inputs=inputs, parts=parts), columns)
        return own

    def _linear(self, node: LinearNode, columns: Mask) -> LinearNode:
        ends = np.cumsum([matrix.outputs for matrix in node.matrices])
        rows = np.split(np.tile(columns, 1 + node.gated), ends[:-1])
        matrices = tuple(map(self._matrix, node.matrices, rows))
        groups = int(columns.reshape(node.groups, -1).any(1).sum())
        return replace(node, matrices=matrices, groups=groups)

    def _experts(self, node: ExpertsNode) -> ExpertsNode:
        held = evenly(len(node.experts.each), self._rank.shards)
        first, last = np.flatnonzero(held[self._rank.shard])[[0, -1]].tolist()
        experts = replace(node.experts, each=node.experts.each[first : last + 1], first=first)
        return replace(node, experts=experts, shares=self._shares(held))

    def _mixer(self, node: MixerNode | ReaderNode, columns: Mask) -> Node:
        op = node.op
        if isinstance(op, Convolution):
            self._keep(op.shapes(), columns)
            op = replace(op, channels=node.width)
        elif heads := Heads.of(node, self._rank.shards):
            shared, own = (some[self._rank.shard] for some in heads)
            if isinstance(op, Attention | EntryAttention):
                self._keep(filter(None, [op.sinks]), own)
                op = replace(op, kv_heads=int(shared.sum()), heads=int(own.sum()))
            elif isinstance(op, Recurrence):
                self._keep(op.shapes(), own)
                op = replace(op, key_heads=int(shared.sum()), value_heads=int(own.sum()))
        return replace(node, op=op)  # type: ignore[arg-type]

    def _instruction(self, node: Node, line: Instruction, columns: Mask) -> Instruction:
        if line.function != "load":
            return line
        read = np.array(line.columns)[columns]
        if isinstance(line.source, int):
            read = np.where(read == ZERO, ZERO, self._places[node.inputs[line.source]][read])
        return line._replace(columns=compact(read.tolist()))

    def _part(self, x: Node, columns: Mask) -> tuple[Node, slice]:
        """A node that has these of its columns side by side, and where."""
        first, last = self._places[x][columns][[0, -1]].tolist()
        if last + 1 - first == columns.sum():
            return self._own[x], slice(first, last + 1)
        return (own := self._take(x, columns)), slice(0, own.width)

    def _take(self, x: Node, columns: Mask) -> Node:
        """A node that has just these of its columns."""
        own, places = self._own[x], self._places[x][columns]
        if len(places) == own.width:
            return own
        load = Instruction("load", source=0, columns=compact(places.tolist()))
        return self._add(RowNode(len(places), (own,), (load,), None))

    def _matrix(self, matrix: Matrix, rows: Mask) -> Matrix:
        self._keep(matrix.shapes(), rows)
        return replace(matrix, outputs=int(rows.sum()))

    def _keep(self, names: Iterable[str], rows: Mask) -> None:
        if rows.all():
            return
        own = np.flatnonzero(rows)
        for name in names:
            kept = self.rows.setdefault(name, own)
            assert np.array_equal(kept, own), f"two nodes share {name} out in different ways"

    def _shares(self, held: Held) -> Shares:
        return Shares(held, self._rank.shard, self._peers)

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node
