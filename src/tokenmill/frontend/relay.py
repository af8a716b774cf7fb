"""Hands events from the engine's thread to an event loop."""

import asyncio
import collections
import contextlib

from tokenmill.engine.interface import Event


class EventRelay:
    """A step's events share one wake-up of the loop, which costs more than all else for a token."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._mail: collections.deque[tuple[asyncio.Queue[Event], Event]] = collections.deque()
        self._woken = False

    def send(self, queue: asyncio.Queue[Event], event: Event) -> None:
        self._mail.append((queue, event))
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is listening.
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        while self._mail:
            queue, event = self._mail.popleft()
            queue.put_nowait(event)
