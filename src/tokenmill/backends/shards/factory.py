"""Opens one rank's part of a model, on any backend."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import Backend, BackendFactory, Batch
from tokenmill.backends.shards.ranks import Peers, Rank
from tokenmill.backends.shards.shard import Shard
from tokenmill.backends.shards.stages import stage_nodes
from tokenmill.weights.adapter import LoRAAdapter
from tokenmill.weights.edits import HeldTensor
from tokenmill.weights.rows import SomeRows
from tokenmill.weights.tensor import Tensors


def rank_graph(graph: Graph, rank: Rank, peers: Peers) -> Graph:
    """What one rank runs of a generator."""
    own = graph.only(stage_nodes(graph, rank, peers))
    own.whole, own.rank = graph, rank
    if rank.shards > 1:
        shard = Shard(own, rank, peers)
        own.nodes, own.rows = shard.nodes, shard.rows
    return own


class RankFactory:
    """Plans and opens one rank of a generator. Without `peers`, it can only plan.

    Its other attributes are those of the factory that `factory_for` gives for the rank's graph.
    """

    def __init__(
        self,
        graph: Graph,
        rank: Rank,
        factory_for: Callable[[Graph], BackendFactory],
        peers: Peers | None = None,
    ) -> None:
        self._graph = rank_graph(graph, rank, cast(Peers, peers))
        self._factory = factory_for(self._graph)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._factory, name)

    def open(
        self, tensors: Tensors, context: int, usable_ids: int, calibration: list[int]
    ) -> Backend:
        """`tensors` are the whole model's. Every rank's backend must get the same steps."""
        backend = self._factory.open(_own(self._graph, tensors), context, usable_ids, calibration)
        return cast(Backend, _RankBackend(backend, self._graph))


class _RankBackend:
    """A rank's `Backend`, which takes its own part of each adapter."""

    def __init__(self, backend: Backend, graph: Graph) -> None:
        self._backend, self._graph = backend, graph
        self._adapters = weakref.WeakKeyDictionary[LoRAAdapter, LoRAAdapter]()
        # Only the last stage knows the tokens that were drawn.
        self.runs_ahead = backend.runs_ahead and graph.rank.stages == 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def forward(self, batch: Batch) -> None:
        adapted = [(rows, self._part(adapter)) for rows, adapter in batch.adapted]
        self._backend.forward(replace(batch, adapted=adapted))

    def _part(self, adapter: LoRAAdapter) -> LoRAAdapter:
        if adapter not in self._adapters:
            graph = self._graph
            head = adapter.head if graph.rank.is_last else None
            if head:
                rows = graph.rows.get((graph.whole or graph).adaptable.head, slice(None))
                head = HeldTensor(head.values[rows], head.dtype)
            pairs = {
                name: (down, up[graph.rows.get(f"{name}.weight", slice(None))])
                for name, (down, up) in adapter.pairs.items()
            }
            self._adapters[adapter] = replace(
                adapter,
                pairs=pairs,
                embedding=None if graph.rank.stage else adapter.embedding,
                head=head,
                replaced=_own(graph, adapter.replaced),
            )
        return self._adapters[adapter]


def _own(graph: Graph, tensors: Tensors) -> Tensors:
    rows = graph.rows
    return {
        name: SomeRows(one, rows[name]) if name in rows else one for name, one in tensors.items()
    }
