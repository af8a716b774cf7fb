"""The routes that take or give token ids."""

import uuid

import msgspec
from fastapi import FastAPI
from starlette.responses import Response

from tokenmill.frontend import preparation
from tokenmill.frontend.checks import token_ids
from tokenmill.frontend.output_processor import OutputProcessor
from tokenmill.frontend.service import Service
from tokenmill.protocols import reply_size
from tokenmill.protocols.chat import ChatBody
from tokenmill.protocols.completions import CompletionBody
from tokenmill.protocols.fields import GenerationBody, Json
from tokenmill.protocols.tokens import (
    DetokenizeBody,
    GenerateBody,
    GenerateWriter,
    TokenizeBody,
    features,
    rendered,
)
from tokenmill.server.middleware import Ctx
from tokenmill.server.replies import JsonResponse, json_response
from tokenmill.server.serving import ANY_TASK, GenerationHandler, Serving
from tokenmill.text.limits import check_counted
from tokenmill.weights.vocabulary.settings import CHAT_START


class ChatRenderBody(ChatBody):
    return_assistant_tokens_mask: bool = False


def _rendered(
    body: GenerationBody, model: str, prepared: list[OutputProcessor]
) -> tuple[list[Json], int]:
    """Each prompt's body, and the bytes of the settings that all of them repeat."""
    shared = rendered(body, model, prepared[0].request.params)
    reply_size.check_repeated(size := len(msgspec.json.encode(shared)) * len(prepared), "prompt")
    bodies = []
    for request in (one.request for one in prepared):
        media = [(item.digest, item.place, item.file) for item in request.media]
        tokens = request.encoder_tokens or request.prompt
        own = {"request_id": uuid.uuid4().hex, "token_ids": tokens}
        bodies.append(own | shared | {"features": features(media) if media else None})
    return bodies, size


def add_token_routes(app: FastAPI, serving: Serving) -> None:
    async def render(body: GenerationBody, model: GenerationHandler) -> list[Json]:
        prepared = await model.prepare(body)
        bodies, size = await preparation.run(_rendered, body, model.name, prepared)
        serving.reserve_memory(model.ctx, size)
        return bodies

    @app.post("/v1/completions/render")
    async def render_completions(ctx: Ctx, body: CompletionBody) -> Response:
        bodies = await render(body, await serving.generation_handler(body.model, ctx))
        return await json_response(bodies)

    @app.post("/v1/chat/completions/render")
    async def render_chat(ctx: Ctx, body: ChatRenderBody) -> Response:
        model = await serving.generation_handler(body.model, ctx)
        [request] = await render(body, model)

        def find_mask() -> list[int] | None:
            return model.service.assistant_mask(body.chat(body.messages), body.add_special_tokens)

        mask = await preparation.run(find_mask) if body.return_assistant_tokens_mask else None
        return await json_response(request | {"assistant_tokens_mask": mask})

    @app.post("/inference/v1/generate")
    async def generate(ctx: Ctx, body: GenerateBody) -> Response:
        model = await serving.generation_handler(body.model, ctx, body.stream)
        return await model.answer(body, GenerateWriter(body, model.name, model.service.tokenizer))

    @app.post("/tokenize")
    async def tokenize(ctx: Ctx, body: TokenizeBody) -> Response:
        _, service = await serving.hold(body.model, ANY_TASK, ctx)
        ids = await serving.tokenize(ctx, service, body.as_prompt)
        context = service.engine.limits.context

        def work() -> Response:
            reply: Json = {"count": len(ids), "max_model_len": context, "tokens": ids}
            if body.return_token_strs:
                reply["token_strs"] = list(map(service.tokenizer.spelling, ids))
            return JsonResponse(reply)

        return await preparation.run(work)

    @app.post("/detokenize")
    async def detokenize(ctx: Ctx, body: DetokenizeBody) -> Response:
        _, service = await serving.hold(body.model, ANY_TASK, ctx)
        serving.take_slot(ctx)
        check_counted(len(body.tokens), service.engine.limits.context, "tokens")

        def work() -> Response:
            ids = token_ids("tokens", body.tokens, service.engine.limits)
            return JsonResponse({"prompt": service.tokenizer.decode(ids)})

        return await preparation.run(work)

    @app.get("/tokenizer_info")
    async def tokenizer_info(ctx: Ctx, model: str | None = None) -> Response:
        _, service = await serving.hold(model, ANY_TASK, ctx)
        named = service.tokenizer.named_tokens
        info: Json = dict.fromkeys(["bos_token", "eos_token", "pad_token", "unk_token"])
        info |= {name: text for name, text in named.items() if name != CHAT_START}
        info["chat_template"] = service.traits.template if isinstance(service, Service) else None
        return JsonResponse(info | {"model_max_length": service.engine.limits.context})
