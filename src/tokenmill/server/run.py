"""The server's life: bind, load, serve, drain."""

import asyncio
import contextlib
import errno
import logging
import signal
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import uvicorn

from tokenmill.cluster.auth import host_port
from tokenmill.cluster.wire import MAX_FRAME_BYTES
from tokenmill.errors import SetupError
from tokenmill.host import freeze_objects, no_collections, return_freed_memory
from tokenmill.options import Options
from tokenmill.server import connections
from tokenmill.server.model_registry import list_models
from tokenmill.server.settings import Settings, is_loopback
from tokenmill.server.store import Store
from tokenmill.server.tls import server_context

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = logging.getLogger(__name__)

Hook = Callable[[], Awaitable[None]]  # Runs on the server's loop.

_GRACE_SECONDS = 10  # After the deadline, for the step in flight and the closing chunks.


class Ports(NamedTuple):
    api: socket.socket
    metrics: socket.socket | None
    tls: ssl.SSLContext | None  # Of the first alone: a probe has no certificate to show.


class DrainingServer(uvicorn.Server):
    """uvicorn's server, which gives open requests `deadline` seconds as it shuts down."""

    def __init__(
        self,
        app: "FastAPI",
        deadline: int,
        start: Hook | None,
        stop: Hook | None,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._tls = tls
        self._state, self._deadline, self._start, self._stop = app.state, deadline, start, stop
        most_connections = connections.raise_file_limit()
        # One key's open requests must leave connections for other keys and for /health.
        app.state.serving.connections.size = most_connections // 2
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http=connections.protocol(most_connections),
            ws="websockets-sansio" if app.state.links else "none",
            ws_max_size=MAX_FRAME_BYTES,
            ws_per_message_deflate=False,
            lifespan="off",
            log_level="warning",
            timeout_keep_alive=connections.IDLE_SECONDS,
            timeout_graceful_shutdown=deadline + _GRACE_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._start:
            await self._start()
        servers = []
        for place, listener in enumerate(sockets or ()):  # uvicorn has one context for them all.
            self.config.ssl = self._tls if place == 0 else None
            await super().startup([listener])
            servers += self.servers
        self.servers = servers

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop, serving, links = asyncio.get_running_loop(), self._state.serving, self._state.links
        if serving.slots.taken:
            logger.info(f"finishing open requests, for up to {self._deadline} s")
        loop.call_later(self._deadline, serving.models.stop)
        end = loop.time() + self._deadline + _GRACE_SECONDS
        if links:  # uvicorn would close them at once.
            links.drain()
            for server in self.servers:
                server.close()
            await asyncio.sleep(0.1)  # Requests may be on their way.
            while links.busy and loop.time() < end and not self.force_exit:
                await asyncio.sleep(0.1)
        await super().shutdown(sockets)
        if runs := [run.task for run in self._state.background.values()]:
            await asyncio.wait(runs)
        if self._stop:
            await self._stop()


def serve(
    options: Options, models: Mapping[str, str], loras: Mapping[str, str], settings: Settings
) -> None:
    """`models` and `loras` go by the names that clients use. No models means all downloads."""
    store = Store(settings.state_dir, settings.state_days)
    # The port comes first: a clash shows at once, and early clients wait instead of failing.
    with open_ports(settings) as ports:
        if models:
            registry = list_models(options, models, loras, settings.aliases)
        else:
            from tokenmill.server.downloaded_models import list_downloads

            registry = list_downloads(options, settings.aliases)
        if settings.kv_events:
            from tokenmill.cluster.publisher import Publisher

            name = settings.kv_events_name or _address(settings, ports.api)
            publisher = Publisher(settings.kv_events, settings.kv_events_replay, name)
            for event_log in filter(None, (model.event_log for model in registry.models)):
                event_log.follow(publisher)
        # A lone model's memory is mapped on another core, while the app is imported.
        with registry.models[0].expecting() if len(models) == 1 else contextlib.nullcontext():
            with no_collections():
                from tokenmill.server.app import create_worker
            app = create_worker(registry, settings, store)
        run(app, ports, settings, ", ".join([*models, *loras]) or "all downloaded models")


def run(
    app: "FastAPI",
    ports: Ports,
    settings: Settings,
    what: str,
    start: Hook | None = None,
    stop: Hook | None = None,
) -> None:
    from tokenmill.server.app import MetricsPortMiddleware

    return_freed_memory()
    freeze_objects()
    # Once it has drained, uvicorn raises the signal again. Ignoring that makes a clean exit.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if not (settings.api_keys or is_loopback(settings.host)):
        logger.warning(f"anyone who can reach {settings.host} can use this server; pass --api-key")
    if problem := app.state.store.problem():
        logger.warning(problem)
    url = f"{settings.scheme}://{_address(settings, ports.api)}"
    logger.info(f"serving {what} at {url}/v1; chat and watch at {url}/")
    if ports.metrics:
        app.add_middleware(MetricsPortMiddleware, app, ports.metrics.getsockname()[1])
        logger.info(f"metrics at http://{_address(settings, ports.metrics)}/metrics")
    server = DrainingServer(app, settings.drain_seconds, start, stop, ports.tls)
    server.run(list(filter(None, [ports.api, ports.metrics])))


def _address(settings: Settings, listener: socket.socket) -> str:
    return host_port(settings.host, listener.getsockname()[1])


@contextlib.contextmanager
def open_ports(settings: Settings) -> Iterator[Ports]:
    context = server_context(settings)
    with listen(settings.host, settings.port) as api:
        if settings.metrics_port is None:
            yield Ports(api, None, context)
        else:
            with listen(settings.host, settings.metrics_port, "--metrics-port") as metrics:
                yield Ports(api, metrics, context)


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"port {port} is in use; stop the program that has it, or pass another {flag}"
            ) from error
        raise SetupError(
            f"cannot listen on {host}:{port}: {error.strerror}; check --host and {flag}"
        ) from error
