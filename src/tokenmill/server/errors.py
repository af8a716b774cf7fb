"""Every failure, in the shape of the route's dialect."""

import traceback

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from tokenmill.errors import PromptTooLong, RequestError
from tokenmill.protocols import dialect, messages_reply, ollama
from tokenmill.protocols.fields import Json, invalid_body

_STATUSES = {
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "request_timeout": 408,
    "mismatch": 409,
    "request_too_large": 413,
    "queue_full": 429,
    "server_error": 500,
    "retries_exhausted": 500,
    "unavailable": 503,
    "storage_error": 507,
}
_BASE_URLS = (
    "; for chat, give an OpenAI client the base URL /v1, or an Anthropic client the server's root. "
    "/openapi.json lists the routes"
)
_RETRY = {"retry-after": "1"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: _RETRY,
    503: _RETRY,
}


def status_of(error: RequestError) -> int:
    return _STATUSES.get(error.code or "", 400)


def refusal(path: str, error: RequestError, status: int | None = None) -> Response:
    status = status or status_of(error)
    message = str(error).encode(errors="backslashreplace").decode()
    if path.startswith(ollama.PREFIX):
        body: Json = {"error": message}
    elif not path.startswith("/v1/messages"):
        body = dialect.error_body(message, status, error.param, error.code)
    else:
        if isinstance(error, PromptTooLong):  # By these words, agents know to compact.
            message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"
        body = messages_reply.error_body(message, status)
    if error.code == "retries_exhausted":  # The SDKs would send it again, to kill more workers.
        return JSONResponse(body, status, {"x-should-retry": "false"})
    return JSONResponse(body, status, _HEADERS.get(status))


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError, status: int | None = None) -> Response:
        request.scope["ctx"].fail(error, status)
        return refusal(request.scope["path"], error, status)

    @app.exception_handler(RequestValidationError)
    async def bad_body(request: Request, error: RequestValidationError) -> Response:
        traceback.clear_frames(error.__traceback__)  # One holds the error and the body, in a cycle.
        first = error.errors()[0]
        return await refuse(request, invalid_body(first | {"loc": first["loc"][1:]}))

    @app.exception_handler(HTTPException)
    async def bad_route(request: Request, error: HTTPException) -> Response:
        hint = _BASE_URLS if (request.method, error.status_code) == ("POST", 404) else ""
        problem = RequestError(f"{error.detail}: {request.method} {request.scope['path']}{hint}")
        response = await refuse(request, problem, error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def bug(request: Request, error: Exception) -> Response:
        message = f"internal error ({type(error).__name__}); see the server's log"
        response = refusal(request.scope["path"], RequestError(message), 500)
        response.headers["x-request-id"] = request.scope["request_id"]  # It skips AccessLog.
        return response
