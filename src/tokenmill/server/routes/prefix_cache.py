"""The route that empties the prefix cache."""

import asyncio

from fastapi import FastAPI, Request
from starlette.responses import Response

from tokenmill.engine.local import LocalEngine
from tokenmill.errors import RequestError
from tokenmill.frontend.service import Service
from tokenmill.server.keys import Keys
from tokenmill.server.middleware import Ctx
from tokenmill.server.replies import JsonResponse
from tokenmill.server.serving import ANY_TASK, Serving
from tokenmill.server.settings import Settings


def add_prefix_cache_route(app: FastAPI, serving: Serving, settings: Settings) -> None:
    keys = Keys(settings)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(ctx: Ctx, request: Request, model: str | None = None) -> Response:
        """Of the named model, or else of the only one, or else of those that are loaded."""
        if not app.state.links:
            raise RequestError("a router has no cache; send /reset_prefix_cache to each worker")
        if not keys.speaks_for_all(request.headers):
            raise RequestError(
                "/reset_prefix_cache empties every key's cache, so with several keys it takes the "
                "--cluster-secret; a new cache_salt gives you an empty cache of your own",
                code="forbidden",
            )
        serving.take_slot(ctx)
        services = serving.models.loaded()
        if model or len(serving.models.registry.models) == 1:
            services = dict([await serving.hold(model, ANY_TASK, ctx)])
        resets = {}
        for entry, service in services.items():
            if isinstance(service, Service) and isinstance(service.engine, LocalEngine):
                resets[entry.name] = asyncio.wrap_future(service.engine.reset_prefix_cache())
        try:
            await asyncio.gather(*resets.values())
        except OSError as error:
            message = f"the KV cache on disk cannot be deleted: {error.strerror}"
            raise RequestError(message, code="storage_error") from error
        return JsonResponse({"success": True, "models": list(resets)})
