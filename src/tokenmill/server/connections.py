"""Limits on connections, which apply before any key is seen: deadlines, sizes and their number."""

import asyncio
import contextlib
import logging
import resource
import time

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

logger = logging.getLogger(__name__)

HEADER_SECONDS = 20.0
IDLE_SECONDS = 120
MAX_HEADER_BYTES = 65_536
MAX_PIPELINED = 64
_MOST_FILES = 65_536 * 4
_SPARE_FILES = 128  # For weights, the store, links and downloads.
_LOG_SECONDS = 10


def raise_file_limit() -> int:
    """Raises the soft limit on open files as far as is allowed. Gives the connections that fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _MOST_FILES
    most = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    for files in most, min(most, 10_240):  # macOS refuses more than its own maximum.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, soft), hard))
            soft = max(files, soft)
            break
    return max(soft - _SPARE_FILES, soft // 2)


class WaitingConnections:
    """The connections on which the server waits for its client, the longest silent first."""

    def __init__(self, most_connections: int) -> None:
        self.most_connections, self.connections = most_connections, dict["HttpConnection", None]()
        self._logged: dict[str, float] = {}

    def close(self, connection: "HttpConnection", why: str) -> None:
        """There may be thousands, so the log gets each reason at most once in 10 s."""
        self.connections.pop(connection, None)
        connection.transport.abort()
        if (now := time.monotonic()) >= self._logged.get(why, now):
            self._logged[why] = now + _LOG_SECONDS
            logger.warning(f"closing connections: {why}")


class HttpConnection(HttpToolsProtocol):
    """uvicorn's protocol, which by itself waits for ever and takes headers of any size."""

    waiting: WaitingConnections  # Shared by a server's connections. See `protocol`.
    _timer: asyncio.TimerHandle | None = None
    _unread: asyncio.TimerHandle | None = None
    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        waiting, most = self.waiting, self.waiting.most_connections
        if len(self.connections) > most:
            why = f"the limit on open files (ulimit -n) allows {most:,}, so the longest silent go"
            waiting.close(next(iter(waiting.connections), self), why)
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        if self._unread:
            self._unread.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self.waiting.close(self, f"a request's headers may have {MAX_HEADER_BYTES:,} bytes")
        elif len(self.pipeline) > MAX_PIPELINED:
            self.pipeline.clear()
            self.waiting.close(self, f"a client may pipeline {MAX_PIPELINED} requests")

    def handle_websocket_upgrade(self) -> None:
        self._stop_waiting()
        super().handle_websocket_upgrade()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self.cycle and self.cycle.response_complete:
            self._expect_headers()

    def on_headers_complete(self) -> None:
        """From here the app has the body's deadline."""
        self._header_bytes = 0
        self._wait()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self._timer:  # With one, the request has been refused, and its body is dropped.
            self._wait()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if not self._timer:
            self._stop_waiting()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        """uvicorn's own timer for an idle connection stops at any byte."""
        super().on_response_complete()
        if self.cycle.response_complete and self in self.connections:
            self._wait(self.loop.call_later(IDLE_SECONDS, self._idled))

    def _idled(self) -> None:
        self.transport.close()
        self._watch_reader()

    def _watch_reader(self) -> None:
        """A new start, since the buffer may have been emptied and filled to the same size."""
        if self._unread:
            self._unread.cancel()
        self._check_reader(-1)

    def _check_reader(self, before: int) -> None:
        """Drops a client that reads nothing. A plain close would wait for it for ever."""
        self._unread = None
        if (unsent := self.transport.get_write_buffer_size()) == before:
            self.waiting.close(self, f"a reply was not read for {IDLE_SECONDS} s")
        elif unsent:
            self._unread = self.loop.call_later(IDLE_SECONDS, self._check_reader, unsent)

    def _expect_headers(self) -> None:
        why = f"a request's headers must arrive in {HEADER_SECONDS:g} s"
        self._wait(self.loop.call_later(HEADER_SECONDS, self.waiting.close, self, why))

    def _wait(self, timer: asyncio.TimerHandle | None = None) -> None:
        self._stop_waiting()
        self.waiting.connections[self], self._timer = None, timer

    def _stop_waiting(self) -> None:
        self.waiting.connections.pop(self, None)
        if self._timer:
            self._timer.cancel()
        self._timer = None


def protocol(most_connections: int) -> type[HttpConnection]:
    """The class for one server, as uvicorn's `http` setting takes it."""

    class Limited(HttpConnection):
        waiting = WaitingConnections(most_connections)

    return Limited
