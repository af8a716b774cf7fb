"""The routes that take or give token ids."""

import asyncio

from fastapi import FastAPI
from starlette.responses import Response

from tokenmill import exchange
from tokenmill.frontend.checks import token_ids
from tokenmill.protocols.chat import ChatBody
from tokenmill.protocols.completions import CompletionBody
from tokenmill.protocols.fields import GenerationBody, Json
from tokenmill.protocols.generate import GenerateBody, GenerateWriter, features, rendered
from tokenmill.protocols.tokens import DetokenizeBody, TokenizeBody
from tokenmill.server.gate import Visitor
from tokenmill.server.responses import JsonResponse
from tokenmill.server.served import ANY_TASK, Generator, Served


class ChatRenderBody(ChatBody):
    return_assistant_tokens_mask: bool = False


def add_token_routes(app: FastAPI, served: Served) -> None:
    async def render(body: GenerationBody, model: Generator) -> list[Json]:
        bodies = []
        for reply in await model.prepare(body):
            request = reply.request
            images = [(image.digest, image.place, image.picture) for image in request.images]
            bodies.append(rendered(body, model.name, request.prompt, request.params))
            bodies[-1]["features"] = await asyncio.to_thread(features, images) if images else None
        return bodies

    @app.post("/v1/completions/render")
    async def render_completions(visit: Visitor, body: CompletionBody) -> Response:
        return JsonResponse(await render(body, await served.generator(body.model, visit)))

    @app.post("/v1/chat/completions/render")
    async def render_chat(visit: Visitor, body: ChatRenderBody) -> Response:
        model = await served.generator(body.model, visit)
        [request], mask = await render(body, model), None
        if body.return_assistant_tokens_mask:
            mask = await asyncio.to_thread(
                lambda: model.service.assistant_mask(
                    body.chat(body.messages), body.add_special_tokens
                )
            )
        return JsonResponse(request | {"assistant_tokens_mask": mask})

    @app.post("/inference/v1/generate")
    async def generate(visit: Visitor, body: GenerateBody) -> Response:
        model = await served.generator(body.model, visit)
        return await model.answer(body, GenerateWriter(body, model.name, model.service.tokenizer))

    @app.post("/tokenize")
    async def tokenize(visit: Visitor, body: TokenizeBody) -> Response:
        _, service = await served.hold(body.model, ANY_TASK, visit)
        ids, context = (
            await exchange.tokenize(service, body.as_prompt),
            service.engine.limits.context,
        )

        def work() -> Response:
            reply: Json = {"count": len(ids), "max_model_len": context, "tokens": ids}
            if body.return_token_strs:
                reply["token_strs"] = list(map(service.tokenizer.spelling, ids))
            return JsonResponse(reply)

        return await asyncio.to_thread(work)

    @app.post("/detokenize")
    async def detokenize(visit: Visitor, body: DetokenizeBody) -> Response:
        _, service = await served.hold(body.model, ANY_TASK, visit)

        def work() -> Response:
            ids = token_ids("tokens", body.tokens, service.engine.limits)
            return JsonResponse({"prompt": service.tokenizer.decode(ids)})

        return await asyncio.to_thread(work)
