"""The life of one response: what it reads from the store, how it runs, and what it leaves there."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncGenerator, Callable

from tokenmill import exchange
from tokenmill.errors import RequestError
from tokenmill.protocols.fields import Json
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.protocols.responses_reply import ResponsesWriter, failed
from tokenmill.server import logs
from tokenmill.server.gate import Visit
from tokenmill.server.store import Shelf, Store

logger = logging.getLogger(__name__)


class Run:
    def __init__(self, body: ResponsesBody, model: str, store: Store, owner: str) -> None:
        self._body, self._store, self._owner = body, store, owner
        self.writer = ResponsesWriter(body, model)
        self._new_items = body.items
        self.cancelled = False

    async def recall(self) -> None:
        """Gives the body the items that it refers to."""
        body = self._body

        def work(shelf: Shelf) -> list[Json]:
            self._new_items = shelf.followed(body.items)
            for kind, id in (
                ("response", body.previous_response_id),
                ("conversation", body.conversation_id),
            ):
                if id:
                    shelf.get(kind, id)
                    return shelf.items(id) + self._new_items
            return self._new_items

        if body.needs_store():
            body.items = await self._store.run(self._owner, work)

    async def save(self, response: Json) -> Json:
        """A response in the background is saved as it starts, and again as it ends."""
        body, id, conversation = self._body, self.writer.id, self._body.conversation_id
        known = body.background and response["status"] != "in_progress"

        def work(shelf: Shelf) -> None:
            if known and not shelf.find("response", id):
                return  # It was deleted as it ran.
            if known:
                shelf.update(response)
            elif body.store:
                shelf.add(response)
                shelf.append(id, body.items)
            if body.store:
                shelf.append(id, response["output"], are_output=True)
            answered = response["status"] in ("completed", "incomplete")
            if answered and conversation and shelf.find("conversation", conversation):
                shelf.append(conversation, self._new_items + response["output"])

        if body.store or conversation:
            await self._store.run(self._owner, work)
        return response

    async def frames(
        self, deltas: exchange.Outputs, report: Callable[[RequestError], None]
    ) -> AsyncGenerator[bytes]:
        """`report` is told of a failure, which the client gets as the last event."""
        writer = self.writer
        try:
            async with contextlib.aclosing(exchange.events(writer, deltas)) as events:
                async for event in events:
                    yield writer.frame(event)
            response = writer.reply()
        except RequestError as error:
            response = failed(writer.in_progress(), str(error))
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


class Background:
    """A run that needs no client. Any number can follow its events."""

    def __init__(
        self, run: Run, deltas: exchange.Outputs, visit: Visit, abort: Callable[[], None]
    ) -> None:
        self._run, self._visit = run, visit
        self._abort: Callable[[], None] | None = abort
        self._frames: list[bytes] = []
        self._more = asyncio.Event()
        self.task = asyncio.create_task(self._work(deltas))
        self.task.add_done_callback(self._ended)

    async def cancel(self) -> None:
        self._run.cancelled = True
        if self._abort:
            self._abort()
        await asyncio.shield(self.task)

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
        if not self.task.done():
            self._add(self._run.writer.idle_frame())
        return b""

    async def _work(self, deltas: exchange.Outputs) -> None:
        async for frame in self._run.frames(deltas, self._report):
            self._add(frame)

    def _report(self, error: RequestError) -> None:
        """Its own request may have ended long ago, so it needs a line of its own."""
        self._visit.fail(error)
        logger.warning(f"{self._visit.caller.label} failed in the background: {logs.cause(error)}")

    def _ended(self, _: object) -> None:
        self._abort = None  # It would keep a model in memory that has left.
        self._more.set()

    def _add(self, frame: bytes) -> None:
        self._frames.append(frame)
        self._more.set()
