"""What every request passes first: the access log, then the checks of its host, key and size."""

import contextlib
import logging
import re
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated

import prometheus_client
from fastapi import Depends
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.cluster import auth
from tokenmill.errors import RequestError
from tokenmill.frontend.service import Caller
from tokenmill.protocols import ollama
from tokenmill.server import logs
from tokenmill.server.errors import refusal, status_of
from tokenmill.server.keys import Keys
from tokenmill.server.replies import EarlyStream
from tokenmill.server.settings import Settings, is_loopback
from tokenmill.server.uploads import Uploads, has_recording, replaying

logger = logging.getLogger(__name__)

HUNG_UP = 499  # As in nginx.
_POLLED = "/metrics", "/page/{name}"  # Only their failures are logged. /health logs its own.
_CONTAINER_NAMES = "host.docker.internal", "host.containers.internal"


@dataclass
class RequestContext:
    """One request's state in the server: who sent it, what it holds, and how it went."""

    caller: Caller
    receive: Receive  # After the body, it waits for a hang-up.
    tokens: Counter[str] = field(default_factory=Counter)  # For the log line.
    # Until the reply ends.
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    arrived: float = field(default_factory=time.monotonic)
    failure: tuple[int, str] | None = None  # Its status, and its cause in words fit for the log.
    early: EarlyStream | None = None  # A router's request has none.

    def fail(self, error: RequestError, status: int | None = None) -> None:
        self.failure = status or status_of(error), logs.cause(error)

    @property
    def age(self) -> float:
        return time.monotonic() - self.arrived

    def summary(self) -> str:
        tokens = "".join(f", {count} {name}" for name, count in self.tokens.items())
        cause = f": {self.failure[1]}" if self.failure else ""
        return f"{self.age:.2f} s{tokens}{cause}"


async def _ctx(request: Request) -> RequestContext:
    ctx: RequestContext = request.scope["ctx"]
    return ctx


Ctx = Annotated[RequestContext, Depends(_ctx)]


class AccessLog:
    """Gives each request an id and a `RequestContext`, and at its end a log line and a count."""

    def __init__(self, app: ASGIApp, requests: prometheus_client.Counter) -> None:
        self._app, self._requests = app, requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        id = Headers(scope=scope).get("x-request-id", "")
        if not re.fullmatch(r"[\w.:-]{1,128}", id, re.ASCII):
            id = f"req_{uuid.uuid4().hex}"
        scope["request_id"], ctx = id, RequestContext(Caller(label=id), receive)
        # A copy, since `receive` holds the original: only a rare full collection frees a cycle.
        scope = {**scope, "ctx": ctx}
        sent: int | None = None
        whole = False

        async def labelled(message: Message) -> None:
            nonlocal sent, whole
            if message["type"] == "http.response.start":
                sent = message["status"]
                MutableHeaders(scope=message).update({"x-request-id": id, "request-id": id})
            else:
                whole = not message.get("more_body")
            await send(message)

        ctx.early = early = EarlyStream(labelled, scope["path"])
        try:
            await self._app(scope, receive, early.send)
        except Exception as error:  # uvicorn logs its traceback.
            ctx.failure = 500, f"internal error ({type(error).__name__})"
            raise
        finally:
            if not (whole or ctx.failure):
                ctx.failure = HUNG_UP, "the client hung up, or stopped reading"
            self._record(scope, ctx, sent)

    def _record(self, scope: Scope, ctx: RequestContext, sent: int | None) -> None:
        """`sent` is the status in the reply's headers. A stream can fail after those."""
        route = getattr(scope.get("route"), "path", None)
        status = ctx.failure[0] if ctx.failure else sent or 500
        if route == "/health" or (route in _POLLED and status < 400):
            return
        self._requests.labels(route or "other", status).inc()
        method = scope["method"]
        what = f"{method} {route}" if route else logs.target(method, scope["path"])
        outcome = status if sent in (None, status) else f"{sent} then {status}"
        line = f"{ctx.caller.label} {what} {outcome}, {ctx.summary()}"
        logger.log(logging.WARNING if status >= 500 else logging.INFO, line)


