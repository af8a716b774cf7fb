"""Gives each request an id and a `RequestContext`, and at its end a log line and a count."""

import logging
import re
import uuid

from prometheus_client import Counter
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.frontend.service import Caller
from tokenmill.server import logs
from tokenmill.server.middleware import RequestContext

logger = logging.getLogger(__name__)

HUNG_UP = 499  # As in nginx.
_POLLED = "/metrics", "/page/{name}"  # Only their failures are logged. /health logs its own.


class AccessLog:
    """The outermost middleware, which sees each request from its headers to its end."""

    def __init__(self, app: ASGIApp, requests: Counter) -> None:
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

        try:
            await self._app(scope, receive, labelled)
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
