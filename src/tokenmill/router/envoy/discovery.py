"""Keeps the fleet equal to the addresses that the workers' names have now."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenmill.cluster.auth import socket_url
from tokenmill.errors import SetupError
from tokenmill.router.fleet import Fleet
from tokenmill.router.worker import CHECK_SECONDS, Worker, WorkerLost

logger = logging.getLogger(__name__)

_SILENT = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED


def endpoint(worker: Worker) -> str:
    return worker.url.removeprefix("http://")


class H2cWorker(Worker):
    """An HTTP/2 worker. It lists no models. Without gRPC's health service, any answer will do."""

    async def _check(self) -> None:
        direct = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(endpoint(self), direct) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            try:
                reply = await check(health_pb2.HealthCheckRequest(), timeout=self._stall_seconds)
                if reply.status != reply.SERVING:
                    raise WorkerLost("its health service says that it is not serving")
            except grpc.aio.AioRpcError as error:
                if error.code() in _SILENT:
                    raise WorkerLost("it does not answer over h2c") from error
        self._set_state("up, over h2c", healthy=True)


class DnsDiscovery:
    def __init__(self, fleet: Fleet, urls: Sequence[str], *, h2c: bool) -> None:
        if any(url.startswith("https") for url in urls):
            raise SetupError("each --worker must be http://, since a gateway is given addresses")
        self._fleet = fleet
        self._kind = H2cWorker if h2c else Worker
        self._found: dict[str, set[str] | None] = dict.fromkeys(urls)

    async def refresh(self) -> None:
        found = await asyncio.gather(*map(self._resolve, self._found))
        self._found = dict(zip(self._found, found, strict=True))
        await self._fleet.change(set().union(*found), self._kind)

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await self.refresh()

    async def _resolve(self, url: str) -> set[str]:
        parts, last = urlsplit(url), self._found[url]
        host, port = parts.hostname, parts.port or 80
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if last and error.args[0] == socket.EAI_AGAIN:  # The name server is down, not they.
                return last
            if last != set():
                logger.warning(f"{url} has no address: {error}")
            return set()
        return {socket_url(str(address[0]), port) for *_, address in found}