class GuardMiddleware:
    """Checks a request's host and key, and reads its body, before any route sees it."""

    def __init__(
        self, app: ASGIApp, settings: Settings, open_routes: list[BaseRoute], uploads: Uploads
    ) -> None:
        self._app, self._settings, self._open_routes = app, settings, open_routes
        self._keys, self._uploads = Keys(settings), uploads
        self._hosts = {*_CONTAINER_NAMES, *map(_host_name, settings.allowed_hosts)}
        self._checks_host = not settings.api_keys and is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await self._link(scope, receive, send)
        # Ollama's manual sends JSON with curl's default type. A web page's form has an origin.
        if scope["path"].startswith(ollama.PREFIX) and "origin" not in Headers(scope=scope):
            MutableHeaders(scope=scope)["content-type"] = "application/json"
        request, ctx = Request(scope, receive), scope["ctx"]
        nonce = request.headers.get(auth.CHALLENGE)
        proof = nonce and self._keys.proof(nonce, scope["server"])

        async def proving(message: Message) -> None:
            if proof and message["type"] == "http.response.start":
                MutableHeaders(scope=message)[auth.PROOF] = proof
            await send(message)

        try:
            self._check_host(request.headers)
            keyless = any(route.matches(scope)[0] is Match.FULL for route in self._open_routes)
            if scope["path"].startswith("/cluster/"):
                self._check_router(scope["path"], request.headers)
            elif not keyless:
                ctx.caller = Caller(self._tenant(request.headers), ctx.caller.label)
            with ctx.held:
                if keyless:  # Those routes take no body, and a stranger's could fill the memory.
                    replay = replaying(b"", receive)
                elif has_recording(request):  # Its route spools it to disk.
                    replay = receive
                else:
                    body = self._uploads.read(request, ctx.caller.tenant, ctx.held)
                    replay = replaying(await body, receive)
                await self._app(scope, replay, proving if proof else send)
        except RequestError as error:
            ctx.fail(error)
            await refusal(scope["path"], error)(scope, receive, proving)
        except ClientDisconnect:
            pass

    async def _link(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check_host(headers := Headers(scope=scope))
            self._check_router(scope["path"], headers)
        except RequestError as error:
            logger.info(f"a router's link was refused: {logs.cause(error)}")
            return await refusal(scope["path"], error)(scope, receive, send)
        await self._app(scope, receive, send)

    def _tenant(self, headers: Headers) -> str:
        if auth.TENANT in headers and self._is_router(headers):
            return headers[auth.TENANT]
        return self._keys.tenant(headers)

    def _is_router(self, headers: Headers) -> bool:
        """A router speaks for every key. Only a keyless server on loopback trusts one unasked."""
        if self._settings.cluster_secret:
            return self._keys.has_secret(headers)
        return self._checks_host and "origin" not in headers

    def _check_router(self, path: str, headers: Headers) -> None:
        if not (self._is_router(headers) or self._keys.opens_lease(path, headers)):
            message = "a router needs the same --cluster-secret as its workers"
            raise RequestError(message, code="invalid_api_key")

    def _check_host(self, headers: Headers) -> None:
        """A web page could otherwise reach a keyless server through its visitor's browser."""
        if not self._checks_host:
            return

        def local(name: str) -> bool:
            return is_loopback(name) or name in self._hosts

        if not local(host := _host_name(headers.get("host", "localhost"))):
            raise RequestError(
                f"the host {host[:99]!r} is not allowed; pass --allowed-host", code="forbidden"
            )
        origin = headers.get("origin")
        listed = {origin, "*"} & set(self._settings.allowed_origins)
        if origin and not listed and not local(_host_name(origin.partition("://")[2])):
            raise RequestError(
                f"the origin {origin[:99]!r} needs --allowed-origin or --allowed-host",
                code="forbidden",
            )


def _host_name(authority: str) -> str:
    return re.sub(r":\d*\Z", "", authority).lower()
