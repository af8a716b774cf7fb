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
    """One model's pinned buffers, each held until its step is seen to end well.

    To free one records an event on the stream. After a fault that aborts the process, and during
    another thread's capture it spoils the graph.
    """

    def __init__(self) -> None:
        self._held = deque[torch.Tensor]()
        self.count = 0  # Of all that it has ever held.

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Within, it holds what this thread stages."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def hold(self, buffer: torch.Tensor) -> None:
        self._held.append(buffer)
        self.count += 1

    def release(self, count: int) -> None:
        """Frees those that it held when its count was this."""
        while len(self._held) > self.count - count:
            self._held.popleft()


def staged(numbers: "array[int] | NDArray[np.int32]", device: torch.device) -> torch.Tensor:
    """A tensor on the host that can be copied to the device without a wait."""
    host = torch.frombuffer(numbers, dtype=torch.int32)
    if device.type == "cuda":
        host = host.pin_memory()
        if staging := _current.get(None):  # A kernel's benchmark has none.
            staging.hold(host)
    return host


def upload(numbers: "array[int] | NDArray[np.int32]", device: torch.device) -> torch.Tensor:
    return staged(numbers, device).to(device, non_blocking=True)
