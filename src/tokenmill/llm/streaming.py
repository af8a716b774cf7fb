"""`AsyncLLM`: a request at a time, as a stream."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.frontend.pooling import Pooled
from tokenmill.llm.loaded import Loaded
from tokenmill.outputs import (
    RequestOutput,
)
from tokenmill.params import (
    LoRARequest,
    PoolingParams,
    SamplingParams,
)
from tokenmill.prompts import (
    PromptType,
    read_input,
    read_lora,
    read_prompt,
)


class AsyncEngineArgs:
    """The arguments of `AsyncLLM`, for `AsyncLLM.from_engine_args`."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        vars(self).update(arguments, model=model)


class AsyncLLM(Loaded):
    """Streams outputs. Concurrent calls share the engine's steps."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        super().__init__(model, **arguments)
        self._open: dict[str, str] = {}  # The caller's ids, and the engine's.

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> "AsyncLLM":
        return cls(**vars(engine_args))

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
        slow = params.structured_outputs or given.pictures or lora
        reply = await asyncio.to_thread(prepare) if slow else prepare()
        name = reply.request.id if request_id is None else request_id
        if name in self._open:
            raise RequestError(f"request_id {name!r} is already running", "request_id")
        self._open[name] = reply.request.id
        try:
            async with contextlib.aclosing(self._service.stream_async([reply])) as stream:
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
        replies = self._pooler.prepare(inputs, params, priority=priority, field="prompt")
        async with contextlib.aclosing(self._pooler.stream_async(replies)) as stream:
            async for _, output in stream:
                yield replace(output, request_id=request_id or output.request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Their streams end with the `finish_reason` "abort"."""
        names = [request_id] if isinstance(request_id, str) else request_id
        self._loaded.engine.abort([self._open[name] for name in names if name in self._open])
