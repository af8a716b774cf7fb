"""Ollama's routes that describe the server and its models. None of them loads a model."""

import asyncio
import hashlib
import json
import math
from datetime import UTC, datetime

from fastapi import FastAPI
from starlette.responses import Response

from tokenmill.errors import RequestError, SetupError
from tokenmill.frontend.service import ModelTraits, Service
from tokenmill.protocols.fields import Json
from tokenmill.protocols.ollama import OPTION_NAMES, NamedBody
from tokenmill.server.middleware import Ctx
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_registry import LocalModel, ModelEntry
from tokenmill.server.replies import JsonResponse
from tokenmill.server.routes.ollama import listed_name
from tokenmill.server.serving import ANY_TASK, Serving
from tokenmill.weights.identity import VERSION

_API_VERSION = "0.14.0"  # Clients compare it with the release of Ollama that added what they need.
_NEVER = datetime(9999, 1, 1, tzinfo=UTC)


def add_ollama_listings(app: FastAPI, serving: Serving) -> None:
    models = serving.models

    @app.head("/api/version", include_in_schema=False)
    @app.get("/api/version")
    async def version() -> Response:
        return JsonResponse({"version": _API_VERSION, "tokenmill": VERSION})

    @app.get("/api/tags")
    async def tags() -> Response:
        listed = await serving.listed()
        return JsonResponse({"models": [_entry(m, name) for m in listed for name in m.names()]})

    @app.get("/api/ps")
    async def ps() -> Response:
        def running(model: ModelEntry, context: int) -> Json:
            expires, details = math.inf, model.details
            if isinstance(models, ModelManager) and isinstance(model, LocalModel):
                expires = models.expires(model)
            return _entry(model, model.name) | {
                "expires_at": _date(expires),
                "size_vram": details.weight_bytes if details.is_on_gpu else 0,
                "context_length": context,
            }

        each = models.loaded().items()
        return JsonResponse({"models": [running(m, s.engine.limits.context) for m, s in each]})

    @app.post("/api/show")
    async def show(ctx: Ctx, body: NamedBody) -> Response:
        model = await serving.find(await listed_name(serving, body.model or body.name), ANY_TASK)
        service, traits = models.loaded().get(model), None
        serving.take_slot(ctx)
        if isinstance(service, Service):
            traits = service.traits
        elif isinstance(model, LocalModel) and model.traits:
            try:
                traits = await asyncio.to_thread(model.traits)
            except SetupError as error:
                message = f"the files of {model.name} cannot be read; `tokenmill info` says why"
                raise RequestError(message, code="unavailable") from error
        context = service.engine.limits.context if service else model.context
        return JsonResponse(_shown(model, traits, context))


def _date(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC) if time < math.inf else _NEVER


def _entry(model: ModelEntry, name: str) -> Json:
    details = model.details
    identity = details.origin or model.name, details.weight_bytes, model.adapters.get(name)
    return {
        "name": name,
        "model": name,
        "modified_at": _date(details.modified),
        "size": details.weight_bytes,
        "digest": hashlib.sha256(ascii(identity).encode()).hexdigest(),
        "details": _details(model) | ({"parent_model": model.name} if identity[2] else {}),
    }


def _details(model: ModelEntry) -> Json:
    details, count = model.details, model.details.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
    return {
        "parent_model": "",
        "format": details.format,
        "family": details.family,
        "families": [details.family] if details.family else [],
        "parameter_size": size if count else "",
        "quantization_level": f"{8 * details.weight_bytes / count:.0f}-bit" if count else "",
    }


def _shown(model: ModelEntry, traits: ModelTraits | None, context: int | None) -> Json:
    family = model.details.family or "model"
    capabilities = {"completion": model.task == "generate", "embedding": model.task == "embed"}
    defaults = traits.defaults if traits else {}
    if traits:
        capabilities |= {
            "tools": bool(traits.template),  # A template that shows no tools is told of them.
            "insert": traits.fills_in,
            "vision": "image" in traits.media,
            "audio": "audio" in traits.media,
            "thinking": traits.reasons,
        }
    return {
        "modified_at": _date(model.details.modified),
        "template": (traits and traits.template) or "",
        "parameters": "\n".join(
            f"{name} {json.dumps(defaults[ours])}"
            for name, ours in OPTION_NAMES.items()
            if ours in defaults
        ),
        "details": _details(model),
        "model_info": {
            "general.architecture": family,
            "general.basename": model.name,
            "general.parameter_count": model.details.parameters,
            f"{family}.context_length": context,
        },
        "capabilities": [name for name, has in capabilities.items() if has],
    }
