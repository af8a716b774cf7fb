"""Ollama's routes that pull and delete models. They need --allow-model-management."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from concurrent.futures import CancelledError

from fastapi import FastAPI
from starlette.responses import Response

from tokenmill.errors import RequestError, SetupError
from tokenmill.options import Options
from tokenmill.protocols.dialect import NDJSON
from tokenmill.protocols.fields import Json
from tokenmill.protocols.ollama import NamedBody
from tokenmill.protocols.ollama_reply import line
from tokenmill.server.middleware import Ctx
from tokenmill.server.replies import EventStream, JsonResponse, while_connected
from tokenmill.server.serving import Serving
from tokenmill.weights import hub
from tokenmill.weights.ollama_names import ollama_advice

_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(:[\w.-]{1,200})?", re.ASCII)
_REPORT_SECONDS = 0.1


def add_download_routes(app: FastAPI, serving: Serving, is_allowed: bool) -> None:
    def admit(ctx: Ctx, command: str) -> None:
        if not is_allowed:
            raise RequestError(
                f"this needs `tokenmill serve --allow-model-management`, with no router between; "
                f"or run `tokenmill {command} MODEL` on the server's machine",
                code="forbidden",
            )
        serving.take_slot(ctx)

    @app.post("/api/pull", include_in_schema=is_allowed)
    async def pull(ctx: Ctx, body: NamedBody) -> Response:
        admit(ctx, "pull")
        if not _ID.fullmatch(name := body.named):  # Or it could be a path on this machine.
            advice = ollama_advice(name) or "model must be OWNER/NAME, or OWNER/NAME:Q4_K_M"
            raise RequestError(advice, "model")
        events = _pull(Options(name, download_dir=serving.models.registry.download_dir))

        async def lines() -> AsyncGenerator[bytes]:
            try:
                async with contextlib.aclosing(events):
                    async for event in events:
                        yield line(event)
            except RequestError as error:
                ctx.fail(error)
                yield line({"error": str(error)})

        async def last() -> Json:
            return [event async for event in events][-1]

        if body.stream:
            return EventStream(lines(), lambda: line({"status": "pulling"}), NDJSON)
        return JsonResponse(await while_connected(ctx.receive, last()))

    @app.delete("/api/delete", include_in_schema=is_allowed)
    async def delete(ctx: Ctx, body: NamedBody) -> Response:
        from tokenmill.startup.downloads import named_downloads, remove

        admit(ctx, "rm")
        cache = serving.models.registry.download_dir
        try:
            [download] = await asyncio.to_thread(named_downloads, [body.named], cache)
        except SetupError as error:
            raise RequestError(str(error), "model", "model_not_found") from error
        try:
            await asyncio.to_thread(remove, download)
        except SetupError as error:
            raise RequestError(str(error), "model", "server_error") from error
        await serving.models.refresh()
        return Response()


async def _pull(options: Options) -> AsyncGenerator[Json]:
    """The progress of a download, which stops when this is closed."""
    from tokenmill.startup.downloads import pull

    changed, is_closed = dict[str, Json](), False

    def watch(file: str, done: int, total: int) -> None:
        if is_closed:
            raise CancelledError
        changed[file] = {
            "status": f"pulling {file}",
            "digest": file,  # Clients keep a bar for each.
            "total": total,
            "completed": done,
        }

    def work() -> None:
        hub.watcher.set(watch)
        pull(options)

    task = asyncio.create_task(asyncio.to_thread(work))
    try:
        yield {"status": "pulling manifest"}
        while changed or not task.done():
            await asyncio.wait([task], timeout=_REPORT_SECONDS)
            for file in list(changed):
                yield changed.pop(file)
        task.result()
    except SetupError as error:
        raise RequestError(str(error), "model") from error
    finally:
        is_closed = True
        task.cancel()
    yield {"status": "success"}
