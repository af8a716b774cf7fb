"""A deployment as one worker of a fleet. Ray's request router picks among its replicas."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import Any
from urllib.parse import unquote

import httpx2
import msgspec
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from tokenmill.cluster import wire
from tokenmill.errors import RequestError
from tokenmill.router.picker import RoutingRequest
from tokenmill.router.ray.picking import Trip
from tokenmill.router.worker import Lost, Owner, Worker

_SUMS = "blocks", "used_blocks", "running", "waiting"


@contextlib.contextmanager
def _calling(method: Any, ask: RoutingRequest, *arguments: Any) -> Iterator[tuple[Any, Trip]]:
    with contextlib.closing(trip := Trip(ask)):
        reply = method.remote(trip, *arguments)
        try:
            yield reply, trip
        except (RayError, RayServeException) as error:
            raise Lost(f"its replica failed ({type(error).__name__})") from error
        except BaseException:
            reply.cancel()
            raise


class Deployment(Worker):
    def __init__(self, handle: Any, url: str, owner: Owner) -> None:
        super().__init__(url, owner)
        self._handle, self._serve = handle, handle.options(method_name="serve", stream=True)
        self.seat.reports, self.http = True, _Transport(handle)

    async def tokens(
        self, order: wire.GenerateRequest, ask: RoutingRequest
    ) -> AsyncGenerator[wire.Token]:
        with _calling(self._serve, ask, wire.encode([order])) as (frames, trip):
            while frame := await self._next(frames):
                trip.started()
                for message in wire.read_reports(frame):
                    if isinstance(message, wire.Refusal):
                        raise RequestError(message.why, message.param, message.code)
                    assert isinstance(message, wire.Token)
                    yield message

    async def card(self, model: str) -> bytes:
        with _calling(self._handle.card, RoutingRequest(), model) as (reply, _):
            return bytes(await reply)

    async def _next(self, frames: Any) -> bytes:
        """With no replica left, Ray would keep a request waiting for ever."""
        try:
            async with self.unless_stalled():
                return await anext(frames, b"")
        except TimeoutError:
            raise Lost("no replica is running") from None

    async def _check(self) -> None:
        """Ends only by raising."""
        with _calling(self._handle.hello, RoutingRequest()) as (reply, trip):
            [hello] = wire.read_reports(await reply)
        assert isinstance(hello, wire.Hello) and trip.router
        await self._meet(hello)
        async with asyncio.timeout(self._patience) as deadline:
            while True:
                if statuses := list(trip.router.statuses().values()):
                    self._heed(_together(statuses))
                    deadline.reschedule(asyncio.get_running_loop().time() + self._patience)
                await asyncio.sleep(wire.HEARTBEAT_SECONDS)


def _together(statuses: list[wire.Status]) -> wire.Status:
    residents = dict[str, wire.Resident]()
    for status in statuses:
        for name, one in status.residents.items():
            if other := residents.get(name):
                sums = {field: getattr(one, field) + getattr(other, field) for field in _SUMS}
                one = msgspec.structs.replace(one, context=min(one.context, other.context), **sums)
            residents[name] = one
    return wire.Status(sum(status.places for status in statuses), 0, False, None, residents)


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        path = unquote(request.extensions["target"].partition(b"?")[0])
        headers = [(name.lower(), value) for name, value in request.headers.raw]
        headers = [pair for pair in headers if pair[0] != b"host"]
        arguments = request.method, path, headers, request.content
        try:
            with _calling(self._handle.http, RoutingRequest(), *arguments) as (reply, _):
                status, headers, body = await reply
        except Lost as error:
            raise httpx2.ReadError(str(error)) from error
        return httpx2.Response(status, headers=headers, stream=httpx2.ByteStream(body))
