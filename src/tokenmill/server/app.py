"""The routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterable
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import Response

from tokenmill.errors import RequestError
from tokenmill.frontend.checks import token_ids
from tokenmill.frontend.reply import Reply
from tokenmill.frontend.service import Service
from tokenmill.outputs import RequestOutput
from tokenmill.protocols.chat import ChatBody, ChatWriter
from tokenmill.protocols.completions import CompletionBody, CompletionWriter
from tokenmill.protocols.fields import GenerationBody, Json
from tokenmill.protocols.tokens import DetokenizeBody, TokenizeBody
from tokenmill.protocols.writer import Writer, error_body
from tokenmill.server.errors import add_error_handlers, error_response
from tokenmill.server.metrics import Metrics, RequestWatch
from tokenmill.server.responses import EventStream, JsonResponse, LaterResponse

Outputs = AsyncGenerator[tuple[int, RequestOutput]]


def create_app(service: Service, model: str) -> FastAPI:
    app = FastAPI(
        title="tokenmill",
        docs_url=None,  # Both pages load scripts from other hosts.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    add_error_handlers(app)
    metrics = Metrics(service.engine, model)
    limits, started = service.engine.limits, int(time.time())

    def check_model(name: str | None) -> None:
        if name and name != model:
            message = f"the model {name[:200]!r} does not exist; this server has {model!r}"
            raise RequestError(message, "model", "model_not_found")

    async def watched(replies: list[Reply]) -> Outputs:
        watches = [RequestWatch(metrics, reply.request.params.n) for reply in replies]
        try:
            async with contextlib.aclosing(service.stream_async(replies)) as deltas:
                async for place, delta in deltas:
                    watches[place].see(delta)
                    yield place, delta
        finally:
            for watch in watches:
                watch.close()

    def prepare(body: GenerationBody) -> list[Reply]:
        job = body.generation(service.defaults)
        return [service.prepare(prompt, job.params, job.priority) for prompt in job.prompts]

    async def generate(writer: Writer[Any]) -> Response:
        check_model(writer.body.model)
        replies = await asyncio.to_thread(prepare, writer.body)
        if writer.body.stream:
            return EventStream(_streamed(writer, watched(replies)))
        return LaterResponse(lambda: _whole(writer, replies, watched(replies)))

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        return await generate(CompletionWriter(body, model, service.tokenizer))

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        return await generate(ChatWriter(body, model, service.tokenizer))

    card = {
        "id": model,
        "object": "model",
        "created": started,
        "owned_by": "tokenmill",
        "max_model_len": limits.context,
        "digest": service.digest,
    }

    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        check_model(name)
        return JsonResponse(card)

    @app.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        check_model(body.model)
        _, ids = service.encode(body.as_prompt(), context=None)
        reply: Json = {"count": len(ids), "max_model_len": limits.context, "tokens": ids}
        if body.return_token_strs:
            reply["token_strs"] = list(map(service.tokenizer.spelling, ids))
        return JsonResponse(reply)

    @app.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        check_model(body.model)
        ids = token_ids("tokens", body.tokens, limits)
        return JsonResponse({"prompt": service.tokenizer.decode(ids)})

    @app.head("/health")
    @app.get("/health")
    async def health() -> Response:
        problem = service.engine.problem()
        return error_response(problem, 503) if problem else Response()

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def _failure(delta: RequestOutput) -> str | None:
    [choice] = delta.outputs
    return choice.finish_detail if choice.finish_reason == "error" else None


async def _streamed(writer: Writer[Any], deltas: Outputs) -> AsyncGenerator[Json]:
    async with contextlib.aclosing(deltas):
        async for place, delta in deltas:
            chunks: Iterable[Json] = writer.chunks(place, delta)
            if delta.prompt_logprobs:  # Writing out a long prompt's scores would hold up the loop.
                chunks = await asyncio.to_thread(list, chunks)
            for chunk in chunks:
                yield chunk
            if failure := _failure(delta):
                yield error_body(failure, 500)
                return
    for chunk in writer.last_chunks():
        yield chunk


async def _whole(writer: Writer[Any], replies: list[Reply], deltas: Outputs) -> Response:
    outputs = {}
    async with contextlib.aclosing(deltas):
        async for place, delta in deltas:
            if failure := _failure(delta):
                return error_response(failure, 500)
            if delta.finished:
                outputs[place] = replies[place].folded(delta)
    return await asyncio.to_thread(lambda: JsonResponse(writer.whole(outputs)))
