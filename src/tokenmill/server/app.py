"""The app, and the routes that need no file of their own."""

import functools
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from tokenmill import exchange
from tokenmill.cluster import wire
from tokenmill.errors import RequestError
from tokenmill.frontend import preparation
from tokenmill.frontend.pooling import PoolingService
from tokenmill.frontend.service import Service
from tokenmill.protocols.chat import ChatBody, ChatWriter
from tokenmill.protocols.completions import CompletionBody, CompletionWriter
from tokenmill.protocols.fields import Json
from tokenmill.protocols.items import page
from tokenmill.protocols.messages import MessagesBody
from tokenmill.protocols.messages_reply import MessagesWriter
from tokenmill.protocols.pooling import ROUTES, PoolerBody
from tokenmill.server.access_log import AccessLog
from tokenmill.server.errors import add_error_handlers
from tokenmill.server.middleware import GuardMiddleware, Visitor
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_registry import Listed, Loadable, ModelRegistry
from tokenmill.server.responses import JsonResponse, LaterResponse, while_connected
from tokenmill.server.routes.conversations import add_conversation_routes
from tokenmill.server.routes.leases import add_lease_routes
from tokenmill.server.routes.page import PAGE_PATHS, add_page_routes
from tokenmill.server.routes.responses import add_response_routes
from tokenmill.server.routes.tokens import add_token_routes
from tokenmill.server.serving import ANY_TASK, Models, Served
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store
from tokenmill.server.uploads import JsonRoute, Uploads
from tokenmill.server.worker.link import Links

logger = logging.getLogger(__name__)


def create_worker(catalogue: ModelRegistry[Loadable], settings: Settings, store: Store) -> FastAPI:
    """The app over models of its own, which routers can link to."""
    app = create_app(residents := ModelManager(catalogue), settings, store)
    app.state.links = Links(app, app.state.served, residents, settings)
    add_lease_routes(app, residents)
    return app


def create_app(
    models: Models[Any],
    settings: Settings,
    store: Store,
    front: Callable[[ASGIApp, FastAPI], ASGIApp] | None = None,
) -> FastAPI:
    """`front` wraps the routes, and sees each request that has passed the gate."""
    app = FastAPI(
        title="tokenmill",
        docs_url=None,  # Both pages load scripts from other hosts.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.router.route_class = JsonRoute
    served = Served(models, settings)
    app.state.served, app.state.store, app.state.links = served, store, None
    add_error_handlers(app)
    _add_generation_routes(app, served)
    add_response_routes(app, served, store)
    add_conversation_routes(app, store)
    add_token_routes(app, served)
    for path, kind in ROUTES.items():
        _add_pooling_route(app, served, path, kind)
    _add_status_routes(app, served)
    add_page_routes(app)

    keyless = [one for one in app.routes if getattr(one, "path", None) in ("/health", *PAGE_PATHS)]
    if front:
        app.add_middleware(front, app)
    uploads = Uploads(settings.max_body_bytes, served.memory, served.connections)
    app.add_middleware(GuardMiddleware, settings=settings, open_routes=keyless, uploads=uploads)
    app.add_middleware(AccessLog, requests=served.metrics.requests)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    return app


def _add_generation_routes(app: FastAPI, served: Served) -> None:
    @app.post("/v1/completions")
    async def completions(visit: Visitor, body: CompletionBody) -> Response:
        model = await served.generator(body.model, visit)
        return await model.answer(body, CompletionWriter(body, model.name, model.service.tokenizer))

    @app.post("/v1/chat/completions")
    async def chat_completions(visit: Visitor, body: ChatBody) -> Response:
        model = await served.generator(body.model, visit)
        return await model.answer(body, ChatWriter(body, model.name, model.service.tokenizer))

    @app.post("/v1/messages")
    async def messages(visit: Visitor, body: MessagesBody) -> Response:
        model = await served.generator(served.any_name(body.model), visit)
        return await model.answer(body, MessagesWriter(body, model.name))

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(visit: Visitor, body: MessagesBody) -> Response:
        model = await served.generator(served.any_name(body.model), visit)
        served.enter(visit)
        tokens = await while_connected(visit.receive, exchange.tokenize(model.service, body.prompt))
        return JsonResponse({"input_tokens": len(tokens)})


def _add_pooling_route(app: FastAPI, served: Served, path: str, kind: type[PoolerBody]) -> None:
    async def route(visit: Visitor, body: PoolerBody) -> Response:
        model, service = await served.hold(body.model, body.tasks, visit)
        assert isinstance(service, PoolingService)
        served.enter(visit)

        async def whole() -> Response:
            reserve = functools.partial(served.reserve, visit)
            reply = await exchange.pooled(service, body, model.name, visit.caller.tenant, reserve)
            visit.tokens["in"] = reply["usage"]["prompt_tokens"]
            return await preparation.run(JsonResponse, reply)

        return LaterResponse(whole)

    route.__annotations__["body"] = kind
    app.post(path, name=kind.id_prefix)(route)


def _add_status_routes(app: FastAPI, served: Served) -> None:
    started = datetime.now(UTC).replace(microsecond=0)
    last_problem: str | None = None

    def card(model: Listed, name: str) -> Json:
        service = served.models.loaded().get(model)
        return {
            "id": name,
            "object": "model",
            "created": int(started.timestamp()),
            "owned_by": "tokenmill",
            "parent": None if name == model.name else model.name,
            "task": model.task,
            "loaded": service is not None,
            "max_model_len": service.engine.limits.context if service else model.context,
            "digest": service.weights.digest if isinstance(service, Service) else None,
            # Anthropic's fields.
            "type": "model",
            "display_name": name,
            "created_at": started,
            "lifecycle": "active",
        }

    @app.get("/v1/models")
    async def models() -> Response:
        listed = served.catalogue.models
        cards = [card(one, name) for one in listed for name in (one.name, *one.adapters)]
        link = {wire.HEADER: wire.LINK} if app.state.links else None
        return JsonResponse(page(cards, has_more=False), headers=link)

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        model = served.catalogue.find(name, ANY_TASK)
        return JsonResponse(card(model, name or model.name))

    @app.head("/health")
    @app.get("/health")
    async def health() -> Response:
        """It needs no key, so only the log says what is wrong."""
        nonlocal last_problem
        if (problem := served.models.problem()) != last_problem:
            logger.warning(
                f"/health gives 503: {problem}" if problem else "/health gives 200 again"
            )
        if last_problem := problem:
            raise RequestError("the server is not healthy; see its log", code="unavailable")
        return Response()

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(served.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
