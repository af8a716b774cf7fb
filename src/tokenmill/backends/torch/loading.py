"""A checkpoint's tensors on the device."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast, get_args

import torch

from tokenmill.backends.entries import EntryAttention, Indexer, Pooling
from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    Gate,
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
from tokenmill.backends.torch.reference_math import each
from tokenmill.backends.torch.weights import (
    GROUP,
    AttentionWeights,
    ConvolutionWeights,
    EntryAttentionWeights,
    ExpertsWeights,
    IndexerWeights,
    NormWeight,
    PoolingWeights,
    RecurrenceWeights,
    RowWeights,
    Weight,
    empty_rows,
    places,
    quantise,
)
from tokenmill.weights.dummy import RandomTensor
from tokenmill.weights.rows import SomeRows
from tokenmill.weights.tensor import Tensor, Tensors, all_floats

_STORED = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_SLICE_WEIGHTS = 1 << 24  # Are quantised at a time, which bounds the memory for it.


def linear_bits(graph: Graph, bits: int) -> dict[LinearNode, int]:
    """The output head and grouped products keep at least 8, and what is `precise` keeps 16."""
    linears = [node for node in graph.nodes if isinstance(node, LinearNode)]
    least: dict[Node, int] = {n: 8 for n in linears if n.groups > 1 or n is graph.head}
    least |= dict.fromkeys(graph.precise, 16)
    return {node: max(bits, least.get(node, 0)) for node in linears}


def weight_bytes(graph: Graph, bits: int) -> int:
    held = {(m, b) for node, b in linear_bits(graph, bits).items() for m in node.matrices}
    held |= {(node.table, 16) for node in graph.nodes if isinstance(node, EmbedNode)}
    experts = (expert for node in graph.mixtures for expert in node.experts.each)
    held |= {(m, bits) for expert in experts for m in expert.matrices}
    return sum(m.outputs * m.inputs * (b * GROUP + 32 * (b < 16)) // (8 * GROUP) for m, b in held)


class DeviceWeights:
    """What each node of the graph reads. A tied head at 16 bits is the embedding itself."""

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
        self.tables: dict[Matrix, torch.Tensor] = {}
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
        """A view with other tensors. The nodes that read them are loaded anew, in 16 bits."""
        view = copy.copy(self)
        view.tensors = {**self.tensors, **tensors}
        view.tables, view.of = self.tables.copy(), self.of.copy()
        nodes = []
        for node in graph.readers(tensors):
            if isinstance(node, LinearNode) and not any(
                f"{matrix.name}.weight" in tensors for matrix in node.matrices
            ):
                bias = view._bias([node.matrices], node.gate)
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
            stored = torch.tensor(rows, device=self.device).view(_STORED[tensor.dtype])
            values[first : first + len(rows)] = stored
        return values

    def _load(self, graph: Graph, bits: int) -> None:
        linears = linear_bits(graph, bits)
        for node in graph.nodes:
            match node:
                case EmbedNode():
                    self.tables[node.table] = self._matrix(node.table)
                case LinearNode():
                    self.of[node] = self._linear(node, linears[node])
                case NormNode():
                    self.of[node] = self._norm(node.norm)
                case ExpertsNode():
                    self.of[node] = self._experts(node.experts, bits)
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

    def _attention(self, shape: Attention) -> AttentionWeights:
        if shape.rotary and shape.rotary not in self._turns_of:
            self._turns_of[shape.rotary] = self._turns(shape.rotary)
        bias = None
        if shape.bias:
            bias = self._floats(shape.bias.name)[list(shape.bias.buckets)].T.contiguous()
        return AttentionWeights(
            shape,
            self._turns_of[shape.rotary] if shape.rotary else None,
            self._norm(shape.query_norm) if shape.query_norm else None,
            self._norm(shape.key_norm) if shape.key_norm else None,
            self._floats(shape.sinks) if shape.sinks else None,
            self._indices(shape.rotary.axes) if shape.rotary and shape.rotary.axes else None,
            bias,
        )

    def _linear(self, node: LinearNode, bits: int) -> Weight:
        weight = self._stack([node.matrices], bits, node.gate)
        return replace(
            weight, activation=node.activation, scale=node.scale, cap=node.cap, groups=node.groups
        )

    def _experts(self, experts: Experts, bits: int) -> ExpertsWeights:
        inputs = [one.inputs for one in experts.each]
        if experts.gate in get_args(Gate):
            up = replace(self._stack(inputs, bits, cast(Gate, experts.gate)), cap=experts.limit)
        else:
            up = replace(self._stack(inputs, bits), activation=cast(Activation, experts.gate))
        return ExpertsWeights(experts, up, self._stack([(one.down,) for one in experts.each], bits))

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

    def _stack(
        self, sets: Sequence[tuple[Matrix, ...]], bits: int, gate: Gate | None = None
    ) -> Weight:
        """One set of matrices after another. Only one at a time is held in 16 bits as well."""
        first, bias = sets[0], self._bias(sets, gate)
        rows = [torch.tensor(some, device=self.device) for some in places(first, bool(gate))]
        size = sum(matrix.outputs for matrix in first), first[0].inputs

        def joined(matrices: tuple[Matrix, ...]) -> torch.Tensor:
            if len(matrices) == 1 and not gate:
                return self.tables[m] if (m := matrices[0]) in self.tables else self._matrix(m)
            values = empty_rows(*size, self.dtype, self.device)
            for matrix, own in zip(matrices, rows, strict=True):
                values[own] = self._matrix(matrix)
            return values

        if bits < 16:
            most = max(1, _SLICE_WEIGHTS // size[1])
            slices = (some for matrices in sets for some in joined(matrices).split(most))
            codes, scales = zip(*(quantise(some, bits) for some in slices), strict=True)
            return Weight(torch.cat(codes), bits, torch.cat(scales, 1), bias, gate)
        if len(sets) == 1:
            return Weight(joined(first), bits, None, bias, gate)
        values = empty_rows(len(sets) * size[0], size[1], self.dtype, self.device)
        for matrices, part in zip(sets, values.split(size[0]), strict=True):
            part.copy_(joined(matrices))
        return Weight(values, bits, None, bias, gate)

    def _bias(self, sets: Sequence[tuple[Matrix, ...]], gate: Gate | None) -> torch.Tensor | None:
        if not any(matrix.bias for matrix in sets[0]):
            return None
        rows = [torch.tensor(some, device=self.device) for some in places(sets[0], bool(gate))]
        bias = torch.zeros(len(sets), sum(map(len, rows)), device=self.device)
        for matrices, part in zip(sets, bias, strict=True):
            for matrix, own in zip(matrices, rows, strict=True):
                part[own] = self._floats(f"{matrix.name}.bias") if matrix.bias else 0
        return bias.flatten()

    def _matrix(self, matrix: Matrix) -> torch.Tensor:
        return self.matrix(self.tensors[f"{matrix.name}.weight"])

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
