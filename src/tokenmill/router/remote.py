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
from tokenmill.router.worker import FleetHandle, Worker, WorkerLost
from tokenmill.sampling.finish import Limits
from tokenmill.sampling.grammar_matcher import GRAMMAR_FAILED
from tokenmill.server import logs
from tokenmill.server.admission import IsBelowShare

logger = logging.getLogger(__name__)


class RemoteEngine:
    """Unlike a local one, it is called and answers only on the event loop."""

    def __init__(
        self, model: str, limits: Limits, fleet: FleetHandle, metrics: FleetMetrics
    ) -> None:
        self.limits = self._stated = limits
        self._model, self._picker, self._routing = model, fleet.picker, fleet.routing
        self._metrics = metrics
        self.workers: dict[WorkerLoad, Worker] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._reservations: set[Reservation] = set()  # For places on decoders.
        self.admitted, self._changed = 0, asyncio.Event()

    def set_workers(self, workers: list[Worker]) -> None:
        """Those that are healthy now. A small cache can shrink a worker's context."""
        self.workers = {worker.load: worker for worker in workers}
        context = min(
            (one.context for one in self._statuses().values()), default=self._stated.context
        )
        self.limits = replace(self._stated, context=context)
        self._changed.set()

    def digest(self) -> str | None:
        """Of their weights, if all agree."""
        digests = {one.digest for one in self._statuses().values()}
        return digests.pop() if len(digests) == 1 else None

    def admit(self, until: contextlib.ExitStack, is_below_share: IsBelowShare) -> None:
        def leave() -> None:
            self.admitted -= 1

        loads = [worker.load for worker in split.decoders(list(self.workers.values()))]
        self._picker.admit(loads, max(self.admitted - len(self._reservations), 0), is_below_share)
        self.admitted += 1
        until.callback(leave)

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """They are the prompts of one client's request, and so have the same terms."""
        shared_params = wire.encode_shared_params(requests[0])
        for request in requests:
            message = wire.GenerateRequest.of(
                self._model, request, shared_params, self.limits.context
            )
            self._launch(InflightRequest(message, request, sink, self.stats()))

    def abort(self, request_ids: list[str] | None = None) -> None:
        for id in self._tasks if request_ids is None else request_ids:
            if task := self._tasks.get(id):
                task.cancel()

    def stats(self) -> Stats:
        return self._metrics.totals[self._model]

    def problem(self) -> str | None:
        return None if self.workers else "no worker is healthy"

    def close(self) -> None:
        """It owns nothing."""

    def _statuses(self) -> dict[WorkerLoad, wire.ModelStatus]:
        each = ((load, worker.models.get(self._model)) for load, worker in self.workers.items())
        return {load: status for load, status in each if status}

    def _launch(self, inflight: InflightRequest) -> None:
        def on_done(task: asyncio.Task[None]) -> None:
            del self._tasks[inflight.request.id]
            if task.cancelled():
                inflight.abort()
            elif isinstance(error := task.exception(), RequestError):
                logger.warning(f"{inflight.request.label} was given up ({error.code or 'refused'})")
                self._metrics.given_up.inc()
                inflight.fail(error)
            elif error:
                logger.error(f"{inflight.request.label} failed", exc_info=error)
                inflight.fail(
                    RequestError("internal error; see the router's log", code="server_error")
                )

        self._tasks[inflight.request.id] = task = asyncio.create_task(self._run(inflight))
        task.add_done_callback(on_done)

    async def _run(self, inflight: InflightRequest) -> None:
        routing_request = RoutingRequest.of(
            self._model, inflight.request, self.limits.short_context
        )
        failures, moved = 0, False
        refusals: dict[WorkerLoad, RequestError] = {}
        while inflight.open:
            loads = await self._loads(inflight, refusals)
            reservation, hands_over = self._choose(
                inflight, routing_request._replace(choices=len(inflight.open)), loads
            )
            worker = self.workers[reservation.load]
            if not hands_over:
                self._reservations.add(reservation)
            try:
                await self._attempt(inflight, inflight.message(hands_over), reservation, moved)
                moved = False
            except (WorkerLost, RequestError) as error:
                moved = True
                if worker.draining:  # That is no fault of the request.
                    continue
                why = logs.cause(error) if isinstance(error, RequestError) else "it was lost"
                logger.warning(f"{inflight.request.label} failed on {worker.url}: {why}")
                if isinstance(error, RequestError):
                    refusals[reservation.load] = error
                if (failures := failures + 1) > self._routing.max_retries:
                    why = f"{failures} of the workers failed this request; see the router's log"
                    raise refusals.get(reservation.load) or RequestError(
                        why, code="retries_exhausted"
                    ) from None
            finally:
                self._reservations.discard(reservation)
                self._picker.finished(reservation)

    def _choose(
        self, inflight: InflightRequest, routing_request: RoutingRequest, loads: list[WorkerLoad]
    ) -> tuple[Reservation, bool]:
        """Also whether that worker is to hand the request over after one token."""
        workers, lease = [self.workers[load] for load in loads], inflight.lease
        others = [one for one in workers if not lease or one.url != lease.url] or workers
        reservation = self._picker.pick(
            routing_request, [one.load for one in split.decoders(others)]
        )
        long = reservation.uncached >= self._routing.split_tokens
        if lease or not long or inflight.request.params.use_beam_search:
            return reservation, False
        helpers = split.prefillers(self._model, self.workers[reservation.load], workers)
        return split.weigh(
            self._picker, routing_request, reservation, [one.load for one in helpers]
        )

    async def _attempt(
        self,
        inflight: InflightRequest,
        message: wire.GenerateRequest,
        reservation: Reservation,
        moved: bool,
    ) -> None:
        worker = self.workers[reservation.load]
        self._metrics.sent(worker).inc()
        async with contextlib.aclosing(worker.tokens(message, reservation.request)) as tokens:
            async for token in tokens:
                if token.finish and not token.sampled and token.finish.reason != "length":
                    why = token.finish.detail or "its worker has stopped"
                    if not why.startswith(GRAMMAR_FAILED):  # That would fail on any worker.
                        raise RequestError(without_internals(why), code="server_error")
                if token.numerics is not None:
                    self._picker.started(reservation)
                    if moved:
                        self._metrics.failover(inflight.numerics in (None, token.numerics))
                inflight.take(token, worker.url)

    async def _loads(
        self, inflight: InflightRequest, refusals: dict[WorkerLoad, RequestError]
    ) -> list[WorkerLoad]:
        """If it can, it stays with the same bits. With no worker at all, it waits for a restart."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._routing.stall_seconds):
                while not self.workers:
                    self._changed.clear()
                    await self._changed.wait()
        if not self.workers:
            raise RequestError("its worker was lost, and no other is healthy", code="unavailable")
        if not (loads := [load for load in self.workers if load not in refusals]):
            raise next(iter(refusals.values()))
        if inflight.numerics is None:
            return loads
        models = self._statuses()
        same = {load for load, one in models.items() if one.numerics == inflight.numerics}
        if inflight.lease:  # Or the prefiller would keep it, and a decoder never load the model.
            same |= self.workers.keys() - models.keys()
        return [load for load in loads if load in same] or loads
