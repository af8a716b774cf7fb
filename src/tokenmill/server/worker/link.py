"""A worker's routes under /cluster: its end of the links to routers, and its leased blocks."""

import asyncio
import collections
import contextlib
import logging
from typing import Annotated

import msgspec
from fastapi import FastAPI, Query, WebSocket, WebSocketDisconnect
from starlette.responses import Response, StreamingResponse

from tokenmill.cluster import wire
from tokenmill.cluster.transfer import LEASES, frames
from tokenmill.engine.kv_transfer import KVTransfers
from tokenmill.errors import RequestError
from tokenmill.frontend.service import Service
from tokenmill.kv_cache.events import Change
from tokenmill.kv_cache.keys import shorts
from tokenmill.kv_cache.leases import Lease
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_registry import LocalModel
from tokenmill.server.serving import Serving
from tokenmill.server.settings import Settings
from tokenmill.server.worker import request_handler

logger = logging.getLogger(__name__)

_CHANGE_SECONDS = 1  # Between looks for new models and adapters.
_Version = tuple[LocalModel, wire.Adapters]


class RouterLinks:
    """The routes that routers connect to, and the links that are open."""

    def __init__(
        self, app: FastAPI, serving: Serving, manager: ModelManager, settings: Settings
    ) -> None:
        self.settings = settings
        self.serving, self.manager, self.draining = serving, manager, False
        self._open: set[_Link] = set()
        self._offers: dict[_Version, wire.ModelOffer | None] = {}
        app.websocket(wire.LINK)(self._link)
        app.get(wire.MODEL_INFO, include_in_schema=False)(self._model_info)

    @property
    def busy(self) -> bool:
        return any(link.requests for link in self._open)

    def drain(self) -> None:
        """Tells routers to send no more. What they must move then counts as no retry."""
        self.draining = True
        for link in self._open:
            link.report()

    def versions(self) -> list[_Version]:
        return [(one, tuple(one.adapter_digests.items())) for one in self.manager.registry.models]

    async def hello(self, versions: list[_Version]) -> wire.Hello:
        known = {one: self._offers[one] for one in versions if one in self._offers}
        for version in set(versions) - known.keys():
            known[version] = await asyncio.to_thread(request_handler.offer, *version)
        self._offers = known
        offers = [offer for version in versions if (offer := known[version])]
        return wire.Hello(offers, self.settings.role, bool(self.settings.cluster_secret))

    async def _model_info(self, model: str) -> Response:
        body = await request_handler.model_info(self.manager, model)
        return Response(body, media_type="application/json")

    async def _link(self, socket: WebSocket) -> None:
        await socket.accept()
        if problem := wire.mismatch(socket.headers.get(wire.VERSION_HEADER, "1"), wire.VERSION):
            logger.warning(f"a router's link was refused: {problem}")
            await socket.send_bytes(wire.encode([wire.Status(0, 0, False, problem, {})]))
            return await socket.close()
        self._open.add(link := _Link(self, socket))
        try:
            await link.run()
        except* WebSocketDisconnect:
            pass
        except* (msgspec.DecodeError, KeyError) as errors:
            logger.error(f"a router's message cannot be read: {errors.exceptions[0]!r}")
        finally:
            self._open.remove(link)


