"""The routes that take or give token ids."""

import asyncio

from fastapi import FastAPI
from starlette.responses import Response

from tokenmill import exchange
from tokenmill.frontend.checks import token_ids
from tokenmill.protocols.chat import ChatBody
from tokenmill.protocols.completions import CompletionBody
from tokenmill.protocols.fields import GenerationBody, Json
from tokenmill.protocols.generate import GenerateBody, GenerateWriter, rendered
from tokenmill.protocols.tokens import DetokenizeBody, TokenizeBody
from tokenmill.server.gate import Visitor
from tokenmill.server.responses import JsonResponse
from tokenmill.server.served import Served


class ChatRenderBody(ChatBody):
    return_assistant_tokens_mask: bool = False


def add_token_routes(app: FastAPI, served: Served) -> None:
    service, limits = served.service, served.service.engine.limits

    async def render(body: GenerationBody, visit: Visitor) -> list[Json]:
        served.check_model(body.model)
        requests = (reply.request for reply in await exchange.prepare(service, body, visit.caller))
        return [rendered(body, served.name, one.prompt, one.params) for one in requests]

    @app.post("/v1/completions/render")
    async def render_completions(visit: Visitor, body: CompletionBody) -> Response:
        return JsonResponse(await render(body, visit))

    @app.post("/v1/chat/completions/render")
    async def render_chat(visit: Visitor, body: ChatRenderBody) -> Response:
        [request], mask = await render(body, visit), None
        if body.return_assistant_tokens_mask:
            mask = await asyncio.to_thread(
                lambda: service.assistant_mask(body.chat(body.messages), body.add_special_tokens)
            )
        return JsonResponse(request | {"assistant_tokens_mask": mask})

    @app.post("/inference/v1/generate")
    async def generate(visit: Visitor, body: GenerateBody) -> Response:
        served.check_model(body.model)
        return await served.answer(
            body, GenerateWriter(body, served.name, service.tokenizer), visit
        )

    @app.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        served.check_model(body.model)
        _, ids = service.encode(body.as_prompt(), context=None)
        reply: Json = {"count": len(ids), "max_model_len": limits.context, "tokens": ids}
        if body.return_token_strs:
            reply["token_strs"] = list(map(service.tokenizer.spelling, ids))
        return JsonResponse(reply)

    @app.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        served.check_model(body.model)
        ids = token_ids("tokens", body.tokens, limits)
        return JsonResponse({"prompt": service.tokenizer.decode(ids)})
