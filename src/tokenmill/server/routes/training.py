"""vLLM's routes for trainers, which TRL's clients use. They need --allow-weight-updates.

None takes a slot, since the requests that wait in a pause may have them all.
"""

import asyncio
import collections
import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Query, Request

from tokenmill.errors import RequestError, SetupError
from tokenmill.protocols import training
from tokenmill.protocols.fields import Json
from tokenmill.server.keys import Keys
from tokenmill.server.serving import Serving
from tokenmill.server.settings import Settings
from tokenmill.server.uploads import JsonRoute
from tokenmill.startup.local_service import LocalService
from tokenmill.weights.peft import MAX_RANK

if TYPE_CHECKING:
    from tokenmill.cluster.weight_transfer import WeightReceiver

T = TypeVar("T")

_MOST_ADAPTERS = 1024  # There is no limit, but TRL asks for one.


def add_training_routes(app: FastAPI, serving: Serving, settings: Settings) -> None:
    keys = Keys(settings)

    async def admit(request: Request) -> None:
        path = request.scope["path"]
        if not settings.allow_weight_updates:
            why = "`tokenmill serve --allow-weight-updates`; behind a router, ask each worker"
            raise RequestError(f"{path} needs {why}", code="forbidden")
        if not keys.speaks_for_all(request.headers):
            why = "bears on every key's requests, so with several it takes the --cluster-secret"
            raise RequestError(f"{path} {why}", code="forbidden")

    def model() -> LocalService:
        [service] = serving.models.loaded().values()
        if not isinstance(service, LocalService):
            raise RequestError("this model cannot generate; it embeds or classifies", "model")
        return service

    is_on = settings.allow_weight_updates
    routes = APIRouter(
        route_class=JsonRoute, dependencies=[Depends(admit)], include_in_schema=is_on
    )
    if is_on:  # They would slow every start. TRL asks /server_info first.
        _add_pause_routes(routes, model)
        _add_update_routes(routes, model)

    @routes.get("/server_info")
    async def server_info() -> Json:
        return {"vllm_config": _config(model(), settings.allow_runtime_lora_updating)}

    app.router.routes += routes.routes


def _add_pause_routes(routes: APIRouter, model: Callable[[], LocalService]) -> None:
    def in_query(*names: str) -> Any:
        """An argument that went unread would abort requests that were to be kept."""

        async def check(request: Request) -> None:
            has_body = (await request.body()).strip() not in (b"", b"{}", b"null")
            if unread := "a body" if has_body else ", ".join(request.query_params.keys() - names):
                raise RequestError(f"this takes {' and '.join(names)} in the query, not {unread}")

        return Depends(check)

    @routes.post("/pause", dependencies=[in_query("mode", "clear_cache")])
    async def pause(mode: str = "abort", clear_cache: bool = True) -> Json:
        await _run(model().pause, mode, clear_cache)
        return {"status": "paused"}

    @routes.post("/resume")
    async def resume() -> Json:
        await _run(model().resume)
        return {"status": "resumed"}

    @routes.get("/is_paused")
    async def is_paused() -> Json:
        return {"is_paused": model().is_paused}

    @routes.post("/sleep", dependencies=[in_query("level", "mode")])
    async def sleep(level: int = 1, mode: str = "abort") -> Json:
        await _run(model().sleep, level, mode)
        return {"status": "sleeping", "level": level}

    @routes.post("/wake_up", dependencies=[in_query("tags")])
    async def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> Json:
        await _run(model().wake_up, tags)
        return {"status": "sleeping" if model().is_sleeping else "awake", "tags": tags}

    @routes.get("/is_sleeping")
    async def is_sleeping() -> Json:
        return {"is_sleeping": model().is_sleeping}


