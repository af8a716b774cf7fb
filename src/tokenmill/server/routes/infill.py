"""The routes that editors call to fill in the text at a cursor."""

from fastapi import FastAPI
from starlette.responses import Response

from tokenmill.protocols.fim import FimBody, FimWriter
from tokenmill.protocols.infill import InfillBody, InfillWriter
from tokenmill.server.middleware import Ctx
from tokenmill.server.serving import Serving


def add_infill_routes(app: FastAPI, serving: Serving) -> None:
    @app.post("/infill")
    async def infill(ctx: Ctx, body: InfillBody) -> Response:
        model = await serving.generation_handler(body.model, ctx, body.stream)
        return await model.answer(body, InfillWriter(body, model.name))

    @app.post("/v1/fim/completions")
    async def fim_completions(ctx: Ctx, body: FimBody) -> Response:
        model = await serving.generation_handler(body.model, ctx, body.stream)
        return await model.answer(body, FimWriter(body, model.name, model.service.tokenizer))
