"""A request's body: read within its deadline and the server's budget of bytes, and parsed."""

import asyncio
import contextlib
import io
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive

from tokenmill.errors import RequestError
from tokenmill.frontend import preparation
from tokenmill.protocols import bodies
from tokenmill.server.admission import AdmissionLimiter
from tokenmill.server.responses import while_connected

T = TypeVar("T")

# Each so many bytes of a body must arrive within so many seconds.
STRIDE_BYTES, STRIDE_SECONDS = 65_536, 30.0
FREE_BYTES = 65_536  # A smaller body is not charged, so a full budget stops no ordinary request.


class Uploads:
    """Reads the bodies of one server. Each counts against `memory` until its reply ends."""

    def __init__(
        self, most_bytes: int, memory: AdmissionLimiter, connections: AdmissionLimiter
    ) -> None:
        self._most_bytes, self._memory, self._connections = most_bytes, memory, connections

    async def read(self, request: Request, tenant: str, until: contextlib.ExitStack) -> bytes:
        body = await self._receive(request, tenant, until)
        # Until now, its connection could be closed to make room for another.
        self._connections.take(tenant, 1, until)
        preparation.charge_to(tenant, len(body))
        if _is_json(request):
            parsed_bytes = await on_body(request, bodies.check_shape, body)
            if len(body) > FREE_BYTES:
                self._memory.take(tenant, parsed_bytes, until, needs=0)
        return body

    async def _receive(self, request: Request, tenant: str, until: contextlib.ExitStack) -> bytes:
        most, memory = self._most_bytes, self._memory

        def check(size: int) -> None:
            if size > most:
                message = f"the body is over {most:,} bytes, the server's --max-body-size"
                raise RequestError(message, code="request_too_large")

        check(declared := int(request.headers.get("content-length", 0)))
        if declared > FREE_BYTES:
            memory.check(tenant)
        charged = 0
        try:
            with io.BytesIO() as body:
                async with asyncio.timeout(STRIDE_SECONDS) as deadline:
                    async for piece in request.stream():
                        body.write(piece)
                        check(size := body.tell())
                        if size > charged + STRIDE_BYTES:
                            alone = memory.taken == charged  # Then waiting would not help.
                            memory.take(tenant, size - charged, until, needs=None if alone else 1)
                            charged = size
                            deadline.reschedule(asyncio.get_running_loop().time() + STRIDE_SECONDS)
                return body.getvalue()
        except TimeoutError:
            message = f"each {STRIDE_BYTES:,} bytes of a body must arrive in {STRIDE_SECONDS:g} s"
            raise RequestError(message, code="request_timeout") from None


def replaying(body: bytes, receive: Receive) -> Receive:
    """Gives a body that has been read once more, in one piece, and then lets go of it."""
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay


def _is_json(request: Request) -> bool:
    return "json" in (request.headers.get("content-type") or "json").lower()


async def on_body(request: Request, work: Callable[[bytes], T], body: bytes) -> T:
    """Work that grows with the body. A small one is done sooner than a thread could start."""
    if len(body) <= preparation.LARGE_BYTES:
        return work(body)
    return await while_connected(request.receive, preparation.run(work, body))


class _ParsedRequest(Request):
    parsed: Any = None

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    """A route whose body is parsed by `bodies.parse`, and off the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def parsing(given: Request) -> Response:
            request = _ParsedRequest(given.scope, given.receive)
            if self.body_field and _is_json(request) and (body := await request.body()):
                request.parsed = await on_body(request, bodies.parse, body)
            return await handler(request)

        return parsing
