"""A checkpoint's tensors on the device, laid out as the kernels read them."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tokenmill.backends.graph import AttentionNode, EmbedNode, Graph, LinearNode, NormNode
from tokenmill.backends.ops import Activation, Attention, Matrix, Norm, Rotary
from tokenmill.weights.dummy import RandomTensor
from tokenmill.weights.tensor import Tensors

GROUP = 64  # Quantised weights share a scale and an offset in runs of this many inputs.
_STORED = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_SLICE_WEIGHTS = 1 << 24  # Are quantised at a time, which bounds the memory for it.


@dataclass(frozen=True)
class Weight:
    """Matrices as one: side by side, or with the rows of gate and up taking turns.

    Quantised `values` are unsigned codes, two to a byte at 4 bits with the first in the low half.
    Then `scales` is [groups, outputs] of int32: a bf16 scale in the low half, and an offset.
    """

    values: torch.Tensor
    bits: int = 16
    scales: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    gated: bool = False
    activation: Activation | None = None


class NormWeight(NamedTuple):
    weight: torch.Tensor
    epsilon: float
    bias: torch.Tensor | None = None  # With one, it is a layer norm.


@dataclass(frozen=True)
class AttentionWeights:
    shape: Attention
    turns: torch.Tensor | None  # [positions, head_dim]: the cosines, then the sines.
    query_norm: NormWeight | None
    key_norm: NormWeight | None


def empty_rows(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Each row starts on a multiple of 16 elements, as wide loads and the copy engine need."""
    return torch.empty_strided((rows, width), (-(-width // 16) * 16, 1), dtype=dtype, device=device)


def quantise(values: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The `values` and `scales` of a `Weight`: the nearest of even steps over a group's range."""
    padded = torch.nn.functional.pad(values.float(), (0, -values.shape[1] % GROUP))
    groups, steps = padded.unflatten(1, (-1, GROUP)), 2**bits - 1
    offset = groups.amin(2, keepdim=True).bfloat16()
    scale = ((groups.amax(2, keepdim=True) - offset) / steps).bfloat16()
    codes = ((groups - offset) / scale).nan_to_num().round().clamp(0, steps).byte().flatten(1)
    if bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return codes, torch.cat([scale, offset], 2).view(torch.int32)[..., 0].T.contiguous()


def node_bits(graph: Graph, bits: int) -> dict[LinearNode, int]:
    """The output head keeps at least 8."""
    linears = (node for node in graph.nodes if isinstance(node, LinearNode))
    return {node: max(bits, 8) if node is graph.nodes[-1] else bits for node in linears}


def weight_bytes(graph: Graph, bits: int) -> int:
    held = {(m, b) for node, b in node_bits(graph, bits).items() for m in node.matrices}
    held |= {(node.table, 16) for node in graph.nodes if isinstance(node, EmbedNode)}
    return sum(m.outputs * m.inputs * (b * GROUP + 32 * (b < 16)) // (8 * GROUP) for m, b in held)


class Weights:
    """What each node of the graph reads. A tied head at 16 bits is the embedding itself."""

    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        *,
        bits: int,
        context: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._tensors, self.dtype, self.device = tensors, dtype, device
        self.tables = {
            n.table: self._matrix(n.table) for n in graph.nodes if isinstance(n, EmbedNode)
        }
        self.linears = {node: self._linear(node, b) for node, b in node_bits(graph, bits).items()}
        self.norms = {n: self._norm(n.norm) for n in graph.nodes if isinstance(n, NormNode)}
        turns = functools.cache(lambda rotary: self._turns(rotary, context))
        self.attentions = {
            node: AttentionWeights(
                shape := node.attention,
                turns(shape.rotary) if shape.rotary else None,
                self._norm(shape.query_norm) if shape.query_norm else None,
                self._norm(shape.key_norm) if shape.key_norm else None,
            )
            for node in graph.nodes
            if isinstance(node, AttentionNode)
        }

    def _linear(self, node: LinearNode, bits: int) -> Weight:
        matrices = node.matrices
        outputs = [matrix.outputs for matrix in matrices]

        def parts(whole: torch.Tensor) -> list[tuple[Matrix, torch.Tensor]]:
            views = (whole[::2], whole[1::2]) if node.gated else whole.split(outputs)
            return list(zip(matrices, views, strict=True))

        values, bias = self.tables.get(matrices[0]), None
        if values is None:
            values = empty_rows(sum(outputs), matrices[0].inputs, self.dtype, self.device)
            for matrix, part in parts(values):
                self._read(matrix, part)
        if any(matrix.bias for matrix in matrices):
            bias = torch.zeros(sum(outputs), device=self.device)
            for matrix, part in parts(bias):
                if matrix.bias:
                    part.copy_(self._vector(f"{matrix.name}.bias"))
        if bits == 16:
            return Weight(values, bits, None, bias, node.gated, node.activation)
        slices = values.split(max(1, _SLICE_WEIGHTS // values.shape[1]))
        codes, scales = zip(*(quantise(some, bits) for some in slices), strict=True)
        return Weight(
            torch.cat(codes), bits, torch.cat(scales, 1), bias, node.gated, node.activation
        )

    def _matrix(self, matrix: Matrix) -> torch.Tensor:
        values = empty_rows(matrix.outputs, matrix.inputs, self.dtype, self.device)
        self._read(matrix, values)
        return values

    def _read(self, matrix: Matrix, into: torch.Tensor) -> None:
        tensor = self._tensors[f"{matrix.name}.weight"]
        if isinstance(tensor, RandomTensor):  # The host would take a minute over a large model.
            generator = torch.Generator(self.device).manual_seed(tensor.seed)
            into.normal_(0, tensor.deviation, generator=generator)
            return
        for first, rows in tensor.slices():
            stored = torch.tensor(rows, device=self.device).view(_STORED[tensor.dtype])
            into[first : first + len(rows)] = stored

    def _vector(self, name: str) -> torch.Tensor:
        return torch.tensor(self._tensors[name].floats(), device=self.device)

    def _norm(self, norm: Norm) -> NormWeight:
        bias = self._vector(f"{norm.name}.bias") if norm.centred else None
        return NormWeight(self._vector(f"{norm.name}.weight"), norm.epsilon, bias)

    def _turns(self, rotary: Rotary, context: int) -> torch.Tensor:
        frequencies = torch.tensor(rotary.frequencies, dtype=torch.float64, device=self.device)
        angles = torch.arange(context, device=self.device)[:, None] * frequencies
        return (torch.cat([angles.cos(), angles.sin()], 1) * rotary.scale).float()
