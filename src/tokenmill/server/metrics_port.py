"""What --metrics-port serves: the app's own health and metrics, with no key, and nothing else."""

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.server.access_log import AccessLog
from tokenmill.server.errors import add_error_handlers

_PATHS = "/health", "/metrics"


class MetricsPortMiddleware:
    """Answers the metrics port before any key is checked. It goes by the socket, not a header."""

    def __init__(self, app: ASGIApp, api: FastAPI, port: int) -> None:
        self._app, self._port = app, port
        self._own = FastAPI(
            routes=[route for route in api.routes if getattr(route, "path", None) in _PATHS],
            openapi_url=None,
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        add_error_handlers(self._own)
        self._own.add_middleware(AccessLog, requests=api.state.serving.metrics.requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, port = scope["server"]
        await (self._own if port == self._port else self._app)(scope, receive, send)
