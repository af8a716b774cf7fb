"""Responses that take a while, and whose work stops when the client hangs up."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

KEEP_ALIVE_SECONDS = 10.0


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


async def _until_hang_up(work: Awaitable[None], receive: Receive) -> None:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = asyncio.ensure_future(work), asyncio.ensure_future(hang_up())
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


class LaterResponse(Response):
    """The response that `make` comes to."""

    def __init__(self, make: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            await (await self._make())(scope, receive, send)

        await _until_hang_up(respond(), receive)


class EventStream(Response):
    """Server-sent events of JSON, with a comment whenever the stream has been quiet."""

    def __init__(self, events: AsyncGenerator[Any]) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last_sent = time.monotonic()

        async def write(body: bytes, more: bool = True) -> None:
            nonlocal last_sent
            last_sent = time.monotonic()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(last_sent + KEEP_ALIVE_SECONDS - time.monotonic())
                if time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                    await write(b": waiting\n\n")

        async def relay() -> None:
            comments = asyncio.create_task(keep_alive())
            try:
                async with contextlib.aclosing(self._events) as events:
                    async for event in events:
                        await write(b"data: %b\n\n" % msgspec.json.encode(event))
            finally:
                comments.cancel()
            await write(b"data: [DONE]\n\n", more=False)

        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _until_hang_up(relay(), receive)
