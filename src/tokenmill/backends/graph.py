"""A model's calls, recorded once. Its size and cost follow from them, with no weights at hand."""

from dataclasses import dataclass

from tokenmill.backends.ops import Activation, Attention, Index, Matrix, Model, Norm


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

    @property
    def residual(self) -> Node | None:
        return self.inputs[0] if self.inputs else None


@dataclass(frozen=True, eq=False)
class NormNode(Node):
    norm: Norm


@dataclass(frozen=True, eq=False)
class LinearNode(Node):
    matrices: tuple[Matrix, ...]
    gated: bool = False
    activation: Activation | None = None

    @property
    def residual(self) -> Node | None:
        return self.inputs[1] if self.inputs[1:] else None


@dataclass(frozen=True, eq=False)
class AttentionNode(Node):
    attention: Attention


class Graph:
    """Implements `Ops` by writing the calls down."""

    def __init__(self, model: Model) -> None:
        self.nodes: list[Node] = []
        self.vocab_size = model.forward(self).width

    def features(self, width: int) -> Node:
        return self._add(FeaturesNode(width, ()))

    def embed(
        self, table: Matrix, by: Index = "token", *, offset: int = 0, residual: Node | None = None
    ) -> Node:
        inputs = (residual,) if residual else ()
        return self._add(EmbedNode(table.inputs, inputs, table, by, offset))

    def norm(self, x: Node, norm: Norm) -> Node:
        return self._add(NormNode(x.width, (x,), norm))

    def linear(self, x: Node, *matrices: Matrix, residual: Node | None = None) -> Node:
        inputs = (x, residual) if residual else (x,)
        return self._add(LinearNode(sum(m.outputs for m in matrices), inputs, matrices))

    def gated(self, x: Node, gate: Matrix, up: Matrix) -> Node:
        return self._add(LinearNode(gate.outputs, (x,), (gate, up), gated=True))

    def activated(self, x: Node, matrix: Matrix, activation: Activation) -> Node:
        return self._add(LinearNode(matrix.outputs, (x,), (matrix,), activation=activation))

    def attention(self, qkv: Node, attention: Attention) -> Node:
        return self._add(AttentionNode(attention.heads * attention.head_dim, (qkv,), attention))

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    @property
    def products(self) -> list[Matrix]:
        """The matrices that a token is multiplied by. The last is the output head."""
        return [m for node in self.nodes if isinstance(node, LinearNode) for m in node.matrices]

    @property
    def attentions(self) -> list[Attention]:
        return [node.attention for node in self.nodes if isinstance(node, AttentionNode)]

    @property
    def norms(self) -> list[Norm]:
        norms = [node.norm for node in self.nodes if isinstance(node, NormNode)]
        return norms + [n for a in self.attentions for n in (a.query_norm, a.key_norm) if n]

    @property
    def adaptable(self) -> dict[str, tuple[int, int]]:
        """The shapes of the matrices that an adapter may change."""
        return {m.name: (m.outputs, m.inputs) for m in self.products[:-1]}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        matrices = self.products + [n.table for n in self.nodes if isinstance(n, EmbedNode)]
        return {
            **{f"{m.name}.weight": (m.outputs, m.inputs) for m in matrices},
            **{f"{m.name}.bias": (m.outputs,) for m in matrices if m.bias},
            **{f"{norm.name}.weight": (norm.size,) for norm in self.norms},
            **{f"{norm.name}.bias": (norm.size,) for norm in self.norms if norm.centred},
        }
