"""The app, and the routes that need no file of their own."""

from datetime import UTC, datetime

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from tokenmill.errors import RequestError
from tokenmill.frontend.service import Service
from tokenmill.protocols.chat import ChatBody, ChatWriter
from tokenmill.protocols.completions import CompletionBody, CompletionWriter
from tokenmill.protocols.items import page
from tokenmill.protocols.messages import MessagesBody
from tokenmill.protocols.messages_reply import MessagesWriter
from tokenmill.server.conversation_routes import add_conversation_routes
from tokenmill.server.errors import add_error_handlers
from tokenmill.server.gate import Gate, Visitor
from tokenmill.server.response_routes import add_response_routes
from tokenmill.server.responses import JsonResponse
from tokenmill.server.served import Served
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store
from tokenmill.server.token_routes import add_token_routes


def create_app(service: Service, model: str, settings: Settings, store: Store) -> FastAPI:
    app = FastAPI(
        title="tokenmill",
        docs_url=None,  # Both pages load scripts from other hosts.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    served = Served(service, model, settings.max_open_requests)
    add_error_handlers(app)
    _add_generation_routes(app, served)
    add_response_routes(app, served, store)
    add_conversation_routes(app, store)
    add_token_routes(app, served)
    _add_status_routes(app, served)

    health = [route for route in app.routes if getattr(route, "path", None) == "/health"]
    app.add_middleware(Gate, settings=settings, open_routes=health)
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
    service, model = served.service, served.name

    @app.post("/v1/completions")
    async def completions(visit: Visitor, body: CompletionBody) -> Response:
        served.check_model(body.model)
        return await served.answer(body, CompletionWriter(body, model, service.tokenizer), visit)

    @app.post("/v1/chat/completions")
    async def chat_completions(visit: Visitor, body: ChatBody) -> Response:
        served.check_model(body.model)
        return await served.answer(body, ChatWriter(body, model, service.tokenizer), visit)

    # Agents make side calls under other models' names, so here any name will do.
    @app.post("/v1/messages")
    async def messages(visit: Visitor, body: MessagesBody) -> Response:
        return await served.answer(body, MessagesWriter(body, model), visit)

    @app.post("/v1/messages/count_tokens")
    def count_tokens(body: MessagesBody) -> Response:
        return JsonResponse({"input_tokens": len(service.encode(body.prompt(), context=None)[1])})


def _add_status_routes(app: FastAPI, served: Served) -> None:
    engine, started = served.service.engine, datetime.now(UTC).replace(microsecond=0)
    card = {
        "id": served.name,
        "object": "model",
        "created": int(started.timestamp()),
        "owned_by": "tokenmill",
        "max_model_len": engine.limits.context,
        "digest": served.service.digest,
        # Anthropic's fields.
        "type": "model",
        "display_name": served.name,
        "created_at": started,
        "lifecycle": "active",
    }

    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse(page([card], has_more=False))

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        served.check_model(name)
        return JsonResponse(card)

    @app.head("/health")
    @app.get("/health")
    async def health() -> Response:
        if problem := engine.problem():
            raise RequestError(problem, code="unavailable")
        return Response()

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(served.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
