"""The model as the routes use it: admitted, measured, and answered in any dialect."""

import asyncio
import contextlib

from starlette.responses import Response

from tokenmill import exchange
from tokenmill.errors import RequestError
from tokenmill.frontend.reply import Reply
from tokenmill.frontend.service import Service
from tokenmill.protocols.dialect import Dialect
from tokenmill.protocols.fields import SamplingBody
from tokenmill.server.gate import Visit
from tokenmill.server.metrics import Metrics, RequestWatch
from tokenmill.server.responses import EventStream, JsonResponse, LaterResponse

BACKLOG_TOKENS = 32_768  # A reply whose reader is so far behind is aborted.


class Served:
    def __init__(self, service: Service, name: str, max_open: int) -> None:
        self.service, self.name = service, name
        self.metrics = Metrics(service.engine, name)
        self._room = max_open

    def check_model(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"the model {name[:200]!r} does not exist; this server has {self.name!r}"
            raise RequestError(message, "model", "model_not_found")

    async def admit(self, body: SamplingBody, visit: Visit) -> list[Reply]:
        """Each prompt takes a place until the visit ends. One free place admits them all."""
        if self._room <= 0:
            message = "the server has as many open requests as --max-open-requests; try again soon"
            raise RequestError(message, code="queue_full")
        self._take(1, visit)
        replies = await exchange.prepare(self.service, body, visit.caller)
        self._take(len(replies) - 1, visit)
        return replies

    def _take(self, places: int, visit: Visit) -> None:
        def give_back() -> None:
            self._room += places

        self._room -= places
        visit.held.callback(give_back)

    async def outputs(self, replies: list[Reply], visit: Visit) -> exchange.Outputs:
        watches = [RequestWatch(self.metrics, reply.request.params.n) for reply in replies]
        tokens = visit.tokens
        tokens.update(
            {"in": sum(len(reply.request.prompt) for reply in replies), "cached": 0, "out": 0}
        )
        try:
            async with contextlib.aclosing(
                self.service.stream_async(replies, BACKLOG_TOKENS)
            ) as deltas:
                async for place, delta in deltas:
                    watches[place].see(delta)
                    tokens["out"] += len(delta.outputs[0].token_ids)
                    if delta.finished:
                        tokens["cached"] += delta.num_cached_tokens
                    yield place, delta
        finally:
            for watch in watches:
                watch.close()

    async def answer(self, body: SamplingBody, writer: Dialect, visit: Visit) -> Response:
        replies = await self.admit(body, visit)
        deltas = self.outputs(replies, visit)
        if body.stream:
            return EventStream(exchange.frames(writer, deltas), writer.idle_frame)

        async def whole() -> Response:
            return await asyncio.to_thread(
                JsonResponse, await exchange.whole(writer, replies, deltas)
            )

        return LaterResponse(whole)
