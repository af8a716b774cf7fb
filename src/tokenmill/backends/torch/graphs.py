"""CUDA graphs: a step of up to a few thousand rows is replayed with one launch."""

import contextlib
import gc
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from tokenmill.backends.torch.dry_run import dry_run
from tokenmill.host import ceil_div

_MOST_ROWS = 2048  # A larger step lasts longer than its launches do.
_capturing = threading.Lock()  # To give memory back to the driver spoils any thread's capture.
_current: ContextVar["CapturedStep | None"] = ContextVar("recording", default=None)


def step_sizes(max_rows: int) -> list[int]:
    """Numbers of rows that between them take every graph and every tile, the largest first."""
    sizes = [1]
    while sizes[-1] < max_rows:
        sizes.append(_rounded(sizes[-1] + 1))
    return [max_rows, *reversed(sizes[:-1])]


def _rounded(rows: int) -> int:
    """Up, about as far as the matmul's tiles round anyway. Past the graphs, by up to a quarter."""
    power = 1 << (rows - 1).bit_length()
    if rows <= 64:
        return power
    unit = 64 if rows <= 256 else 128 if rows <= _MOST_ROWS else power // 8
    return ceil_div(rows, unit) * unit


def empty_cache() -> None:
    with _capturing:
        torch.cuda.empty_cache()


def uncaptured(call: Callable[[], None]) -> None:
    """Work that no graph can hold. A capture is cut here, and each replay makes the call."""
    if recording := _current.get():
        recording.cut(call)
    else:
        call()


class CapturedStep:
    """A captured step: one CUDA graph, or several with `uncaptured` work between them."""

    def __init__(self, work: Callable[[], None], pool: Any) -> None:
        self._pool = pool
        self._open: torch.cuda.CUDAGraph | None = None
        self._pieces: list[Callable[[], None]] = []
        with _capturing, dry_run(False), contextlib.ExitStack() as undo:
            if gc.isenabled():  # To collect another engine's graphs would spoil the capture.
                gc.disable()
                undo.callback(gc.enable)
            undo.callback(_current.reset, _current.set(self))
            undo.callback(self._end_graph)
            self._begin_graph()
            work()

    def cut(self, call: Callable[[], None]) -> None:
        self._end_graph()
        self._pieces.append(call)
        self._begin_graph()

    def replay(self) -> None:
        for piece in self._pieces:
            piece()

    def _begin_graph(self) -> None:
        """`torch.cuda.graph` would first wait for the device."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._open = graph

    def _end_graph(self) -> None:
        graph, self._open = self._open, None
        if graph:
            graph.capture_end()
            self._pieces.append(graph.replay)


class Graphs:
    """A `CapturedStep` for each padded number of rows, with adapters and without."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._inputs: torch.Tensor | None = None
        self.forget()

    def forget(self) -> None:
        """Graphs hold addresses, so they end when a buffer moves."""
        torch.cuda.current_stream().synchronize()
        self._graphs: dict[tuple[int, bool], CapturedStep] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def padded(self, rows: int) -> int:
        return rows if rows > _MOST_ROWS else min(_rounded(rows), self._max_rows)

    def run(self, work: Callable[[], None], rows: int, inputs: torch.Tensor, adapted: bool) -> None:
        if inputs is not self._inputs:
            self.forget()
            self._inputs = inputs
        if graph := self._graphs.get((rows, adapted)):
            return graph.replay()
        work()  # This is the step itself, and compiles what it lacks. A capture runs nothing.
        if rows <= _MOST_ROWS:
            self._graphs[rows, adapted] = self._capture(work)

    def _capture(self, work: Callable[[], None]) -> CapturedStep:
        return CapturedStep(work, self._pool)
