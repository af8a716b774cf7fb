"""One request in any dialect, from its body to its reply. The server and batches share it."""

import contextlib
import re
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import replace

from tokenmill.errors import RequestError, check_range
from tokenmill.frontend import preparation
from tokenmill.frontend.output_processor import OutputProcessor
from tokenmill.frontend.pooling import PoolingJob, PoolingService
from tokenmill.frontend.service import Caller, Service
from tokenmill.outputs import RequestOutput
from tokenmill.params import LoRARequest
from tokenmill.protocols import reply_size
from tokenmill.protocols.chat import ChatBody
from tokenmill.protocols.dialect import CLIENTS_FAULT, ReplyWriter
from tokenmill.protocols.fields import Generation, Json, SamplingBody
from tokenmill.protocols.pooling import InputsBody, PoolerBody, ScoreBody
from tokenmill.sampling.grammar_matcher import GRAMMAR_FAILED
from tokenmill.text import limits
from tokenmill.text.prompt import Prompt

Outputs = AsyncGenerator[tuple[int, RequestOutput]]
Reserve = Callable[[int], None]  # Is told the bytes that a request will hold, and may refuse it.

_TOKEN_BYTES = 50
# How the engine reports a device's fault, or a step's exception.
_ENGINE_FAILURE = re.compile(r"(the device has failed) \(|([A-Z]\w+): ")


def _unlimited(size: int) -> None:
    """A batch has no other client to leave memory for."""


async def prepare(
    service: Service,
    body: SamplingBody,
    caller: Caller,
    lora: LoRARequest | None = None,
    reserve: Reserve = _unlimited,
) -> list[OutputProcessor]:
    def read() -> Generation:
        if isinstance(body, ChatBody):  # The engine would name another field.
            check_range("top_logprobs", body.top_logprobs, 0, service.engine.limits.logprobs)
        generation = body.generation(service.defaults)
        return replace(generation, params=service.checked(generation.params))

    def prepare_each() -> tuple[list[OutputProcessor], int]:
        prepared, tokens = [], 0
        for prompt in generation.prompts:
            limits.stop_if_abandoned()
            one = service.prepare_checked(
                prompt, generation.params, generation.priority, caller, lora
            )
            if body.stream:
                one.keep_no_logprobs()
            prepared.append(one)
            own = one.request
            tokens += len(own.prompt) + len(own.encoder_tokens) + len(own.prediction)
            limits.check_request(tokens, prompt.field)
        lengths = [len(one.request.prompt) for one in prepared]
        return prepared, _TOKEN_BYTES * tokens + reply_size.for_prompts(body, generation, lengths)

    generation = await preparation.run(read)
    has_media = any(one.has_media for one in generation.prompts)
    prepared, size = await preparation.run(prepare_each, media=has_media)
    reserve(size)
    return prepared


async def tokenize(service: Service | PoolingService, read: Callable[[], Prompt]) -> list[int]:
    prompt = await preparation.run(read)
    return await preparation.run(service.tokenize, prompt, media=prompt.has_media)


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


def _check(writer: ReplyWriter, delta: RequestOutput) -> None:
    if problem := writer.problem(delta.outputs[0]):
        own_fault = problem.startswith(GRAMMAR_FAILED)
        raise RequestError(problem, code=CLIENTS_FAULT if own_fault else "server_error")


async def whole(writer: ReplyWriter, prepared: list[OutputProcessor], deltas: Outputs) -> Json:
    outputs, logprobs = {}, 0
    async with contextlib.aclosing(deltas):
        async for index, delta in deltas:
            _hide_internals(delta)
            _check(writer, delta)
            logprobs += sum(map(len, delta.outputs[0].logprobs or ()))
            reply_size.check_generated(logprobs)
            if delta.finished:
                outputs[index] = prepared[index].folded(delta)
    return await preparation.run(writer.whole, outputs)


async def chunks_of(writer: ReplyWriter, deltas: Outputs) -> AsyncGenerator[Json]:
    """All but the writer's last chunks."""
    async with contextlib.aclosing(deltas):
        for chunk in writer.first_chunks():
            yield chunk
        async for index, delta in deltas:
            _hide_internals(delta)
            chunks: Iterable[Json] = writer.chunks(index, delta)
            if delta.prompt_logprobs:  # Writing out a long prompt's scores would hold up the loop.
                chunks = await preparation.run(list, chunks)
            for chunk in chunks:
                yield chunk
            _check(writer, delta)


async def frames(
    writer: ReplyWriter, deltas: Outputs, failed: Callable[[RequestError], None]
) -> AsyncGenerator[bytes]:
    """The status has been sent, so a failure becomes the last event, and `failed` is told."""
    try:
        async with contextlib.aclosing(chunks_of(writer, deltas)) as chunks:
            async for chunk in chunks:
                yield writer.frame(chunk)
        last = list(writer.last_chunks())
    except RequestError as error:
        failed(error)
        last = [writer.failure(str(error), error.code or CLIENTS_FAULT)]
    yield b"".join(map(writer.frame, last)) + writer.closing_frame


async def pooled(
    service: PoolingService,
    body: PoolerBody,
    model: str,
    tenant: str = "",
    reserve: Reserve = _unlimited,
) -> Json:
    def plan() -> tuple[PoolingJob, int]:
        params, options = body.params(), replace(body.read_options(), tenant=tenant, limited=True)
        if isinstance(body, ScoreBody):
            work = service.prepare_scores(*body.texts(), params, body.priority, options)
        else:
            assert isinstance(body, InputsBody)
            work = PoolingJob(service.prepare(body.inputs(), params, body.priority, options))
        tokens = sum(len(one.request.prompt) for one in work.prepared)
        size = _TOKEN_BYTES * tokens
        if params.task == "token_embed":
            width = params.dimensions or service.width
            return work, size + reply_size.for_token_states(tokens, width)
        return work, size + reply_size.NUMBER_BYTES * len(work.prepared) * service.width

    work, size = await preparation.run(plan)
    reserve(size)
    async with contextlib.aclosing(service.stream_async(work.prepared)) as outputs:
        try:
            done = {index: output async for index, output in outputs}
        except RequestError as error:
            raise RequestError(without_internals(str(error)), error.param, error.code) from error
    results = work.results([done[index] for index in range(len(done))])
    labels = service.head.labels if service.head else []
    return await preparation.run(body.reply, model, results, labels)
