"""The record of a model's ops. A backend has a kernel for each kind of node."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tokenmill.backends.entries import Entries, ReadingOp
from tokenmill.backends.layers import Activation, Experts, Gate, Index, Matrix, MixingOp, Norm
from tokenmill.backends.lookups import Lookup
from tokenmill.backends.row_ops import Constants, Function, Parameter, Value
from tokenmill.backends.shards.ranks import Peers, Shares

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Node(Value):
    """One call of a kernel, and its result. With `adds`, that is added to the last input."""

    inputs: tuple["Node", ...] = field(repr=False)
    adds: bool = field(default=False, kw_only=True)

    @property
    def residual(self) -> "Node | None":
        return self.inputs[-1] if self.adds else None

    def shapes(self) -> Shapes:
        """Of the tensors that it reads."""
        return {}


@dataclass(frozen=True, eq=False)
class FeaturesNode(Node):
    """Rows that the caller gives."""


@dataclass(frozen=True, eq=False)
class PositionsNode(Node):
    """Each token's position in float32, or with a width of 3 its coordinates."""


@dataclass(frozen=True, eq=False)
class MediaNode(Node):
    """What an encoder has given a row beside its embedding. Rows of text have zeros."""


@dataclass(frozen=True, eq=False)
class LookupNode(Node):
    """Rows of a table that stays on disk, which the host reads before the step."""

    lookup: Lookup

    def shapes(self) -> Shapes:
        return self.lookup.table.shapes()


@dataclass(frozen=True, eq=False)
class EmbedNode(Node):
    """An embedding: for each token, position or type, that row of `table` after `offset`."""

    table: Matrix
    by: Index
    offset: int
    scale: float
    shares: Shares | None = field(default=None, repr=False)  # On a shard, of the tokens.

    def shapes(self) -> Shapes:
        return self.table.shapes()


@dataclass(frozen=True, eq=False)
class NormNode(Node):
    norm: Norm

    def shapes(self) -> Shapes:
        return self.norm.shapes()


@dataclass(frozen=True, eq=False)
class LinearNode(Node):
    """A matmul by matrices side by side, with any activation or gate fused in."""

    matrices: tuple[Matrix, ...]
    gate: Gate | None = None
    activation: Activation | None = None
    scale: float = 1.0
    cap: float | None = None  # With a `limited_swiglu`, its limit.
    groups: int = 1  # Each share of the one matrix's outputs reads its own share of the input.

    @property
    def gated(self) -> bool:
        return self.gate is not None

    def shapes(self) -> Shapes:
        return {name: shape for one in self.matrices for name, shape in one.shapes().items()}


@dataclass(frozen=True, eq=False)
class ExpertsNode(Node):
    """A mixture of experts. Its inputs are the rows, their scores, and any weights and residual."""

    experts: Experts
    shares: Shares | None = field(default=None, repr=False)  # On a shard, of the experts.

    @property
    def routing(self) -> tuple[Node, ...]:
        """The scores, and any weights."""
        return self.inputs[1 : 3 if self.experts.weighting == "given" else 2]

    def shapes(self) -> Shapes:
        matrices = (matrix for expert in self.experts.each for matrix in expert.matrices)
        return {name: shape for one in matrices for name, shape in one.shapes().items()}


@dataclass(frozen=True, eq=False)
class MixerNode(Node):
    """An op that has a cache. One that only stores entries has no result: its width is 0."""

    op: MixingOp
    parts: dict[str, slice]  # For each input: its name in the op, and the columns that it reads.
    cache_of: "MixerNode | None" = None  # Whose cache it reads, if it has none of its own.

    def shapes(self) -> Shapes:
        return self.op.shapes()


class EntrySource(NamedTuple):
    """A cache of entries that an op reads."""

    stored: MixerNode
    run: int = 0  # If an indexer chooses among them, how many each of its choices stands for.

    @property
    def entries(self) -> Entries:
        assert isinstance(self.stored.op, Entries)
        return self.stored.op


@dataclass(frozen=True, eq=False)
class ReaderNode(Node):
    """An op that reads entries. Of its sources, only the last may have a part called `chosen`."""

    op: ReadingOp
    parts: dict[str, slice]  # As a `MixerNode` has.
    sources: tuple[EntrySource, ...] = field(repr=False)

    def shapes(self) -> Shapes:
        return self.op.shapes()


class Instruction(NamedTuple):
    """A line of a row pass. `operands` are the numbers of earlier lines."""

    function: Function
    operands: tuple[int, ...] = ()
    number: float = 0.0
    source: int | Parameter | Constants | None = None  # What a load reads. A number is an input's.
    columns: range | tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class RowNode(Node):
    """Row ops, fused into one pass. The result is that of the last instruction."""

    instructions: tuple[Instruction, ...]
    group: int | None  # The columns that each of its reductions takes together.

    def shapes(self) -> Shapes:
        sources = (instruction.source for instruction in self.instructions)
        return {one.name: one.shape for one in sources if isinstance(one, Parameter)}


@dataclass(frozen=True, eq=False)
class GatherNode(Node):
    """On a shard: all the columns of a result, of which its first input has this shard's."""

    shares: Shares = field(repr=False)


@dataclass(frozen=True, eq=False)
class SendNode(Node):
    """Gives its input to the next stage. It has no result."""

    peers: Peers = field(repr=False)


@dataclass(frozen=True, eq=False)
class ReceiveNode(Node):
    """What the stage before has sent, in float32."""

    peers: Peers = field(repr=False)


def rewired(node: Node, others: Mapping[Node, Any]) -> Node:
    """Reading the caches of the `others` that stand for the nodes whose caches it reads."""
    if isinstance(node, MixerNode) and node.cache_of:
        return replace(node, cache_of=others[node.cache_of])
    if isinstance(node, ReaderNode):
        sources = (source._replace(stored=others[source.stored]) for source in node.sources)
        return replace(node, sources=tuple(sources))
    return node
