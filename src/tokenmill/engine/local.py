"""An engine in this process: the core, stepping on a thread of its own."""

import contextlib
import functools
import gc
import logging
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Generic, Protocol, TypeVar

from tokenmill.backends.interface import DeviceFault
from tokenmill.engine.interface import Event, RequestT, Sink, Stats, failure
from tokenmill.errors import RequestError
from tokenmill.outputs import RequestMetrics
from tokenmill.sampling.finish import Finish, Limits

logger = logging.getLogger(__name__)

# A full step of an 8B model takes about 25 s on two cores.
STALL_SECONDS = 120
_POLL_SECONDS = 0.002
_IDLE_SECONDS = 0.05  # By then the last reply is on its way.
_RECOVERY_TRIES = 3
PAUSE_MODES = "abort", "wait", "keep"  # What becomes of the open requests.

T = TypeVar("T")


class Stepper(Protocol[RequestT]):
    """A core, as its thread drives it."""

    limits: Limits

    @property
    def busy(self) -> bool: ...

    @property
    def fault(self) -> str | None:
        """Why its backend will run no more steps. Any thread may ask."""

    def add(self, request: RequestT, sink: Sink, arrival_time: float) -> None: ...

    def end(self, request_ids: list[str] | None, finish: Finish) -> None: ...

    def step(self) -> bool:
        """False if it can only wait for other threads."""

    def idle_work(self) -> Iterator[None]:
        """What makes the next request quicker, in short pieces. It may be dropped after any."""

    def reset_prefix_cache(self, done: Future[None]) -> None: ...

    def stats(self) -> Stats: ...

    def close(self) -> None: ...


class FairLock:
    """A lock that is taken in turn, so that engines that share a device alternate their steps."""

    def __init__(self) -> None:
        self._next, self._running = threading.Lock(), threading.Lock()

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with self._next:
            self._running.acquire()
        try:
            yield
        finally:
            self._running.release()


