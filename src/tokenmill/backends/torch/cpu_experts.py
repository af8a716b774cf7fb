"""Takes a step's rows to the experts that stay on the CPU, and brings their results back."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from tokenmill.backends.nodes import ExpertsNode
from tokenmill.backends.torch.dry_run import is_dry_run
from tokenmill.backends.torch.graphs import uncaptured
from tokenmill.backends.torch.weights import empty_rows

if TYPE_CHECKING:
    from tokenmill.backends.native.experts import NativeExperts


class CpuExperts:
    """The weights of such mixtures, as a program sees them.

    Each way is one copy, through one buffer on the device. A graph's pool can then reuse the
    memory of a step's own tensors, since the work between two graphs holds none of them.
    """

    def __init__(
        self, nodes: Sequence[ExpertsNode], native: "NativeExperts", rows: int, device: torch.device
    ) -> None:
        self._native = native
        width = max(1 + node.width + sum(x.width for x in node.routing) for node in nodes)
        self._buffer = torch.zeros(rows * width, device=device)

    def run(
        self,
        node: ExpertsNode,
        inputs: Sequence[torch.Tensor],
        owners: torch.Tensor,
        routes: torch.Tensor | None,
    ) -> torch.Tensor:
        """`inputs` are the rows and their routing. Padding has negative `owners`."""
        rows, widths = len(owners), [1, *(x.shape[1] for x in inputs)]
        sent = self._buffer[: rows * sum(widths)].view(rows, -1)
        back = self._buffer[: rows * (node.width + node.experts.chosen)].view(rows, -1)

        def on_the_cpu() -> None:
            if is_dry_run():  # No kernel has filled the inputs.
                return
            arrived = sent.cpu().numpy()
            _, *parts = np.hsplit(arrived[arrived[:, 0] >= 0], np.cumsum(widths[:-1]))
            results = np.hstack(self._native(node, parts), dtype=np.float32)
            back[: len(results)] = torch.from_numpy(results)

        sent.copy_(torch.cat([x.float() for x in (owners[:, None], *inputs)], 1))
        uncaptured(on_the_cpu)
        if routes is not None:
            routes[:rows] = back[:, node.width :]
        result = empty_rows(rows, node.width, inputs[0].dtype, owners.device)
        return result.copy_(back[:, : node.width])
