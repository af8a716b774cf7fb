"""The threads that parse, tokenise and compile requests and write long replies, shared among keys.

Each key has three lanes with a few threads each. So no key holds every thread, and a key's small
requests never wait behind its large ones, which matters most where clients share one key.
"""

import asyncio
import collections
import contextvars
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, TypeVar

from tokenmill.text import limits

T = TypeVar("T")
LaneKind = Literal["small", "large", "media"]

THREADS = 32
LARGE_BYTES = 16_384
# Large bodies take the most memory. Media may wait for a download.
_LANE_THREADS: dict[LaneKind, int] = {"small": 4, "large": 2, "media": 4}
# The engine's thread waits this long for the GIL, several times a step, if another thread has it.
_SWITCH_SECONDS, _USUAL_SWITCH_SECONDS = 0.0002, sys.getswitchinterval()


class Lane(NamedTuple):
    tenant: str
    kind: LaneKind


class FairPool:
    """A thread pool that gives its next free thread to the tenant that holds the fewest."""

    def __init__(self, threads: int) -> None:
        self._threads, self._executor = threads, ThreadPoolExecutor(threads, "tokenmill-prepare")
        self._lock = threading.Lock()
        self._waiting: dict[Lane, dict[Future[Any], Callable[[], Any]]] = {}
        self._running = collections.Counter[Lane]()

    def submit(self, lane: Lane, work: Callable[[], T]) -> Future[T]:
        """Cancelling the future drops work that has not started."""
        future = Future[T]()
        with self._lock:
            self._waiting.setdefault(lane, {})[future] = work
            self._start_next()
        future.add_done_callback(functools.partial(self._forget, lane))
        return future

    def _forget(self, lane: Lane, future: Future[Any]) -> None:
        with self._lock:
            if (queue := self._waiting.get(lane)) and queue.pop(future, None) and not queue:
                del self._waiting[lane]

    def _start_next(self) -> None:
        def held(lane: Lane) -> int:
            return sum(self._running[Lane(lane.tenant, kind)] for kind in _LANE_THREADS)

        ready = [lane for lane in self._waiting if self._running[lane] < _LANE_THREADS[lane.kind]]
        if not ready or self._running.total() == self._threads:
            return
        queue = self._waiting.pop(lane := min(ready, key=held))
        work = queue.pop(future := next(iter(queue)))
        if queue:
            self._waiting[lane] = queue  # Now the last, so that equals take turns.
        self._running[lane] += 1
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._executor.submit(self._run, lane, future, work)

    def _run(self, lane: Lane, future: Future[T], work: Callable[[], T]) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        finally:
            del future, work  # An error's traceback holds this frame, which would make a cycle.
            with self._lock:
                self._running -= collections.Counter([lane])
                if not self._running:
                    sys.setswitchinterval(_USUAL_SWITCH_SECONDS)
                self._start_next()


_pool = FairPool(THREADS)
_ANYONE = Lane("", "small")
_lane = contextvars.ContextVar("lane", default=_ANYONE)


def charge_to(tenant: str, body_bytes: int) -> None:
    """Names the request that the current task, and each task that it starts, works for."""
    _lane.set(Lane(tenant, "large" if body_bytes > LARGE_BYTES else "small"))


async def run(work: Callable[..., T], *arguments: Any, media: bool = False) -> T:
    """As `asyncio.to_thread`. If the caller is cancelled, the work stops at its next check."""
    lane, context, abandoned = _lane.get(), contextvars.Context(), threading.Event()
    context.run(limits.abandoned.set, abandoned)
    context.run(limits.tenant.set, lane.tenant)
    lane = lane._replace(kind="media") if media else lane
    try:
        return await asyncio.wrap_future(
            _pool.submit(lane, functools.partial(context.run, work, *arguments))
        )
    finally:
        abandoned.set()
