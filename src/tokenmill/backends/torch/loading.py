"""A checkpoint's tensors on the device."""

import copy
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tokenmill.backends.entries import EntryAttention, Indexer, Pooling
from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import (
    GATES,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    LongRope,
    Matrix,
    Norm,
    Recurrence,
    Rotary,
)
from tokenmill.backends.nodes import (
    EmbedNode,
    ExpertsNode,
    LinearNode,
    MixerNode,
    Node,
    NormNode,
    ReaderNode,
    RowNode,
)
from tokenmill.backends.row_ops import Constants, Parameter
from tokenmill.backends.torch.layout import Layout, Sets, plan_weights
from tokenmill.backends.torch.packing import FLOATS, pack, packing_of, quantise
from tokenmill.backends.torch.reference_math import each
from tokenmill.backends.torch.weights import (
    AttentionWeights,
    ConvolutionWeights,
    EntryAttentionWeights,
    ExpertsWeights,
    IndexerWeights,
    NormWeight,
    Part,
    PoolingWeights,
    RecurrenceWeights,
    RowWeights,
    Weight,
    empty_rows,
    places,
)
from tokenmill.weights.dummy import RandomTensor
from tokenmill.weights.rows import SomeRows
from tokenmill.weights.tensor import Tensor, Tensors, all_floats

_SLICE_WEIGHTS = 1 << 24  # Are quantised at a time, which bounds the memory for it.


