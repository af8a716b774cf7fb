"""Which models are in memory. One loads on first use, and leaves only when no request holds it."""

import asyncio
import contextlib
import gc
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace

from tokenmill.engine.interface import Stats
from tokenmill.errors import RequestError, SetupError
from tokenmill.server.catalogue import Catalogue, Listed, Loaded

logger = logging.getLogger(__name__)

_TOTALS = {one.name for one in fields(Stats)} - {"blocks", "used_blocks", "running", "waiting"}


@dataclass(eq=False)
class _Stay:
    """One time of a model in memory, from the first request that waits for it."""

    model: Listed
    service: Loaded | None = None
    arrival: asyncio.Task[None] | None = None
    users: int = 0
    last_used: float = 0.0
    idle: asyncio.Event = field(default_factory=asyncio.Event)

    def release(self) -> None:
        self.users, self.last_used = self.users - 1, time.monotonic()
        if not self.users:
            self.idle.set()


class Residents:
    """A lone model loads at once. All else happens on the event loop."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._budget, models = catalogue.budget, catalogue.models
        self._present = [_Stay(model, model.load()) for model in models if len(models) == 1]
        self._open = {stay.model: stay for stay in self._present}  # Those that requests may join.
        self._past = {model: Stats(blocks=0) for model in models}
        self._door = asyncio.Lock()
        self._loader = ThreadPoolExecutor(1, "tokenmill-loader")  # One, so that it reuses its heap.

    def loaded(self) -> dict[Listed, Loaded]:
        return {stay.model: stay.service for stay in self._present if stay.service}

    def ready(self, model: Listed) -> bool:
        return model in self._open and self._open[model].service is not None

    def stats(self, model: Listed) -> Stats:
        """Totals go on across its stays."""
        past, service = self._past[model], self.loaded().get(model)
        now = service.engine.stats() if service else Stats(blocks=0)
        return replace(now, **{name: getattr(now, name) + getattr(past, name) for name in _TOTALS})

    async def hold(self, model: Listed, until: contextlib.ExitStack) -> Loaded:
        if not (stay := self._open.get(model)):
            stay = self._open[model] = _Stay(model)
            stay.arrival = asyncio.create_task(self._bring(stay))
        stay.users += 1
        stay.idle.clear()
        until.callback(stay.release)
        if stay.arrival and not stay.service:
            await asyncio.shield(stay.arrival)
        assert stay.service
        return stay.service

    async def _bring(self, stay: _Stay) -> None:
        model, loop = stay.model, asyncio.get_running_loop()
        async with self._door:
            while (
                self._present
                and model.size + sum(s.model.size for s in self._present) > self._budget
            ):
                await self._dismiss(min(self._present, key=lambda s: (s.users > 0, s.last_used)))
            try:
                stay.service = await loop.run_in_executor(self._loader, model.load)
            except Exception as error:
                del self._open[model]  # The next request tries again.
                logger.error(
                    f"{model.name} did not load: {error}",
                    exc_info=not isinstance(error, SetupError),
                )
                raise RequestError(
                    f"{model.name} did not load: {error}", code="unavailable"
                ) from None
            self._present.append(stay)

    async def _dismiss(self, stay: _Stay) -> None:
        """New requests for a busy one wait for its next stay, or else it might never be idle."""
        del self._open[stay.model]
        await stay.idle.wait()
        self._past[stay.model] = self.stats(stay.model)
        self._present.remove(stay)

        def close() -> None:
            assert stay.service
            stay.service.engine.close()
            stay.service = None
            gc.collect()

        await asyncio.get_running_loop().run_in_executor(self._loader, close)
        logger.info(f"{stay.model.name} has left, to make room")
