"""Runs the lines of a batch."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from tokenmill import exchange
from tokenmill.batch.ledger import Ledger, Line
from tokenmill.errors import RequestError, SetupError
from tokenmill.frontend.pooling import PoolingService
from tokenmill.frontend.service import Caller, Service
from tokenmill.protocols import pooling
from tokenmill.protocols.chat import ChatBody, ChatWriter
from tokenmill.protocols.completions import CompletionBody, CompletionWriter
from tokenmill.protocols.fields import Json, SamplingBody
from tokenmill.protocols.fim import FimBody, FimWriter
from tokenmill.protocols.messages import MessagesBody
from tokenmill.protocols.messages_reply import MessagesWriter
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.protocols.responses_reply import ResponsesWriter

AnyService = Service | PoolingService

_ROUTES: dict[str, tuple[type[SamplingBody], Any]] = {
    "/v1/chat/completions": (ChatBody, ChatWriter),
    "/v1/completions": (CompletionBody, CompletionWriter),
    "/v1/fim/completions": (FimBody, FimWriter),
    "/v1/responses": (ResponsesBody, lambda body, model, _: ResponsesWriter(body, model)),
    "/v1/messages": (MessagesBody, lambda body, model, _: MessagesWriter(body, model)),
}


async def run(
    service: AnyService, model: str, ledger: Ledger, at_once: int, done: Callable[[], object]
) -> None:
    lines = ledger.lines()

    async def work() -> None:
        for line in lines:
            record = await _record(service, model, line)
            if record["error"] and (problem := service.engine.problem()):
                raise SetupError(f"{problem}; run again to go on")
            ledger.write(record)
            done()

    await asyncio.gather(*(work() for _ in range(at_once)))


async def _record(service: AnyService, model: str, line: Line) -> Json:
    record: Json = {"id": line.id, "custom_id": None, "response": None, "error": None}
    try:
        request = _request(line)
        if isinstance(name := request.get("custom_id"), str):
            record["custom_id"] = name
        body = await _answer(service, model, line, request)
        record["response"] = {"status_code": 200, "request_id": line.id, "body": body}
    except Exception as error:  # Or that line would end this run, and every later one.
        if not isinstance(error, RequestError):
            error = RequestError(repr(error), code="server_error")
        record["error"] = {
            "code": error.code or "invalid_request",
            "message": f"line {line.number}: {error}",
            "param": error.param,
            "line": line.number,
        }
    return record


def _request(line: Line) -> Json:
    try:
        request = json.loads(line.text.encode())
    except UnicodeError:
        raise RequestError("it is not UTF-8; save the file in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"it is not JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(request, dict):
        raise RequestError("it must be a JSON object")
    return request


async def _answer(service: AnyService, model: str, line: Line, request: Json) -> Json:
    if not isinstance(request.get("custom_id"), str) or line.repeats:
        raise RequestError("custom_id must be a string that no earlier line has", "custom_id")
    if str(request.get("method") or "POST").strip().upper() != "POST":
        raise RequestError("method must be POST", "method")
    routes = _ROUTES if isinstance(service, Service) else pooling.ROUTES
    path = "/" + str(request.get("url")).strip().strip("/")
    if (url := path if path in routes else f"/v1{path}") not in routes:  # Azure's have no /v1.
        raise RequestError(f"for this model, url must be one of {', '.join(routes)}", "url")
    if isinstance(service, PoolingService):
        return await exchange.pooled(service, pooling.ROUTES[url].read(request.get("body")), model)
    kind, make_writer = _ROUTES[url]
    body = kind.read(request.get("body"))
    body.stream = False
    if isinstance(body, ResponsesBody):
        body.store = body.background = False
        body.check()
        if body.needs_store():
            raise RequestError("a batch cannot refer to stored responses, items or conversations")
    prepared = await exchange.prepare(service, body, Caller(label=request["custom_id"]))
    writer = make_writer(body, model, service.tokenizer)
    return await exchange.whole(writer, prepared, service.stream_async(prepared))
