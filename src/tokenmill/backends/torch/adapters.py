"""The adapters on the device. Kernels find a row's by its address, so no graph holds any."""

from array import array
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from tokenmill.backends.graph import Graph
from tokenmill.backends.nodes import LinearNode, Node
from tokenmill.backends.passes import Adapted, among
from tokenmill.backends.torch.graphs import uncaptured
from tokenmill.backends.torch.loading import DeviceWeights
from tokenmill.backends.torch.staging import upload
from tokenmill.backends.torch.weights import LowRanks, Part, RowAdapters, Weight, places
from tokenmill.weights.adapter import LoRAAdapter
from tokenmill.weights.peft import MAX_RANK

_MOST_HELD = 8  # Unless one step needs more.


class DeviceAdapter(NamedTuple):
    """An adapter's tensors. Where it has no whole ones, `weights` and `head` are the base's."""

    low_ranks: LowRanks  # For each linear node, down and then up.
    embedding: torch.Tensor | None
    weights: DeviceWeights
    head: Weight


class Adapters:
    """The adapters that recent steps have used, on the device."""

    def __init__(
        self, graph: Graph, base: DeviceWeights, kernels: ModuleType, max_rows: int
    ) -> None:
        self._graph, self._base, self._kernels = graph, base, kernels
        linears = (n for n in graph.nodes if isinstance(n, LinearNode) and n.groups == 1)
        self._numbers = {node: 2 * index for index, node in enumerate(linears)}  # Of their downs.
        self.held: dict[LoRAAdapter, DeviceAdapter] = {}  # The least recently used first.
        self._by_address: dict[int, LowRanks] = {}
        self._addresses = torch.zeros(max_rows, dtype=torch.int64, device=base.device)
        self._adapted: Adapted = []

    def assign(self, adapted: Adapted, rows: int) -> None:
        """Gives each of a step's rows its adapter, and loads those that are not held."""
        needed = dict.fromkeys(adapter for _, adapter in adapted)
        spare = [adapter for adapter in self.held if adapter not in needed]
        for adapter in spare[: max(0, len(spare) + len(needed) - _MOST_HELD)]:
            del self._by_address[self.held.pop(adapter).low_ranks.address]
        for adapter in needed:
            held = self.held.pop(adapter) if adapter in self.held else self._load(adapter)
            self.held[adapter] = held
            self._by_address[held.low_ranks.address] = held.low_ranks
        addresses, self._adapted = array("q", [0]) * rows, adapted
        for some, adapter in adapted:
            address = self.held[adapter].low_ranks.address
            addresses[some.start : some.stop] = array("q", [address]) * len(some)
        self._addresses[:rows] = upload(addresses, self._base.device).view(torch.int64)

    def change(
        self, node: Node, x: torch.Tensor, rows: slice | torch.Tensor
    ) -> torch.Tensor | None:
        """What they add to the node's sums, for these rows of the step."""
        if not isinstance(node, LinearNode) or node not in self._numbers:
            return None
        product, number = self._kernels.matmul_by_adapter, self._numbers[node]
        adapters = RowAdapters(self._addresses[rows], self._by_address)
        inner = product(x, adapters, number, MAX_RANK * len(node.matrices), x.dtype)
        outputs = node.width << node.gated
        change: torch.Tensor = product(inner, adapters, number + 1, outputs, torch.float32)
        return change

    def embed(self, embedded: torch.Tensor, ids: torch.Tensor, rows: slice) -> None:
        """Overwrites those of a pass's rows whose adapter has an embedding of its own."""

        def overwrite() -> None:
            for some, adapter in among(self._adapted, range(rows.start, rows.stop)):
                if (table := self.held[adapter].embedding) is not None:
                    place = slice(some.start, some.stop)
                    embedded[place] = table.index_select(0, ids[place])

        uncaptured(overwrite)

    def _load(self, adapter: LoRAAdapter) -> DeviceAdapter:
        base, head = self._base, self._base.of[list(self._numbers)[-1]]
        if adapter.head:
            head = replace(head, parts=(Part(base.matrix(adapter.head)),))
        matrices = [one for node in self._numbers for one in self._pair(node, adapter)]
        return DeviceAdapter(
            LowRanks.of(matrices, base.device),
            base.matrix(adapter.embedding) if adapter.embedding else None,
            base.replacing(self._graph, adapter.replaced) if adapter.replaced else base,
            head,
        )

    def _pair(self, node: LinearNode, adapter: LoRAAdapter) -> list[torch.Tensor | None]:
        """In the order of the node's `Weight`."""
        parts, base = places(node.matrices, node.gated), self._base
        columns = {matrix.name: part for matrix, part in zip(node.matrices, parts, strict=True)}
        if not (pair := adapter.joined(columns, node.width << node.gated)):
            return [None, None]
        rounded = (torch.tensor(one, device=base.device).to(base.dtype) for one in pair)
        return [pad(one, (0, -one.shape[1] % 16)).contiguous() for one in rounded]