class DeviceWeights:
    """What each node of the graph reads. A tied head is the embedding itself, unless rounded."""

    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        bits: int,
        context: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.tensors, self._context, self.dtype, self.device = tensors, context, dtype, device
        self._turns_of: dict[Rotary, torch.Tensor] = {}
        self._indices = functools.cache(  # Layers repeat them.
            lambda columns: torch.tensor(columns, dtype=torch.int32, device=device)
        )
        self.tables: dict[Matrix, Part] = {}
        self.of: dict[Node, Any] = {}  # As the node's kernel takes them.
        self._load(graph, bits)

    def borrow(self, nodes: Mapping[Node, Node], other: "DeviceWeights") -> None:
        """Gives each of the `nodes` the very tensors that its partner has in `other`."""
        for own, theirs in nodes.items():
            if isinstance(own, EmbedNode):
                self.tables[own.table] = other.tables[own.table]
            else:
                self.of[own] = other.of[theirs]

    def replacing(self, graph: Graph, tensors: Tensors) -> "DeviceWeights":
        """A view with other tensors. The nodes that read them are loaded anew, and not rounded."""
        view = copy.copy(self)
        view.tensors = {**self.tensors, **tensors}
        view.tables, view.of = self.tables.copy(), self.of.copy()
        nodes = []
        for node in graph.readers(tensors):
            if isinstance(node, LinearNode) and not any(
                f"{matrix.name}.weight" in tensors for matrix in node.matrices
            ):
                bias = view._bias([node.matrices], node.gated)
                view.of[node] = replace(self.of[node], bias=bias)
            else:
                nodes.append(node)
        if nodes:
            view._load(graph.only(nodes), 16)
        return view

    def matrix(self, tensor: Tensor) -> torch.Tensor:
        values = empty_rows(tensor.shape[0], tensor.shape[1], self.dtype, self.device)
        if isinstance(tensor, SomeRows) and isinstance(tensor.whole, RandomTensor):
            return values.copy_(self.matrix(tensor.whole)[tensor.rows])
        if isinstance(tensor, RandomTensor):  # The host would take a minute over a large model.
            generator = torch.Generator(self.device).manual_seed(tensor.seed)
            return values.normal_(0, tensor.deviation, generator=generator)
        for first, rows in tensor.slices():
            stored = torch.tensor(rows, device=self.device).view(FLOATS[tensor.dtype])
            values[first : first + len(rows)] = stored
        return values

    def _load(self, graph: Graph, bits: int) -> None:
        codings = {name: one.coding for name, one in self.tensors.items() if one.coding}
        plan, part = plan_weights(graph, bits, codings), functools.cache(self._part)
        for node in graph.nodes:
            match node:
                case EmbedNode():
                    self.tables[node.table] = part(plan[node][0], False)
                case LinearNode():
                    takes_turns = node.gated and len(plan[node]) == 1
                    parts = tuple(part(layout, takes_turns) for layout in plan[node])
                    self.of[node] = self._linear(node, parts)
                case NormNode():
                    self.of[node] = self._norm(node.norm)
                case ExpertsNode():
                    self.of[node] = self._experts(node.experts, plan[node])
                case RowNode():
                    self.of[node] = self._row_pass(node)
                case MixerNode(op=Attention() as op):
                    self.of[node] = self._attention(op)
                case MixerNode(op=Convolution() as op):
                    taps = self._floats(f"{op.name}.weight").T.contiguous()
                    bias = self._floats(f"{op.name}.bias") if op.bias else None
                    self.of[node] = ConvolutionWeights(op, taps, bias)
                case MixerNode(op=DeltaRule() as op):
                    rates = each(torch.exp, self._floats(f"{op.name}.A_log"))
                    self.of[node] = RecurrenceWeights(op, rates, self._floats(f"{op.name}.dt_bias"))
                case MixerNode(op=Recurrence() as op):
                    self.of[node] = RecurrenceWeights(op)
                case ReaderNode(op=Pooling() as op):
                    self.of[node] = PoolingWeights(op, self._floats(op.bias) if op.bias else None)
                case ReaderNode(op=Indexer() as op):
                    self.of[node] = IndexerWeights(op, self._context)
                case ReaderNode(op=EntryAttention() as op):
                    sinks = self._floats(op.sinks) if op.sinks else None
                    self.of[node] = EntryAttentionWeights(op, sinks)

    def _attention(self, op: Attention) -> AttentionWeights:
        if op.rotary and op.rotary not in self._turns_of:
            self._turns_of[op.rotary] = self._turns(op.rotary)
        bias = None
        if op.bias:
            bias = self._floats(op.bias.name)[list(op.bias.buckets)].T.contiguous()
        return AttentionWeights(
            op,
            self._turns_of[op.rotary] if op.rotary else None,
            self._norm(op.query_norm) if op.query_norm else None,
            self._norm(op.key_norm) if op.key_norm else None,
            self._floats(op.sinks) if op.sinks else None,
            self._indices(op.rotary.axes) if op.rotary and op.rotary.axes else None,
            bias,
        )

    def _linear(self, node: LinearNode, parts: tuple[Part, ...]) -> Weight:
        bias = self._bias([node.matrices], node.gated)
        return Weight(parts, bias, node.gate or node.activation, node.scale, node.cap, node.groups)

    def _experts(self, experts: Experts, layouts: list[Layout]) -> ExpertsWeights:
        *ups, down = layouts
        gated = experts.gate in GATES
        parts = tuple(self._part(layout, gated and len(ups) == 1) for layout in ups)
        bias = self._bias([one.inputs for one in experts.each], gated)
        up = Weight(parts, bias, experts.gate, cap=experts.limit)
        lower = Weight((self._part(down, False),), self._bias(down.sets, False))
        return ExpertsWeights(experts, up, lower)

    def _row_pass(self, node: RowNode) -> RowWeights:
        weights = RowWeights(node, {}, {})
        for line, (*_, source, columns) in enumerate(node.instructions):
            if isinstance(source, Parameter):
                weights.parameters[line] = self._floats(source.name).flatten() + source.offset
            elif isinstance(source, Constants):
                values = torch.tensor(source.values, dtype=torch.float32, device=self.device)
                weights.parameters[line] = values
            if columns and not isinstance(columns, range):
                weights.indices[line] = self._indices(columns)
        return weights

    def _part(self, layout: Layout, takes_turns: bool) -> Part:
        """No more than one matrix at a time is held a second time."""
        (sets, coding, _), (outputs, inputs) = layout, layout.shape
        if not coding and not takes_turns and len(sets) == len(sets[0]) == 1:
            return Part(self.matrix(self._tensor(sets[0][0])))
        if packing := packing_of(coding, inputs) if coding else None:
            values = torch.empty(outputs, packing.words, dtype=torch.int32, device=self.device)
        else:
            values = empty_rows(outputs, inputs, self.dtype, self.device)
        rows = [torch.tensor(some, device=self.device) for some in places(sets[0], takes_turns)]
        for matrices, share in zip(sets, values.chunk(len(sets)), strict=True):
            for matrix, own in zip(matrices, rows, strict=True):
                for first, some in self._runs(self._tensor(matrix), layout):
                    share[own[first : first + len(some)]] = some
        if not (coding and coding.ordered):
            return Part(values, packing)
        orders = np.stack([np.asarray(next(self._tensor(m).codes())[1].order) for (m,) in sets])
        return Part(values, packing, torch.tensor(orders, dtype=torch.int32, device=self.device))

    def _runs(self, tensor: Tensor, layout: Layout) -> Iterator[tuple[int, torch.Tensor]]:
        """A matrix as runs of a `Part`'s rows, each with its first row's index."""
        if not layout.coding:
            yield 0, self.matrix(tensor)
        elif layout.rounded:
            most = max(1, _SLICE_WEIGHTS // tensor.shape[1])
            for index, some in enumerate(self.matrix(tensor).split(most)):
                yield index * most, quantise(some, layout.coding.bits)
        else:
            for first, codes in tensor.codes():
                yield first, pack(codes, layout.coding, tensor.shape[1], self.device)

    def _bias(self, sets: Sets, gated: bool) -> torch.Tensor | None:
        if not any(matrix.bias for matrix in sets[0]):
            return None
        rows = [torch.tensor(some, device=self.device) for some in places(sets[0], gated)]
        bias = torch.zeros(len(sets), sum(map(len, rows)), device=self.device)
        for matrices, part in zip(sets, bias, strict=True):
            for matrix, own in zip(matrices, rows, strict=True):
                part[own] = self._floats(f"{matrix.name}.bias") if matrix.bias else 0
        return bias.flatten()

    def _tensor(self, matrix: Matrix) -> Tensor:
        return self.tensors[f"{matrix.name}.weight"]

    def _floats(self, name: str) -> torch.Tensor:
        return torch.tensor(all_floats(self.tensors[name]), device=self.device)

    def _norm(self, norm: Norm) -> NormWeight:
        weight, bias = self._floats(f"{norm.name}.weight") + norm.offset, None
        if norm.centred:
            bias = self._floats(f"{norm.name}.bias") if norm.bias else torch.zeros_like(weight)
        return NormWeight(weight, norm.epsilon, bias)

    def _turns(self, rotary: Rotary) -> torch.Tensor:
        def lines(frequencies: tuple[float, ...], count: int) -> torch.Tensor:
            rates = torch.tensor(frequencies, dtype=torch.float64, device=self.device)
            angles = torch.arange(count, device=self.device)[:, None] * rates
            return (torch.cat([angles.cos(), angles.sin()], 1) * rotary.scale).float()

        if not isinstance(rotary, LongRope):
            return lines(rotary.frequencies, self._context)
        if rotary.axes:
            raise NotImplementedError("no torch kernel for LongRoPE with axes")
        short = lines(rotary.frequencies, rotary.short_context)
        return torch.cat([short, lines(rotary.long_frequencies, self._context)])
