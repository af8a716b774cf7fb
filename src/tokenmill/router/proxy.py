"""Passes a request to a worker as it is, and its reply back."""

import contextlib
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import httpx2
from starlette.types import Scope, Send

from tokenmill.cluster import auth
from tokenmill.errors import RequestError
from tokenmill.frontend import preparation
from tokenmill.router.attempts import Attempts
from tokenmill.router.fleet import Fleet
from tokenmill.router.parsers import ReplyReader
from tokenmill.router.picker import RoutingRequest
from tokenmill.router.worker import Worker

logger = logging.getLogger(__name__)

Headers = list[tuple[bytes, bytes]]

_ONE_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization"),
    *(b"proxy-connection", b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}
# By these, a gateway tells a worker where to go.
ROUTING_HEADERS = b"x-gateway-", b"x-prefiller-", b"x-encoder-", b"x-data-parallel-"
# The router has answered for these.
_NOT_SENT = b"host", b"content-length", b"expect", b"origin", b"x-request-id", b"x-envoy-"
_CLUSTER = b"x-tokenmill-"  # Between a router and its workers alone.
_KEYS = b"authorization", b"x-api-key"
_NOT_RETURNED = b"date", b"server", b"access-control-", _CLUSTER
_BUSY = 429, 503
_STREAMS = "text/event-stream", "application/x-ndjson"
_FOR_TRAINERS = re.compile(r"/+(pause|resume|sleep|wake_up|(\w+_)?weights?(_\w+)?)\W*")


def open_to(path: str, workers: list[Worker]) -> list[Worker]:
    """Those that may be passed an unclaimed request.

    Ours would take a trainer's call for the router's own, whichever key it came with.
    """
    if not (workers and _FOR_TRAINERS.fullmatch(path)):
        return workers
    if others := [one for one in workers if not one.ours]:
        return others
    raise RequestError("routes for trainers are not passed on; ask each worker", code="forbidden")


@dataclass
class ProxiedReply:
    """One proxied request. If a parser has `claimed` it, it is known to be safe to send twice."""

    fleet: Fleet
    scope: Scope
    body: bytes
    send: Send
    claimed: bool
    reader: ReplyReader | None = None
    stores: bool = False  # The worker will keep the response.
    _begun: bool = False

    async def run(self, request: RoutingRequest, workers: Sequence[Worker]) -> None:
        ctx, attempts = self.scope["ctx"], self.fleet.new_attempts()
        while candidates := attempts.candidates(workers):
            worker = attempts.begin(request, candidates)
            try:
                async with worker.unless_stalled():
                    if await self._exchange(attempts, is_last=not attempts.fallbacks(candidates)):
                        return
            except (httpx2.TransportError, TimeoutError) as error:
                unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
                if unsent and not worker.ours:  # Ours are watched through their links.
                    worker.fail(error)
                logger.warning(f"{ctx.caller.label} lost {worker.url}: {error!r}")
                if self._begun:  # The server closes the connection, so the client sees the cut.
                    ctx.failure = 502, f"{worker.url} was lost in mid-reply"
                    self.fleet.metrics.given_up.inc()
                    return
                if not (unsent or self.claimed):
                    break
            finally:
                attempts.release()
            if not attempts.retry(elsewhere=not worker.has_replicas):
                break
        self.fleet.metrics.given_up.inc()
        raise RequestError("no worker finished this request", code="unavailable")

    async def _exchange(self, attempts: Attempts, is_last: bool) -> bool:
        """False if the worker is too busy, and another should be asked."""
        worker = attempts.worker
        reply = await worker.http.handle_async_request(self._request(worker))
        async with contextlib.aclosing(reply):
            if self.claimed and reply.status_code in _BUSY and not is_last:
                return False
            events = reply.headers.get("content-type", "").startswith(_STREAMS)
            if self.claimed and not events:  # Until it is whole, another worker can still answer.
                whole = b"".join([part async for part in reply.aiter_raw()])
                if self.reader:
                    await preparation.run(self.reader.read, whole)
                await self._write(worker, reply, whole, more=False)
                return True
            await self._write(worker, reply, b"")
            async for part in reply.aiter_raw():
                attempts.prefilled()
                if self.reader:
                    self.reader.read_events(part)
                    if self.reader.failed:
                        self.scope["ctx"].failure = 500, f"{worker.url} sent an error event"
                await self._write(worker, reply, part)
            await self._write(worker, reply, b"", more=False)
        return True

    def _request(self, worker: Worker) -> httpx2.Request:
        """The address is the worker's alone. The target is the client's, byte for byte."""
        scope, caller, routing = self.scope, self.scope["ctx"].caller, self.fleet.routing
        own = worker.credentials | {"x-request-id": caller.label}
        if worker.ours and caller.tenant:
            own[auth.TENANT] = caller.tenant
        dropped = [*_NOT_SENT, *ROUTING_HEADERS, _CLUSTER]
        if caller.tenant or routing.secret or routing.worker_key:
            dropped += _KEYS
        if self.reader:
            dropped.append(b"accept-encoding")
        headers = _passed(scope["headers"], dropped)
        headers += [(name.encode(), value.encode()) for name, value in own.items()]
        query = scope["query_string"]
        extensions = {
            "target": scope["raw_path"] + (b"?" + query if query else b""),
            "timeout": {"connect": routing.stall_seconds},
        }
        method, url = scope["method"], worker.address
        return httpx2.Request(
            method, url, headers=headers, content=self.body, extensions=extensions
        )

    async def _write(
        self, worker: Worker, reply: httpx2.Response, part: bytes, *, more: bool = True
    ) -> None:
        if self.stores and self.reader:  # Before the client has the id, and can send it back.
            self.fleet.affinity.remember(self.scope["ctx"].caller.tenant, self.reader.id, worker)
        if not self._begun:
            if reply.is_error:  # Its message stays out of the log, since it may quote the prompt.
                self.scope["ctx"].failure = reply.status_code, f"{worker.url} gave that status"
            if location := reply.headers.get("location"):  # The client is to come back here.
                reply.headers["location"] = location.removeprefix(worker.address)
            self._begun = True
            start = {"type": "http.response.start", "status": reply.status_code}
            await self.send(start | {"headers": _passed(reply.headers.raw, _NOT_RETURNED)})
        await self.send({"type": "http.response.body", "body": part, "more_body": more})


def _passed(headers: Headers, dropped: Iterable[bytes]) -> Headers:
    """A dropped name that ends in a hyphen stands for all that start with it."""
    headers = [(name.lower(), value) for name, value in headers]
    connection = b",".join(value for name, value in headers if name == b"connection")
    names = {*_ONE_HOP, *dropped, *map(bytes.strip, connection.lower().split(b","))}
    starts = tuple(name for name in names if name.endswith(b"-"))
    return [pair for pair in headers if pair[0] not in names and not pair[0].startswith(starts)]
