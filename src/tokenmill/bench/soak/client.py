"""A client of the soak test."""

import asyncio
import contextlib
import copy
import json
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx2
import msgspec

from tokenmill.bench.soak.report import Report
from tokenmill.protocols.client import event_data
from tokenmill.protocols.fields import Json

BEHAVIOURS = {"polite": 14, "slow reader": 2, "hang-up": 3, "bad body": 2}  # And their weights.
_JUNK: list[Any] = [None, True, -1, 2**70, 1e308, "", "\ud800", "x" * 2000, [], [[0]], {}, {"a": 0}]
_LENGTHS = "max_tokens", "max_output_tokens", "sampling_params"  # Spoiled, a reply has no end.
# The fields that must be the same when a request runs again, in any dialect.
_OUTPUT = {
    *("text", "content", "delta", "reasoning", "thinking", "name", "arguments", "partial_json"),
    *("token_ids", "tokens", "prompt", "finish_reason", "stop_reason"),
    *("logprob", "token_logprobs", "cumulative_logprob"),
    *("embedding", "float", "probs", "relevance_score", "completion_tokens", "output_tokens"),
}


class ReplyBits:
    """The output in a client's replies and events, joined up by each value's path."""

    def __init__(self) -> None:
        self.joined: dict[str, str] = defaultdict(str)

    def add(self, value: Any, path: str = "") -> None:
        if isinstance(value, dict):
            index = f"[{value['index']}]" if "index" in value else ""
            for name, inner in value.items():
                self.add(inner, f"{path}{index}.{name}")
        elif isinstance(value, list):
            for inner in value:
                self.add(inner, path)
        elif value not in (None, "") and (path.rpartition(".")[2] in _OUTPUT or "logprobs" in path):
            self.joined[path] += value if isinstance(value, str) else f"{value!r},"

    def differences(self, other: "ReplyBits") -> list[str]:
        paths = sorted(self.joined.keys() | other.joined.keys())
        return [path for path in paths if self.joined.get(path) != other.joined.get(path)]


class ClientLeft(Exception):
    """The client stopped early, through no fault of the server's."""


class CheckFailed(Exception):
    def __init__(self, check: str, detail: str) -> None:
        super().__init__(detail[:300])
        self.check = check


@contextlib.contextmanager
def recording_failures(report: Report, label: str) -> Iterator[None]:
    """Records a client's failure in place of raising it. Leaving early is none."""
    try:
        yield
    except ClientLeft:
        pass
    except CheckFailed as failure:
        report.fail(failure.check, f"{label}: {failure}")
    except (httpx2.HTTPError, msgspec.DecodeError) as error:
        report.fail("broken replies", f"{label}: {error!r}")


class SoakClient:
    """Sends one scenario's requests, politely or rudely, and checks the replies."""

    def __init__(
        self, http: httpx2.AsyncClient, behaviour: str, rng: random.Random, salt: str | None
    ) -> None:
        self._http, self._behaviour, self._rng, self._salt = http, behaviour, rng, salt
        self.bits, self.requests = ReplyBits(), 0

    async def generate(self, path: str, body: Json) -> Any:
        """A request that meets the cache. Gives the reply, or a stream's last event."""
        body = body | {"cache_salt": self._salt}
        if self._behaviour == "bad body":
            await self._send("POST", path, self._spoiled(body), may_refuse=True)
            raise ClientLeft
        if self._behaviour == "hang-up":
            await self._hang_up(path, json.dumps(body).encode())
            raise ClientLeft
        return await self.call("POST", path, body)

    async def call(self, method: str, path: str, body: Json | None = None) -> Any:
        return await self._send(method, path, json.dumps(body).encode() if body else b"")

    async def _send(
        self,
        method: str,
        path: str,
        content: bytes | AsyncIterator[bytes],
        *,
        may_refuse: bool = False,
        events: int | None = None,
    ) -> Any:
        self.requests += 1
        async with self._http.stream(method, path, content=content) as response:
            if response.is_success and "event-stream" in response.headers.get("content-type", ""):
                return await self._follow(path, response, events)
            await response.aread()
        problem = f"{method} {path} gave {response.status_code}: {response.text}"
        if response.is_server_error:
            raise CheckFailed("5xx", problem)
        if response.is_error:
            if may_refuse or _is_too_long(response.text):
                raise ClientLeft
            raise CheckFailed("wrong refusals", problem)
        return self._read(path, response.text)

    async def _follow(self, path: str, response: httpx2.Response, events: int | None) -> Any:
        last, ended, count = None, False, 0
        async for data in event_data(response):
            if data == "[DONE]":
                ended = True
            else:
                last, count = self._read(path, data), count + 1
                ended = last.get("type") == "message_stop" or bool(
                    last.get("response", {}).get("usage")
                )
                if count == events:
                    raise ClientLeft
                if self._behaviour == "slow reader" and count.bit_count() == 1:
                    await asyncio.sleep(self._rng.uniform(0, 0.1))
        if not ended:
            raise CheckFailed("broken replies", f"the stream of {path} stopped at {last}")
        return last

    def _read(self, path: str, text: str) -> Any:
        if isinstance(reply := msgspec.json.decode(text), list):
            return reply
        if error := reply.get("response", reply).get("error"):
            if _is_too_long(str(error)):
                raise ClientLeft
            raise CheckFailed("5xx", f"{path} ended with {error}")
        if reply.get("type") != "response.in_progress":  # It comes again when a stream is idle.
            self.bits.add(reply)
        return reply

    async def _hang_up(self, path: str, content: bytes) -> None:
        """In the middle of the body, after a while, or after a few events."""

        async def half() -> AsyncIterator[bytes]:
            yield content[: len(content) // 2]
            raise ClientLeft

        when = self._rng.choice(["body", "time", "time", "events", "events"])
        if when == "body":
            await self._send("POST", path, half())
        elif when == "events":
            await self._send("POST", path, content, events=self._rng.randint(1, 20))
        else:
            try:
                await asyncio.wait_for(self._send("POST", path, content), self._rng.random() ** 3)
            except TimeoutError:
                return

    def _spoiled(self, body: Json) -> bytes:
        """Cut short, or with junk in place of one value."""
        if self._rng.random() < 0.2:
            text = json.dumps(body).encode()
            return text[: self._rng.randrange(len(text))]
        holder: Any = (body := copy.deepcopy(body))
        key: Any = self._rng.choice([name for name in body if name not in _LENGTHS])
        while holder[key] and isinstance(holder[key], dict | list) and self._rng.random() < 0.8:
            holder = holder[key]
            key = self._rng.choice([*holder] if isinstance(holder, dict) else range(len(holder)))
        holder[key] = self._rng.choice(_JUNK)
        return json.dumps(body).encode()


def _is_too_long(error: str) -> bool:
    return "context_length_exceeded" in error or "prompt is too long" in error
