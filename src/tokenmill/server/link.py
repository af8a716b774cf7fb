"""A worker's end of its links to routers."""

import asyncio
import collections
import contextlib
import functools
import hashlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata

import msgspec
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from starlette.responses import Response

from tokenmill.cache.journal import Change, Removed, Stored
from tokenmill.cache.keys import short, shorts
from tokenmill.cluster import wire
from tokenmill.engine.interface import Event, Request
from tokenmill.errors import RequestError, SetupError
from tokenmill.frontend.card import Card
from tokenmill.frontend.checks import check_record
from tokenmill.frontend.service import Caller, Service
from tokenmill.outputs import CompletionOutput, RequestOutput
from tokenmill.server.catalogue import Loadable
from tokenmill.server.gate import Visit
from tokenmill.server.residents import Residents
from tokenmill.server.responses import JsonResponse
from tokenmill.server.served import Generator, Room, Served

logger = logging.getLogger(__name__)

_WRITE_SECONDS = 0.001  # Not 0: uvloop writes only once the tasks that are ready have run.
_QUICK_CHARACTERS = 4096  # Terms of fewer are read sooner than a thread could start on them.


class Links:
    def __init__(self, app: FastAPI, served: Served, residents: Residents) -> None:
        self.served, self.residents, self.draining = served, residents, False
        self._open: set[_Link] = set()
        self._offer = functools.cache(_offer)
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
        found = self.residents.catalogue.find(model, ["generate"])
        assert found.card
        return JsonResponse(await asyncio.to_thread(found.card))

    async def _link(self, socket: WebSocket) -> None:
        await socket.accept()
        offers = await asyncio.to_thread(list, map(self._offer, self.residents.catalogue.models))
        self._open.add(link := _Link(self, socket))
        try:
            await link.run(wire.Hello(list(filter(None, offers))))
        except* WebSocketDisconnect:
            pass
        except* (msgspec.DecodeError, KeyError) as errors:
            logger.error(f"a router's message cannot be read: {errors.exceptions[0]!r}")
        finally:
            self._open.remove(link)


def _digest(card: Card) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(card, order="deterministic")).hexdigest()


def _offer(model: Loadable) -> wire.Offer | None:
    try:
        card = _digest(model.card()) if model.card else None
    except (SetupError, RequestError) as error:
        logger.error(f"routers are not offered {model.name}: {error}")
        return None
    return wire.Offer(model.name, model.task, model.context, tuple(model.adapters), card)


class _Link:
    def __init__(self, links: Links, socket: WebSocket) -> None:
        self._links, self._served, self._socket = links, links.served, socket
        self.orders: dict[int, asyncio.Task[None]] = {}
        self._tiles = Room(0)  # Its orders' tiles take places, but are no streams.
        self._outbox = collections.deque[wire.ToRouter]()
        self._mail, self._terms = asyncio.Event(), _SharedTerms("")

    async def run(self, hello: wire.Hello) -> None:
        """When it ends, so do its requests."""
        first: list[wire.ToRouter] = [hello]
        with contextlib.ExitStack() as following:
            for model in self._links.residents.catalogue.models:
                if journal := model.journal:
                    following.callback(journal.unfollow, self._note)
                    hashes = list(shorts(journal.follow(self._note)))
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
        loaded = {
            model.name: _resident(service)
            for model, service in residents.loaded().items()
            if isinstance(service, Service)
        }
        others = max(room.taken - len(self.orders) - self._tiles.taken, 0)
        places = room.places - others - self._tiles.taken
        draining, problem = self._links.draining, residents.problem()
        self._post(wire.Status(places, others, draining, problem, loaded))

    def _obey(self, message: wire.ToWorker, tasks: asyncio.TaskGroup) -> None:
        if isinstance(message, wire.Order):
            if message.terms:
                self._terms = _SharedTerms(message.terms)
            self.orders[message.id] = task = tasks.create_task(self._serve(message, self._terms))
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

    async def _serve(self, order: wire.Order, terms: "_SharedTerms") -> None:
        visit = Visit(Caller(order.tenant, order.label), receive=asyncio.Future)
        started, room = time.monotonic(), self._served.room
        try:
            with visit.held:
                model = await self._served.generator(order.model, visit)
                room.take(1, visit.held, needs=None)  # The router has admitted it.
                request = await _prepare(model, order, await terms.read(model.service))
                tiles = sum(len(one.tiles) for one in request.images)
                room.take(tiles, visit.held, needs=None)
                self._tiles.take(tiles, visit.held, needs=None)
                tap = _Tap(request, order.id, _numerics(model.service), self._post)
                async with contextlib.aclosing(model.outputs([tap])) as outputs:
                    async for _, output in outputs:
                        if output.finished:  # The last token leaves before the bookkeeping.
                            await asyncio.sleep(_WRITE_SECONDS)
        except RequestError as error:
            why = str(error).encode(errors="replace").decode()
            self._post(wire.Refusal(order.id, why, error.param, error.code))
        except Exception as error:  # The link's other requests go on.
            logger.exception("a router's request failed")
            why = f"internal error ({type(error).__name__}); see the worker's log"
            self._post(wire.Refusal(order.id, why, None, "server_error"))
        finally:
            how = "resumed" if order.record else "routed"
            logger.info(f"{order.label} {how}, {visit.summary(started)}")


