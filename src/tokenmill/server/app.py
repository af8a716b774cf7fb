"""The app, and the routes that need no file of their own."""

import logging
import math
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.cluster import wire
from tokenmill.errors import RequestError
from tokenmill.frontend.service import Service
from tokenmill.protocols.chat import ChatBody, ChatWriter
from tokenmill.protocols.completions import CompletionBody, CompletionWriter
from tokenmill.protocols.fields import Json
from tokenmill.protocols.fim import FimBody, FimWriter
from tokenmill.protocols.infill import InfillBody, InfillWriter
from tokenmill.protocols.items import page
from tokenmill.protocols.messages import MessagesBody
from tokenmill.protocols.messages_reply import MessagesWriter
from tokenmill.protocols.pooling import ROUTES, PoolerBody
from tokenmill.server.errors import add_error_handlers
from tokenmill.server.middleware import AccessLog, Ctx, GuardMiddleware
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_registry import LocalModel, ModelEntry, ModelRegistry
from tokenmill.server.replies import JsonResponse, json_response
from tokenmill.server.routes.adapters import add_adapter_routes
from tokenmill.server.routes.audio import add_audio_routes
from tokenmill.server.routes.conversations import add_conversation_routes
from tokenmill.server.routes.downloads import add_download_routes
from tokenmill.server.routes.ollama import add_ollama_routes
from tokenmill.server.routes.ollama_listings import add_ollama_listings
from tokenmill.server.routes.page import PAGE_PATHS, add_page_routes
from tokenmill.server.routes.prefix_cache import add_prefix_cache_route
from tokenmill.server.routes.responses import add_response_routes
from tokenmill.server.routes.tokens import add_token_routes
from tokenmill.server.routes.training import add_training_routes
from tokenmill.server.serving import ANY_TASK, ModelProvider, Serving
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store
from tokenmill.server.uploads import JsonRoute, Uploads
from tokenmill.server.worker.link import RouterLinks, add_lease_routes
from tokenmill.weights.identity import VERSION

logger = logging.getLogger(__name__)

_KEEP_DOWNLOADS_SECONDS = 300  # As in Ollama. Models that the operator has named stay.
_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def create_worker(registry: ModelRegistry[LocalModel], settings: Settings, store: Store) -> FastAPI:
    """The app over models of its own, which routers can link to."""
    for model in registry.models:  # One that left would come back with its old weights.
        model.stays |= settings.allow_weight_updates
    keep_alive = settings.keep_alive
    if keep_alive is None:
        keep_alive = _KEEP_DOWNLOADS_SECONDS if registry.scan else math.inf
    app = create_app(manager := ModelManager(registry, keep_alive), settings, store)
    app.state.links = RouterLinks(app, app.state.serving, manager, settings)
    add_lease_routes(app, manager)
    return app


def create_app(
    models: ModelProvider[Any],
    settings: Settings,
    store: Store,
    dispatcher: Callable[[ASGIApp, FastAPI], ASGIApp] | None = None,
) -> FastAPI:
    """`dispatcher` wraps the routes, and sees each request that `GuardMiddleware` has passed."""
    app = FastAPI(
        title="tokenmill",
        docs_url=None,  # Both pages load scripts from other hosts.
        redoc_url=None,
        telemetry=_NO_TELEMETRY,
    )
    app.router.route_class = JsonRoute
    serving = Serving(models, settings)
    app.state.serving, app.state.store, app.state.links = serving, store, None
    app.state.uploads = uploads = Uploads(settings, serving.memory, serving.connections)
    add_error_handlers(app)
    _add_generation_routes(app, serving)
    add_response_routes(app, serving, store)
    add_conversation_routes(app, serving, store)
    add_token_routes(app, serving)
    add_audio_routes(app, serving, uploads, settings.max_audio_seconds)
    add_prefix_cache_route(app, serving, settings)
    for path, kind in ROUTES.items():
        _add_pooling_route(app, serving, path, kind)
    add_ollama_routes(app, serving)
    add_ollama_listings(app, serving)
    add_download_routes(app, serving, settings.allow_model_management)
    add_adapter_routes(app, serving, settings.allow_runtime_lora_updating)
    add_training_routes(app, serving, settings)
    _add_status_routes(app, serving)
    add_page_routes(app)

    keyless = _routes_at(app, "/health", *PAGE_PATHS)
    if dispatcher:
        app.add_middleware(dispatcher, app)
    app.add_middleware(GuardMiddleware, settings=settings, open_routes=keyless, uploads=uploads)
    app.add_middleware(AccessLog, requests=serving.metrics.requests)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    return app


