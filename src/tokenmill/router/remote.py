"""A model's replicas as one engine. If a worker fails, another goes on with its requests."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.engine.interface import Request, Sink, Stats
from tokenmill.router.flight import Flight
from tokenmill.router.metrics import FleetMetrics
from tokenmill.router.picker import Ask, Seat
from tokenmill.router.worker import Lost, Owner, Refused, Worker
from tokenmill.sampling.finish import Finish, Limits

logger = logging.getLogger(__name__)


class RemoteEngine:
    """Unlike a local one, it is called and answers only on the event loop."""

    def __init__(self, model: str, limits: Limits, owner: Owner, metrics: FleetMetrics) -> None:
        self.limits = self._stated = limits
        self._model, self._picker, self._routing = model, owner.picker, owner.routing
        self._metrics = metrics
        self.workers: dict[Seat, Worker] = {}
        self.flights: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()

    def employ(self, workers: list[Worker]) -> None:
        """Those that are healthy now. A small cache can shrink a worker's context."""
        self.workers = {worker.seat: worker for worker in workers}
        residents = filter(None, (worker.residents.get(self._model) for worker in workers))
        context = min((one.context for one in residents), default=self._stated.context)
        self.limits = replace(self._stated, context=context)
        self._changed.set()

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        for request in requests:
            self._launch(Flight(self._model, request, sink, self.stats()))

    def abort(self, request_ids: list[str] | None = None) -> None:
        for id in self.flights if request_ids is None else request_ids:
            if task := self.flights.get(id):
                task.cancel()

    def stats(self) -> Stats:
        return self._metrics.totals[self._model]

    def problem(self) -> str | None:
        return None if self.workers else "no worker is healthy"

    def close(self) -> None:
        """It owns nothing."""

    def _launch(self, flight: Flight) -> None:
        def landed(task: asyncio.Task[None]) -> None:
            del self.flights[flight.request.id]
            if task.cancelled():
                flight.end(Finish("abort"))
            elif error := task.exception():
                self._metrics.given_up.inc()
                known = isinstance(error, Lost)
                logger.error(
                    f"{flight.request.label} failed: {error}", exc_info=not known and error
                )
                flight.end(Finish("error", detail=str(error)))

        self.flights[flight.request.id] = task = asyncio.create_task(self._fly(flight))
        task.add_done_callback(landed)

    async def _fly(self, flight: Flight) -> None:
        ask, failures = Ask.of(self._model, flight.request), 0
        refusers, lost = set[Seat](), None
        while flight.open:
            seats = await self._seats(flight, refusers, lost)
            ticket = self._picker.pick(ask._replace(choices=len(flight.open)), seats)
            worker = self.workers[ticket.seat]
            self._metrics.sent(worker).inc()
            try:
                tokens = worker.tokens(flight.order(), len(flight.open))
                async with contextlib.aclosing(tokens):
                    async for token in tokens:
                        if token.finish and not token.picked and token.finish.reason != "length":
                            raise Refused(token.finish.detail or "its worker has stopped")
                        if token.numerics is not None:
                            self._picker.started(ticket)
                            if lost:
                                self._metrics.failover(flight.numerics in (None, token.numerics))
                        flight.take(token)
            except Lost as error:
                lost = error
                if not worker.draining:  # A worker that is told to stop is no fault of the request.
                    failures += 1
                    refusers.update([ticket.seat] * isinstance(error, Refused))
                if failures > self._routing.max_retries:
                    raise Lost(
                        f"{failures} of the workers failed this request; the last: {error}"
                    ) from None
            finally:
                self._picker.finished(ticket)

    async def _seats(self, flight: Flight, refusers: set[Seat], lost: Lost | None) -> list[Seat]:
        """If it can, it stays with the same bits. With no worker at all, it waits for a restart."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._routing.stall_seconds):
                while not self.workers:
                    self._changed.clear()
                    await self._changed.wait()
        if not (seats := [seat for seat in self.workers if seat not in refusers]):
            gone = "its worker was lost, and no other is healthy"
            raise lost if isinstance(lost, Refused) else Lost(gone)
        if flight.numerics is None:
            return seats
        residents = ((seat, self.workers[seat].residents.get(self._model)) for seat in seats)
        return [seat for seat, one in residents if one and one.numerics == flight.numerics] or seats
