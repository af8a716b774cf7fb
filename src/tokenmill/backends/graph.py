"""A model's calls, recorded once. Its size and cost follow from them, with no weights at hand."""

import copy
from collections.abc import Collection
from dataclasses import dataclass

from tokenmill.backends.ops import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    Gate,
    Index,
    LongRope,
    Matrix,
    Model,
    Norm,
)
from tokenmill.weights.peft import Adaptable


@dataclass(frozen=True, eq=False)
class Node:
    """One call and its result."""

    width: int
    inputs: tuple["Node", ...]

    @property
    def residual(self) -> "Node | None":
        """The input that the result is added to."""
        return None


@dataclass(frozen=True, eq=False)
class FeaturesNode(Node):
    pass


@dataclass(frozen=True, eq=False)
class EmbedNode(Node):
    table: Matrix
    by: Index
    offset: int
    scale: float

    @property
    def residual(self) -> Node | None:
        return self.inputs[0] if self.inputs else None


@dataclass(frozen=True, eq=False)
class NormNode(Node):
    norm: Norm

    @property
    def residual(self) -> Node | None:
        return self.inputs[1] if self.inputs[1:] else None


@dataclass(frozen=True, eq=False)
class LinearNode(Node):
    matrices: tuple[Matrix, ...]
    gate: Gate | None = None
    activation: Activation | None = None
    scale: float = 1.0
    cap: float | None = None

    @property
    def gated(self) -> bool:
        return self.gate is not None

    @property
    def residual(self) -> Node | None:
        return self.inputs[1] if self.inputs[1:] else None


@dataclass(frozen=True, eq=False)
class AttentionNode(Node):
    attention: Attention


@dataclass(frozen=True, eq=False)
class DeltaNode(Node):
    net: DeltaNet


@dataclass(frozen=True, eq=False)
class ExpertsNode(Node):
    """Its inputs are the rows, their scores and the residual."""

    experts: Experts

    @property
    def residual(self) -> Node:
        return self.inputs[2]


class Graph:
    """Implements `Ops` by writing the calls down."""

    def __init__(self, model: Model) -> None:
        self.nodes: list[Node] = []
        self.vocab_size = model.forward(self).width

    def features(self, width: int) -> Node:
        return self._add(FeaturesNode(width, ()))

    def embed(
        self,
        table: Matrix,
        by: Index = "token",
        *,
        offset: int = 0,
        scale: float = 1.0,
        residual: Node | None = None,
    ) -> Node:
        inputs = (residual,) if residual else ()
        return self._add(EmbedNode(table.inputs, inputs, table, by, offset, scale))

    def norm(self, x: Node, norm: Norm, *, residual: Node | None = None) -> Node:
        return self._add(NormNode(x.width, (x, residual) if residual else (x,), norm))

    def linear(
        self,
        x: Node,
        *matrices: Matrix,
        scale: float = 1.0,
        cap: float | None = None,
        residual: Node | None = None,
    ) -> Node:
        inputs, width = (x, residual) if residual else (x,), sum(m.outputs for m in matrices)
        return self._add(LinearNode(width, inputs, matrices, scale=scale, cap=cap))

    def gated(self, x: Node, *matrices: Matrix, gate: Gate = "swiglu") -> Node:
        return self._add(LinearNode(sum(m.outputs for m in matrices) // 2, (x,), matrices, gate))

    def activated(self, x: Node, matrix: Matrix, activation: Activation) -> Node:
        return self._add(LinearNode(matrix.outputs, (x,), (matrix,), activation=activation))

    def attention(self, qkv: Node, attention: Attention) -> Node:
        return self._add(AttentionNode(attention.heads * attention.head_dim, (qkv,), attention))

    def delta(self, inputs: Node, net: DeltaNet) -> Node:
        return self._add(DeltaNode(net.value_heads * net.value_dim, (inputs,), net))

    def experts(self, x: Node, scores: Node, experts: Experts, *, residual: Node) -> Node:
        return self._add(ExpertsNode(x.width, (x, scores, residual), experts))

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    @property
    def products(self) -> list[Matrix]:
        """The matrices that every token is multiplied by. The last is the output head."""
        return [m for node in self.nodes if isinstance(node, LinearNode) for m in node.matrices]

    @property
    def attentions(self) -> list[Attention]:
        return [node.attention for node in self.nodes if isinstance(node, AttentionNode)]

    @property
    def lasting(self) -> list[Attention]:
        """Those whose KV is in blocks."""
        return [attention for attention in self.attentions if not attention.window]

    @property
    def windowed(self) -> list[Attention]:
        """Those whose KV is in recent entries. A model has these or delta nets, and not both."""
        return [attention for attention in self.attentions if attention.window]

    @property
    def short_context(self) -> int:
        """With LongRoPE, the length past which a sequence has other KV. Otherwise 0."""
        rotaries = (attention.rotary for attention in self.attentions)
        return next((one.short_context for one in rotaries if isinstance(one, LongRope)), 0)

    @property
    def deltas(self) -> list[DeltaNet]:
        return [node.net for node in self.nodes if isinstance(node, DeltaNode)]

    @property
    def mixtures(self) -> list[ExpertsNode]:
        return [node for node in self.nodes if isinstance(node, ExpertsNode)]

    @property
    def routed(self) -> list[ExpertsNode]:
        """The mixtures that have a choice to make."""
        return [node for node in self.mixtures if node.experts.weighting != "sigmoid"]

    @property
    def norms(self) -> list[Norm]:
        norms = [node.norm for node in self.nodes if isinstance(node, NormNode)]
        norms += [net.norm for net in self.deltas]
        return norms + [n for a in self.attentions for n in (a.query_norm, a.key_norm) if n]

    @property
    def settings(self) -> list[dict[str, object]]:
        """All that the model computes by, but for its tensors."""
        return [vars(node) | {"inputs": len(node.inputs)} for node in self.nodes]

    @property
    def adaptable(self) -> Adaptable:
        """Of a model that generates."""
        *linears, head = (f"{matrix.name}.weight" for matrix in self.products)
        tables = [f"{node.table.name}.weight" for node in self.nodes if isinstance(node, EmbedNode)]
        return Adaptable(self.tensor_shapes(), set(linears), tables, tables[0], head)

    def only(self, nodes: list[Node]) -> "Graph":
        """Some of its nodes, for their weights. It cannot run."""
        part = copy.copy(self)
        part.nodes = nodes
        return part

    def readers(self, tensors: Collection[str]) -> list[Node]:
        """The nodes that read any of these."""
        return [n for n in self.nodes if self.only([n]).tensor_shapes().keys() & tensors]

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        matrices = self.products + [n.table for n in self.nodes if isinstance(n, EmbedNode)]
        matrices += [m for node in self.mixtures for expert in node.experts.each for m in expert]
        return {
            **{f"{m.name}.weight": (m.outputs, m.inputs) for m in matrices},
            **{f"{m.name}.bias": (m.outputs,) for m in matrices if m.bias},
            **{f"{norm.name}.weight": (norm.size,) for norm in self.norms},
            **{f"{norm.name}.bias": (norm.size,) for norm in self.norms if norm.centred},
            **{a.sinks: (a.heads,) for a in self.attentions if a.sinks},
            **{f"{net.name}.conv1d.weight": (net.channels, net.taps) for net in self.deltas},
            **{f"{net.name}.A_log": (net.value_heads,) for net in self.deltas},
            **{f"{net.name}.dt_bias": (net.value_heads,) for net in self.deltas},
        }
