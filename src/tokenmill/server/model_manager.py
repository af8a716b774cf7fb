"""Which models are in memory. One loads on first use, and leaves only when no request holds it."""

import asyncio
import contextlib
import gc
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

from tokenmill.engine.interface import Stats
from tokenmill.errors import RequestError, SetupError
from tokenmill.server.model_registry import Loadable, Loaded, ModelRegistry

logger = logging.getLogger(__name__)

_TOTALS = {one.name for one in fields(Stats)} - {"blocks", "used_blocks", "running", "waiting"}
_STOPPING = "the server is stopping"
_DISTRUST_SECONDS = 300  # After a load that failed although its files had passed their check.


class _Waiter(NamedTuple):
    since: float
    admitted: asyncio.Future[Loaded]
    until: contextlib.ExitStack


@dataclass(eq=False)
class _Seat:
    model: Loadable
    service: Loaded | None
    past: Stats  # Of its earlier times in memory.
    waiters: list[_Waiter] = field(default_factory=list)
    users: int = 0
    last_used: float = 0.0
    leaving: bool = False  # New requests then wait, or else it might never be idle.
    checked: bool = False  # Its files have passed, since it last loaded.
    distrusted_until: float = 0.0  # Till then, no other model leaves for it.

    def refuse(self, why: str) -> None:
        for waiter in self.waiters:
            if not waiter.admitted.done():
                waiter.admitted.set_exception(RequestError(why, code="unavailable"))

    def fail(self, error: Exception) -> None:
        why = f"{self.model.name} did not load"
        logger.error(f"{why}: {error}", exc_info=not isinstance(error, SetupError))
        self.refuse(f"{why}; see the server's log")


class ModelManager:
    """A lone model loads at once. All else happens on the event loop."""

    def __init__(self, catalogue: ModelRegistry[Loadable]) -> None:
        self.catalogue, lone = catalogue, len(catalogue.models) == 1
        self._seats = {
            one: _Seat(one, one.load() if lone else None, Stats(0)) for one in catalogue.models
        }
        self._changed, self._stopped = asyncio.Event(), False
        self._manager: asyncio.Task[None] | None = None
        self._loader = ThreadPoolExecutor(1, "tokenmill-loader")  # One, so that it reuses its heap.

    def loaded(self) -> dict[Loadable, Loaded]:
        return {model: seat.service for model, seat in self._seats.items() if seat.service}

    def stats(self, model: Loadable) -> Stats:
        seat = self._seats[model]
        now = seat.service.engine.stats() if seat.service else Stats(0)
        return replace(now, **{k: getattr(now, k) + getattr(seat.past, k) for k in _TOTALS})

    def problem(self) -> str | None:
        problems = (service.engine.problem() for service in self.loaded().values())
        return next(filter(None, problems), None)

    def hold(self, model: Loadable, until: contextlib.ExitStack) -> asyncio.Future[Loaded]:
        """Once that is done, the model stays loaded until the stack closes. It may be cancelled."""
        seat, admitted = self._seats[model], asyncio.get_running_loop().create_future()
        seat.waiters.append(_Waiter(time.monotonic(), admitted, until))
        if self._stopped:
            seat.refuse(_STOPPING)
        elif seat.service and not seat.leaving:
            self._admit(seat)
        else:
            admitted.add_done_callback(lambda _: self._changed.set())
            self._changed.set()
            if not self._manager or self._manager.done():
                self._manager = asyncio.create_task(self._manage())
        return admitted

    def stop(self) -> None:
        """Ends every request that runs or waits."""
        self._stopped = True
        for seat in self._seats.values():
            seat.refuse(_STOPPING)
            if seat.service:
                seat.service.engine.abort()

    def _admit(self, seat: _Seat) -> None:
        def release() -> None:
            seat.users, seat.last_used = seat.users - 1, time.monotonic()
            self._changed.set()

        assert seat.service
        for _, admitted, until in seat.waiters:
            if not admitted.done():
                seat.users += 1
                until.callback(release)
                admitted.set_result(seat.service)
        seat.waiters = []

    async def _manage(self) -> None:
        """Makes room for the model that has waited longest. One that takes none of it may pass."""
        while True:
            self._changed.clear()
            seats = self._seats.values()
            for seat in seats:
                seat.waiters = [waiter for waiter in seat.waiters if not waiter.admitted.done()]
            queue = [seat for seat in seats if seat.waiters and not seat.service]
            queue.sort(key=lambda seat: seat.waiters[0].since)
            present = [seat for seat in seats if seat.service]
            if queue and not queue[0].checked and not self._fit(*present, queue[0]):
                await self._check(queue[0])
                continue
            staying = self._staying(present, queue[:1])
            for seat in present:
                seat.leaving = seat not in staying
                if not seat.leaving:
                    self._admit(seat)
            if not queue:
                return
            idle = [seat for seat in present if seat.leaving and not seat.users]
            fitting = [
                seat
                for seat in queue
                if self._fit(*present, seat) and self._fit(*{*staying, queue[0], seat})
            ]
            if idle:
                await self._unload(idle[0])
            elif fitting:
                await self._load(fitting[0])
            else:
                await self._changed.wait()

    def _staying(self, present: list[_Seat], coming: list[_Seat]) -> list[_Seat]:
        """As many as fit: the busy before the idle, and then the most recently used."""
        kept = list[_Seat]()
        for seat in sorted(present, key=lambda s: (s.leaving, not s.users, -s.last_used)):
            if self._fit(*coming, *kept, seat):
                kept.append(seat)
        return kept

    def _fit(self, *seats: _Seat) -> bool:
        return sum(seat.model.size for seat in seats) <= self.catalogue.budget

    async def _check(self, seat: _Seat) -> None:
        """Before others leave for a model, so that a damaged one costs them nothing."""
        if time.monotonic() < seat.distrusted_until:
            return seat.refuse(f"{seat.model.name} did not load; see the server's log")
        try:
            await asyncio.wrap_future(self._loader.submit(seat.model.check))
            seat.checked = True
        except Exception as error:
            seat.fail(error)

    async def _load(self, seat: _Seat) -> None:
        checked, seat.checked = seat.checked, False
        try:
            seat.service = await asyncio.wrap_future(self._loader.submit(seat.model.load))
        except Exception as error:
            seat.distrusted_until = time.monotonic() + _DISTRUST_SECONDS * checked
            return seat.fail(error)
        seat.leaving = False
        self._admit(seat)

    async def _unload(self, seat: _Seat) -> None:
        def close() -> None:
            last.pop().engine.close()
            gc.collect()

        assert seat.service
        seat.past, last, seat.service = self.stats(seat.model), [seat.service], None
        await asyncio.wrap_future(self._loader.submit(close))
        logger.info(f"{seat.model.name} has left, to make room")
