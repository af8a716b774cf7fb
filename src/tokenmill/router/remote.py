"""A model's replicas as one engine. If a worker fails, another goes on with its requests."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.cluster import wire
from tokenmill.engine.interface import Request, Sink, Stats
from tokenmill.errors import RequestError
from tokenmill.exchange import without_internals
from tokenmill.router import split
from tokenmill.router.inflight_request import InflightRequest
from tokenmill.router.metrics import FleetMetrics
from tokenmill.router.picker import Reservation, RoutingRequest, WorkerLoad
from tokenmill.router.worker import Lost, Owner, Worker
from tokenmill.sampling.finish import Limits
from tokenmill.sampling.grammar_matcher import GRAMMAR_FAILED
from tokenmill.server import logs
from tokenmill.server.admission import IsOwed

logger = logging.getLogger(__name__)


class RemoteEngine:
    """Unlike a local one, it is called and answers only on the event loop."""

    def __init__(self, model: str, limits: Limits, owner: Owner, metrics: FleetMetrics) -> None:
        self.limits = self._stated = limits
        self._model, self._picker, self._routing = model, owner.picker, owner.routing
        self._metrics = metrics
        self.workers: dict[WorkerLoad, Worker] = {}
        self._flights: dict[str, asyncio.Task[None]] = {}
        self._tickets: set[Reservation] = set()  # For places on decoders.
        self.admitted, self._changed = 0, asyncio.Event()

    def employ(self, workers: list[Worker]) -> None:
        """Those that are healthy now. A small cache can shrink a worker's context."""
        self.workers = {worker.seat: worker for worker in workers}
        context = min(
            (one.context for one in self._residents().values()), default=self._stated.context
        )
        self.limits = replace(self._stated, context=context)
        self._changed.set()

    def digest(self) -> str | None:
        """Of their weights, if all agree."""
        digests = {one.digest for one in self._residents().values()}
        return digests.pop() if len(digests) == 1 else None

    def admit(self, until: contextlib.ExitStack, is_owed: IsOwed) -> None:
        def leave() -> None:
            self.admitted -= 1

        seats = [worker.seat for worker in split.decoders(list(self.workers.values()))]
        self._picker.admit(seats, max(self.admitted - len(self._tickets), 0), is_owed)
        self.admitted += 1
        until.callback(leave)

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """They are the prompts of one client's request, and so have the same terms."""
        terms = wire.write_terms(requests[0])
        for request in requests:
            order = wire.GenerateRequest.of(self._model, request, terms, self.limits.context)
            self._launch(InflightRequest(order, request, sink, self.stats()))

    def abort(self, request_ids: list[str] | None = None) -> None:
        for id in self._flights if request_ids is None else request_ids:
            if task := self._flights.get(id):
                task.cancel()

    def stats(self) -> Stats:
        return self._metrics.totals[self._model]

    def problem(self) -> str | None:
        return None if self.workers else "no worker is healthy"

    def close(self) -> None:
        """It owns nothing."""

    def _residents(self) -> dict[WorkerLoad, wire.Resident]:
        each = ((seat, worker.residents.get(self._model)) for seat, worker in self.workers.items())
        return {seat: resident for seat, resident in each if resident}

    def _launch(self, flight: InflightRequest) -> None:
        def landed(task: asyncio.Task[None]) -> None:
            del self._flights[flight.request.id]
            if task.cancelled():
                flight.abort()
            elif isinstance(error := task.exception(), RequestError):
                logger.warning(f"{flight.request.label} was given up ({error.code or 'refused'})")
                self._metrics.given_up.inc()
                flight.fail(error)
            elif error:
                logger.error(f"{flight.request.label} failed", exc_info=error)
                flight.fail(
                    RequestError("internal error; see the router's log", code="server_error")
                )

        self._flights[flight.request.id] = task = asyncio.create_task(self._fly(flight))
        task.add_done_callback(landed)

    async def _fly(self, flight: InflightRequest) -> None:
        ask = RoutingRequest.of(self._model, flight.request, self.limits.short_context)
        failures, moved = 0, False
        refusals: dict[WorkerLoad, RequestError] = {}
        while flight.open:
            seats = await self._seats(flight, refusals)
            ticket, hands_over = self._choose(flight, ask._replace(choices=len(flight.open)), seats)
            worker = self.workers[ticket.seat]
            if not hands_over:
                self._tickets.add(ticket)
            try:
                await self._attempt(flight, flight.order(hands_over), ticket, moved)
                moved = False
            except (Lost, RequestError) as error:
                moved = True
                if worker.draining:  # That is no fault of the request.
                    continue
                why = logs.cause(error) if isinstance(error, RequestError) else "it was lost"
                logger.warning(f"{flight.request.label} failed on {worker.url}: {why}")
                if isinstance(error, RequestError):
                    refusals[ticket.seat] = error
                if (failures := failures + 1) > self._routing.max_retries:
                    why = f"{failures} of the workers failed this request; see the router's log"
                    raise refusals.get(ticket.seat) or RequestError(
                        why, code="retries_exhausted"
                    ) from None
            finally:
                self._tickets.discard(ticket)
                self._picker.finished(ticket)

    def _choose(
        self, flight: InflightRequest, ask: RoutingRequest, seats: list[WorkerLoad]
    ) -> tuple[Reservation, bool]:
        """Also whether that worker is to hand the request over after one token."""
        workers, lease = [self.workers[seat] for seat in seats], flight.lease
        others = [one for one in workers if not lease or one.url != lease.url] or workers
        ticket = self._picker.pick(ask, [one.seat for one in split.decoders(others)])
        long = ticket.uncached >= self._routing.split_tokens
        if lease or not long or flight.request.params.use_beam_search:
            return ticket, False
        helpers = split.prefillers(self._model, self.workers[ticket.seat], workers)
        return split.weigh(self._picker, ask, ticket, [one.seat for one in helpers])

    async def _attempt(
        self, flight: InflightRequest, order: wire.GenerateRequest, ticket: Reservation, moved: bool
    ) -> None:
        worker = self.workers[ticket.seat]
        self._metrics.sent(worker).inc()
        async with contextlib.aclosing(worker.tokens(order, ticket.ask)) as tokens:
            async for token in tokens:
                if token.finish and not token.sampled and token.finish.reason != "length":
                    why = token.finish.detail or "its worker has stopped"
                    if not why.startswith(GRAMMAR_FAILED):  # That would fail on any worker.
                        raise RequestError(without_internals(why), code="server_error")
                if token.numerics is not None:
                    self._picker.started(ticket)
                    if moved:
                        self._metrics.failover(flight.numerics in (None, token.numerics))
                flight.take(token, worker.url)

    async def _seats(
        self, flight: InflightRequest, refusals: dict[WorkerLoad, RequestError]
    ) -> list[WorkerLoad]:
        """If it can, it stays with the same bits. With no worker at all, it waits for a restart."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._routing.stall_seconds):
                while not self.workers:
                    self._changed.clear()
                    await self._changed.wait()
        if not self.workers:
            raise RequestError("its worker was lost, and no other is healthy", code="unavailable")
        if not (seats := [seat for seat in self.workers if seat not in refusals]):
            raise next(iter(refusals.values()))
        if flight.numerics is None:
            return seats
        residents = self._residents()
        same = {seat for seat, one in residents.items() if one.numerics == flight.numerics}
        if flight.lease:  # Or the prefiller would keep it, and a decoder never load the model.
            same |= self.workers.keys() - residents.keys()
        return [seat for seat in seats if seat in same] or seats
