"""vLLM's routes that load and unload adapters. They need --allow-runtime-lora-updating."""

import asyncio
import itertools
from pathlib import Path

from fastapi import FastAPI
from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from tokenmill.errors import RequestError, SetupError
from tokenmill.frontend.service import Service
from tokenmill.params import LoRARequest
from tokenmill.protocols.fields import Body
from tokenmill.server.middleware import Ctx
from tokenmill.server.model_registry import ModelEntry
from tokenmill.server.serving import Serving
from tokenmill.weights.adapter import base_name, find_adapter


class UnloadAdapterBody(Body):
    lora_name: str = Field(min_length=1, max_length=200)


class LoadAdapterBody(UnloadAdapterBody):
    """`model` is its base, if the adapter's own config does not tell."""

    lora_path: str = Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*$")
    load_inplace: bool = False


def add_adapter_routes(app: FastAPI, serving: Serving, is_allowed: bool) -> None:
    # No id is used twice, or taken from --lora, since adapters in memory are found by theirs.
    ids, changing = itertools.count(-1, -1), asyncio.Lock()

    def admit(ctx: Ctx) -> None:
        if not is_allowed:
            raise RequestError(
                "this needs `tokenmill serve --allow-runtime-lora-updating`; "
                "behind a router, ask each worker",
                code="forbidden",
            )
        serving.take_slot(ctx)

    @app.post("/v1/load_lora_adapter", include_in_schema=is_allowed)
    async def load(ctx: Ctx, body: LoadAdapterBody) -> Response:
        admit(ctx)
        name, cache = body.lora_name, serving.models.registry.download_dir
        folder, stated = await asyncio.to_thread(_find, body.lora_path, cache)
        async with changing:
            listed = await serving.listed()
            owner = next((one for one in listed if name in one.names()), None)
            if owner and not (name in owner.adapters and body.load_inplace):
                remedy = "set load_inplace" if name in owner.adapters else "choose another"
                raise RequestError(f"the name {name!r} is in use; {remedy}", "lora_name")
            wanted = body.model or (owner or _base(listed, stated)).name
            base, service = await serving.hold(wanted, ["generate"], ctx)
            assert isinstance(service, Service)
            lora = LoRARequest(name, next(ids), str(folder))
            try:
                adapter = await asyncio.to_thread(service.pin_adapter, lora)
            except RequestError as error:
                raise RequestError(str(error), "lora_path") from error
            if owner:
                del owner.adapters[name], owner.adapter_digests[name]
            base.adapters[name], base.adapter_digests[name] = lora, adapter.digest
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @app.post("/v1/unload_lora_adapter", include_in_schema=is_allowed)
    async def unload(ctx: Ctx, body: UnloadAdapterBody) -> Response:
        admit(ctx)
        name = body.lora_name
        async with changing:
            listed = serving.models.registry.models
            if not (owner := next((one for one in listed if name in one.adapters), None)):
                raise RequestError(f"no adapter is named {name!r}", "lora_name", "model_not_found")
            del owner.adapters[name], owner.adapter_digests[name]
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


def _find(path: str, cache: str | None) -> tuple[Path, str]:
    """The adapter's folder, and the base that it states."""
    try:
        folder = find_adapter(path, cache)
        return folder, base_name(folder)
    except (SetupError, OSError, RuntimeError) as error:  # The last, for an unknown user's home.
        raise RequestError(str(error), "lora_path") from error


def _base(listed: list[ModelEntry], stated: str) -> ModelEntry:
    generators = [one for one in listed if one.task == "generate"]
    named = [one for one in generators if stated in (*one.names(), one.details.origin)]
    if not named and len(generators) != 1:
        raise RequestError(f"its base {stated!r} is not served; name one in model", "model")
    return (named or generators)[0]
