"""HTTP replies that take a while, and whose work stops when the client hangs up."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tokenmill.frontend import preparation
from tokenmill.protocols.dialect import IDLE_FRAME, NDJSON, SSE

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 10.0
UNREAD_SECONDS = 120.0
_PIECE_BYTES = 1 << 18


class TextResponse(Response):
    """A whole reply, sent in pieces so that its request keeps its slot until it has been read."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, start = self.body, {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        with contextlib.suppress(TimeoutError):
            for at in range(0, len(body), _PIECE_BYTES):
                piece, more = body[at : at + _PIECE_BYTES], at + _PIECE_BYTES < len(body)
                async with asyncio.timeout(UNREAD_SECONDS):
                    await send({"type": "http.response.body", "body": piece, "more_body": more})


class JsonResponse(TextResponse):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


async def json_response(content: Any) -> JsonResponse:
    """For content that may be large, and so is encoded off the event loop."""
    return await preparation.run(JsonResponse, content)


async def until_hang_up(receive: Receive, *work: Awaitable[Any]) -> None:
    """Waits until the client hangs up or any of the work ends, and cancels the rest."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = list(map(asyncio.ensure_future, (*work, hang_up())))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            if task.done():
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        del tasks, task, work  # A failed task's traceback holds this frame, and so the body.


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """The work's result. If the client hangs up first, the work is cancelled."""
    results: list[T] = []

    async def keep() -> None:
        results.append(await work)

    await until_hang_up(receive, keep())
    if not results:
        raise ClientDisconnect
    return results.pop()


def _stream_start(media_type: str) -> Message:
    headers = [
        (b"content-type", media_type.encode()),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ]
    return {"type": "http.response.start", "status": 200, "headers": headers}


class EarlyStream:
    """A request's `send`, which can start a stream while its model is still loading.

    The route's own reply then continues that stream, and a refusal becomes its last event.
    """

    def __init__(self, send: Send, path: str) -> None:
        self.media_type, self.idle_frame = SSE, IDLE_FRAME
        self._send, self._has_started, self._is_refusal = send, False, False
        self._names_errors = path.startswith("/v1/messages")

    async def keep_alive(self) -> None:
        """Runs until it is cancelled. After a shorter wait, a refusal still has its own status."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if not self._has_started:
                await self._send(_stream_start(self.media_type))
                self._has_started = True
            body = {"body": self.idle_frame, "more_body": True}
            await self._send({"type": "http.response.body", **body})

    async def send(self, message: Message) -> None:
        if self._has_started and message["type"] == "http.response.start":
            self._is_refusal = message["status"] != 200
        elif self._is_refusal:
            await self._send({**message, "body": self._error_frame(message["body"])})
        else:
            await self._send(message)

    def _error_frame(self, error: bytes) -> bytes:
        if self.media_type == NDJSON:
            return error + b"\n"
        return b"%bdata: %b\n\n" % (b"event: error\n" if self._names_errors else b"", error)


class EventStream(Response):
    """Server-sent events or lines of JSON, with an `idle` frame whenever it has been quiet."""

    def __init__(
        self, frames: AsyncGenerator[bytes], idle: Callable[[], bytes], media_type: str = SSE
    ) -> None:
        super().__init__()
        self._frames, self._idle, self._media_type = frames, idle, media_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        since, writing = time.monotonic(), False

        async def write(body: bytes, more: bool = True) -> None:
            nonlocal since, writing
            since, writing = time.monotonic(), True
            await send({"type": "http.response.body", "body": body, "more_body": more})
            writing = False

        async def keep_alive() -> None:
            """Ends when the client has stopped reading."""
            while not (writing and time.monotonic() - since >= UNREAD_SECONDS):
                quiet = 0 if writing else time.monotonic() - since
                await asyncio.sleep(KEEP_ALIVE_SECONDS - quiet)
                if not writing and time.monotonic() - since >= KEEP_ALIVE_SECONDS:
                    await write(self._idle())

        async def relay() -> None:
            async with contextlib.aclosing(self._frames) as frames:
                async for frame in frames:
                    await write(frame)
            await write(b"", more=False)

        await send(_stream_start(self._media_type))
        await until_hang_up(receive, relay(), keep_alive())
