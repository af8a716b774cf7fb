"""Ollama's routes that run a model."""

from fastapi import FastAPI
from starlette.responses import Response

from tokenmill import exchange
from tokenmill.errors import RequestError
from tokenmill.protocols.dialect import NDJSON
from tokenmill.protocols.ollama import (
    OllamaBody,
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaEmbeddingBody,
    OllamaGenerateBody,
)
from tokenmill.protocols.ollama_reply import OllamaWriter, chunk, line, nanoseconds
from tokenmill.server.middleware import Ctx
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_registry import LocalModel, ModelEntry
from tokenmill.server.replies import JsonResponse, json_response, while_connected
from tokenmill.server.serving import ANY_TASK, GenerationHandler, Serving


async def listed_name(serving: Serving, name: str | None) -> str | None:
    """To Ollama's clients, NAME and NAME:latest are one model."""
    if not name:
        return None
    await serving.models.refresh(name)
    bare = name.removesuffix(":latest")
    return next(filter(serving.models.registry.lists, (name, bare, f"{bare}:latest")), name)


def add_ollama_routes(app: FastAPI, serving: Serving) -> None:
    def keep(model: ModelEntry, seconds: float | None) -> None:
        """Behind a router, the workers' own --keep-alive decides."""
        if seconds is not None and isinstance(serving.models, ModelManager):
            assert isinstance(model, LocalModel)
            serving.models.keep(model, seconds)

    async def load_or_unload(ctx: Ctx, body: OllamaBody) -> Response:
        name, unloads = await listed_name(serving, body.model), body.keep_alive == 0
        if not isinstance(serving.models, ModelManager) and unloads:
            raise RequestError("a router cannot unload a model; ask each worker", "keep_alive")
        if unloads:
            model = await serving.find(name, ANY_TASK)
        else:
            model, _ = await serving.hold(name, ANY_TASK, ctx)
        keep(model, body.keep_alive)
        ending = {"done": True, "done_reason": "unload" if unloads else "load"}
        return JsonResponse(chunk(body, body.model or model.name) | ending)

    async def handler(ctx: Ctx, body: OllamaBody) -> GenerationHandler:
        name = await listed_name(serving, body.model)
        if early := ctx.early:
            early.media_type, early.idle_frame = NDJSON, line(chunk(body, body.model or ""))
        model = await serving.generation_handler(name, ctx, body.stream)
        keep(model.entry, body.keep_alive)
        return model

    async def answer(body: OllamaBody, model: GenerationHandler) -> Response:
        name, tokenizer = body.model or model.name, model.service.tokenizer
        return await model.answer(body, OllamaWriter(body, name, tokenizer, model.ctx.age))

    @app.post("/api/chat")
    async def chat(ctx: Ctx, body: OllamaChatBody) -> Response:
        if body.is_empty:
            return await load_or_unload(ctx, body)
        return await answer(body, await handler(ctx, body))

    @app.post("/api/generate")
    async def generate(ctx: Ctx, body: OllamaGenerateBody) -> Response:
        if body.is_empty:
            return await load_or_unload(ctx, body)
        model = await handler(ctx, body)
        is_bare = not (body.suffix or body.system or body.images or body.context)
        if is_bare and not model.service.traits.template:
            body.raw = True
        if body.context:
            work = exchange.tokenize(model.service, body.as_prompt)
            body.go_on_from_context(await while_connected(ctx.receive, work))
        return await answer(body, model)

    @app.post("/api/embed")
    async def embed(ctx: Ctx, body: OllamaEmbedBody) -> Response:
        model, service = await serving.hold(await listed_name(serving, body.model), body.tasks, ctx)
        keep(model, body.keep_alive)
        name, waited = body.model or model.name, ctx.age
        if not body.input:
            return JsonResponse(body.reply(name, [], []))
        reply = await serving.pool(ctx, service, body, name)
        ctx.tokens["in"] = reply["prompt_eval_count"]
        times = {"total_duration": nanoseconds(ctx.age), "load_duration": nanoseconds(waited)}
        return await json_response(reply | times)

    @app.post("/api/embeddings")
    async def embeddings(ctx: Ctx, body: OllamaEmbeddingBody) -> Response:
        return await embed(ctx, body)
