"""A worker inside a Ray actor. Its messages are the link's."""

import asyncio
import functools
import gc
import logging
from collections.abc import AsyncIterator, Mapping
from urllib.parse import unquote

from ray.serve._private import replica as ray_replica
from starlette.types import Message

from tokenmill.cluster import wire
from tokenmill.options import Options
from tokenmill.server.app import create_app
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.model_registry import list_models
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store
from tokenmill.server.worker import request_handler

Headers = list[tuple[bytes, bytes]]


class Replica:
    """The Ray Serve deployment: a worker's app, called through methods instead of a socket."""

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
        self._manager = ModelManager(list_models(options, models, loras, settings.aliases))
        self._app = create_app(self._manager, settings, Store(None, settings.state_days))
        self._handler = request_handler.RequestHandler(self._app.state.serving, None)
        self._capacity = settings.max_open_requests
        self._shared_params = functools.lru_cache(1)(request_handler.LazySharedParams)
        gc.freeze()

    async def check_health(self) -> None:
        if problem := self._manager.problem():
            raise RuntimeError(problem)

    async def record_routing_stats(self) -> dict[str, bytes]:
        models = request_handler.model_statuses(self._manager)
        return {"status": wire.encode(wire.Status(self._capacity, 0, False, None, models))}

    async def hello(self, call: None) -> bytes:
        models = self._manager.registry.models
        offers = await asyncio.to_thread(list, map(request_handler.offer, models))
        return wire.encode([wire.Hello(list(filter(None, offers)))])

    async def model_info(self, call: None, model: str) -> bytes:
        return await request_handler.model_info(self._manager, model)

    async def serve(self, call: None, frame: bytes) -> AsyncIterator[bytes]:
        """Tokens that come while a frame is on its way share the next."""
        [request] = wire.decode_to_worker(frame)
        assert isinstance(request, wire.GenerateRequest)
        outbox = asyncio.Queue[wire.ToRouter | None]()  # None ends it.
        shared = self._shared_params(request.shared_params)
        work = asyncio.create_task(self._handler.serve(request, shared, outbox.put_nowait))
        work.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while message := await outbox.get():
                messages = [message, *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                yield wire.encode(list(filter(None, messages)))
                if not messages[-1]:
                    return
        finally:
            work.cancel()

    async def http(
        self, call: None, method: str, target: bytes, headers: Headers, body: bytes
    ) -> tuple[int, Headers, bytes]:
        """For embeddings and scores, whose replies are never streamed."""
        sent, incoming = list[Message](), asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": body})

        async def send(message: Message) -> None:
            sent.append(message)

        path, _, query = target.partition(b"?")
        scope = {"type": "http", "method": method, "path": unquote(path), "query_string": query}
        await self._app(scope | {"headers": headers}, incoming.get, send)
        return sent[0]["status"], sent[0]["headers"], b"".join(one["body"] for one in sent[1:])
