"""`AsyncLLM`: a request at a time, as a stream."""

import asyncio
import contextlib
import functools
import os
import time
import uuid
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.engine.interface import Event
from tokenmill.errors import RequestError
from tokenmill.frontend.output_processor import OutputProcessor
from tokenmill.frontend.pooling import Pooled
from tokenmill.llm.base import Audio, open_audio
from tokenmill.llm.prompts import PromptType, read_input, read_lora, read_prompt
from tokenmill.llm.training import AsyncTrainerMethods
from tokenmill.outputs import RequestMetrics, RequestOutput, Transcription
from tokenmill.params import LoRARequest, PoolingParams, SamplingParams
from tokenmill.sampling.finish import Finish


@dataclass
class _RunningRequest:
    id: str | None = None  # The engine's, once the request is prepared.
    aborted: bool = False


class AsyncLLM(AsyncTrainerMethods):
    """Streams outputs. Concurrent calls share the engine's steps."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        super().__init__(model, **arguments)
        self._open: dict[str, _RunningRequest] = {}  # By the caller's ids.

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        """Outputs of the kind in `sampling_params.output_kind`. Closing it aborts."""
        params = sampling_params or self.get_default_sampling_params()
        given, lora = read_prompt(prompt), read_lora(lora_request)
        prepare = functools.partial(self._service.prepare, given, params, priority, lora=lora)
        slow = params.structured_outputs or given.media or lora
        name = uuid.uuid4().hex if request_id is None else request_id
        if name in self._open:
            raise RequestError(f"request_id {name!r} is already running", "request_id")
        self._open[name] = state = _RunningRequest()
        try:
            prepared = await asyncio.to_thread(prepare) if slow else prepare()
            state.id = prepared.request.id
            if state.aborted:
                outputs = _aborted(prepared)
            else:
                outputs = self._service.stream_async([prepared])
            async with contextlib.aclosing(outputs) as stream:
                async for _, output in stream:
                    output.request_id = name
                    if output.finished:
                        break  # The name is free again by the time that the caller sees the end.
                    yield output
        finally:
            del self._open[name]
        yield output

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
    ) -> AsyncGenerator[Pooled]:
        """Yields one output, that of `LLM.encode`. Cancelling it aborts."""
        inputs, params = [read_input(read_prompt(prompt))], pooling_params or PoolingParams()
        prepared = self._pooler.prepare(inputs, params, priority=priority, field="prompt")
        async with contextlib.aclosing(self._pooler.stream_async(prepared)) as stream:
            async for _, output in stream:
                yield replace(output, request_id=request_id or output.request_id)

    async def transcribe(self, audio: Audio, **params: Any) -> Transcription:
        """As `LLM.transcribe`. Cancelling it stops the work."""
        with open_audio(audio) as file:
            transcriber = await asyncio.to_thread(self._transcriber, file, params)
            segments = transcriber.segments_async(self._service.stream_async)
            return transcriber.result([segment async for segment in segments])

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Their streams end with the `finish_reason` "abort"."""
        names = [request_id] if isinstance(request_id, str) else request_id
        for state in filter(None, map(self._open.get, names)):
            state.aborted = True
            if state.id:
                self._loaded.engine.abort([state.id])


async def _aborted(prepared: OutputProcessor) -> AsyncGenerator[tuple[int, RequestOutput]]:
    """The outputs of a request that was aborted before it reached the engine."""
    metrics = RequestMetrics(time.time())
    for choice in prepared.request.choices:
        event = Event(prepared.request.id, choice, None, Finish("abort"), None, 0, metrics)
        if output := prepared.take(event):
            yield 0, output
