"""Which models are in memory. One loads on first use, and leaves only when no request holds it."""

import asyncio
import contextlib
import gc
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

from tokenmill.engine.interface import Stats
from tokenmill.errors import RequestError, SetupError
from tokenmill.host import freeze_objects
from tokenmill.server.model_registry import AnyService, LocalModel, ModelRegistry

logger = logging.getLogger(__name__)

_TOTALS = {one.name for one in fields(Stats)} - {"blocks", "used_blocks", "running", "waiting"}
_STOPPING = "the server is stopping"
_NO_EVICTIONS_SECONDS = 300  # After a load that failed although its files had passed their check.


class _Waiter(NamedTuple):
    since: float
    admitted: asyncio.Future[AnyService]
    until: contextlib.ExitStack


@dataclass(eq=False)
class _ModelState:
    """Whether a model is in memory, and the requests that use it or wait for it."""

    model: LocalModel
    service: AnyService | None
    past_stats: Stats  # Of its earlier times in memory.
    waiters: list[_Waiter] = field(default_factory=list)
    users: int = 0
    last_used: float = 0.0
    leaving: bool = False  # New requests then wait, or else it might never be idle.
    checked: bool = False  # Its files have passed, since it last loaded.
    no_evictions_until: float = 0.0  # Till then, no other model leaves for it.
    keep_alive: float | None = None  # The idle seconds that a request has asked for, this stay.
    timer: asyncio.TimerHandle | None = None  # It runs while the model is idle.
    expires: float = math.inf  # When it will fire, on the clock of `time.time`.
    expired: bool = False

    def refuse(self, why: str) -> None:
        for waiter in self.waiters:
            if not waiter.admitted.done():
                waiter.admitted.set_exception(RequestError(why, code="unavailable"))

    def fail(self, error: Exception) -> None:
        why = f"{self.model.name} did not load"
        logger.error(f"{why}: {error}", exc_info=not isinstance(error, SetupError))
        self.refuse(f"{why}; see the server's log")


