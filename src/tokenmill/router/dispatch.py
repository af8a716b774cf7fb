"""Decides who answers a request: the router's own app, or a worker through the proxy."""

import functools
import re

from fastapi import FastAPI
from starlette.requests import Request
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.errors import RequestError
from tokenmill.frontend import preparation
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.router import parsers
from tokenmill.router.fleet import Fleet
from tokenmill.router.picker import RoutingRequest
from tokenmill.router.proxy import ProxiedReply, open_to
from tokenmill.router.response_affinity import stored_id
from tokenmill.router.worker import Worker
from tokenmill.server.replies import until_hang_up, while_connected
from tokenmill.server.uploads import has_recording, on_body, replaying

_NO_CONVERSATIONS = "conversation needs tokenmill's own workers"


class Dispatcher:
    """The middleware that makes a server a router, by proxying what its app cannot answer."""

    def __init__(self, fleet: Fleet, inner: ASGIApp, app: FastAPI) -> None:
        self._fleet, self._inner, self._app = fleet, inner, app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        if parsers.claims_path(request.method, path):
            return await self._claimed(request, receive, send)
        if has_recording(request):
            return await self._recording(request, receive, send)
        if path == "/tokenizer_info":  # It goes where that model's /tokenize would.
            model = request.query_params.get("model")
            if workers := self._proxy_targets(parsers.TOKENIZE, model):
                return await self._proxy(scope, receive, send, workers)
        stored = stored_id(path)
        if stored and (worker := self._fleet.affinity.find(scope["ctx"].caller.tenant, stored)):
            return await self._proxy(scope, receive, send, [worker])
        # A stored item's other routes, and the workers' own for routers, are never passed on.
        if stored or re.search("^/+(cluster|v1/conversations)/", path) or self._match(scope):
            return await self._inner(scope, receive, send)
        await self._proxy(scope, receive, send, open_to(path, self._healthy()))

    async def _claimed(self, request: Request, receive: Receive, send: Send) -> None:
        scope = request.scope
        parser = parsers.claim(scope["path"], request.headers.get("content-type", ""))
        data = (await receive())["body"]  # The middleware gives it in one piece.
        if parser:
            workers = self._proxy_targets(parser, await on_body(request, parser.model, data))
        else:
            workers = [worker for worker in self._healthy() if not worker.ours]
        if workers:
            return await self._proxy(scope, replaying(data, receive), send, workers, parser)
        await self._inner(scope, replaying(data, receive), send)

    async def _recording(self, request: Request, receive: Receive, send: Send) -> None:
        """The app transcribes, with a request for each window, unless only other servers might."""
        others, ctx = [one for one in self._healthy() if not one.ours], request.scope["ctx"]
        if not others or any(one.task == "transcribe" for one in self._fleet.registry.models):
            return await self._inner(request.scope, receive, send)
        data = await self._app.state.uploads.read(request, ctx.caller.tenant, ctx.held)
        await self._proxy(request.scope, replaying(data, receive), send, others)

    def _proxy_targets(self, parser: parsers.RequestParser, model: str | None) -> list[Worker]:
        """Empty if the app is to answer: for our workers' generators, or to refuse."""
        self._check_fleet()
        if "generate" in parser.tasks and self._fleet.generates(model):
            return []
        return self._fleet.able_workers(model, parser.tasks)

    def _check_fleet(self) -> None:
        if problem := self._fleet.problem():
            raise RequestError(problem, code="unavailable")

    def _healthy(self) -> list[Worker]:
        self._check_fleet()
        return self._fleet.healthy

    def _match(self, scope: Scope) -> bool:
        """Whether the app has a route for the path. The log names a request by it."""
        for route in self._app.routes:
            if route.matches(scope)[0] is not Match.NONE:
                scope["route"] = route
                return True
        return False

    async def _proxy(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        workers: list[Worker],
        parser: parsers.RequestParser | None = None,
    ) -> None:
        ctx, data = scope["ctx"], (await receive())["body"]
        tenant, serving = ctx.caller.tenant, self._app.state.serving
        self._match(scope)
        serving.take_slot(ctx)
        proxied = ProxiedReply(self._fleet, scope, data, send, claimed=bool(parser))
        request = RoutingRequest()
        if parser:
            body, request = await while_connected(receive, preparation.run(parser.read, data))
            proxied.reader = None if parser.skips_reply else parsers.ReplyReader()
            proxied.stores = parser.stores(body)
            if isinstance(body, ResponsesBody):  # Another kind of server stores its own.
                workers = self._fleet.affinity.previous(tenant, body, _NO_CONVERSATIONS) or workers

        async def run() -> None:
            is_below_share = functools.partial(serving.slots.is_below_share, tenant, counted=1)
            self._fleet.picker.admit([one.load for one in workers], is_below_share)
            await proxied.run(request, workers)

        try:
            await until_hang_up(receive, run())
        finally:
            if proxied.reader:
                ctx.tokens.update(tokens := proxied.reader.tokens())
                self._count(body.model, tokens)

    def _count(self, model: str | None, tokens: dict[str, int]) -> None:
        if offers := self._fleet.offers.get(model or None):
            totals = self._fleet.metrics.totals[offers[0][1].name]
            totals.prompt_tokens += tokens["in"]
            totals.cached_tokens += tokens["cached"]
            totals.generated_tokens += tokens["out"]
