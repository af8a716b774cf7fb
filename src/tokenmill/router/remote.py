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
from tokenmill.router.attempts import Attempts
from tokenmill.router.inflight_request import InflightRequest
from tokenmill.router.metrics import FleetMetrics
from tokenmill.router.picker import Reservation, RoutingRequest
from tokenmill.router.worker import FleetHandle, Tokens, Worker, WorkerLost
from tokenmill.sampling.finish import Limits
from tokenmill.sampling.grammar_matcher import GRAMMAR_FAILED
from tokenmill.server import logs
from tokenmill.server.admission import IsBelowShare
from tokenmill.weights.adapter import LoRAAdapter

logger = logging.getLogger(__name__)


class RemoteEngine:
    """The `Engine` over one model's workers. It is called and answers only on the event loop."""

    def __init__(
        self, model: str, limits: Limits, fleet: FleetHandle, metrics: FleetMetrics
    ) -> None:
        self.limits = self._stated = limits
        self._model, self._picker, self._routing = model, fleet.picker, fleet.routing
        self._metrics = metrics
        self._replicas: list[Worker] = []
        self.workers: list[Worker] = []  # The healthy ones among them.
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._decoding = 0  # Requests that hold a reservation on a decoder.
        self.admitted, self._changed = 0, asyncio.Event()

    def set_workers(self, workers: list[Worker]) -> None:
        """All that offer the model, or did until they went down."""
        self._replicas, self.workers = workers, [one for one in workers if one.healthy]
        # A small cache can shrink a worker's context.
        context = min((one.context for one in self._statuses()), default=self._stated.context)
        self.limits = replace(self._stated, context=context)
        self._changed.set()

    def digest(self) -> str | None:
        """The digest of the workers' weights, if all agree."""
        digests = {one.digest for one in self._statuses()}
        return digests.pop() if len(digests) == 1 else None

    def admit(self, until: contextlib.ExitStack, is_below_share: IsBelowShare) -> None:
        def leave() -> None:
            self.admitted -= 1

        loads = [worker.load for worker in split.decoders(self.workers)]
        self._picker.admit(loads, is_below_share, max(self.admitted - self._decoding, 0))
        self.admitted += 1
        until.callback(leave)

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """They are the prompts of one client's request, and so have the same parameters."""
        shared = wire.encode_shared_params(requests[0])
        for request in requests:
            message = wire.GenerateRequest.of(self._model, request, shared, self.limits.context)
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

    def _statuses(self) -> list[wire.ModelStatus]:
        return [one.models[self._model] for one in self.workers if self._model in one.models]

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
                why = "internal error; see the router's log"
                inflight.fail(RequestError(why, code="server_error"))

        self._tasks[inflight.request.id] = task = asyncio.create_task(self._run(inflight))
        task.add_done_callback(on_done)

    async def _run(self, inflight: InflightRequest) -> None:
        hashed = RoutingRequest.of(self._model, inflight.request, self.limits.short_context)
        attempts = Attempts(self._picker, self._metrics, self._routing.max_retries)
        refusals: list[RequestError] = []
        moved = False
        while inflight.open:
            able = await self._wait_for_workers(inflight.request.adapter)
            if not (workers := attempts.candidates(able)):
                raise refusals[0]
            workers = self._prefer_same_bits(inflight, workers)
            request = hashed._replace(choices=len(inflight.open))
            reservation, hands_over = self._reserve(inflight, request, workers)
            worker = attempts.begin_with(reservation, workers)
            self._decoding += not hands_over
            try:
                tokens = worker.tokens(inflight.next_message(hands_over), request)
                await self._receive(inflight, tokens, attempts, moved)
                moved = False
            except (WorkerLost, RequestError) as error:
                moved = True
                if worker.draining:  # That is no fault of the request.
                    continue
                refusal = error if isinstance(error, RequestError) else None
                why = logs.cause(refusal) if refusal else "it was lost"
                logger.warning(f"{inflight.request.label} failed on {worker.url}: {why}")
                if not attempts.retry(elsewhere=bool(refusal)):
                    failures = self._routing.max_retries + 1
                    why = f"{failures} of the workers failed this request; see the router's log"
                    raise refusal or RequestError(why, code="retries_exhausted") from None
                if refusal:
                    refusals.append(refusal)
            finally:
                self._decoding -= not hands_over
                attempts.release()

    async def _wait_for_workers(self, adapter: LoRAAdapter | None) -> list[Worker]:
        """The healthy ones with the request's weights. It waits only for one that is down."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._routing.stall_seconds):
                while replicas := self._replicas_with(adapter):
                    if healthy := [one for one in replicas if one.healthy]:
                        return healthy
                    self._changed.clear()
                    await self._changed.wait()
                if adapter and self._replicas:
                    raise wire.adapter_changed(adapter.name)
                why = f"{self._model} has been replaced or removed on every worker"
                raise RequestError(f"{why}; send the request again", code="unavailable")
        raise RequestError("its worker was lost, and no other is healthy", code="unavailable")

    def _replicas_with(self, adapter: LoRAAdapter | None) -> list[Worker]:
        if not adapter:
            return self._replicas
        wanted = self._model, adapter.name, adapter.digest
        return [one for one in self._replicas if one.has_adapter(*wanted)]

    def _prefer_same_bits(self, inflight: InflightRequest, workers: list[Worker]) -> list[Worker]:
        def is_same(worker: Worker) -> bool:
            if status := worker.models.get(self._model):
                return status.numerics == inflight.numerics
            # Or the prefiller would keep the request, and a decoder never load the model.
            return bool(inflight.lease)

        if inflight.numerics is None:
            return workers
        return list(filter(is_same, workers)) or workers

    def _reserve(
        self, inflight: InflightRequest, request: RoutingRequest, workers: list[Worker]
    ) -> tuple[Reservation, bool]:
        """Also says whether that worker is to hand the request over after one token."""
        lease = inflight.lease
        others = [one for one in workers if not lease or one.url != lease.url] or workers
        decoders = {one.load: one for one in split.decoders(others)}
        whole = self._picker.pick(request, list(decoders))
        is_long = whole.uncached >= self._routing.split_tokens
        if is_long and not lease and not inflight.request.params.use_beam_search:
            prefillers = split.prefillers(self._model, decoders[whole.load], workers)
            if prefill := split.reserve_prefiller(whole, prefillers):
                return prefill, True
        return whole, False

    async def _receive(
        self, inflight: InflightRequest, tokens: Tokens, attempts: Attempts, moved: bool
    ) -> None:
        async with contextlib.aclosing(tokens):
            async for token in tokens:
                if token.finish and not token.sampled and token.finish.reason != "length":
                    why = token.finish.detail or "its worker has stopped"
                    if not why.startswith(GRAMMAR_FAILED):  # That would fail on any worker.
                        raise RequestError(without_internals(why), code="server_error")
                if token.numerics is not None:
                    attempts.prefilled()
                    if moved:
                        self._metrics.failovers[inflight.numerics in (None, token.numerics)].inc()
                    moved = False
                inflight.take(token, attempts.worker.url)
