"""/v1/responses."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from functools import partial
from typing import Annotated

from fastapi import FastAPI, Header, Query
from starlette.responses import Response

from tokenmill import exchange
from tokenmill.errors import PromptTooLong, RequestError
from tokenmill.frontend import preparation
from tokenmill.params import INT_MAX
from tokenmill.protocols.fields import Json
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.protocols.responses_compaction import CompactBody, compacted
from tokenmill.protocols.responses_reply import ResponsesWriter, failed
from tokenmill.server.middleware import Ctx
from tokenmill.server.replies import EventStream, JsonResponse, json_response, while_connected
from tokenmill.server.response_run import POLL_SECONDS, BackgroundRun, ResponseRun
from tokenmill.server.routes.conversations import Page
from tokenmill.server.serving import GenerationHandler, Serving
from tokenmill.server.state.transaction import Transaction
from tokenmill.server.store import Store

_FOLLOW_SECONDS = 300  # After its end, a response in the background can be streamed for so long.
_FOLLOW_BYTES = 64_000_000  # Of the events of all ended ones. The largest go first.
_CANCEL_SECONDS = 30  # A cancel waits so long for the end, since the other server may be suspended.

# Of the context, for the reply. A client that sends it compacts its history by `usage`.
ReservedTokens = Annotated[int, Header(alias="x-tokenmill-reserved-tokens", ge=0, le=INT_MAX)]


def add_response_routes(app: FastAPI, serving: Serving, store: Store) -> None:
    background: dict[str, BackgroundRun] = {}
    app.state.background = background

    def is_running(id: str) -> bool:
        with store.running() as running:
            return running.has(id)

    async def stored(ctx: Ctx, id: str, reserve: Callable[[int], None] | None = None) -> Json:
        def get(transaction: Transaction) -> Json:
            return transaction.get("response", id)

        response = await store.read(ctx.caller.tenant, get, reserve)
        if response["status"] != "in_progress" or is_running(id):
            return response
        response = await store.read(ctx.caller.tenant, get)  # It may just have ended.
        if response["status"] != "in_progress":
            return response
        return failed(response, "the server stopped, or its store failed, before the end")

    async def stop(id: str) -> None:
        """Cancels the response on whichever server runs it, and waits for its end."""
        if not is_running(id):
            return
        with store.running() as running:
            running.ask_to_cancel(id)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while is_running(id) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS / 4)

    def keep_events(id: str) -> None:
        asyncio.get_running_loop().call_later(_FOLLOW_SECONDS, background.pop, id, None)
        sizes = {id: run.size for id, run in background.items() if run.task.done()}
        while sum(sizes.values()) > _FOLLOW_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            del sizes[largest], background[largest]

    async def open_run(ctx: Ctx, body: ResponsesBody) -> tuple[GenerationHandler, ResponseRun]:
        """Checks the request, finds its model and loads its history."""
        await preparation.run(body.check)
        model = await serving.generation_handler(body.model, ctx, body.stream)
        run = await preparation.run(ResponseRun, body, model.name, store, ctx.caller.tenant)
        previous = body.previous_response_id
        if previous and (await stored(ctx, previous))["status"] == "in_progress":
            raise RequestError("the previous response has not finished", "previous_response_id")
        await run.load_history(partial(serving.reserve_memory, ctx))
        return model, run

    @app.post("/v1/responses/input_tokens")
    async def input_tokens(ctx: Ctx, body: ResponsesBody) -> Response:
        model, _ = await open_run(ctx, body)
        ids = await serving.tokenize(ctx, model.service, body.as_prompt)
        return JsonResponse({"object": "response.input_tokens", "input_tokens": len(ids)})

    @app.post("/v1/responses/compact")
    async def compact(ctx: Ctx, body: CompactBody) -> Response:
        model, run = await open_run(ctx, body)
        replies = await model.admit(body)
        summarising = exchange.whole(run.writer, replies, model.outputs(replies))
        response = await while_connected(ctx.receive, summarising)
        return await json_response(compacted(body.items, response))

    @app.post("/v1/responses")
    async def create(ctx: Ctx, body: ResponsesBody, reserved: ReservedTokens = 0) -> Response:
        model, run = await open_run(ctx, body)
        writer = run.writer
        try:
            replies = await model.admit(body)
            tokens, context = len(replies[0].request.prompt), model.service.engine.limits.context
            if reserved and tokens + reserved > context:
                raise PromptTooLong("input", tokens, max(context - reserved, 0))
        except PromptTooLong as error:
            if not body.stream:
                raise
            ctx.fail(error)
            if reserved and body.can_be_compacted():
                last = writer.without_reply(error.tokens)
            else:  # Agents take notice of this event, and not of a status.
                last = writer.failure(str(error), "context_length_exceeded")
            return EventStream(_frames(writer, [*writer.first_chunks(), last]), writer.idle_frame)
        deltas = model.outputs(replies, can_be_cancelled=body.background)

        if body.background:
            with store.running() as running:
                should_cancel = ctx.held.enter_context(running.claim(writer.id))
            response = await run.save(writer.in_progress())
            abort = partial(model.service.engine.abort, [replies[0].request.id])
            started = BackgroundRun(run, deltas, ctx, abort, should_cancel)
            background[writer.id] = started
            held = ctx.held.pop_all()
            started.task.add_done_callback(lambda _: held.close())
            started.task.add_done_callback(lambda _: keep_events(writer.id))
            if body.stream:
                return EventStream(started.follow(-1), started.idle_frame)
            return JsonResponse(response)
        if body.stream:
            return EventStream(run.frames(deltas, ctx.fail), writer.idle_frame)

        async def whole() -> Json:
            return await run.save(await exchange.whole(writer, replies, deltas))

        return await json_response(await while_connected(ctx.receive, whole()))

    @app.get("/v1/responses/{id}")
    async def get(
        ctx: Ctx,
        id: str,
        stream: bool = False,
        starting_after: Annotated[int, Query(ge=-1)] = -1,
    ) -> Response:
        response = await stored(ctx, id, partial(serving.reserve_memory, ctx))
        if not stream:
            return await json_response(response)
        if not (run := background.get(id)):
            raise RequestError(
                "stream needs a background response that this server ran, "
                f"and whose events it still has: for up to {_FOLLOW_SECONDS} s after its end",
                "stream",
            )
        return EventStream(run.follow(starting_after), run.idle_frame)

    @app.post("/v1/responses/{id}/cancel")
    async def cancel(ctx: Ctx, id: str) -> Response:
        if not (await stored(ctx, id))["background"]:
            raise RequestError("only a response in the background can be cancelled")
        await stop(id)
        return JsonResponse(await stored(ctx, id))

    @app.delete("/v1/responses/{id}")
    async def delete(ctx: Ctx, id: str) -> Response:
        await store.delete(ctx.caller.tenant, lambda one: one.delete("response", id))
        await stop(id)
        return JsonResponse({"id": id, "object": "response", "deleted": True})

    @app.get("/v1/responses/{id}/input_items")
    async def input_items(ctx: Ctx, id: str, query: Page) -> Response:
        work = partial(query.read, "response", id)
        items = await store.read(ctx.caller.tenant, work, partial(serving.reserve_memory, ctx))
        return await json_response(items)


async def _frames(writer: ResponsesWriter, events: Iterable[Json]) -> AsyncGenerator[bytes]:
    for event in events:
        yield writer.frame(event)