class _SharedTerms:
    def __init__(self, text: str) -> None:
        self._text, self._lock = text, asyncio.Lock()
        self._terms: wire.Terms | None = None

    async def read(self, service: Service) -> wire.Terms:
        def work() -> wire.Terms:
            terms = wire.read_terms(self._text)
            return terms._replace(params=service.checked(terms.params))

        async with self._lock:
            if not self._terms:
                small = len(self._text) < _QUICK_CHARACTERS
                self._terms = work() if small else await asyncio.to_thread(work)
            return self._terms


def _resident(service: Service) -> wire.Resident:
    stats, context = service.engine.stats(), service.engine.limits.context
    load = stats.blocks, stats.used_blocks, stats.running, stats.waiting
    return wire.Resident(context, service.weights.digest, _numerics(service), *load)


@functools.cache
def _version() -> str:
    return metadata.version("tokenmill")


def _numerics(service: Service) -> str:
    return f"{_version()}:{service.weights.numerics}"


async def _prepare(model: Generator, order: wire.Order, terms: wire.Terms) -> Request:
    """The router has tokenised it. It is checked again, and its grammars are compiled."""
    (prompt, params), service = order.read(terms), model.service
    prepare = functools.partial(
        service.prepare_checked, prompt, params, order.priority, model.visit.caller, model.lora
    )
    tools = prompt.chat and prompt.chat.toolbox.callable
    slow = params.structured_outputs or tools or prompt.pictures or model.lora
    reply = await asyncio.to_thread(prepare) if slow else prepare()
    request = replace(
        reply.request, prediction=order.prediction, record=order.record, context=order.context
    )
    check_record(request, request.within(service.engine.limits))
    return request


class _Tap:
    """Takes a reply's place. It sends events on as they are, and gives the metrics their due."""

    def __init__(
        self, request: Request, id: int, numerics: str, post: Callable[[wire.Token], None]
    ) -> None:
        self.request, self._id, self._post = request, id, post
        self._open = len(request.choices)
        self._unsent: str | None = numerics

    def take(self, event: Event) -> RequestOutput:
        picked, finish, cached = event.picked, event.finish, event.cached_tokens
        token = wire.Token(
            self._id, event.choice, picked, finish, event.retries, cached, event.metrics
        )
        if self._unsent is not None:
            token.numerics, token.prompt_scores = self._unsent, event.prompt_scores
            self._unsent = None
        self._post(token)
        self._open -= bool(finish)
        ids, reason = [picked.token] if picked else [], finish.reason if finish else None
        choice, request = CompletionOutput(event.choice, "", ids, 0.0, None, reason), self.request
        return RequestOutput(
            request.id, None, request.prompt, None, [choice], not self._open, cached, event.metrics
        )
