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
from tokenmill.frontend import preparation
from tokenmill.frontend.output_processor import OutputProcessor
from tokenmill.frontend.service import Service
from tokenmill.frontend.streams import Pending
from tokenmill.outputs import RequestOutput
from tokenmill.params import LoRARequest
from tokenmill.protocols.dialect import Dialect
from tokenmill.protocols.fields import SamplingBody
from tokenmill.server.admission import AdmissionLimiter, IsOwed
from tokenmill.server.metrics import Meters, Metrics, RequestWatch
from tokenmill.server.middleware import RequestContext
from tokenmill.server.model_registry import Listed, Loaded, Model, ModelRegistry
from tokenmill.server.responses import (
    EventStream,
    JsonResponse,
    LaterResponse,
    until_hang_up,
    while_connected,
)
from tokenmill.server.settings import Settings

BACKLOG_TOKENS = 32_768  # A reply whose reader is so far behind is aborted.
_FREE_BYTES = 1 << 20  # An ordinary request needs less, and is not charged for it.
ANY_TASK = "generate", "embed", "classify"
_CUT_SHORT = 503, "the server is stopping, or the client reads too slowly"


class Models(Protocol[Model]):
    """This process's own, or a router's workers'."""

    catalogue: ModelRegistry[Model]

    def loaded(self) -> Mapping[Model, Loaded]: ...

    def stats(self, model: Model) -> Stats: ...

    def problem(self) -> str | None:
        """Why they cannot serve, if they cannot."""

    def hold(self, model: Model, until: contextlib.ExitStack) -> asyncio.Future[Loaded]: ...

    def stop(self) -> None:
        """Ends every request that runs or waits."""


@dataclass(frozen=True)
class Generator:
    """A model, or an adapter on it, which stays in memory until the visit ends."""

    name: str
    service: Service
    lora: LoRARequest | None
    visit: RequestContext
    served: "Served"
    meters: Meters

    async def prepare(self, body: SamplingBody) -> list[OutputProcessor]:
        visit = self.visit
        self.served.enter(visit)
        reserve = functools.partial(self.served.reserve, visit)
        return await while_connected(
            visit.receive, exchange.prepare(self.service, body, visit.caller, self.lora, reserve)
        )

    async def admit(self, body: SamplingBody) -> list[OutputProcessor]:
        """Each prompt and each image's tile takes a place. One free place admits them all."""
        room, tenant, held = self.served.room, self.visit.caller.tenant, self.visit.held
        if self.served.admit:
            self.served.admit(self.service, held, functools.partial(room.is_owed, tenant))
        replies = await self.prepare(body)
        tiles = sum(len(image.tiles) for reply in replies for image in reply.request.images)
        room.take(
            tenant, len(replies) - 1 + tiles, held, needs=0 if len(replies) + tiles > 1 else None
        )
        return replies

    async def outputs(
        self, replies: Sequence[Pending[Request, RequestOutput]], *, can_be_cancelled: bool = False
    ) -> exchange.Outputs:
        age, tokens = self.visit.age, self.visit.tokens
        watches = [RequestWatch(self.meters, len(reply.request.choices), age) for reply in replies]
        tokens.update(
            {"in": sum(len(reply.request.prompt) for reply in replies), "cached": 0, "out": 0}
        )
        reason = "abort"
        try:
            async with contextlib.aclosing(
                self.service.stream_async(replies, BACKLOG_TOKENS)
            ) as deltas:
                async for place, delta in deltas:
                    tokens["out"] += len(delta.outputs[0].token_ids)
                    if delta.finished:
                        tokens["cached"] += delta.num_cached_tokens
                    if delta.outputs[0].finish_reason == "abort" and not can_be_cancelled:
                        self.visit.failure = _CUT_SHORT  # Chat's reply calls that no error.
                    try:
                        yield place, delta
                    finally:  # Nobody waits for the metrics.
                        watches[place].see(delta)
        except RequestError:
            reason = "error"
            raise
        finally:
            for watch in watches:
                watch.close(reason)

    async def answer(self, body: SamplingBody, writer: Dialect) -> Response:
        replies = await self.admit(body)
        deltas = self.outputs(replies)
        if body.stream:
            return EventStream(exchange.frames(writer, deltas, self.visit.fail), writer.idle_frame)

        async def whole() -> Response:
            return await preparation.run(
                JsonResponse, await exchange.whole(writer, replies, deltas)
            )

        return LaterResponse(whole)


class Served:
    def __init__(self, models: Models[Any], settings: Settings) -> None:
        self.models = models
        # A router's own check, which may refuse a request that is about to run.
        self.admit: Callable[[Service, contextlib.ExitStack, IsOwed], None] | None = None
        self.room = AdmissionLimiter(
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
        self.metrics = Metrics(
            lambda: {one.name: models.stats(one) for one in self.catalogue.models}
        )

    @property
    def catalogue(self) -> ModelRegistry[Listed]:
        return self.models.catalogue

    def enter(self, visit: RequestContext) -> None:
        """Takes a place for a request that is about to do real work."""
        self.room.take(visit.caller.tenant, 1, visit.held)

    def reserve(self, visit: RequestContext, size: int) -> None:
        """Counts the memory that a request's tokens or its reply will take."""
        if size > _FREE_BYTES:
            self.memory.take(visit.caller.tenant, size, visit.held, needs=0)

    async def hold(
        self, name: str | None, tasks: Sequence[str], visit: RequestContext
    ) -> tuple[Listed, Loaded]:
        model = self.catalogue.find(name, tasks)
        if not (admitted := self.models.hold(model, visit.held)).done():
            with contextlib.ExitStack() as waiting:
                waiting.callback(admitted.cancel)
                self.room.take(visit.caller.tenant, 1, waiting)
                await until_hang_up(visit.receive, admitted)
        if admitted.cancelled():
            raise ClientDisconnect
        return model, admitted.result()

    async def generator(self, name: str | None, visit: RequestContext) -> Generator:
        model, service = await self.hold(name, ["generate"], visit)
        assert isinstance(service, Service)
        lora, meters = model.adapters.get(name or ""), self.metrics.meters(model.name)
        return Generator(name or model.name, service, lora, visit, self, meters)

    def any_name(self, name: str | None) -> str | None:
        """Agents make side calls under other models' names. With one chat model, any reaches it."""
        models = self.catalogue.models
        listed = any(name in (one.name, *one.adapters) for one in models)
        return name if listed or sum(one.task == "generate" for one in models) > 1 else None
