"""What a worker does for a router, whatever carries the messages."""

import asyncio
import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable
from dataclasses import replace

import msgspec

from tokenmill.cluster import wire
from tokenmill.cluster.transfer import Peer
from tokenmill.engine.interface import Event, Request
from tokenmill.errors import RequestError, SetupError
from tokenmill.frontend import preparation
from tokenmill.frontend.checks import check_routed
from tokenmill.frontend.model_info import ModelInfo
from tokenmill.frontend.service import Caller, Service
from tokenmill.outputs import CompletionOutput, RequestOutput
from tokenmill.server.admission import AdmissionLimiter
from tokenmill.server.middleware import RequestContext
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_registry import LocalModel
from tokenmill.server.serving import DECODER_TASKS, GenerationHandler, Serving

logger = logging.getLogger(__name__)

_WRITE_SECONDS = 0.001  # Not 0: uvloop writes only once the tasks that are ready have run.
_QUICK_CHARACTERS = 4096  # Fewer are decoded sooner than a thread could start on them.


def _digest(model_info: ModelInfo) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(model_info, order="deterministic")).hexdigest()


def offer(model: LocalModel, adapters: wire.Adapters | None = None) -> wire.ModelOffer | None:
    try:
        digest = _digest(model.model_info()) if model.model_info else None
    except (SetupError, RequestError) as error:
        logger.error(f"routers are not offered {model.name}: {error}")
        return None
    if adapters is None:
        adapters = tuple(model.adapter_digests.items())
    return wire.ModelOffer(model.name, model.task, model.context, adapters, digest, model.aliases)


async def model_info(manager: ModelManager, model: str) -> bytes:
    found = manager.registry.find(model, DECODER_TASKS)
    assert found.model_info
    return msgspec.json.encode(await asyncio.to_thread(found.model_info))


def model_statuses(manager: ModelManager) -> dict[str, wire.ModelStatus]:
    each = manager.loaded().items()
    return {model.name: _model_status(one) for model, one in each if isinstance(one, Service)}


def _model_status(service: Service) -> wire.ModelStatus:
    stats, context = service.engine.stats(), service.engine.limits.context
    load = stats.blocks, stats.used_blocks, stats.running, stats.waiting
    return wire.ModelStatus(context, service.weights.digest, service.weights.fingerprint, *load)


class RequestHandler:
    """Serves one router's requests. Without the `secret` it pulls no blocks."""

    def __init__(self, serving: Serving, secret: str | None) -> None:
        self._serving, self._secret = serving, secret
        self.pieces = AdmissionLimiter(0)  # Pieces of media take slots, but are no streams.

    async def serve(
        self,
        message: wire.GenerateRequest,
        shared_params: "LazySharedParams",
        post: Callable[[wire.Token | wire.RequestFailed], None],
    ) -> None:
        ctx = RequestContext(Caller(message.tenant, message.label), receive=asyncio.Future)
        slots, tenant = self._serving.slots, message.tenant
        preparation.charge_to(tenant, shared_params.size)
        try:
            with ctx.held:
                model = await self._serving.generation_handler(
                    message.model, ctx, tasks=DECODER_TASKS
                )
                slots.take(tenant, 1, ctx.held, needs=None)  # The router has admitted it.
                request = await _prepare(model, message, await shared_params.read(model.service))
                if (lease := message.lease) and self._secret:
                    peer = Peer(lease.url, lease.id, len(lease.blocks), self._secret)
                    request = replace(request, remote_blocks=peer)
                pieces = len(request.pieces)
                slots.take(tenant, pieces, ctx.held, needs=None)
                self.pieces.take(tenant, pieces, ctx.held, needs=None)
                forwarder = _EventForwarder(request, message.id, post)
                async with contextlib.aclosing(model.outputs([forwarder])) as outputs:
                    async for _, output in outputs:
                        if output.outputs[0].finish_reason == "error":
                            ctx.failure = 500, "the engine failed it"
                        if output.finished:  # The last token leaves before the bookkeeping.
                            await asyncio.sleep(_WRITE_SECONDS)
        except RequestError as error:
            ctx.fail(error)
            why = str(error).encode(errors="replace").decode()
            post(wire.RequestFailed(message.id, why, error.param, error.code))
        except Exception as error:  # The link's other requests go on.
            logger.exception("a router's request failed")
            why = f"internal error ({type(error).__name__}); see the worker's log"
            ctx.failure = 500, "internal error"
            post(wire.RequestFailed(message.id, why, None, "server_error"))
        finally:
            how = "resumed" if message.resume_from else "routed"
            logger.info(f"{message.label} {how}, {ctx.summary()}")


class LazySharedParams:
    """Encoded `SharedParams`, which are decoded and checked once for all their requests."""

    def __init__(self, text: str) -> None:
        self._text, self.size, self._lock = text, len(text), asyncio.Lock()
        self._decoded: wire.SharedParams | None = None

    async def read(self, service: Service) -> wire.SharedParams:
        def work() -> wire.SharedParams:
            shared_params = wire.decode_shared_params(self._text)
            return shared_params._replace(params=service.checked(shared_params.params))

        async with self._lock:
            if not self._decoded:
                small = self.size < _QUICK_CHARACTERS
                self._decoded = work() if small else await preparation.run(work)
            return self._decoded


async def _prepare(
    model: GenerationHandler, message: wire.GenerateRequest, shared_params: wire.SharedParams
) -> Request:
    """The router has tokenised it. It is checked again, and its grammars are compiled."""
    (prompt, params), service = message.read(shared_params), model.service
    prepare = functools.partial(
        service.prepare_checked, prompt, params, message.priority, model.ctx.caller, model.lora
    )
    # Any chat may need a grammar, as Harmony's headers do, and the first builds the vocabulary.
    slow = params.structured_outputs or prompt.chat or prompt.media or model.lora
    prepared = await preparation.run(prepare, media=prompt.has_media) if slow else prepare()
    request = replace(
        prepared.request,
        prediction=message.prediction,
        resume_from=message.resume_from,
        context=message.context,
        hands_over=message.hands_over,
    )
    if adapter := request.adapter:
        if model.entry.adapters.get(adapter.name) is model.lora:  # Its files may have changed.
            model.entry.adapter_digests[adapter.name] = adapter.digest
        if adapter.digest != message.adapter_digest:
            raise wire.adapter_changed(adapter.name)
    check_routed(request, request.within(service.engine.limits))
    return request


class _EventForwarder:
    """Stands in for an `OutputProcessor`: it sends events on, and returns what the metrics need."""

    def __init__(self, request: Request, id: int, post: Callable[[wire.Token], None]) -> None:
        self.request, self._id, self._post = request, id, post
        self._open = len(request.choices)
        self._numerics: str | None = None

    def take(self, event: Event) -> RequestOutput:
        sampled, finish, cached = event.sampled, event.finish, event.cached_tokens
        token = wire.Token(
            self._id, event.choice, sampled, finish, event.retries, cached, event.metrics
        )
        token.weight_version = event.weight_version
        if event.fingerprint != self._numerics:
            token.numerics = self._numerics = event.fingerprint
            token.prompt_scores = event.prompt_scores
        if event.lease:
            token.lease = wire.LeaseInfo(event.lease.id, event.lease.blocks)
        self._post(token)
        self._open -= bool(finish)
        ids = [sampled.token] if sampled else []
        reason = finish.reason if finish else None
        choice, request = CompletionOutput(event.choice, "", ids, 0.0, None, reason), self.request
        return RequestOutput(
            request.id, None, request.prompt, None, [choice], not self._open, cached, event.metrics
        )
