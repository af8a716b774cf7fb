"""A model's calls, recorded once. Its size and cost follow from them, with no weights at hand."""

import copy
import itertools
import re
from collections.abc import Callable, Collection, Hashable

from tokenmill.backends.cache_groups import CacheLayout
from tokenmill.backends.layers import Attention, LongRope, Matrix
from tokenmill.backends.nodes import (
    EmbedNode,
    ExpertsNode,
    FeaturesNode,
    GatherNode,
    LinearNode,
    LookupNode,
    MixerNode,
    Node,
    ReaderNode,
    RowNode,
    Shapes,
)
from tokenmill.backends.ops import Model, Ops
from tokenmill.backends.shards.ranks import Rank
from tokenmill.errors import SetupError
from tokenmill.weights.peft import Adaptable
from tokenmill.weights.tensor import Indices

_LAYER = r"(?:\w+\.)+(?:layers|h|block)\.({})\."  # Starts the names of a layer's tensors.


class Graph:
    """A model's nodes, in the order in which they run."""

    def __init__(self, model: Model, longest_run: int = 0) -> None:
        ops = Ops()
        self.longest_run = longest_run  # That attends both ways. A step has so many spare rows.
        self.vocab_size = ops.computed(model.forward(ops)).width
        self.nodes, self.streams, self.pauses = ops.nodes, set(ops.streams), ops.pauses
        self.taps: list[Node] = []  # The hidden states that a backend gives out, for a draft head.
        self.borrowed: dict[Node, Node] = {}  # In a head: whose weights among the target's to use.
        self.on_cpu: list[ExpertsNode] = []  # For the torch backend: those on the native kernels.
        # In one rank's part of a model: that model, and the rows that it has of some tensors.
        self.whole: Graph | None = None
        self.rank, self.rows = Rank(), dict[str, Indices]()

    @property
    def head(self) -> Node:
        """The node that gives the logits, or a shard's share of them."""
        last = self.nodes[-1]
        return last.inputs[0] if isinstance(last, GatherNode) else last

    @property
    def body(self) -> "Graph":
        """Without the head. A pipeline's earlier stages have none."""
        return self.only(self.nodes[: self.nodes.index(self.head)]) if self.rank.is_last else self

    @property
    def features(self) -> FeaturesNode | None:
        return next((node for node in self.nodes if isinstance(node, FeaturesNode)), None)

    @property
    def owned(self) -> "Graph":
        """Without the nodes whose weights are borrowed, or on the CPU."""
        others = {*self.borrowed, *self.on_cpu}
        return self.only([node for node in self.nodes if node not in others])

    @property
    def cpu_part(self) -> "Graph":
        return self.only([*self.on_cpu]).with_cpu_experts(0)

    @property
    def in_memory(self) -> "Graph":
        """Without the lookups, whose tables stay on disk."""
        return self.only([node for node in self.nodes if not isinstance(node, LookupNode)])

    @property
    def layers(self) -> int:
        matches = map(re.compile(_LAYER.format(r"\d+")).match, self.tensor_shapes())
        return len({match[1] for match in matches if match})

    @property
    def products(self) -> list[Matrix]:
        """The matrices that every token is multiplied by. The last is the output head."""
        return [m for node in self.nodes if isinstance(node, LinearNode) for m in node.matrices]

    @property
    def mixers(self) -> list[MixerNode]:
        return [node for node in self.nodes if isinstance(node, MixerNode)]

    @property
    def entry_readers(self) -> list[ReaderNode]:
        return [node for node in self.nodes if isinstance(node, ReaderNode)]

    @property
    def lookups(self) -> list[LookupNode]:
        return [node for node in self.nodes if isinstance(node, LookupNode)]

    @property
    def tail(self) -> list[Node]:
        """The nodes after the last that writes a cache. Only sampled rows need them."""
        if not self.rank.is_last:
            return []
        last = ([node for node in self.mixers if not node.cache_of] or self.mixers)[-1]
        return self.nodes[self.nodes.index(last) + 1 :]

    @property
    def attentions(self) -> list[Attention]:
        return [node.op for node in self.mixers if isinstance(node.op, Attention)]

    @property
    def short_context(self) -> int:
        """With LongRoPE, the length past which a sequence has other KV. Otherwise 0."""
        rotaries = (attention.rotary for attention in self.attentions)
        return next((one.short_context for one in rotaries if isinstance(one, LongRope)), 0)

    @property
    def longest_source(self) -> int:
        """In an encoder-decoder, the most positions that cross-attention sees. Otherwise 0."""
        return max((attention.longest_source for attention in self.attentions), default=0)

    @property
    def mixtures(self) -> list[ExpertsNode]:
        return [node for node in self.nodes if isinstance(node, ExpertsNode)]

    @property
    def precise(self) -> set[Node]:
        """Matmuls of `precise` matrices, and routers with any row passes after them."""
        found = {x for node in self.mixtures + self.on_cpu for x in node.routing}
        for node in reversed(self.nodes):
            if node in found and isinstance(node, RowNode):
                found.update(node.inputs)
        linears = (node for node in self.nodes if isinstance(node, LinearNode))
        return found | {node for node in linears if node.matrices[0].precise}

    @property
    def routed(self) -> list[ExpertsNode]:
        """The mixtures that have a choice to make."""
        return [node for node in self.mixtures if node.experts.weighting != "sigmoid"]

    @property
    def adaptable(self) -> Adaptable:
        """Of a model that generates."""
        plain = (n for n in self.nodes if isinstance(n, LinearNode) and n.groups == 1)
        *linears, head = (f"{matrix.name}.weight" for node in plain for matrix in node.matrices)
        tables = [f"{node.table.name}.weight" for node in self.nodes if isinstance(node, EmbedNode)]
        return Adaptable(self.in_memory.tensor_shapes(), set(linears), tables, tables[0], head)

    def cache_layout(self, scratch: bool = False) -> CacheLayout:
        sources: dict[Hashable, Hashable] = {n: n.cache_of for n in self.mixers if n.cache_of}
        sources |= {one.stored: one.stored for n in self.entry_readers for one in n.sources}
        groups = [node.op.cache.group for node in (self.whole or self).mixers]
        return CacheLayout({node: node.op.cache for node in self.mixers}, sources, scratch, groups)

    def check_heads(self, most_dim: int, most_per_kv_head: Callable[[Attention], int]) -> None:
        """Refuses attention that is past a backend's limits."""
        for one in self.attentions:
            most = most_per_kv_head(one)
            if one.head_dim > most_dim or one.heads > most * one.kv_heads:
                raise SetupError(
                    f"head_dim is at most {most_dim} and a KV head serves at most "
                    f"{most} heads; use another model"
                )

    def only(self, nodes: list[Node]) -> "Graph":
        """A graph of some of its nodes."""
        part = copy.copy(self)
        part.nodes = nodes
        return part

    def tapped(self, taps: list[Node]) -> "Graph":
        graph = copy.copy(self)
        graph.taps = taps
        return graph

    def with_cpu_experts(self, layers: int) -> "Graph":
        """Those of the first so many layers that route. Shared experts stay on the device."""
        graph = copy.copy(self)
        graph.on_cpu = self.routed[:layers]
        return graph

    def stream_before(self, tensors: str) -> Node:
        """The residual stream before any tensor is read whose name starts with this pattern."""
        starts = re.compile(tensors).match
        before = itertools.takewhile(lambda node: not any(map(starts, node.shapes())), self.nodes)
        return [node for node in before if node in self.streams][-1]

    def layer_input(self, layer: int) -> Node:
        """One past the last layer, it is that layer's output."""
        return self.stream_before(_LAYER.format(layer))

    def readers(self, tensors: Collection[str]) -> list[Node]:
        """The nodes that read any of these."""
        return [node for node in self.nodes if node.shapes().keys() & tensors]

    def tensor_shapes(self) -> Shapes:
        return {name: shape for node in self.nodes for name, shape in node.shapes().items()}
