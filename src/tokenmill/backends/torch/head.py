"""A generator's output head, which runs only for the rows that need logits."""

from array import array
from types import ModuleType

import torch

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import ABSENT_LOGIT
from tokenmill.backends.nodes import GatherNode
from tokenmill.backends.passes import Adapted, among, passes
from tokenmill.backends.torch.adapters import Adapters
from tokenmill.backends.torch.exchanges import gather_columns
from tokenmill.backends.torch.loading import DeviceWeights
from tokenmill.backends.torch.staging import upload
from tokenmill.backends.torch.weights import empty_rows
from tokenmill.weights.draft_heads import TokenIds


class OutputHead:
    """Turns the last step's `hidden` states into logits. A draft head has only those of `ids`.

    On a pipeline's earlier stages, `hidden` has no columns, and there are no logits.
    """

    def __init__(
        self,
        graph: Graph,
        weights: DeviceWeights,
        kernels: ModuleType,
        adapters: Adapters,
        max_rows: int,
        vocabulary: int,
        ids: TokenIds | None,
    ) -> None:
        self._node, self._weights, self._kernels = graph.head, weights, kernels
        self._shares = last.shares if isinstance(last := graph.nodes[-1], GatherNode) else None
        self._adapters, self._vocabulary, self._device = adapters, vocabulary, weights.device
        self._ids = None if ids is None else torch.tensor(ids, device=weights.device)
        self.hidden = empty_rows(
            max_rows, graph.body.nodes[-1].width, weights.dtype, weights.device
        )
        self.adapted: Adapted = []

    def logits(self, rows: list[int]) -> torch.Tensor:
        """Of rising rows."""
        hidden = self.hidden[rows[0] : rows[-1] + 1]
        if len(hidden) > len(rows):
            chosen = self.hidden[upload(array("i", rows), self._device)]
            hidden = empty_rows(len(rows), chosen.shape[1], chosen.dtype, self._device)
            hidden.copy_(chosen)
        adapted, change = among(self.adapted, rows), None
        if adapted:
            index = upload(array("i", rows), self._device)
            change = self._adapters.change(self._node, hidden, index)
        parts: list[torch.Tensor] = []
        for some, adapter in passes(adapted, len(rows), lambda one: one.head):
            weight = self._adapters.held[adapter].head if adapter else self._weights.of[self._node]
            place = slice(some.start, some.stop)
            own = None if change is None else change[place]
            parts.append(self._kernels.matmul(hidden[place], weight, torch.float32, own))
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self._shares:
            logits = gather_columns(self._shares, logits)
        if self._ids is None:
            return logits
        absent = logits.new_full((len(rows), self._vocabulary), ABSENT_LOGIT)
        return absent.index_copy_(1, self._ids, logits)
