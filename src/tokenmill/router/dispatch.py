"""Decides who answers a request: the router's own app, or a worker through the proxy."""

import functools
import re

from fastapi import FastAPI
from starlette.requests import Request
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.errors import RequestError
from tokenmill.frontend import preparation
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.router import parsers
from tokenmill.router.fleet import Fleet
from tokenmill.router.picker import RoutingRequest
from tokenmill.router.proxy import ProxiedReply
from tokenmill.router.response_affinity import ResponseAffinity, stored_id
from tokenmill.router.worker import Worker
from tokenmill.server.responses import until_hang_up, while_connected
from tokenmill.server.uploads import on_body


class Dispatcher:
    def __init__(self, fleet: Fleet, inner: ASGIApp, app: FastAPI) -> None:
        self._fleet, self._inner, self._app = fleet, inner, app
        self._homes = ResponseAffinity(fleet)  # Another kind of server stores its own responses.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        if parsers.claims_path(request.method, path):
            return await self._claimed(request, receive, send)
        stored = stored_id(path)
        if stored and (home := self._homes.find(scope["ctx"].caller.tenant, stored)):
            return await self._proxy(scope, receive, send, [home])
        # A stored item's other routes, and the workers' own for routers, are never passed on.
        if stored or re.search("^/+(cluster|v1/conversations)/", path) or self._match(scope):
            return await self._inner(scope, receive, send)
        await self._proxy(scope, receive, send, self._healthy())

    async def _claimed(self, request: Request, receive: Receive, send: Send) -> None:
        scope = request.scope
        parser = parsers.claim(scope["path"], request.headers.get("content-type", ""))
        message = await receive()  # The gate gives the body in one piece.
        if parser:
            workers = self._proxy_targets(
                parser, await on_body(request, parser.model, message["body"])
            )
        else:
            workers = self._others()

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        unread = [message]
        if workers:
            return await self._proxy(scope, again, send, workers, parser)
        await self._inner(scope, again, send)

    def _proxy_targets(self, parser: parsers.RequestParser, model: str | None) -> list[Worker]:
        """Empty if the app is to answer: for our workers' generators, or to refuse."""
        self._healthy()
        able_workers = self._fleet.able_workers(model, parser.tasks)
        return [] if "generate" in parser.tasks and self._fleet.generates(model) else able_workers

    def _healthy(self) -> list[Worker]:
        if problem := self._fleet.problem():
            raise RequestError(problem, code="unavailable")
        return self._fleet.healthy

    def _others(self) -> list[Worker]:
        return [worker for worker in self._healthy() if not worker.ours]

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
        ctx, data, routing_request = scope["ctx"], (await receive())["body"], RoutingRequest()
        self._match(scope)
        (serving := self._app.state.serving).enter(ctx)
        is_below_share = functools.partial(
            serving.slots.is_below_share, ctx.caller.tenant, counted=1
        )
        proxied, model = ProxiedReply(self._fleet, scope, data, send, claimed=bool(parser)), None
        if parser:
            body, routing_request = await while_connected(
                receive, preparation.run(parser.read, data)
            )
            model, proxied.reader = (
                body.model,
                None if parser.skips_reply else parsers.ReplyReader(),
            )
            if isinstance(body, ResponsesBody):
                workers = self._home(proxied, body) or workers
        try:
            await until_hang_up(receive, proxied.run(routing_request, workers, is_below_share))
        finally:
            if proxied.reader:
                ctx.tokens.update(tokens := proxied.reader.tokens())
                self._count(model, tokens)

    def _home(self, proxied: ProxiedReply, body: ResponsesBody) -> list[Worker]:
        """The worker that has the response before this one, if there is one."""
        tenant, reader = proxied.scope["ctx"].caller.tenant, proxied.reader
        if reader and body.store:
            proxied.before_write = lambda worker: self._homes.remember(tenant, reader.id, worker)
        if body.conversation:
            raise RequestError("conversation needs tokenmill's own workers", "conversation")
        if not body.previous_response_id:
            return []
        return [self._homes.require(tenant, body.previous_response_id, "previous_response_id")]

    def _count(self, model: str | None, tokens: dict[str, int]) -> None:
        if offers := self._fleet.offers.get(model or None):
            totals = self._fleet.metrics.totals[offers[0][1].name]
            totals.prompt_tokens += tokens["in"]
            totals.cached_tokens += tokens["cached"]
            totals.generated_tokens += tokens["out"]
