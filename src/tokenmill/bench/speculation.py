"""What drafters gain on real text. Each has a server, and the servers take turns at each prompt."""

import asyncio
import contextlib
import logging
import statistics
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenmill.bench.engines import serving
from tokenmill.errors import RequestError
from tokenmill.options import Options

if TYPE_CHECKING:
    from tokenmill.protocols.client import Client

logger = logging.getLogger(__name__)

TEXT_WORKLOADS = "edit", "chat", "streams"
_STREAMS = 1, 2, 4, 8, 16, 32

Round = list[dict[str, Any]]  # Requests that are sent together.


@dataclass(frozen=True)
class Gain:
    """A drafter's gain on one workload. Speeds are output tokens over whole requests' times."""

    name: str
    drafter: str
    tokens_per_second: float
    tokens_per_second_off: float
    median_gain: float  # Over the rounds.
    decode_gain: float  # From each round's first token on.
    drafted: int
    accepted: int


class _Timed(NamedTuple):
    seconds: float
    decode_seconds: float
    outputs: list[list[int]]
    drafts: Counter[str]  # Their tokens: "accepted" and "rejected".


async def measure_speculation(
    options: Options, drafters: list[str], names: list[str], runs: int
) -> list[Gain]:
    """`off` among the drafters is a control."""
    from tokenmill.protocols.client import Client

    gains: list[Gain] = []
    for parts in (parts for name in names for parts in _workloads(name, runs)):
        async with contextlib.AsyncExitStack() as stack:
            clients = []
            for drafter in "off", *drafters:
                url = stack.enter_context(serving(replace(options, speculative=drafter)))
                clients.append(await stack.enter_async_context(contextlib.aclosing(Client(url))))
                await _send(clients[-1], [_request("Count to ten.", 0, 16)])  # A warm-up.
            for name, rounds in parts.items():
                off, *others = await _take_turns(name, clients, rounds)
                gains += (_gain(name, *pair, off) for pair in zip(drafters, others, strict=True))
    return gains


def _workloads(name: str, runs: int) -> Iterator[dict[str, list[Round]]]:
    """Each is for new servers, so that no drafter has seen an answer. `streams` uses new salts."""
    file = Path(__file__).with_name("edits.txt" if name == "edit" else "questions.txt")
    texts = file.read_text(encoding="utf-8").strip().split("\n---\n")
    if name == "edit":
        yield {name: [[_request(text, 0, 256)] for text in texts]}
    elif name == "chat":
        for temperature in 0, 0.7:
            yield {f"chat at {temperature}": [[_request(text, temperature, 96)] for text in texts]}
    else:

        def concurrent(streams: int, first: int) -> Round:
            return [
                _request(texts[at % len(texts)], 0.7, 48)
                | {"seed": at, "cache_salt": uuid.uuid4().hex}
                for at in range(first, first + streams)
            ]

        yield {f"{n} at once": [concurrent(n, n * run) for run in range(runs)] for n in _STREAMS}


def _request(text: str, temperature: float, tokens: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "temperature": temperature, "seed": 0, "max_tokens": tokens}


async def _take_turns(
    name: str, clients: list["Client"], rounds: list[Round]
) -> list[list[_Timed]]:
    results: list[list[_Timed]] = [[] for _ in clients]
    for number, requests in enumerate(rounds):
        logger.info(f"{name}: round {number + 1} of {len(rounds)}")
        for turn in range(number, number + len(clients)):
            results[turn % len(clients)].append(await _send(clients[turn % len(clients)], requests))
        if any(each[-1].outputs != results[0][-1].outputs for each in results):
            raise RequestError(f"a drafter changed an output in round {number + 1} of {name}")
    return results


async def _send(client: "Client", requests: Round) -> _Timed:
    async def ask(body: dict[str, Any]) -> list[int]:
        tokens = []
        async for chunk in client.stream("/v1/chat/completions", body | common):
            tokens += [id for choice in chunk["choices"] for id in choice.get("token_ids") or ()]
            if tokens and not first:
                first.append(time.perf_counter())
        counts = chunk["usage"]["completion_tokens_details"]
        drafts.update({x: counts[f"{x}_prediction_tokens"] for x in ("accepted", "rejected")})
        return tokens

    common = {"model": await client.model(), "return_token_ids": True}
    started, first, drafts = time.perf_counter(), list[float](), Counter[str]()
    outputs = await asyncio.gather(*map(ask, requests))
    ended = time.perf_counter()
    return _Timed(ended - started, ended - first[0], outputs, drafts)


def _gain(name: str, drafter: str, timed: list[_Timed], off: list[_Timed]) -> Gain:
    tokens = sum(len(output) for each in timed for output in each.outputs)
    drafts = sum((each.drafts for each in timed), Counter[str]())
    return Gain(
        name,
        drafter,
        tokens / sum(each.seconds for each in timed),
        tokens / sum(each.seconds for each in off),
        statistics.median(b.seconds / a.seconds for a, b in zip(timed, off, strict=True)),
        sum(each.decode_seconds for each in off) / sum(each.decode_seconds for each in timed),
        drafts.total(),
        drafts["accepted"],
    )