class MetricsPortMiddleware:
    """Serves --metrics-port: the app's own health and metrics, with no key, and nothing else.

    It goes by the socket, not by a header.
    """

    def __init__(self, app: ASGIApp, api: FastAPI, port: int) -> None:
        self._app, self._port = app, port
        self._own = FastAPI(
            routes=_routes_at(api, "/health", "/metrics"), openapi_url=None, telemetry=_NO_TELEMETRY
        )
        add_error_handlers(self._own)
        self._own.add_middleware(AccessLog, requests=api.state.serving.metrics.requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, port = scope["server"]
        await (self._own if port == self._port else self._app)(scope, receive, send)


def _routes_at(app: FastAPI, *paths: str) -> list[BaseRoute]:
    return [route for route in app.routes if getattr(route, "path", None) in paths]


def _add_generation_routes(app: FastAPI, serving: Serving) -> None:
    @app.post("/v1/completions")
    async def completions(ctx: Ctx, body: CompletionBody) -> Response:
        handler = await serving.generation_handler(body.model, ctx, body.stream)
        return await handler.answer(
            body, CompletionWriter(body, handler.name, handler.service.tokenizer)
        )

    @app.post("/v1/chat/completions")
    async def chat_completions(ctx: Ctx, body: ChatBody) -> Response:
        handler = await serving.generation_handler(body.model, ctx, body.stream)
        return await handler.answer(body, ChatWriter(body, handler.name, handler.service.tokenizer))

    @app.post("/v1/fim/completions")
    async def fim_completions(ctx: Ctx, body: FimBody) -> Response:
        handler = await serving.generation_handler(body.model, ctx, body.stream)
        return await handler.answer(body, FimWriter(body, handler.name, handler.service.tokenizer))

    @app.post("/infill")
    async def infill(ctx: Ctx, body: InfillBody) -> Response:
        handler = await serving.generation_handler(body.model, ctx, body.stream)
        return await handler.answer(body, InfillWriter(body, handler.name))

    @app.post("/v1/messages")
    async def messages(ctx: Ctx, body: MessagesBody) -> Response:
        name = await serving.messages_model(body.model)
        handler = await serving.generation_handler(name, ctx, body.stream)
        return await handler.answer(body, MessagesWriter(body, handler.name))

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(ctx: Ctx, body: MessagesBody) -> Response:
        handler = await serving.generation_handler(await serving.messages_model(body.model), ctx)
        tokens = await serving.tokenize(ctx, handler.service, body.as_prompt)
        return JsonResponse({"input_tokens": len(tokens)})


def _add_pooling_route(app: FastAPI, serving: Serving, path: str, kind: type[PoolerBody]) -> None:
    async def route(ctx: Ctx, body: PoolerBody) -> Response:
        model, service = await serving.hold(body.model, body.tasks, ctx)
        reply = await serving.pool(ctx, service, body, model.name)
        ctx.tokens["in"] = reply["usage"]["prompt_tokens"]
        return await json_response(reply)

    route.__annotations__["body"] = kind
    app.post(path, name=kind.id_prefix)(route)


def _add_status_routes(app: FastAPI, serving: Serving) -> None:
    started = datetime.now(UTC).replace(microsecond=0)
    last_problem: str | None = None

    def describe(model: ModelEntry, name: str) -> Json:
        service = serving.models.loaded().get(model)
        inputs = ["text", *service.traits.media] if isinstance(service, Service) else None
        return {
            "id": name,
            "object": "model",
            "created": int(started.timestamp()),
            "owned_by": "tokenmill",
            "root": model.name,
            "parent": model.name if name in model.adapters else None,
            "task": model.task,
            "loaded": service is not None,
            "max_model_len": service.engine.limits.context if service else model.context,
            "digest": service.weights.digest if isinstance(service, Service) else None,
            "input_modalities": inputs,
            "reads_images": inputs and "image" in inputs,
            # Anthropic's fields.
            "type": "model",
            "display_name": name,
            "created_at": started,
            "lifecycle": "active",
        }

    @app.get("/v1/models")
    async def models() -> Response:
        listed = await serving.listed()
        entries = [describe(one, name) for one in listed for name in one.names()]
        link = {wire.HEADER: wire.LINK, wire.VERSION_HEADER: wire.VERSION}
        return JsonResponse(
            page(entries, has_more=False), headers=link if app.state.links else None
        )

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        model = await serving.find(name, ANY_TASK)
        return JsonResponse(describe(model, name or model.name))

    @app.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": VERSION})

    @app.head("/health")
    @app.get("/health")
    async def health() -> Response:
        """It needs no key, so only the log says what is wrong."""
        nonlocal last_problem
        if (problem := serving.models.problem()) != last_problem:
            logger.warning(f"/health gives {f'503: {problem}' if problem else '200 again'}")
        last_problem = problem
        if problem:
            raise RequestError("the server is not healthy; see its log", code="unavailable")
        return Response()

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(serving.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
