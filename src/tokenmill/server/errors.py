"""Every failure, in OpenAI's shape."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from tokenmill.errors import RequestError
from tokenmill.protocols.writer import error_body


def error_response(
    message: str, status: int, param: str | None = None, code: str | None = None
) -> Response:
    printable = message.encode(errors="backslashreplace").decode()
    return JSONResponse(error_body(printable, status, param, code), status)


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def bad_request(_: Request, error: RequestError) -> Response:
        status = 404 if error.code == "model_not_found" else 400
        return error_response(str(error), status, error.param, error.code)

    @app.exception_handler(RequestValidationError)
    async def bad_body(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, RequestError):
            return await bad_request(request, cause)
        match first["loc"]:
            case ("body", str(field), *_):
                return error_response(f"{field}: {first['msg']}", 400, field)
            case ("body", int(position)):
                return error_response(f"the body is not JSON: {cause} at {position}", 400)
        return error_response("the body must be a JSON object, sent as application/json", 400)

    @app.exception_handler(HTTPException)
    async def bad_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        response = error_response(message, error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def bug(_: Request, error: Exception) -> Response:
        return error_response(f"internal error ({type(error).__name__}); see the server's log", 500)
