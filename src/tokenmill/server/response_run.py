"""The life of one response: what it reads from the store, how it runs, and what it leaves there."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncGenerator, Callable

from tokenmill import exchange
from tokenmill.errors import RequestError
from tokenmill.protocols.dialect import CLIENTS_FAULT
from tokenmill.protocols.fields import Json
from tokenmill.protocols.items import make_ids_unique
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.protocols.responses_reply import ResponsesWriter, failed
from tokenmill.server import logs
from tokenmill.server.middleware import RequestContext
from tokenmill.server.state.transaction import Transaction
from tokenmill.server.store import Store

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.1  # For what another server does with a background response.


class ResponseRun:
    """One request to /v1/responses, from loading its history to saving its output."""

    def __init__(self, body: ResponsesBody, model: str, store: Store, owner: str) -> None:
        self._body, self._store, self._owner = body, store, owner
        self.writer = ResponsesWriter(body, model)
        self._new_items = body.items
        self.cancelled = False

    async def load_history(self, reserve: Callable[[int], None]) -> None:
        """Gives the body the items that it refers to."""
        body = self._body

        def work(transaction: Transaction) -> list[Json]:
            self._new_items = transaction.followed(body.items)
            earlier = {"response": body.previous_response_id, "conversation": body.conversation_id}
            for kind, id in earlier.items():
                if id:
                    transaction.get(kind, id)
                    return transaction.items(id) + self._new_items
            return self._new_items

        if body.needs_store():
            body.items = await self._store.read(self._owner, work, reserve)

    async def save(self, response: Json) -> Json:
        """A response in the background is saved as it starts, and again as it ends."""
        body, id, conversation = self._body, self.writer.id, self._body.conversation_id
        known = body.background and response["status"] != "in_progress"

        def work(transaction: Transaction) -> None:
            if known and not transaction.find("response", id):
                if self.cancelled:
                    return
                raise RequestError("the response was deleted before its end", code="not_found")
            if known:
                transaction.update(response)
            elif body.store:
                make_ids_unique(body.items)
                transaction.add(response)
                inherits = transaction.inherit(id, body.previous_response_id)
                transaction.extend(id, self._new_items if inherits else body.items)
            if body.store:
                transaction.extend(id, response["output"], are_output=True)
            answered = response["status"] in ("completed", "incomplete")
            if answered and conversation and transaction.find("conversation", conversation):
                transaction.append(conversation, self._new_items + response["output"])

        if body.store or conversation:
            await self._store.write(self._owner, work)
        return response

    async def frames(
        self, deltas: exchange.Outputs, report: Callable[[RequestError], None]
    ) -> AsyncGenerator[bytes]:
        """`report` is told of a failure, which the client gets as the last event."""
        writer = self.writer
        try:
            async with contextlib.aclosing(exchange.chunks_of(writer, deltas)) as events:
                async for event in events:
                    yield writer.frame(event)
            response = writer.reply()
        except RequestError as error:
            code = CLIENTS_FAULT if error.code == CLIENTS_FAULT else "server_error"
            response = failed(writer.in_progress(), str(error), code)
            if self.cancelled:
                response |= {"status": "cancelled", "error": None}
            else:
                report(error)
        try:
            await self.save(response)
        except RequestError as error:
            report(error)
            response = failed(response, str(error))
        yield writer.frame(writer.ending(response))


class BackgroundRun:
    """A run that needs no client. Any number can follow its events."""

    def __init__(
        self,
        run: ResponseRun,
        deltas: exchange.Outputs,
        ctx: RequestContext,
        abort: Callable[[], None],
        should_cancel: Callable[[], bool],
    ) -> None:
        self._run: ResponseRun | None = run
        self._frames: list[bytes] = []
        self.size = 0  # Of the frames, in bytes.
        self._more = asyncio.Event()

        async def watch() -> None:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                if should_cancel():
                    run.cancelled = True
                    abort()

        watcher = asyncio.create_task(watch())
        self.task = asyncio.create_task(self._work(run, deltas, ctx))
        self.task.add_done_callback(lambda _: watcher.cancel())
        self.task.add_done_callback(self._ended)

    async def follow(self, after: int) -> AsyncGenerator[bytes]:
        for number in itertools.count(after + 1):
            while number >= len(self._frames):
                if self.task.done():
                    return
                self._more.clear()
                await self._more.wait()
            yield self._frames[number]

    def idle_frame(self) -> bytes:
        """It takes its place among the numbered events."""
        if self._run and not self.task.done():
            self._add(self._run.writer.idle_frame())
        return b""

    async def _work(self, run: ResponseRun, deltas: exchange.Outputs, ctx: RequestContext) -> None:
        def report(error: RequestError) -> None:
            """Its own request may have ended long ago, so it needs a line of its own."""
            ctx.fail(error)
            logger.warning(f"{ctx.caller.label} failed in the background: {logs.cause(error)}")

        async for frame in run.frames(deltas, report):
            self._add(frame)

    def _ended(self, _: object) -> None:
        self._run = None  # It holds the whole history.
        self._more.set()

    def _add(self, frame: bytes) -> None:
        self._frames.append(frame)
        self.size += len(frame)
        self._more.set()
