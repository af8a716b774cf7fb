"""The adapters on the device. Each has a slot, and each linear node a stack of their pairs."""

from array import array
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple

import torch

from tokenmill.backends.graph import Graph
from tokenmill.backends.nodes import LinearNode, Node
from tokenmill.backends.passes import Adapted
from tokenmill.backends.torch.loading import DeviceWeights
from tokenmill.backends.torch.staging import upload
from tokenmill.backends.torch.weights import Weight, places
from tokenmill.weights.adapter import LoRAAdapter

_SLOTS = 8  # Unless one step needs more.


class Held(NamedTuple):
    """An adapter's whole tensors. Where it has none, `weights` and `head` are the base's."""

    embedding: torch.Tensor | None
    weights: DeviceWeights
    head: Weight


class Adapters:
    """The adapters that recent steps have used, on the device."""

    def __init__(
        self, graph: Graph, base: DeviceWeights, kernels: ModuleType, max_rows: int
    ) -> None:
        self._graph, self._base, self._kernels, self._dtype = graph, base, kernels, base.dtype
        self._nodes = [node for node in graph.nodes if isinstance(node, LinearNode)]
        self.held: dict[LoRAAdapter, Held] = {}  # In order of slot.
        self._stacks: dict[Node, tuple[torch.Tensor, torch.Tensor]] = {}  # Down, and up.
        self.slots = torch.empty(max_rows, dtype=torch.int32, device=base.device)  # For each row.

    def assign(self, adapted: Adapted, rows: int) -> bool:
        """Fills `slots` for a step. True if the adapters' tensors have moved."""
        needed = dict.fromkeys(adapter for _, adapter in adapted)
        if moved := not needed.keys() <= self.held.keys():
            order = list(needed | dict.fromkeys(self.held))[: max(_SLOTS, len(needed))]
            held = {adapter: self.held.get(adapter) or self._load(adapter) for adapter in order}
            self._stacks = {n: pair for n in self._nodes if (pair := self._stack(n, order))}
            self.held = held  # Only now, since the device may have run out of memory.
        slots, order = array("i", [-1]) * rows, list(self.held)
        for some, adapter in adapted:
            slots[some.start : some.stop] = array("i", [order.index(adapter)]) * len(some)
        self.slots[:rows] = upload(slots, self.slots.device)
        return moved

    def changes(self, node: Node) -> bool:
        return node in self._stacks

    def change(self, node: Node, x: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """What the rows' LoRA pairs add to the sums of a node that they change."""
        down, up = self._stacks[node]
        low = self._kernels.matmul_by_slot(x, down, slots, self._dtype)
        change: torch.Tensor = self._kernels.matmul_by_slot(low, up, slots, torch.float32)
        return change

    def embed(self, rows: torch.Tensor, ids: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """The base's rows, but for those whose adapter has an embedding of its own."""
        for slot, held in enumerate(self.held.values()):
            if held.embedding is not None:
                own = held.embedding.index_select(0, ids)
                rows = torch.where(slots[:, None] == slot, own, rows)
        return rows

    def _load(self, adapter: LoRAAdapter) -> Held:
        base, head = self._base, self._base.of[self._nodes[-1]]
        if adapter.head:
            head = replace(head, values=base.matrix(adapter.head), bits=16, scales=None)
        return Held(
            base.matrix(adapter.embedding) if adapter.embedding else None,
            base.replacing(self._graph, adapter.replaced) if adapter.replaced else base,
            head,
        )

    def _stack(
        self, node: LinearNode, adapters: list[LoRAAdapter]
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """In the order of the node's `Weight`."""
        parts, outputs = places(node.matrices, node.gated), node.width << node.gated
        columns = {matrix.name: part for matrix, part in zip(node.matrices, parts, strict=True)}
        pairs = [adapter.joined(columns, outputs) for adapter in adapters]
        if not (ranks := max((len(pair[0]) for pair in pairs if pair), default=0)):
            return None
        ranks += -ranks % 16
        down = self.slots.new_zeros(len(pairs), ranks, node.inputs[0].width, dtype=self._dtype)
        up = down.new_zeros(len(pairs), outputs, ranks)
        for slot, pair in enumerate(pairs):
            if pair:
                down[slot, : len(pair[0])], up[slot, :, : len(pair[0])] = map(torch.tensor, pair)
        return down, up
