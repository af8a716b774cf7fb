"""CUDA graphs, which replay a step's few hundred kernels in one launch."""

import contextlib
import gc
from collections.abc import Callable

import torch

from tokenmill.host import ceil_div

_MOST_ROWS = 2048  # A larger step lasts longer than its launches do.


class Graphs:
    """The CUDA graphs: one for each padded number of rows, with adapters and without."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._inputs: torch.Tensor | None = None
        self.forget()

    def forget(self) -> None:
        """Graphs hold addresses, so they end when a buffer moves."""
        torch.cuda.current_stream().synchronize()
        self._graphs: dict[tuple[int, bool], torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def padded(self, rows: int) -> int:
        """Rounds up about as far as the matmul's tiles do anyway."""
        if rows > _MOST_ROWS:
            return rows
        unit = 1 << (rows - 1).bit_length() if rows <= 64 else 64 if rows <= 256 else 128
        return min(ceil_div(rows, unit) * unit, self._max_rows)

    def run(self, work: Callable[[], None], rows: int, inputs: torch.Tensor, adapted: bool) -> None:
        if inputs is not self._inputs:
            self.forget()
            self._inputs = inputs
        if graph := self._graphs.get((rows, adapted)):
            return graph.replay()
        work()  # This is the step itself, and compiles what it lacks. A capture runs nothing.
        if rows <= _MOST_ROWS:
            self._graphs[rows, adapted] = self._capture(work)

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would first wait for the device."""
        graph = torch.cuda.CUDAGraph()
        with contextlib.ExitStack() as undo:
            if gc.isenabled():  # To collect another engine's graphs would spoil the capture.
                gc.disable()
                undo.callback(gc.enable)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            undo.callback(graph.capture_end)
            work()
        return graph
