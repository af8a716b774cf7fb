"""What every request passes first: its id, host, key and size. It also writes the log line."""

import contextlib
import hashlib
import hmac
import ipaddress
import logging
import re
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from fastapi import Depends
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.errors import RequestError
from tokenmill.frontend.service import Caller
from tokenmill.server.errors import refusal
from tokenmill.server.settings import Settings

logger = logging.getLogger(__name__)

MAX_NESTING = 128
_CONTAINER_NAMES = "host.docker.internal", "host.containers.internal"
_QUIET = "/health", "/metrics", "/page/{name}"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


@dataclass
class Visit:
    caller: Caller
    receive: Receive  # After the body, it waits for a hang-up.
    tokens: Counter[str] = field(default_factory=Counter)  # For the log line.
    # Until the reply ends.
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    arrived: float = field(default_factory=time.monotonic)

    @property
    def age(self) -> float:
        return time.monotonic() - self.arrived

    def summary(self) -> str:
        tokens = "".join(f", {count} {name}" for name, count in self.tokens.items())
        return f"{self.age:.2f} s{tokens}"


async def _visit(request: Request) -> Visit:
    visit: Visit = request.scope["visit"]
    return visit


Visitor = Annotated[Visit, Depends(_visit)]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._keys = list(map(_digest, settings.api_keys))
        self._secrets = [_digest(settings.cluster_secret)] if settings.cluster_secret else []

    def has_secret(self, headers: Headers) -> bool:
        return bool(_match(headers, self._secrets))

    def tenant(self, headers: Headers) -> str:
        if not self._keys:
            return ""
        if digest := _match(headers, self._keys + self._secrets):
            return digest.hex()
        raise RequestError(
            "a valid API key is needed, as a bearer token or in x-api-key", code="invalid_api_key"
        )


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, open_routes: list[BaseRoute]) -> None:
        self._app, self._settings, self._open_routes = app, settings, open_routes
        self._keys = Keys(settings)
        self._hosts = {*_CONTAINER_NAMES, *map(_host_name, settings.allowed_hosts)}
        self._checks_host = not settings.api_keys and is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await self._link(scope, receive, send)
        request, status = Request(scope, receive), 499
        given = request.headers.get("x-request-id", "")
        id = (
            given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else f"req_{uuid.uuid4().hex}"
        )
        scope["request_id"], visit = id, Visit(Caller(label=id), receive)
        # A copy, since `receive` holds the original: only a rare full collection frees a cycle.
        scope = {**scope, "visit": visit}

        async def labelled(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update({"x-request-id": id, "request-id": id})
            await send(message)

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        try:
            self._check_host(request.headers)
            keyless = any(route.matches(scope)[0] is Match.FULL for route in self._open_routes)
            if scope["path"].startswith("/cluster/"):
                self._check_router(request.headers)
            elif not keyless:
                visit.caller = Caller(self._keys.tenant(request.headers), id)
            # Those routes take no body, and a stranger's could fill the memory.
            unread = [b"" if keyless else await self._body(request)]
            with visit.held:
                await self._app(scope, replay, labelled)
        except RequestError as error:
            await refusal(scope["path"], error)(scope, receive, labelled)
        except ClientDisconnect:
            pass
        except Exception:
            status = 500
            raise
        finally:
            # The route's pattern, since a path is the client's text.
            if (route := getattr(scope.get("route"), "path", "-")) not in _QUIET:
                logger.info(f"{id} {request.method} {route} {status}, {visit.summary()}")

    async def _link(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check_host(headers := Headers(scope=scope))
            self._check_router(headers)
        except RequestError as error:
            return await refusal(scope["path"], error)(scope, receive, send)
        await self._app(scope, receive, send)

    def _check_router(self, headers: Headers) -> None:
        """A router speaks for every key. Only a keyless server on loopback trusts one unasked."""
        if self._settings.cluster_secret:
            trusted = self._keys.has_secret(headers)
        else:
            trusted = self._checks_host and "origin" not in headers
        if not trusted:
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

    async def _body(self, request: Request) -> bytes:
        most, body = self._settings.max_body_bytes, bytearray()

        def check(size: int) -> None:
            if size > most:
                message = f"the body is over {most:,} bytes, the server's --max-body-size"
                raise RequestError(message, code="request_too_large")

        check(int(request.headers.get("content-length", 0)))
        async for piece in request.stream():
            body += piece
            check(len(body))
        whole, kind = bytes(body), request.headers.get("content-type") or "json"
        if "json" in kind.lower() and nesting(whole) > MAX_NESTING:
            raise RequestError(f"the body is nested more than {MAX_NESTING} deep")
        return whole


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _match(headers: Headers, digests: list[bytes]) -> bytes | None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    bearer = bearer.strip() if scheme.lower() == "bearer" else ""
    for offered in map(_digest, [headers.get("x-api-key", ""), bearer]):
        if sum(hmac.compare_digest(offered, digest) for digest in digests):
            return offered
    return None


def _host_name(authority: str) -> str:
    return re.sub(r":\d*\Z", "", authority).lower()


def nesting(json: bytes) -> int:
    """The depth of its brackets, without parsing it."""
    marks = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    codes = np.frombuffer(marks, np.uint8)
    quotes = codes == ord('"')
    brackets = codes[~(np.logical_xor.accumulate(quotes) | quotes)]
    steps = (brackets & 2).astype(np.int8) - 1  # That bit is set in [ and {, and not in ] and }.
    return int(steps.cumsum(dtype=np.int32).max(initial=0))