def _add_update_routes(routes: APIRouter, model: Callable[[], LocalService]) -> None:
    update = _WeightUpdate(model)

    @routes.get("/get_world_size")
    async def get_world_size() -> Json:
        """The ranks that join a trainer's group. One receives for all shards."""
        return {"world_size": 1}

    @routes.post("/init_weight_transfer_engine")
    async def init_weight_transfer_engine(body: training.InitBody) -> Json:
        await _run(update.join, body.init_info)
        return {"message": "Weight transfer initialized"}

    @routes.post("/shutdown_weight_transfer_engine")
    async def shutdown_weight_transfer_engine() -> Json:
        await _run(update.leave)
        return {"message": "Weight transfer shut down"}

    @routes.post("/start_weight_update")
    async def start_weight_update(body: training.StartBody | None = None) -> Json:
        if body and not body.is_checkpoint_format:
            message = "is_checkpoint_format must be true; send the tensors of a checkpoint"
            raise RequestError(message, "is_checkpoint_format")
        await _run(update.start)
        return {"message": "Weight update started"}

    @routes.post("/update_weights")
    async def update_weights(body: training.UpdateBody) -> Json:
        await _run(update.receive, body.update_info)
        return {"message": "Weights updated"}

    @routes.post("/finish_weight_update")
    async def finish_weight_update(body: training.FinishBody | None = None) -> Json:
        if body and body.baseline is not None:
            raise RequestError("baseline is not supported; compare fingerprints", "baseline")
        await _run(update.finish, body.weight_version if body else None)
        return {"message": "Weight update finished"}

    @routes.post("/update_weights_from_disk")
    async def update_weights_from_disk(body: training.FolderBody) -> Json:
        await _run(model().update_weights, body.model_path, body.weight_version)
        return {"success": True, "weight_version": model().weight_version}

    @routes.post("/update_weight_version")
    async def update_weight_version(body: training.VersionBody) -> Json:
        await _run(model().set_weight_version, body.new_version)
        return {"success": True, "new_version": body.new_version}

    @routes.get("/weight_info")
    async def weight_info() -> Json:
        return {"weight_version": model().weight_version}

    @routes.post("/reset_encoder_cache")
    async def reset_encoder_cache() -> Json:
        """An update has emptied it already, and nothing else can make it stale."""
        return {"success": True}


class _WeightUpdate:
    """An update that comes in parts over NCCL. If one part fails, none is used."""

    def __init__(self, model: Callable[[], LocalService]) -> None:
        self._model, self._lock, self._has_started = model, threading.RLock(), False
        self._receiver: WeightReceiver | None = None

    def join(self, info: training.InitInfo) -> None:
        try:
            from tokenmill.cluster.weight_transfer import WeightReceiver
        except ImportError as error:
            raise SetupError("NCCL needs tokenmill's extra: pip install '.[gpu]'") from error
        with self._lock:
            self.leave()
            device = self._model().options.device
            self._receiver = WeightReceiver(info, "cuda" if device == "cpu" else device)

    def leave(self) -> None:
        with self._lock:
            self._drop()
            if self._receiver:
                self._receiver.close()
            self._receiver = None

    def start(self) -> None:
        with self._lock:
            self._drop()
            self._has_started = True

    def receive(self, info: training.UpdateInfo) -> None:
        with self._lock, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._drop)
            if not self._receiver:
                raise RequestError("there is no group; call /init_weight_transfer_engine first")
            tensors = self._receiver.receive(info)
            on_failure.callback(collections.deque, tensors, 0)  # Or the trainer would hang.
            self._check_started()
            self._model().stage(tensors)
            on_failure.pop_all()

    def finish(self, version: str | None) -> None:
        with self._lock:
            self._check_started()
            self._has_started = False
            self._model().commit_staged(version)

    def _check_started(self) -> None:
        if not self._has_started:
            raise RequestError("no update is open, or a part failed; call /start_weight_update")

    def _drop(self) -> None:
        self._has_started = False
        self._model().drop_staged()


def _config(service: LocalService, takes_adapters: bool) -> Json:
    """The part of vLLM's config that TRL reads."""
    options = service.options
    adapters = {"max_lora_rank": MAX_RANK, "max_loras": _MOST_ADAPTERS}
    return {
        "model_config": {
            "model": options.model,
            "dtype": "torch.float16" if options.dtype == "float16" else "torch.bfloat16",
            "max_model_len": service.engine.limits.context,
            "logprobs_mode": options.logprobs_mode,
            # That of its files. With --quantization, it takes floats and quantises them.
            "quantization": "checkpoint" if service.checkpoint.codings else None,
        },
        "parallel_config": {"data_parallel_size": 1},
        "weight_transfer_config": {"backend": "nccl"},
        "lora_config": adapters if takes_adapters else None,
    }


async def _run(work: Callable[..., T], *arguments: Any) -> T:
    try:
        return await asyncio.to_thread(work, *arguments)
    except SetupError as error:
        raise RequestError(str(error)) from error
