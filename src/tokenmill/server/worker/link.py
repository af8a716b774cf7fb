"""A worker's end of its links to routers."""

import asyncio
import collections
import contextlib
import functools
import logging

import msgspec
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from starlette.responses import Response

from tokenmill.cluster import wire
from tokenmill.kv_cache.events import Change, Removed, Stored
from tokenmill.kv_cache.keys import short, shorts
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.serving import Served
from tokenmill.server.settings import Settings
from tokenmill.server.worker.request_handler import RequestHandler, SharedTerms, card, loaded, offer

logger = logging.getLogger(__name__)


class Links:
    def __init__(
        self, app: FastAPI, served: Served, residents: ModelManager, settings: Settings
    ) -> None:
        self.settings = settings
        self.served, self.residents, self.draining = served, residents, False
        self._open: set[_Link] = set()
        self._offer = functools.cache(offer)
        app.websocket(wire.LINK)(self._link)
        app.get(wire.CARD, include_in_schema=False)(self._card)

    @property
    def busy(self) -> bool:
        return any(link.orders for link in self._open)

    def drain(self) -> None:
        """Routers send no more, and hold what they must move against no request."""
        self.draining = True
        for link in self._open:
            link.report()

    async def _card(self, model: str) -> Response:
        return Response(await card(self.residents, model), media_type="application/json")

    async def _link(self, socket: WebSocket) -> None:
        await socket.accept()
        offers = await asyncio.to_thread(list, map(self._offer, self.residents.catalogue.models))
        role, transfers = self.settings.role, bool(self.settings.cluster_secret)
        self._open.add(link := _Link(self, socket))
        try:
            await link.run(wire.Hello(list(filter(None, offers)), role, transfers))
        except* WebSocketDisconnect:
            pass
        except* (msgspec.DecodeError, KeyError) as errors:
            logger.error(f"a router's message cannot be read: {errors.exceptions[0]!r}")
        finally:
            self._open.remove(link)


class _Link:
    def __init__(self, links: Links, socket: WebSocket) -> None:
        self._links, self._served, self._socket = links, links.served, socket
        self.orders: dict[int, asyncio.Task[None]] = {}
        self._desk = RequestHandler(links.served, links.settings.cluster_secret)
        self._outbox = collections.deque[wire.ToRouter]()
        self._mail, self._terms = asyncio.Event(), SharedTerms("")

    async def run(self, hello: wire.Hello) -> None:
        """When it ends, so do its requests."""
        first: list[wire.ToRouter] = [hello]
        with contextlib.ExitStack() as following:
            for model in self._links.residents.catalogue.models:
                if event_log := model.event_log:
                    following.callback(event_log.unfollow, self._note)
                    hashes = list(shorts(event_log.follow(self._note)))
                    first.append(wire.Blocks(model.name, "stored", hashes))
            await self._socket.send_bytes(wire.encode(first))
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write())
                tasks.create_task(self._beat())
                while True:
                    for message in wire.read_orders(await self._socket.receive_bytes()):
                        self._obey(message, tasks)

    def report(self) -> None:
        residents, room = self._links.residents, self._served.room
        others = max(room.taken - len(self.orders) - self._desk.tiles.taken, 0)
        places = room.size - others - self._desk.tiles.taken
        if others and any(room.held):  # Keys that come another way cannot shut out this router's.
            places = max(places, room.size // 2 - self._desk.tiles.taken)
        draining, problem = self._links.draining, residents.problem()
        self._post(wire.Status(places, others, draining, problem, loaded(residents)))

    def _obey(self, message: wire.ToWorker, tasks: asyncio.TaskGroup) -> None:
        if isinstance(message, wire.GenerateRequest):
            if message.terms:
                self._terms = SharedTerms(message.terms)
            serving = self._desk.serve(message, self._terms, self._post)
            self.orders[message.id] = task = tasks.create_task(serving)
            task.add_done_callback(lambda _: self.orders.pop(message.id, None))
        elif message.id in self.orders:
            self.orders[message.id].cancel()

    def _note(self, model: str, change: Change) -> None:
        """It leaves with the next token or heartbeat, so the engine's thread wakes nobody."""
        if isinstance(change, Stored):
            self._outbox.append(wire.Blocks(model, "stored", [short(change.key)]))
        elif isinstance(change, Removed):
            self._outbox.append(wire.Blocks(model, "removed", [short(change.key)]))
        else:
            self._outbox.append(wire.Blocks(model, "cleared", []))

    def _post(self, message: wire.ToRouter) -> None:
        self._outbox.append(message)
        self._mail.set()

    async def _write(self) -> None:
        while await self._mail.wait():
            self._mail.clear()
            messages = [self._outbox.popleft() for _ in range(len(self._outbox))]
            await self._socket.send_bytes(wire.encode(messages))

    async def _beat(self) -> None:
        while True:
            self.report()
            await asyncio.sleep(wire.HEARTBEAT_SECONDS)