class _Link:
    """One router's WebSocket: requests come in, and tokens, KV events and heartbeats go out."""

    def __init__(self, links: RouterLinks, socket: WebSocket) -> None:
        self._links, self._socket = links, socket
        self.requests: dict[int, asyncio.Task[None]] = {}
        self._handler = request_handler.RequestHandler(links.serving, links.settings.cluster_secret)
        self._outbox = collections.deque[wire.ToRouter]()
        self._has_output = asyncio.Event()
        self._shared_params = request_handler.LazySharedParams("")
        self._offered: list[_Version] = []
        self._followed: set[LocalModel] = set()

    async def run(self) -> None:
        """When it ends, so do its requests."""
        with contextlib.ExitStack() as following:
            await self._links.manager.refresh()
            await self._greet(following)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write())
                tasks.create_task(self._heartbeat())
                tasks.create_task(self._greet_on_change(following))
                while True:
                    for message in wire.decode_to_worker(await self._socket.receive_bytes()):
                        self._handle(message, tasks)

    def report(self) -> None:
        manager, slots = self._links.manager, self._links.serving.slots
        pieces = self._handler.pieces.taken
        others = max(slots.taken - len(self.requests) - pieces, 0)
        capacity = slots.size - others - pieces
        if others and any(slots.held):  # Keys that come another way cannot shut out this router's.
            capacity = max(capacity, slots.size // 2 - pieces)
        models = request_handler.model_statuses(manager)
        self._post(wire.Status(capacity, others, self._links.draining, manager.problem(), models))

    async def _greet(self, following: contextlib.ExitStack) -> None:
        """Offers the models, with the cached blocks of those that are new to this router."""
        self._offered = self._links.versions()
        messages: list[wire.ToRouter] = [await self._links.hello(self._offered)]
        for model, _ in self._offered:
            if (event_log := model.event_log) and model not in self._followed:
                self._followed.add(model)
                following.callback(event_log.unfollow, self._on_kv_event)
                hashes = list(shorts(event_log.follow(self._on_kv_event)))
                messages.append(wire.Blocks(model.name, "stored", hashes))
        await self._socket.send_bytes(wire.encode(messages))

    async def _greet_on_change(self, following: contextlib.ExitStack) -> None:
        while True:
            await asyncio.sleep(_CHANGE_SECONDS)
            await self._links.manager.refresh()
            if self._links.versions() != self._offered:
                await self._greet(following)

    def _handle(self, message: wire.ToWorker, tasks: asyncio.TaskGroup) -> None:
        if isinstance(message, wire.GenerateRequest):
            if message.shared_params:
                self._shared_params = request_handler.LazySharedParams(message.shared_params)
            serving = self._handler.serve(message, self._shared_params, self._post)
            self.requests[message.id] = task = tasks.create_task(serving)
            task.add_done_callback(lambda _: self.requests.pop(message.id, None))
        elif message.id in self.requests:
            self.requests[message.id].cancel()

    def _on_kv_event(self, model: str, change: Change) -> None:
        """It leaves with the next token or heartbeat, so the engine's thread wakes nobody."""
        self._outbox.append(wire.Blocks.of(model, change))

    def _post(self, message: wire.ToRouter) -> None:
        self._outbox.append(message)
        self._has_output.set()

    async def _write(self) -> None:
        while await self._has_output.wait():
            self._has_output.clear()
            messages = [self._outbox.popleft() for _ in range(len(self._outbox))]
            await self._socket.send_bytes(wire.encode(messages))

    async def _heartbeat(self) -> None:
        while True:
            self.report()
            await asyncio.sleep(wire.HEARTBEAT_SECONDS)


def add_lease_routes(app: FastAPI, manager: ModelManager) -> None:
    """Where other workers pull leased blocks. `GuardMiddleware` has checked their key."""

    def find(id: str) -> tuple[KVTransfers, Lease]:
        for service in manager.loaded().values():
            transfers = service.transfers if isinstance(service, Service) else None
            if transfers and (lease := transfers.leases.open.get(id)):
                return transfers, lease
        raise RequestError("there is no such lease; it may have expired", code="not_found")

    @app.get(LEASES + "{id}", include_in_schema=False)
    async def read(id: str, identity: str, first: Annotated[int, Query(ge=0)]) -> Response:
        transfers, lease = find(id)
        if identity != transfers.identity:
            message = "the workers differ in their version, weights, precision or kernels"
            raise RequestError(message, code="mismatch")
        return StreamingResponse(frames(identity, transfers.read(lease, first)))

    @app.delete(LEASES + "{id}", include_in_schema=False)
    async def release(id: str) -> Response:
        find(id)[1].released = True
        return Response()
