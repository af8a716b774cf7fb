"""Transcriptions and translations. What only they need is imported by the first of them."""

import contextlib
from collections.abc import AsyncGenerator

from fastapi import FastAPI, Request
from starlette.datastructures import UploadFile
from starlette.responses import Response

from tokenmill import exchange
from tokenmill.errors import RequestError
from tokenmill.frontend import preparation
from tokenmill.outputs import TranscriptionSegment
from tokenmill.server.middleware import Ctx
from tokenmill.server.replies import EventStream, TextResponse, while_connected
from tokenmill.server.serving import Serving
from tokenmill.server.uploads import TRANSCRIPTIONS, TRANSLATIONS, Uploads


def add_audio_routes(app: FastAPI, serving: Serving, uploads: Uploads, most_seconds: int) -> None:
    @app.post(TRANSCRIPTIONS, name="transcriptions")
    @app.post(TRANSLATIONS, name="translations")
    async def transcribe(ctx: Ctx, request: Request) -> Response:
        from tokenmill.frontend.transcription import Transcriber
        from tokenmill.protocols import transcription as protocol

        parts = await uploads.read_form(request, ctx.caller.tenant, ctx.held)
        if not isinstance(file := parts.get("file"), UploadFile):
            raise RequestError("file is missing; send the recording as a file in the form", "file")
        fields = ((name, value) for name, value in parts.multi_items() if isinstance(value, str))
        form = protocol.TranscriptionForm.read(fields)
        params, name = form.params(translate=request.scope["path"] == TRANSLATIONS), form.model
        if name == protocol.ANY_MODEL and not serving.models.registry.lists(name):
            name = None
        model = await serving.generation_handler(name, ctx, form.stream, ["transcribe"])
        model.check_room()
        serving.take_slot(ctx)
        given = model.service, file.file, file.filename or "file", params, ctx.caller, most_seconds
        transcriber = await while_connected(
            ctx.receive, preparation.run(Transcriber, *given, media=True)
        )
        segments = _without_internals(transcriber.segments_async(model.outputs))
        if form.stream:
            return EventStream(protocol.frames(segments, ctx.fail), lambda: protocol.IDLE_FRAME)

        async def whole() -> str:
            result = transcriber.result([segment async for segment in segments])
            format = form.response_format
            return await preparation.run(protocol.write, result, format, params.translate)

        text = await while_connected(ctx.receive, whole())
        return TextResponse(text, media_type=protocol.MEDIA_TYPES[form.response_format])


async def _without_internals(
    segments: AsyncGenerator[TranscriptionSegment],
) -> AsyncGenerator[TranscriptionSegment]:
    try:
        async with contextlib.aclosing(segments):
            async for segment in segments:
                yield segment
    except RequestError as error:
        message = exchange.without_internals(str(error))
        raise RequestError(message, error.param, error.code) from error
