"""A model as the Python API, the server and the commands all use it."""

import asyncio
import contextlib
import queue
import uuid
import weakref
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from tokenmill.engine.interface import Engine, Event, Request, Sink
from tokenmill.errors import check_range
from tokenmill.frontend.checks import checked_params, checked_prompt
from tokenmill.frontend.guides import Guides
from tokenmill.frontend.relay import Relay
from tokenmill.frontend.reply import Reply
from tokenmill.options import Options
from tokenmill.outputs import RequestOutput
from tokenmill.params import SamplingParams
from tokenmill.text.profile import Profile
from tokenmill.text.prompt import Prompt, assistant_mask, encode_prompt
from tokenmill.text.template import Chat


class Caller(NamedTuple):
    tenant: str = ""  # Tenants share no cached blocks.
    label: str | None = None  # Its request's name in the trace.


_ANYONE = Caller()
_CHARACTERS_A_TOKEN = 8  # More than ordinary text has.


class Service:
    """`defaults` are the model's own values for fields of `SamplingParams`."""

    def __init__(
        self,
        engine: Engine,
        profile: Profile,
        options: Options,
        defaults: dict[str, Any],
        digest: str | None,
    ) -> None:
        self.engine, self.tokenizer, self.defaults = engine, profile.tokenizer, defaults
        self._profile, self.digest = profile, digest
        self._guides = Guides(profile, engine.limits, options)
        self._relay: Relay | None = None
        weakref.finalize(self, engine.close)  # Also at exit, so that no step outlives Python.

    def encode(self, prompt: Prompt, context: int | None) -> tuple[str | None, list[int]]:
        return encode_prompt(prompt, self._profile, context)

    def assistant_mask(self, chat: Chat, add_special_tokens: bool) -> list[int] | None:
        return assistant_mask(chat, self._profile, add_special_tokens)

    def prepare(
        self, prompt: Prompt, params: SamplingParams, priority: int = 0, caller: Caller = _ANYONE
    ) -> Reply:
        """Tokenises, checks and compiles a request. Nothing runs until it is streamed."""
        limits = self.engine.limits
        check_range("priority", priority, -(2**63), 2**63 - 1)
        params = checked_params(params, limits)
        text, tokens = self.encode(prompt, limits.context)
        tokens = checked_prompt(prompt, tokens, params, limits)
        turn, guide = self._guides.plan(prompt, tokens, params)
        salt = repr((caller.tenant, prompt.cache_salt)) if caller.tenant else prompt.cache_salt
        predicted = self._predicted(params.prediction) if params.prediction else []
        request = Request(
            uuid.uuid4().hex, tokens, params, priority, salt, guide, caller.label, predicted
        )
        return Reply(request, text, self.tokenizer, turn)

    def _predicted(self, text: str) -> list[int]:
        """No more of it than an output could match."""
        limits, tokenizer = self.engine.limits, self.tokenizer
        text = text[: _CHARACTERS_A_TOKEN * limits.context].encode(errors="replace").decode()
        tokens = tokenizer.encode(tokenizer.shield(text))[: limits.context]
        return [token for token in tokens if token < limits.vocabulary]

    def stream(self, replies: Sequence[Reply]) -> Generator[tuple[int, RequestOutput]]:
        """Runs the requests, and yields outputs with their place. Closing it aborts the rest."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        with self._submitted(replies, events.put) as pending:
            while pending:
                yield from _outputs(events.get(), pending)

    async def stream_async(
        self, replies: Sequence[Reply], backlog: int | None = None
    ) -> AsyncGenerator[tuple[int, RequestOutput]]:
        """The requests are aborted if more than `backlog` of their events wait to be read."""
        loop, relay = asyncio.get_running_loop(), self._relay
        if relay is None or relay.loop is not loop:
            self._relay = relay = Relay(loop)
        events: asyncio.Queue[Event] = asyncio.Queue()

        def sink(event: Event) -> None:
            if backlog and events.qsize() > backlog and not event.finish:
                self.engine.abort([event.request_id])
            relay.send(events, event)

        with self._submitted(replies, sink) as pending:
            while pending:
                for output in _outputs(await events.get(), pending):
                    yield output

    @contextlib.contextmanager
    def _submitted(
        self, replies: Sequence[Reply], sink: Sink
    ) -> Iterator[dict[str, tuple[int, Reply]]]:
        pending = {reply.request.id: (place, reply) for place, reply in enumerate(replies)}
        try:
            self.engine.submit([reply.request for reply in replies], sink)
            yield pending
        finally:
            if pending:
                self.engine.abort(list(pending))


def _outputs(
    event: Event, pending: dict[str, tuple[int, Reply]]
) -> Iterator[tuple[int, RequestOutput]]:
    place, reply = pending[event.request_id]
    if output := reply.take(event):
        if output.finished:
            del pending[event.request_id]
        yield place, output
