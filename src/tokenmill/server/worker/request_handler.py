"""What a worker does for a router, whatever carries the messages."""

import asyncio
import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import msgspec

from tokenmill.cluster import wire
from tokenmill.cluster.transfer import Peer
from tokenmill.engine.interface import Event, Request
from tokenmill.errors import RequestError, SetupError
from tokenmill.frontend import preparation
from tokenmill.frontend.checks import check_record
from tokenmill.frontend.model_info import ModelInfo
from tokenmill.frontend.service import Caller, Service
from tokenmill.outputs import CompletionOutput, RequestOutput
from tokenmill.server.admission import AdmissionLimiter
from tokenmill.server.middleware import RequestContext
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_registry import Loadable
from tokenmill.server.serving import Generator, Served

logger = logging.getLogger(__name__)

_WRITE_SECONDS = 0.001  # Not 0: uvloop writes only once the tasks that are ready have run.
_QUICK_CHARACTERS = 4096  # Terms of fewer are read sooner than a thread could start on them.


def _digest(card: ModelInfo) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(card, order="deterministic")).hexdigest()


def offer(model: Loadable) -> wire.Offer | None:
    try:
        digest = _digest(model.card()) if model.card else None
    except (SetupError, RequestError) as error:
        logger.error(f"routers are not offered {model.name}: {error}")
        return None
    return wire.Offer(model.name, model.task, model.context, tuple(model.adapters), digest)


async def card(residents: ModelManager, model: str) -> bytes:
    found = residents.catalogue.find(model, ["generate"])
    assert found.card
    return msgspec.json.encode(await asyncio.to_thread(found.card))


def loaded(residents: ModelManager) -> dict[str, wire.Resident]:
    each = residents.loaded().items()
    return {model.name: _resident(one) for model, one in each if isinstance(one, Service)}


def _resident(service: Service) -> wire.Resident:
    stats, context = service.engine.stats(), service.engine.limits.context
    load = stats.blocks, stats.used_blocks, stats.running, stats.waiting
    numerics = hashing.result() if (hashing := _numerics(service)).done() else ""
    return wire.Resident(context, service.weights.digest, numerics, *load)


class RequestHandler:
    """Serves one router's orders. Without the `secret` it pulls no blocks."""

    def __init__(self, served: Served, secret: str | None) -> None:
        self._served, self._secret = served, secret
        self.tiles = AdmissionLimiter(0)  # Its orders' tiles take places, but are no streams.

    async def serve(
        self,
        order: wire.GenerateRequest,
        terms: "SharedTerms",
        post: Callable[[wire.Token | wire.Refusal], None],
    ) -> None:
        visit = RequestContext(Caller(order.tenant, order.label), receive=asyncio.Future)
        room, tenant = self._served.room, order.tenant
        preparation.charge_to(tenant, terms.size)
        try:
            with visit.held:
                model = await self._served.generator(order.model, visit)
                room.take(tenant, 1, visit.held, needs=None)  # The router has admitted it.
                request = await _prepare(model, order, await terms.read(model.service))
                if (lease := order.lease) and self._secret:
                    peer = Peer(lease.url, lease.id, len(lease.blocks), self._secret)
                    request = replace(request, source=peer)
                tiles = sum(len(one.tiles) for one in request.images)
                room.take(tenant, tiles, visit.held, needs=None)
                self.tiles.take(tenant, tiles, visit.held, needs=None)
                if not (numerics := _numerics(model.service)).done():
                    await asyncio.wrap_future(numerics)
                tap = _Tap(request, order.id, numerics.result(), post)
                async with contextlib.aclosing(model.outputs([tap])) as outputs:
                    async for _, output in outputs:
                        if output.outputs[0].finish_reason == "error":
                            visit.failure = 500, "the engine failed it"
                        if output.finished:  # The last token leaves before the bookkeeping.
                            await asyncio.sleep(_WRITE_SECONDS)
        except RequestError as error:
            visit.fail(error)
            why = str(error).encode(errors="replace").decode()
            post(wire.Refusal(order.id, why, error.param, error.code))
        except Exception as error:  # The link's other requests go on.
            logger.exception("a router's request failed")
            why = f"internal error ({type(error).__name__}); see the worker's log"
            visit.failure = 500, "internal error"
            post(wire.Refusal(order.id, why, None, "server_error"))
        finally:
            how = "resumed" if order.record else "routed"
            logger.info(f"{order.label} {how}, {visit.summary()}")


class SharedTerms:
    def __init__(self, text: str) -> None:
        self._text, self.size, self._lock = text, len(text), asyncio.Lock()
        self._terms: wire.SharedParams | None = None

    async def read(self, service: Service) -> wire.SharedParams:
        def work() -> wire.SharedParams:
            terms = wire.read_terms(self._text)
            return terms._replace(params=service.checked(terms.params))

        async with self._lock:
            if not self._terms:
                small = self.size < _QUICK_CHARACTERS
                self._terms = work() if small else await preparation.run(work)
            return self._terms


def _numerics(service: Service) -> Future[str]:
    """A worker with no cluster secret hashes its weights when a router first asks."""
    assert service.weights.fingerprint
    return service.weights.fingerprint.compute()


async def _prepare(
    model: Generator, order: wire.GenerateRequest, terms: wire.SharedParams
) -> Request:
    """The router has tokenised it. It is checked again, and its grammars are compiled."""
    (prompt, params), service = order.read(terms), model.service
    prepare = functools.partial(
        service.prepare_checked, prompt, params, order.priority, model.visit.caller, model.lora
    )
    # Any chat may need a grammar, as Harmony's headers do, and the first builds the vocabulary.
    slow = params.structured_outputs or prompt.chat or prompt.pictures or model.lora
    reply = await preparation.run(prepare, media=prompt.has_media) if slow else prepare()
    request = replace(
        reply.request,
        prediction=order.prediction,
        record=order.record,
        context=order.context,
        hands_over=order.hands_over,
    )
    check_record(request, request.within(service.engine.limits))
    return request


class _Tap:
    """Takes a reply's place. It sends events on as they are, and gives the metrics their due."""

    def __init__(
        self, request: Request, id: int, numerics: str, post: Callable[[wire.Token], None]
    ) -> None:
        self.request, self._id, self._post = request, id, post
        self._open = len(request.choices)
        self._unsent: str | None = numerics

    def take(self, event: Event) -> RequestOutput:
        sampled, finish, cached = event.sampled, event.finish, event.cached_tokens
        token = wire.Token(
            self._id, event.choice, sampled, finish, event.retries, cached, event.metrics
        )
        if self._unsent is not None:
            token.numerics, token.prompt_scores = self._unsent, event.prompt_scores
            self._unsent = None
        if event.lease:
            token.lease = wire.Lease(event.lease.id, event.lease.blocks)
        self._post(token)
        self._open -= bool(finish)
        ids, reason = [sampled.token] if sampled else [], finish.reason if finish else None
        choice, request = CompletionOutput(event.choice, "", ids, 0.0, None, reason), self.request
        return RequestOutput(
            request.id, None, request.prompt, None, [choice], not self._open, cached, event.metrics
        )
