"""The adapters on the device: for each linear node, their matrices in a stack of slots."""

from array import array

import torch

from tokenmill.backends.graph import Graph, LinearNode, Node
from tokenmill.backends.torch.step import upload
from tokenmill.backends.torch.weights import places
from tokenmill.weights.adapter import Adapter

_SLOTS = 8  # Unless one step needs more.


class Adapters:
    def __init__(
        self, graph: Graph, max_rows: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._nodes = [node for node in graph.nodes[:-1] if isinstance(node, LinearNode)]
        self._dtype, self._held = dtype, list[Adapter]()
        self.stacks: dict[Node, tuple[torch.Tensor, torch.Tensor]] = {}  # Down, and up.
        self.slots = torch.empty(max_rows, dtype=torch.int32, device=device)  # For each row.

    def assign(self, adapted: list[tuple[range, Adapter]], rows: int) -> bool:
        """Fills `slots` for a step. True if the stacks have moved."""
        needed = dict.fromkeys(adapter for _, adapter in adapted)
        if moved := not needed.keys() <= set(self._held):
            self._held = list(needed | dict.fromkeys(self._held))[: max(_SLOTS, len(needed))]
            self.stacks = {node: pair for node in self._nodes if (pair := self._stack(node))}
        slots = array("i", [-1]) * rows
        for some, adapter in adapted:
            slots[some.start : some.stop] = array("i", [self._held.index(adapter)]) * len(some)
        self.slots[:rows] = upload(slots, self.slots.device)
        return moved

    def _stack(self, node: LinearNode) -> tuple[torch.Tensor, torch.Tensor] | None:
        """In the order of the node's `Weight`."""
        parts, outputs = places(node.matrices, node.gated), node.width << node.gated
        columns = {matrix.name: part for matrix, part in zip(node.matrices, parts, strict=True)}
        pairs = [adapter.joined(columns, outputs) for adapter in self._held]
        if not (ranks := max((len(pair[0]) for pair in pairs if pair), default=0)):
            return None
        ranks += -ranks % 16
        down = self.slots.new_zeros(len(pairs), ranks, node.inputs[0].width, dtype=self._dtype)
        up = down.new_zeros(len(pairs), outputs, ranks)
        for slot, pair in enumerate(pairs):
            if pair:
                down[slot, : len(pair[0])], up[slot, :, : len(pair[0])] = map(torch.tensor, pair)
        return down, up
