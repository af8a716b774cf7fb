"""The well-behaved key, whose speed and waits are measured."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable

import httpx2
import msgspec

from tokenmill.bench.isolation.scenarios import COMPLETIONS, ENDLESS, ServedModel, token_ids
from tokenmill.protocols.client import event_data

PATIENCE_SECONDS = 10.0


class Bystander:
    """Times a polite client's requests. One that fails or takes too long has an infinite wait."""

    def __init__(self, http: httpx2.AsyncClient, target: ServedModel) -> None:
        self._http, self._target, self._numbers = http, target, itertools.count()
        self._tokens, self.stream_failed = 0, False

    async def chat_seconds(self) -> float:
        """The wait for a whole short chat, which is rendered and tokenised like any other."""
        messages = [{"role": "user", "content": f"Hello {next(self._numbers)}"}]
        body = self._target.body(messages=messages, max_tokens=4)
        return await self._wait("/v1/chat/completions", body)

    async def first_token_seconds(self, prompt_tokens: int) -> float:
        prompt = token_ids(prompt_tokens, f"bystander {next(self._numbers)}")
        return await self._wait(COMPLETIONS, self._target.body(prompt=prompt, max_tokens=1))

    async def _wait(self, path: str, body: bytes) -> float:
        start = time.perf_counter()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                (await self._http.post(path, content=body)).raise_for_status()
        except (TimeoutError, httpx2.HTTPError):
            return math.inf
        return time.perf_counter() - start

    @contextlib.asynccontextmanager
    async def streaming(self) -> AsyncIterator[Callable[[], float]]:
        """Starts a stream. The function that it yields gives the tokens a second since then."""
        task = asyncio.create_task(self._stream())
        try:
            await self.chat_seconds()  # By its end, the stream has begun.
            tokens, start = self._tokens, time.perf_counter()
            yield lambda: (self._tokens - tokens) / (time.perf_counter() - start)
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def _stream(self) -> None:
        """Streams of a fixed length, one after another, since a longer one would slow down."""
        fields = ENDLESS | {"max_tokens": 1000, "temperature": 0, "return_token_ids": True}
        body = self._target.body(prompt="The mill", **fields)
        with contextlib.suppress(httpx2.HTTPError):
            while True:
                async with self._http.stream("POST", COMPLETIONS, content=body) as response:
                    reason = None
                    async for data in event_data(response):
                        event = {} if data == "[DONE]" else msgspec.json.decode(data)
                        for choice in event.get("choices", ()):
                            self._tokens += len(choice.get("token_ids") or ())
                            reason = choice["finish_reason"]
                if reason != "length":
                    break
        self.stream_failed = True
