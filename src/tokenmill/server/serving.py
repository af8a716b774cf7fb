"""The models as the routes use them: found, held, admitted, measured, and answered."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.requests import ClientDisconnect
from starlette.responses import Response

from tokenmill import exchange
from tokenmill.engine.interface import Request, Stats
from tokenmill.errors import RequestError
from tokenmill.frontend.output_processor import OutputProcessor
from tokenmill.frontend.pooling import PoolingService
from tokenmill.frontend.service import Service
from tokenmill.frontend.streams import PreparedRequest
from tokenmill.outputs import RequestOutput
from tokenmill.params import LoRARequest
from tokenmill.protocols.dialect import CUT_SHORT, ReplyWriter
from tokenmill.protocols.fields import Json, SamplingBody
from tokenmill.protocols.pooling import PoolerBody
from tokenmill.server.admission import AdmissionLimiter, IsBelowShare
from tokenmill.server.metrics import Metrics, RequestObserver
from tokenmill.server.middleware import RequestContext
from tokenmill.server.model_registry import AnyService, Model, ModelEntry, ModelRegistry
from tokenmill.server.replies import EventStream, json_response, until_hang_up, while_connected
from tokenmill.server.settings import Settings
from tokenmill.text.prompt import Prompt

BACKLOG_TOKENS = 32_768  # A reply whose reader is so far behind is aborted.
_FREE_BYTES = 1 << 20  # An ordinary request needs less, and is not charged for it.
DECODER_TASKS = "generate", "transcribe"
ANY_TASK = *DECODER_TASKS, "embed", "classify"


class ModelProvider(Protocol[Model]):
    """Where a server's models come from: a `ModelManager`, or in a router its `Fleet`."""

    registry: ModelRegistry[Model]

    def loaded(self) -> Mapping[Model, AnyService]: ...

    def stats(self, model: Model) -> Stats: ...

    def problem(self) -> str | None:
        """Why they cannot serve, if they cannot."""

    def hold(self, model: Model, until: contextlib.ExitStack) -> asyncio.Future[AnyService]: ...

    async def refresh(self, name: str | None = None) -> None:
        """Brings the registry up to date: for a request that names a model, or else in full."""

    def stop(self) -> None:
        """Ends every request that runs or waits."""


@dataclass(frozen=True)
class GenerationHandler:
    """Generates for one request. Its model or adapter stays in memory until that ends."""

    name: str
    entry: ModelEntry
    service: Service
    lora: LoRARequest | None
    ctx: RequestContext
    serving: "Serving"

    async def prepare(self, body: SamplingBody) -> list[OutputProcessor]:
        ctx = self.ctx
        self.serving.take_slot(ctx)
        reserve = functools.partial(self.serving.reserve_memory, ctx)
        return await while_connected(
            ctx.receive, exchange.prepare(self.service, body, ctx.caller, self.lora, reserve)
        )

    def check_room(self) -> None:
        """A router refuses the request if its workers are full."""
        if self.serving.admit:
            is_below = functools.partial(self.serving.slots.is_below_share, self.ctx.caller.tenant)
            self.serving.admit(self.service, self.ctx.held, is_below)

    async def admit(self, body: SamplingBody) -> list[OutputProcessor]:
        """Each prompt and each piece of media takes a slot. One free slot admits them all."""
        slots, tenant, held = self.serving.slots, self.ctx.caller.tenant, self.ctx.held
        self.check_room()
        prepared = await self.prepare(body)
        pieces = sum(len(one.request.pieces) for one in prepared)
        if more := len(prepared) + pieces - 1:  # `prepare` has taken one.
            slots.take(tenant, more, held, needs=0)
        return prepared

    async def outputs(
        self,
        prepared: Sequence[PreparedRequest[Request, RequestOutput]],
        *,
        can_be_cancelled: bool = False,
    ) -> exchange.Outputs:
        age, tokens = self.ctx.age, self.ctx.tokens
        requests = [one.request for one in prepared]
        metrics = self.serving.metrics.of_model(self.entry.name)
        observers = [RequestObserver(metrics, len(one.choices), age) for one in requests]
        read = sum(len(one.prompt) + len(one.encoder_tokens) for one in requests)
        tokens.update({"in": read, "cached": 0, "out": 0})
        reason = "abort"
        try:
            deltas = self.service.stream_async(prepared, BACKLOG_TOKENS)
            async with contextlib.aclosing(deltas):
                async for index, delta in deltas:
                    tokens["out"] += len(delta.outputs[0].token_ids)
                    if delta.finished:
                        tokens["cached"] += delta.num_cached_tokens
                    if delta.outputs[0].finish_reason == "abort" and not can_be_cancelled:
                        self.ctx.failure = 503, CUT_SHORT  # Chat's reply calls that no error.
                    try:
                        yield index, delta
                    finally:  # Nobody waits for the metrics.
                        observers[index].observe(delta)
        except RequestError:
            reason = "error"
            raise
        finally:
            for observer in observers:
                observer.close(reason)

    async def answer(self, body: SamplingBody, writer: ReplyWriter) -> Response:
        prepared = await self.admit(body)
        deltas = self.outputs(prepared)
        if body.stream:
            frames = exchange.frames(writer, deltas, self.ctx.fail)
            return EventStream(frames, writer.idle_frame, writer.media_type)
        reply = await while_connected(self.ctx.receive, exchange.whole(writer, prepared, deltas))
        return await json_response(reply)


