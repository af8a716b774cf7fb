"""Cuts a model into pipeline stages, between its layers."""

import itertools
import math
from dataclasses import replace

from tokenmill.backends.graph import Graph
from tokenmill.backends.nodes import (
    LookupNode,
    MixerNode,
    Node,
    ReaderNode,
    ReceiveNode,
    SendNode,
    rewired,
)
from tokenmill.backends.shards.ranks import Peers, Rank
from tokenmill.errors import SetupError


def stage_nodes(graph: Graph, rank: Rank, peers: Peers) -> list[Node]:
    """A stage's own nodes, with what it receives from the stage before and sends to the next."""
    nodes, edges = graph.nodes, _edges(graph, rank.stages)
    start, end = edges[rank.stage : rank.stage + 2]
    own: dict[Node, Node] = {x: ReceiveNode(x.width, (), peers) for x in _crossing(nodes, start)}
    for node in nodes[start:end]:
        own[node] = rewired(replace(node, inputs=tuple(own[x] for x in node.inputs)), own)
    return [*own.values(), *(SendNode(0, (own[x],), peers) for x in _crossing(nodes, end))]


def _edges(graph: Graph, stages: int) -> list[int]:
    """Where each stage starts among the nodes, and the last ends. They share the weights evenly."""
    cuts = _cuts(graph) if stages > 1 else []
    if stages > len(cuts) + 1:
        raise SetupError(
            f"this model's layers make at most {len(cuts) + 1} stages, since those that share a "
            "cache stay together; lower --pipeline-parallel-size"
        )
    before = [0, *itertools.accumulate(map(_parameters, graph.nodes))]
    edges = [0]
    for later in range(stages - 1, 0, -1):
        due = before[edges[-1]] + (before[-1] - before[edges[-1]]) / (later + 1)
        open_cuts = [cut for cut in cuts[: len(cuts) - later + 1] if cut > edges[-1]]
        edges.append(min((abs(before[cut] - due), cut) for cut in open_cuts)[1])
    return [*edges, len(graph.nodes)]


def _cuts(graph: Graph) -> list[int]:
    """Where a stage may start: at a layer that writes a cache, with no cache read across."""
    nodes = graph.nodes
    place = {node: index for index, node in enumerate(nodes)}
    starts = sorted(place[node] + 1 for node in graph.streams if node in place)
    writers = [place[node] for node in graph.mixers if not node.cache_of]
    layers = {max(start for start in starts if start <= writer) for writer in writers}
    tied = [(place[one], place[node]) for node in nodes for one in _cache_sources(node)]
    return [cut for cut in sorted(layers)[1:] if not any(a < cut <= b for a, b in tied)]


def _cache_sources(node: Node) -> list[Node]:
    """The nodes whose cache it reads, and any indexer that has chosen its entries."""
    if isinstance(node, ReaderNode):
        chosen = [x for name, x in zip(node.parts, node.inputs, strict=True) if name == "chosen"]
        return [*(source.stored for source in node.sources), *chosen]
    return [node.cache_of] if isinstance(node, MixerNode) and node.cache_of else []


def _crossing(nodes: list[Node], cut: int) -> list[Node]:
    read = {x for node in nodes[cut:] for x in node.inputs}
    return [node for node in nodes[:cut] if node in read]


def _parameters(node: Node) -> int:
    """A lookup's table stays on disk."""
    return 0 if isinstance(node, LookupNode) else sum(map(math.prod, node.shapes().values()))