class LocalEngine(Generic[RequestT]):
    """The `Engine` of a core in this process. Other threads reach the core through its inbox."""

    def __init__(self, core: Stepper[RequestT], turns: FairLock | None = None) -> None:
        self._turn = turns.take if turns else contextlib.nullcontext
        self.limits = core.limits
        self._core: Stepper[RequestT] = core
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closing = threading.Lock()
        self._closed = False
        self._fault: str | None = None
        self._step_started: float | None = None
        self._held: dict[str, Callable[[], object]] | None = None  # In a pause, to add them later.
        self._may_step, self._is_asleep = True, False
        self._thread = threading.Thread(target=self._run, name="tokenmill-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[RequestT], sink: Sink) -> None:
        now = time.time()

        def add() -> None:
            for request in requests:
                if self._is_asleep:
                    asleep = RequestError("the model is asleep; wake it up", code="unavailable")
                    return sink(_refusal(request.id, asleep))
                if self._held is not None:
                    self._held[request.id] = functools.partial(self._add, request, sink, now)
                elif not self._add(request, sink, now):
                    return

        self._send(add)

    def pause(self, mode: str, is_asleep: bool = False) -> None:
        """New requests wait for `resume`, or are refused if it is asleep.

        With the mode `wait`, the open ones go on.
        """

        def pause() -> None:
            if mode == "abort":
                self._core.end(None, Finish("abort"))
            self._held = self._held or {}
            self._may_step, self._is_asleep = mode == "wait", is_asleep

        self.call(pause)

    def resume(self) -> None:
        def resume() -> None:
            held, self._held = self._held or {}, None
            self._may_step, self._is_asleep = True, False
            for add in held.values():
                add()

        self.call(resume)

    def call(self, function: Callable[[], T]) -> T:
        """Runs it on the engine's thread, between two steps, and waits for that."""
        done = Future[T]()

        def run() -> None:
            try:
                done.set_result(function())
            except BaseException as error:
                done.set_exception(error)
                raise

        self._send(run)
        return done.result()

    def reset_prefix_cache(self) -> Future[None]:
        """Once that is done, nothing cached so far is hit, in memory or on disk."""
        done = Future[None]()
        done.set_running_or_notify_cancel()
        self._send(lambda: self._core.reset_prefix_cache(done))
        return done

    def abort(self, request_ids: list[str] | None = None) -> None:
        def abort() -> None:
            held = self._held or {}
            for id in list(held) if request_ids is None else held.keys() & request_ids:
                held.pop(id)()
            self._core.end(request_ids, Finish("abort"))

        self._inbox.put(abort)

    def stats(self) -> Stats:
        stats = self._core.stats()
        stats.waiting += len(self._held or ())
        return stats

    @property
    def fault(self) -> str | None:
        """Why only a new process can serve again."""
        return self._fault or self._core.fault

    def problem(self) -> str | None:
        if not self._thread.is_alive():
            return "the engine has stopped"
        started = self._step_started
        if started is not None and time.monotonic() - started > STALL_SECONDS:
            return f"the engine has been in one step for over {STALL_SECONDS} s"
        return self.fault

    def close(self) -> None:
        with self._closing:
            self._closed = True
        self.abort()
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:  # The collector can run on any thread.
            self._thread.join()

    def _add(self, request: RequestT, sink: Sink, arrival_time: float) -> bool:
        try:
            self._core.add(request, sink, arrival_time)
        except BaseException as error:  # The core cannot end what it has not taken.
            logger.error("a request could not be added", exc_info=error)
            refusal = RequestError(str(failure(error).detail), code="server_error")
            sink(_refusal(request.id, refusal))
            return False
        if self._fault:
            self._core.end(None, Finish("error", detail=self._fault))
        return True

    def _send(self, command: Callable[[], None]) -> None:
        with self._closing:
            if self._closed or not self._thread.is_alive():
                raise RuntimeError("the engine has been shut down")
            self._inbox.put(command)

    def _run(self) -> None:
        self._serve()
        self._core.close()  # If this fails, the thread must still end.

    def _serve(self) -> None:
        while True:
            try:
                while not (self._may_step and self._core.busy and self._inbox.empty()):
                    if (command := self._next_command()) is None:
                        return
                    command()
                    del command  # It may hold a model.
                with self._turn():
                    self._step_started = time.monotonic()
                    moved = self._core.step()
                if not moved:
                    time.sleep(_POLL_SECONDS)
            except BaseException as error:
                self._recover(error)
            self._step_started = None

    def _next_command(self) -> Callable[[], None] | None:
        with contextlib.suppress(queue.Empty):
            return self._inbox.get(timeout=_IDLE_SECONDS)
        for _ in self._core.idle_work():
            if not self._inbox.empty():
                break
        return self._inbox.get()

    def _recover(self, error: BaseException) -> None:
        """Ends the open requests. If even that fails, only a new process can serve again."""
        for _ in range(_RECOVERY_TRIES):
            with contextlib.suppress(BaseException):
                traceback.clear_frames(error.__traceback__)  # They may hold what filled the memory.
                if isinstance(error, DeviceFault):
                    self._fault = f"the device has failed ({error}); restart the process"
                finish = Finish("error", detail=self._fault) if self._fault else failure(error)
                self._core.end(None, finish)
                break
            gc.collect()
        else:
            with contextlib.suppress(BaseException):
                logger.critical("the engine cannot recover, so the process ends", exc_info=error)
            os._exit(os.EX_SOFTWARE)
        with contextlib.suppress(BaseException):
            logger.error(self._fault or "a step failed, and so did its requests", exc_info=error)


def _refusal(request_id: str, error: RequestError) -> Event:
    """Its caller raises the error, and aborts the requests that came with this one."""
    return Event(request_id, 0, None, None, None, 0, RequestMetrics(time.time()), error=error)