class Serving:
    """What all routes share: the models, the limits on open requests, and the metrics."""

    def __init__(self, models: ModelProvider[Any], settings: Settings) -> None:
        self.models = models
        # A router's own check, which may refuse a request that is about to run.
        self.admit: Callable[[Service, contextlib.ExitStack, IsBelowShare], None] | None = None
        self.slots = AdmissionLimiter(
            settings.max_open_requests,
            "the server has as many open requests as --max-open-requests; try again soon",
        )
        self.memory = AdmissionLimiter(
            settings.max_open_bytes,
            "open requests hold as much memory as --max-open-bytes; try again soon",
        )
        self.connections = AdmissionLimiter(  # Whoever listens knows the limit, and sets the size.
            sys.maxsize, "open requests hold all the files that ulimit -n allows; try again soon"
        )
        self.metrics = Metrics(lambda: {m.name: models.stats(m) for m in models.registry.models})

    def take_slot(self, ctx: RequestContext) -> None:
        """Takes a slot for a request that is about to do real work."""
        self.slots.take(ctx.caller.tenant, 1, ctx.held)

    def reserve_memory(self, ctx: RequestContext, size: int) -> None:
        """Counts the memory that a request's tokens or its reply will take."""
        if size > _FREE_BYTES:
            self.memory.take(ctx.caller.tenant, size, ctx.held, needs=0)

    async def tokenize(
        self, ctx: RequestContext, service: AnyService, read: Callable[[], Prompt]
    ) -> list[int]:
        self.take_slot(ctx)
        return await while_connected(ctx.receive, exchange.tokenize(service, read))

    async def pool(
        self, ctx: RequestContext, service: AnyService, body: PoolerBody, model: str
    ) -> Json:
        """The reply of an embedder or a classifier."""
        assert isinstance(service, PoolingService)
        self.take_slot(ctx)
        reserve = functools.partial(self.reserve_memory, ctx)
        work = exchange.pooled(service, body, model, ctx.caller.tenant, reserve)
        return await while_connected(ctx.receive, work)

    async def listed(self) -> list[ModelEntry]:
        await self.models.refresh()
        return self.models.registry.models

    async def find(self, name: str | None, tasks: Sequence[str]) -> ModelEntry:
        await self.models.refresh(name)
        model: ModelEntry = self.models.registry.find(name, tasks)
        return model

    async def hold(
        self, name: str | None, tasks: Sequence[str], ctx: RequestContext, stream: bool = False
    ) -> tuple[ModelEntry, AnyService]:
        """If the reply will be a `stream`, a long wait for the model starts it early."""
        model = await self.find(name, tasks)
        if not (admitted := self.models.hold(model, ctx.held)).done():
            with contextlib.ExitStack() as waiting:
                waiting.callback(admitted.cancel)
                self.slots.take(ctx.caller.tenant, 1, waiting)
                keep_alive = [ctx.early.keep_alive()] if stream and ctx.early else []
                await until_hang_up(ctx.receive, admitted, *keep_alive)
        if admitted.cancelled():
            raise ClientDisconnect
        return model, admitted.result()

    async def generation_handler(
        self,
        name: str | None,
        ctx: RequestContext,
        stream: bool = False,
        tasks: Sequence[str] = ("generate",),
    ) -> GenerationHandler:
        model, service = await self.hold(name, tasks, ctx, stream)
        assert isinstance(service, Service)
        if name and name not in model.names():  # An adapter was unloaded during the wait.
            raise RequestError(f"the model {name!r} has been removed", "model", "model_not_found")
        lora = model.adapters.get(name or "")
        return GenerationHandler(name or model.name, model, service, lora, ctx, self)

    async def messages_model(self, name: str | None) -> str | None:
        """Claude Code asks for Claude's models, so their names reach the first chat model.

        With only one chat model, any name does.
        """
        await self.models.refresh(name)
        generators = sum(one.task == "generate" for one in self.models.registry.models)
        stands_in = generators <= 1 or (name or "").startswith("claude-")
        return None if stands_in and not self.models.registry.lists(name) else name
