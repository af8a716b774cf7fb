"""One request in any dialect, from its body to its reply. The server and batches share it."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from tokenmill.errors import RequestError
from tokenmill.frontend.pooling import PoolingService, Work
from tokenmill.frontend.reply import Reply
from tokenmill.frontend.service import Caller, Service
from tokenmill.outputs import RequestOutput
from tokenmill.params import LoRARequest
from tokenmill.protocols.dialect import Dialect
from tokenmill.protocols.fields import Generation, Json, SamplingBody
from tokenmill.protocols.pooling import InputsBody, PoolerBody, ScoreBody
from tokenmill.text.prompt import Prompt

T = TypeVar("T")
Outputs = AsyncGenerator[tuple[int, RequestOutput]]

MAX_TOKEN_STATES = 32_768  # In one reply.
# Images can take seconds, and must not hold the threads that every other request needs.
_MEDIA_THREADS = ThreadPoolExecutor(4, "tokenmill-media")
# How the engine reports a device's fault, or a step's exception.
_ENGINE_FAILURE = re.compile(r"(the device has failed) \(|([A-Z]\w+): ")


async def prepare(
    service: Service, body: SamplingBody, caller: Caller, lora: LoRARequest | None = None
) -> list[Reply]:
    def read() -> Generation:
        job = body.generation(service.defaults)
        return replace(job, params=service.checked(job.params))

    def each(prompt: Prompt) -> Reply:
        return service.prepare_checked(prompt, job.params, job.priority, caller, lora)

    job = await asyncio.to_thread(read)
    return await _for_each(job.prompts, each)


async def tokenize(service: Service | PoolingService, prompt: Callable[[], Prompt]) -> list[int]:
    [tokens] = await _for_each([await asyncio.to_thread(prompt)], service.tokenize)
    return tokens


async def _for_each(prompts: list[Prompt], work: Callable[[Prompt], T]) -> list[T]:
    threads = _MEDIA_THREADS if any(prompt.has_media for prompt in prompts) else None
    return await asyncio.get_running_loop().run_in_executor(threads, list, map(work, prompts))


def without_internals(detail: str) -> str:
    """Why a request failed, for its client.

    An exception's text is left to the log: it can hold paths, or data of a step's other requests.
    """
    if match := _ENGINE_FAILURE.match(detail):
        return f"{match[1] or f'internal error ({match[2]})'}; see the server's log"
    return detail


def _hide_internals(delta: RequestOutput) -> None:
    if (choice := delta.outputs[0]).finish_reason == "error" and choice.finish_detail:
        choice.finish_detail = without_internals(choice.finish_detail)


def _check(writer: Dialect, delta: RequestOutput) -> None:
    if problem := writer.problem(delta.outputs[0]):
        raise RequestError(problem, code="server_error")


async def whole(writer: Dialect, replies: list[Reply], deltas: Outputs) -> Json:
    outputs = {}
    async with contextlib.aclosing(deltas):
        async for place, delta in deltas:
            _hide_internals(delta)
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
            _hide_internals(delta)
            chunks: Iterable[Json] = writer.chunks(place, delta)
            if delta.prompt_logprobs:  # Writing out a long prompt's scores would hold up the loop.
                chunks = await asyncio.to_thread(list, chunks)
            for chunk in chunks:
                yield chunk
            _check(writer, delta)


async def frames(
    writer: Dialect, deltas: Outputs, failed: Callable[[RequestError], None]
) -> AsyncGenerator[bytes]:
    """The status has been sent, so a failure becomes the last event, and `failed` is told."""
    try:
        async with contextlib.aclosing(events(writer, deltas)) as chunks:
            async for chunk in chunks:
                yield writer.frame(chunk)
        last = list(writer.last_chunks())
    except RequestError as error:
        failed(error)
        last = [writer.failure(str(error))]
    yield b"".join(map(writer.frame, last)) + writer.closing_frame


async def pooled(service: PoolingService, body: PoolerBody, model: str) -> Json:
    def plan() -> Work:
        params, options = body.params(), body.read_options()
        if isinstance(body, ScoreBody):
            return service.prepare_scores(*body.texts(), params, body.priority, options)
        assert isinstance(body, InputsBody)
        replies = service.prepare(body.inputs(), params, body.priority, options)
        tokens = sum(len(reply.request.prompt) for reply in replies)
        if params.task == "token_embed" and tokens > MAX_TOKEN_STATES:
            raise RequestError(f"token_embed takes {MAX_TOKEN_STATES:,} tokens at once", "input")
        return Work(replies)

    work = await asyncio.to_thread(plan)
    async with contextlib.aclosing(service.stream_async(work.replies)) as outputs:
        try:
            done = {place: output async for place, output in outputs}
        except RequestError as error:
            raise RequestError(without_internals(str(error)), error.param, error.code) from error
    results = work.results([done[place] for place in range(len(done))])
    labels = service.head.labels if service.head else []
    return await asyncio.to_thread(body.reply, model, results, labels)
