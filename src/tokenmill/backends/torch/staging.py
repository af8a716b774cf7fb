"""Pinned host buffers, through which numbers go to and from a GPU while it works."""

import contextlib
from array import array
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import NDArray

_current: ContextVar["Staging"] = ContextVar("staging")


class Staging:
    """One stream's pinned buffers, each held until its copy is seen to have ended well.

    To free one records an event on the stream. After a fault that aborts the process, and during
    another thread's capture it spoils the graph. So only a thread that has the stream frees them.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._new: list[torch.Tensor] = []
        self._in_flight = deque[tuple[torch.cuda.Event, list[torch.Tensor]]]()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """It holds the buffers that this thread makes within."""
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
        if self._new:
            self._in_flight.append((self._stream.record_event(), self._new))
            self._new = []

    def hold(self, buffer: torch.Tensor) -> None:
        self._new.append(buffer)


def staged(numbers: "array[int] | NDArray[np.int32]", device: torch.device) -> torch.Tensor:
    """A tensor on the host that can be copied to the device without a wait."""
    host = torch.frombuffer(numbers, dtype=torch.int32)
    return _held(host.pin_memory()) if device.type == "cuda" else host


def upload(numbers: "array[int] | NDArray[np.int32]", device: torch.device) -> torch.Tensor:
    return staged(numbers, device).to(device, non_blocking=True)


def download(values: torch.Tensor) -> torch.Tensor:
    """A copy on the host, which can be read once the stream has come this far."""
    return _held(values.to("cpu", non_blocking=True))


def _held(buffer: torch.Tensor) -> torch.Tensor:
    if staging := _current.get(None):
        staging.hold(buffer)
    return buffer