class ModelManager:
    """Loads and unloads models within the budget, on the event loop. A lone one loads at once.

    A model also leaves once it has been idle for `keep_alive` seconds.
    """

    def __init__(self, registry: ModelRegistry[LocalModel], keep_alive: float = math.inf) -> None:
        self.registry, self._is_lone = registry, len(registry.models) == 1
        self._keep_alive, self._scanning = keep_alive, asyncio.Lock()
        self._states = {
            one: _ModelState(one, one.load() if self._is_lone else None, Stats(0))
            for one in registry.models
        }
        self._changed, self._stopped = asyncio.Event(), False
        self._task: asyncio.Task[None] | None = None
        self._loader = ThreadPoolExecutor(1, "tokenmill-loader")  # One, so that it reuses its heap.

    def loaded(self) -> dict[LocalModel, AnyService]:
        return {model: state.service for model, state in self._states.items() if state.service}

    def stats(self, model: LocalModel) -> Stats:
        state = self._states[model]
        now = state.service.engine.stats() if state.service else Stats(0)
        return replace(now, **{k: getattr(now, k) + getattr(state.past_stats, k) for k in _TOTALS})

    def problem(self) -> str | None:
        problems = (service.engine.problem() for service in self.loaded().values())
        return next(filter(None, problems), None)

    def hold(self, model: LocalModel, until: contextlib.ExitStack) -> asyncio.Future[AnyService]:
        """Once that is done, the model stays loaded until the stack closes. It may be cancelled."""
        state, admitted = self._states[model], asyncio.get_running_loop().create_future()
        state.waiters.append(_Waiter(time.monotonic(), admitted, until))
        if self._stopped:
            state.refuse(_STOPPING)
        elif state.service and not state.leaving:
            self._admit(state)
        else:
            admitted.add_done_callback(lambda _: self._changed.set())
            self._wake()
        return admitted

    async def refresh(self, name: str | None = None) -> None:
        """Brings the registry up to date: for a request that names a model, or else in full."""
        loaded = self.loaded().keys() & self.registry.models  # One may have been removed.
        if not (scan := self.registry.scan) or any(name in one.names() for one in loaded):
            return
        async with self._scanning:
            models = await asyncio.to_thread(scan, name)
        for model in set(self.registry.models) - set(models):
            self.keep(model, 0)
        for model in models:
            self._states.setdefault(model, _ModelState(model, None, Stats(0)))
        self.registry = replace(self.registry, models=models)

    def keep(self, model: LocalModel, seconds: float) -> None:
        """Until the model next leaves, this is how long it may be idle."""
        if (state := self._states[model]).service:
            state.keep_alive = seconds
            self._restart_timer(state)

    def expires(self, model: LocalModel) -> float:
        """When a loaded model will leave, if it is idle from now on."""
        state = self._states[model]
        return state.expires if state.timer else time.time() + self._idle_seconds(state)

    def stop(self) -> None:
        """Ends every request that runs or waits."""
        self._stopped = True
        for state in self._states.values():
            state.refuse(_STOPPING)
            if state.service:
                state.service.engine.abort()

    def _wake(self) -> None:
        self._changed.set()
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._manage())

    def _idle_seconds(self, state: _ModelState) -> float:
        if state.model.stays:
            return math.inf
        return self._keep_alive if state.keep_alive is None else state.keep_alive

    def _restart_timer(self, state: _ModelState) -> None:
        """It only stops, for a model that is in use or has left."""

        def expire() -> None:
            state.expired = True
            self._wake()

        if state.timer:
            state.timer.cancel()
        state.timer, state.expired = None, False
        seconds = self._idle_seconds(state)
        if state.service and not state.users and seconds < math.inf:
            state.timer = asyncio.get_running_loop().call_later(seconds, expire)
            state.expires = time.time() + seconds

    def _admit(self, state: _ModelState) -> None:
        def release() -> None:
            state.users -= 1
            state.last_used = time.monotonic()
            self._restart_timer(state)
            self._changed.set()

        assert state.service
        for _, admitted, until in state.waiters:
            if not admitted.done():
                state.users += 1
                until.callback(release)
                admitted.set_result(state.service)
        if state.waiters or not state.timer:
            self._restart_timer(state)
        state.waiters = []

    async def _manage(self) -> None:
        """Makes room for the model that has waited longest. One that takes none of it may pass."""
        while True:
            self._changed.clear()
            states = list(self._states.values())
            for state in states:
                state.waiters = [waiter for waiter in state.waiters if not waiter.admitted.done()]
            queue = [state for state in states if state.waiters and not state.service]
            queue.sort(key=lambda state: state.waiters[0].since)
            present = [state for state in states if state.service]
            if expired := [state for state in present if state.expired and not state.waiters]:
                await self._unload(expired[0], "since it was idle")
                continue
            if queue and not queue[0].checked and not self._fit(*present, queue[0]):
                await self._check(queue[0])
                continue
            staying = self._staying(present, queue[:1])
            for state in present:
                state.leaving = state not in staying
                if not state.leaving:
                    self._admit(state)
            if not queue:
                return
            idle = [state for state in present if state.leaving and not state.users]
            fitting = [
                state
                for state in queue
                if self._fit(*present, state) and self._fit(*{*staying, queue[0], state})
            ]
            if idle:
                await self._unload(idle[0], "to make room")
            elif fitting:
                await self._load(fitting[0])
            else:
                await self._changed.wait()

    def _staying(self, present: list[_ModelState], coming: list[_ModelState]) -> list[_ModelState]:
        """As many as fit: the busy before the idle, and then the most recently used."""
        kept = list[_ModelState]()
        for state in sorted(present, key=lambda s: (s.leaving, not s.users, -s.last_used)):
            if self._fit(*coming, *kept, state):
                kept.append(state)
        return kept

    def _fit(self, *states: _ModelState) -> bool:
        return sum(state.model.size for state in states) <= self.registry.budget

    async def _check(self, state: _ModelState) -> None:
        """Before others leave for a model, so that a damaged one costs them nothing."""
        if time.monotonic() < state.no_evictions_until:
            return state.refuse(f"{state.model.name} did not load; see the server's log")
        try:
            await asyncio.wrap_future(self._loader.submit(state.model.check))
            state.checked = True
        except Exception as error:
            state.fail(error)

    async def _load(self, state: _ModelState) -> None:
        checked, state.checked = state.checked, False
        try:
            state.service = await asyncio.wrap_future(self._loader.submit(state.model.load))
        except Exception as error:
            if checked:
                state.no_evictions_until = time.monotonic() + _NO_EVICTIONS_SECONDS
            return state.fail(error)
        state.leaving = False
        self._admit(state)

    async def _unload(self, state: _ModelState, why: str) -> None:
        def close() -> None:
            last.pop().engine.close()
            is_frozen = self._is_lone and gc.get_freeze_count()  # It loaded before the freeze.
            if is_frozen:
                gc.unfreeze()
            gc.collect()  # The service's finalizer holds the engine through this one.
            gc.collect()
            if is_frozen:
                freeze_objects()

        assert state.service
        state.past_stats = self.stats(state.model)
        last = [state.service]  # `close` takes it out, so that it can be collected there.
        state.service = state.keep_alive = None
        self._restart_timer(state)
        await asyncio.wrap_future(self._loader.submit(close))
        logger.info(f"{state.model.name} has left, {why}")
