"""A deployment as one worker of a fleet. Ray's request router picks among its replicas."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import httpx2
import msgspec
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from tokenmill.cluster import wire
from tokenmill.errors import RequestError
from tokenmill.router.picker import RoutingRequest
from tokenmill.router.ray.picking import RoutedCall
from tokenmill.router.worker import FleetHandle, Tokens, Worker, WorkerLost


@contextlib.contextmanager
def _calling(
    method: Any, request: RoutingRequest, *arguments: Any
) -> Iterator[tuple[Any, RoutedCall]]:
    reply = method.remote(call := RoutedCall(request), *arguments)
    try:
        yield reply, call
    except (RayError, RayServeException) as error:
        raise WorkerLost(f"its replica failed ({type(error).__name__})") from error
    except BaseException:
        reply.cancel()
        raise
    finally:
        call.release()


class Deployment(Worker):
    """A `Worker` that is reached through a Ray Serve handle, and not over a socket."""

    has_replicas = True

    def __init__(self, handle: Any, url: str, fleet: FleetHandle) -> None:
        super().__init__(url, fleet)
        self._handle, self._serve = handle, handle.options(method_name="serve", stream=True)
        self.load.reports, self.http = True, _Transport(handle)

    async def tokens(self, message: wire.GenerateRequest, request: RoutingRequest) -> Tokens:
        with _calling(self._serve, request, wire.encode([message])) as (frames, call):
            while frame := await self._next(frames):
                call.prefilled()
                for reply in wire.decode_to_router(frame):
                    if isinstance(reply, wire.RequestFailed):
                        raise RequestError(reply.why, reply.param, reply.code)
                    assert isinstance(reply, wire.Token)
                    yield reply

    async def model_info(self, model: str) -> bytes:
        with _calling(self._handle.model_info, RoutingRequest(), model) as (reply, _):
            return bytes(await reply)

    async def _next(self, frames: Any) -> bytes:
        """With no replica left, Ray would keep a request waiting for ever."""
        try:
            async with self.unless_stalled():
                return await anext(frames, b"")
        except TimeoutError:
            raise WorkerLost("no replica is running") from None

    async def _check(self) -> None:
        """Ends only by raising."""
        with _calling(self._handle.hello, RoutingRequest()) as (reply, call):
            [hello] = wire.decode_to_router(await reply)
        assert isinstance(hello, wire.Hello) and call.router
        await self._on_hello(hello)
        async with asyncio.timeout(self._stall_seconds) as deadline:
            while True:
                if statuses := list(call.router.statuses().values()):
                    self._on_status(_sum_statuses(statuses))
                    deadline.reschedule(asyncio.get_running_loop().time() + self._stall_seconds)
                await asyncio.sleep(wire.HEARTBEAT_SECONDS)


def _sum_statuses(statuses: list[wire.Status]) -> wire.Status:
    models = dict[str, wire.ModelStatus]()
    for status in statuses:
        for name, one in status.models.items():
            if other := models.get(name):
                sums = wire.sum_gauges([one, other])
                one = msgspec.structs.replace(one, context=min(one.context, other.context), **sums)
            models[name] = one
    return wire.Status(sum(status.capacity for status in statuses), 0, False, None, models)


class _Transport(httpx2.AsyncBaseTransport):
    """Carries a proxied request to a replica's `http` method."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        headers = [(name.lower(), value) for name, value in request.headers.raw]
        headers = [pair for pair in headers if pair[0] != b"host"]
        arguments = request.method, request.extensions["target"], headers, request.content
        try:
            with _calling(self._handle.http, RoutingRequest(), *arguments) as (reply, _):
                status, headers, body = await reply
        except WorkerLost as error:
            raise httpx2.ReadError(str(error)) from error
        return httpx2.Response(status, headers=headers, stream=httpx2.ByteStream(body))
