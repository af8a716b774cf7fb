"""The server's life: bind, load, serve, drain."""

import asyncio
import atexit
import errno
import gc
import logging
import signal
import socket
from collections.abc import Mapping

import uvicorn
from fastapi import FastAPI

from tokenmill.errors import SetupError
from tokenmill.options import Options
from tokenmill.server.app import create_app
from tokenmill.server.catalogue import list_models
from tokenmill.server.gate import is_loopback
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 120
_LAST_WORDS_SECONDS = 10  # After the deadline, for the step in flight and the closing chunks.


class _DrainingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, app: FastAPI, deadline: int) -> None:
        super().__init__(config)
        self._app, self._deadline = app, deadline

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            logger.info(f"finishing open requests, for up to {self._deadline} s")
        asyncio.get_running_loop().call_later(self._deadline, self._app.state.served.residents.stop)
        await super().shutdown(sockets)
        if runs := [run.task for run in self._app.state.background.values()]:
            await asyncio.wait(runs)


def serve(
    options: Options, models: Mapping[str, str], loras: Mapping[str, str], settings: Settings
) -> None:
    """`models` and `loras` go by the names that clients use."""
    host, port, drain_seconds = settings.host, settings.port, settings.drain_seconds
    store = Store(settings.state_dir, settings.state_days)
    # The port comes first: a clash shows at once, and early clients wait instead of failing.
    with _listen(host, port) as listener:
        app = create_app(list_models(options, models, loras), settings, store)
        gc.freeze()  # A full collection over torch's objects would stall every stream.
        atexit.register(gc.unfreeze)  # Or nanobind reports them as leaks.
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="warning",
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + _LAST_WORDS_SECONDS,
        )
        # Once it has drained, uvicorn raises the signal again. Ignoring that makes a clean exit.
        signal.signal(signal.SIGTERM, lambda *_: None)
        if not (settings.api_keys or is_loopback(host)):
            logger.warning(f"anyone who can reach {host} can use this server; pass --api-key")
        address = f"[{host}]" if ":" in host else host
        names = ", ".join([*models, *loras])
        logger.info(f"serving {names} at http://{address}:{listener.getsockname()[1]}/v1")
        _DrainingServer(config, app, drain_seconds).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"port {port} is in use; stop the program that has it, or pass another --port"
            ) from error
        raise SetupError(
            f"cannot listen on {host}:{port}: {error.strerror}; check --host and --port"
        ) from error
