"""Runs prepared requests on an engine, and turns its events into their outputs."""

import asyncio
import collections
import contextlib
import queue
import weakref
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from tokenmill.engine.interface import Engine, Event, PoolingRequest, Request, Sink
from tokenmill.outputs import PoolingRequestOutput, RequestOutput

RequestType = TypeVar("RequestType", Request, PoolingRequest, covariant=True)
Output = TypeVar("Output", bound=RequestOutput | PoolingRequestOutput[Any], covariant=True)


class PreparedRequest(Protocol[RequestType, Output]):
    """A request that is ready to run, with the means to turn its events into outputs."""

    @property
    def request(self) -> RequestType: ...

    def take(self, event: Event) -> Output | None: ...


class EventRelay:
    """Hands a step's events to an event loop with one wake-up, which costs more than all else."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._pending: collections.deque[tuple[asyncio.Queue[Event], Event]] = collections.deque()
        self._woken = False

    def send(self, queue: asyncio.Queue[Event], event: Event) -> None:
        self._pending.append((queue, event))
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is listening.
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        while self._pending:
            queue, event = self._pending.popleft()
            queue.put_nowait(event)


class BaseService(Generic[RequestType, Output]):
    """The base of both services: it submits requests to an engine and yields their outputs."""

    def __init__(self, engine: Engine[RequestType]) -> None:
        self.engine: Engine[RequestType] = engine
        self._relay: EventRelay | None = None
        weakref.finalize(self, engine.close)  # Also at exit, so that no step outlives Python.

    def stream(
        self, prepared: Sequence[PreparedRequest[RequestType, Output]]
    ) -> Generator[tuple[int, Output]]:
        """Runs the requests, and yields (index, output) pairs. Closing it aborts the rest."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        with self._submitted(prepared, events.put) as pending:
            while pending:
                yield from _outputs(events.get(), pending)

    async def stream_async(
        self, prepared: Sequence[PreparedRequest[RequestType, Output]], backlog: int | None = None
    ) -> AsyncGenerator[tuple[int, Output]]:
        """The requests are aborted if more than `backlog` of their events wait to be read."""
        loop, relay = asyncio.get_running_loop(), self._relay
        if relay is None or relay.loop is not loop:
            self._relay = relay = EventRelay(loop)
        events: asyncio.Queue[Event] = asyncio.Queue()

        def sink(event: Event) -> None:
            if backlog and events.qsize() > backlog and not event.finish:
                self.engine.abort([event.request_id])
            relay.send(events, event)

        with self._submitted(prepared, sink) as pending:
            while pending:
                for output in _outputs(await events.get(), pending):
                    yield output

    @contextlib.contextmanager
    def _submitted(
        self, prepared: Sequence[PreparedRequest[RequestType, Output]], sink: Sink
    ) -> Iterator[dict[str, tuple[int, PreparedRequest[RequestType, Output]]]]:
        pending = {one.request.id: (place, one) for place, one in enumerate(prepared)}
        try:
            self.engine.submit([one.request for one in prepared], sink)
            yield pending
        finally:
            if pending:
                self.engine.abort(list(pending))


def _outputs(
    event: Event, pending: dict[str, tuple[int, PreparedRequest[Any, Output]]]
) -> Iterator[tuple[int, Output]]:
    if event.error:
        raise event.error
    place, prepared = pending[event.request_id]
    if output := prepared.take(event):
        if output.finished:
            del pending[event.request_id]
        yield place, output
