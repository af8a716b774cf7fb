"""A worker inside a Ray actor. Its messages are the link's."""

import asyncio
import functools
import gc
import logging
from collections.abc import AsyncIterator, Mapping

from ray.serve._private import replica as ray_replica
from starlette.types import Message

from tokenmill.cluster import wire
from tokenmill.options import Options
from tokenmill.server.app import create_app
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_registry import list_models
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store
from tokenmill.server.worker.request_handler import RequestHandler, SharedTerms, card, loaded, offer

Headers = list[tuple[bytes, bytes]]


class Replica:
    def __init__(
        self,
        options: Options,
        models: Mapping[str, str],
        loras: Mapping[str, str],
        settings: Settings,
    ) -> None:
        # Ray would open a gRPC port on every interface, for a transport that we do not use.
        ray_replica.add_port_to_grpc_server = lambda server, _: server.add_insecure_port(
            "127.0.0.1:0"
        )
        logger = logging.getLogger("tokenmill")
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
        self._residents = ModelManager(list_models(options, models, loras))
        self._app = create_app(self._residents, settings, Store(None, settings.state_days))
        self._desk, self._places = (
            RequestHandler(self._app.state.served, None),
            settings.max_open_requests,
        )
        self._terms = functools.lru_cache(1)(SharedTerms)
        gc.freeze()

    async def check_health(self) -> None:
        if problem := self._residents.problem():
            raise RuntimeError(problem)

    async def record_routing_stats(self) -> dict[str, bytes]:
        status = wire.Status(self._places, 0, False, None, loaded(self._residents))
        return {"status": wire.encode(status)}

    async def hello(self, trip: None) -> bytes:
        offers = await asyncio.to_thread(list, map(offer, self._residents.catalogue.models))
        return wire.encode([wire.Hello(list(filter(None, offers)))])

    async def card(self, trip: None, model: str) -> bytes:
        return await card(self._residents, model)

    async def serve(self, trip: None, frame: bytes) -> AsyncIterator[bytes]:
        """Tokens that come while a frame is on its way share the next."""
        [order], mail = wire.read_orders(frame), asyncio.Queue[wire.ToRouter | None]()
        assert isinstance(order, wire.GenerateRequest)
        work = asyncio.create_task(
            self._desk.serve(order, self._terms(order.terms), mail.put_nowait)
        )
        work.add_done_callback(lambda _: mail.put_nowait(None))
        try:
            while message := await mail.get():
                messages = [message, *(mail.get_nowait() for _ in range(mail.qsize()))]
                yield wire.encode(list(filter(None, messages)))
                if not messages[-1]:
                    return
        finally:
            work.cancel()

    async def http(
        self, trip: None, method: str, path: str, headers: Headers, body: bytes
    ) -> tuple[int, Headers, bytes]:
        """For embeddings and scores, whose replies are never streamed."""
        sent, incoming = list[Message](), asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": body})

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": method, "path": path, "query_string": b""}
        await self._app(scope | {"headers": headers}, incoming.get, send)
        return sent[0]["status"], sent[0]["headers"], b"".join(one["body"] for one in sent[1:])
