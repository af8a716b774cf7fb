"""A request's body: read within its deadline and the server's budget of bytes, and parsed."""

import asyncio
import contextlib
import importlib.util
import io
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from fastapi.routing import APIRoute
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive

from tokenmill.errors import RequestError
from tokenmill.frontend import preparation
from tokenmill.protocols import bodies
from tokenmill.server.admission import AdmissionLimiter
from tokenmill.server.replies import while_connected
from tokenmill.server.settings import Settings

T = TypeVar("T")

# Each so many bytes of a body must arrive within so many seconds.
STRIDE_BYTES, STRIDE_SECONDS = 65_536, 30.0
FREE_BYTES = 65_536  # A smaller body is not charged, so a full budget stops no ordinary request.
TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
_SPOOLED = 4  # The disk has room for so many of the largest recordings.
_FIELDS = 32  # In a form.


class _Bounds(NamedTuple):
    """The limits on one kind of body."""

    most_bytes: int  # Of each.
    flag: str  # That sets it.
    room: AdmissionLimiter  # What all of them share.


class Uploads:
    """Reads the bodies of one server. Each counts against its room until its reply ends."""

    def __init__(
        self, settings: Settings, memory: AdmissionLimiter, connections: AdmissionLimiter
    ) -> None:
        self._memory, self._connections = memory, connections
        self._bodies = _Bounds(settings.max_body_bytes, "--max-body-size", memory)
        disk = AdmissionLimiter(
            _SPOOLED * settings.max_audio_bytes,
            f"open recordings hold {_SPOOLED} times --max-audio-size of disk; try again soon",
        )
        self._recordings = _Bounds(settings.max_audio_bytes, "--max-audio-size", disk)

    async def read(self, request: Request, tenant: str, until: contextlib.ExitStack) -> bytes:
        with io.BytesIO() as received:
            async for piece in _pieces(request, self._bodies, tenant, until):
                received.write(piece)
            body = received.getvalue()
        # Until now, its connection could be closed to make room for another.
        self._connections.take(tenant, 1, until)
        preparation.charge_to(tenant, len(body))
        if _is_json(request):
            parsed_bytes = await on_body(request, bodies.check_shape, body)
            if len(body) > FREE_BYTES:
                self._memory.take(tenant, parsed_bytes, until, needs=0)
        return body

    async def read_form(
        self, request: Request, tenant: str, until: contextlib.ExitStack
    ) -> FormData:
        """A form with a recording, which is in a temporary file with no name."""
        if not importlib.util.find_spec("python_multipart"):
            need = "uploads need python-multipart"
            raise RequestError(f"{need}; install tokenmill's extra: pip install '.[media]'", "file")
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise RequestError("the body must be multipart/form-data, with a file", "file")
        pieces = _pieces(request, self._recordings, tenant, until)
        parser = MultiPartParser(
            request.headers, pieces, max_files=1, max_fields=_FIELDS, max_part_size=FREE_BYTES
        )
        try:
            form = await parser.parse()
        except MultiPartException as error:
            raise RequestError(f"the form cannot be read: {error.message}") from None
        except OSError as error:
            message = f"the server cannot keep the upload: {error.strerror}"
            raise RequestError(message, code="storage_error") from error
        for _, part in form.multi_items():
            if isinstance(part, UploadFile):
                until.callback(part.file.close)
        self._connections.take(tenant, 2, until)  # Its socket, and its file.
        preparation.charge_to(tenant, 0)
        return form


def has_recording(request: Request) -> bool:
    return request.method == "POST" and request.scope["path"] in (TRANSCRIPTIONS, TRANSLATIONS)


async def _pieces(
    request: Request, bounds: _Bounds, tenant: str, until: contextlib.ExitStack
) -> AsyncGenerator[bytes]:
    most, flag, room = bounds

    def check(size: int) -> None:
        if size > most:
            message = f"the body is over {most:,} bytes, the server's {flag}"
            raise RequestError(message, code="request_too_large")

    check(declared := int(request.headers.get("content-length", 0)))
    if declared > FREE_BYTES:
        room.check(tenant)
    clock, stream = asyncio.get_running_loop().time, request.stream()
    size, charged, deadline = 0, 0, clock() + STRIDE_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                if (piece := await anext(stream, None)) is None:
                    return
        except TimeoutError:
            message = f"each {STRIDE_BYTES:,} bytes of a body must arrive in {STRIDE_SECONDS:g} s"
            raise RequestError(message, code="request_timeout") from None
        check(size := size + len(piece))
        if size > charged + STRIDE_BYTES:
            alone = room.taken == charged  # Then waiting would not help.
            room.take(tenant, size - charged, until, needs=None if alone else 1)
            charged, deadline = size, clock() + STRIDE_SECONDS
        yield piece


def replaying(body: bytes, receive: Receive) -> Receive:
    """Gives a body that has been read once more, in one piece, and then lets go of it."""
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay


def _is_json(request: Request) -> bool:
    return "json" in (request.headers.get("content-type") or "json").lower()


async def on_body(request: Request, work: Callable[[bytes], T], body: bytes) -> T:
    """Work that grows with the body. A small one is done sooner than a thread could start."""
    if len(body) <= preparation.LARGE_BYTES:
        return work(body)
    return await while_connected(request.receive, preparation.run(work, body))


class _ParsedRequest(Request):
    parsed: Any = None

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    """A route whose body is parsed by `bodies.parse`, and off the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def parsing(given: Request) -> Response:
            request = _ParsedRequest(given.scope, given.receive)
            if self.body_field and _is_json(request) and (body := await request.body()):
                request.parsed = await on_body(request, bodies.parse, body)
            return await handler(request)

        return parsing
