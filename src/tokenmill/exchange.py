"""One request in any dialect, from its body to its reply. The server and batches share it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable

from tokenmill.errors import RequestError
from tokenmill.frontend.reply import Reply
from tokenmill.frontend.service import Caller, Service
from tokenmill.outputs import RequestOutput
from tokenmill.protocols.dialect import Dialect
from tokenmill.protocols.fields import Json, SamplingBody

Outputs = AsyncGenerator[tuple[int, RequestOutput]]


async def prepare(service: Service, body: SamplingBody, caller: Caller) -> list[Reply]:
    def work() -> list[Reply]:
        job = body.generation(service.defaults)
        return [service.prepare(prompt, job.params, job.priority, caller) for prompt in job.prompts]

    return await asyncio.to_thread(work)


def _check(writer: Dialect, delta: RequestOutput) -> None:
    if problem := writer.problem(delta.outputs[0]):
        raise RequestError(problem, code="server_error")


async def whole(writer: Dialect, replies: list[Reply], deltas: Outputs) -> Json:
    outputs = {}
    async with contextlib.aclosing(deltas):
        async for place, delta in deltas:
            _check(writer, delta)
            if delta.finished:
                outputs[place] = replies[place].folded(delta)
    return await asyncio.to_thread(writer.whole, outputs)


async def events(writer: Dialect, deltas: Outputs) -> AsyncGenerator[Json]:
    """All but the writer's last chunks."""
    async with contextlib.aclosing(deltas):
        for chunk in writer.first_chunks():
            yield chunk
        async for place, delta in deltas:
            chunks: Iterable[Json] = writer.chunks(place, delta)
            if delta.prompt_logprobs:  # Writing out a long prompt's scores would hold up the loop.
                chunks = await asyncio.to_thread(list, chunks)
            for chunk in chunks:
                yield chunk
            _check(writer, delta)


async def frames(writer: Dialect, deltas: Outputs) -> AsyncGenerator[bytes]:
    try:
        async with contextlib.aclosing(events(writer, deltas)) as chunks:
            async for chunk in chunks:
                yield writer.frame(chunk)
        last = list(writer.last_chunks())
    except RequestError as error:
        last = [writer.failure(str(error))]
    yield b"".join(map(writer.frame, last)) + writer.closing_frame
