"""What the router gains over round robin, and what it adds to a request, with real processes."""

import asyncio
import contextlib
import itertools
import logging
import random
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.bench.engines import fleet
from tokenmill.bench.runner import read_graph
from tokenmill.bench.timing import random_tokens
from tokenmill.options import Options
from tokenmill.protocols.client import Client

logger = logging.getLogger(__name__)

# Requests have the shape of those in `agents`. Two caches hold all the prefixes; one does not.
_PREFIX, _NEW, _OUTPUT = 2048, 96, 48
_PREFIXES, _CACHED_PREFIXES = 8, 5
_STREAMS, _WARM_UP, _REQUESTS = 4, 16, 48
_CHAT_TOKENS, _PAIRS = 2000, 300


@dataclass(frozen=True)
class PolicyResult:
    name: str
    tokens_per_second: float  # Of output, after the warm-up.
    hit_rate: float
    tokens_per_second_from_cold: float


@dataclass(frozen=True)
class Overhead:
    prompt_tokens: int
    direct_ms: float
    added_ms: float  # The median of the pairs' differences.


@contextlib.asynccontextmanager
async def _fleet(options: Options, size: int) -> AsyncIterator[list[Client]]:
    """The router, and then its workers."""
    cache = f"--kv-cache-tokens={_CACHED_PREFIXES * (_PREFIX + _NEW + _OUTPUT)}"
    async with contextlib.AsyncExitStack() as stack:
        urls = stack.enter_context(fleet(options, [cache] * size))
        clients = [await stack.enter_async_context(contextlib.aclosing(Client(u))) for u in urls]
        await clients[0].model()
        yield clients


async def measure_policies(options: Options) -> list[PolicyResult]:
    """Round robin is done by the client, so it pays for no router."""
    rng = random.Random(0)
    fresh = random_tokens(read_graph(options.model).vocab_size, rng)
    prefixes = [fresh(_PREFIX) for _ in range(_PREFIXES)]
    chosen = rng.sample(prefixes * (_WARM_UP // _PREFIXES), _WARM_UP)
    prompts = [prefix + fresh(_NEW) for prefix in chosen + rng.choices(prefixes, k=_REQUESTS)]
    policies = []
    for name, used in ("picker", slice(1)), ("round robin", slice(1, None)):
        logger.info(f"routing: {name}")
        async with _fleet(options, 2) as clients:
            cold, _ = await _run(clients[used], prompts[:_WARM_UP])
            warm, hit_rate = await _run(clients[used], prompts[_WARM_UP:])
        speeds = _REQUESTS * _OUTPUT / warm, len(prompts) * _OUTPUT / (cold + warm)
        policies.append(PolicyResult(name, speeds[0], hit_rate, speeds[1]))
    return policies


async def _run(clients: list[Client], prompts: list[list[int]]) -> tuple[float, float]:
    """Seconds, and the share of prompt tokens that were cached."""
    turns, cached = zip(prompts, itertools.cycle(clients)), list[int]()

    async def stream() -> None:
        for prompt, client in turns:
            body = {"prompt": prompt, "max_tokens": _OUTPUT, "temperature": 0, "ignore_eos": True}
            *_, last = [chunk async for chunk in client.stream("/v1/completions", body)]
            cached.append(last["usage"]["prompt_tokens_details"]["cached_tokens"])

    start = time.perf_counter()
    await asyncio.gather(*(stream() for _ in range(_STREAMS)))
    return time.perf_counter() - start, sum(cached) / sum(map(len, prompts))


async def measure_overhead(options: Options) -> Overhead:
    """One token for a cached chat, through the router and not. Either way it is tokenised once."""
    text = Path(__file__).with_name("edits.txt").read_text(encoding="utf-8") * 4

    async def ask(client: Client) -> tuple[float, int]:
        body = {"messages": [{"role": "user", "content": text[:length]}], "max_tokens": 1}
        start = time.perf_counter()
        *_, last = [chunk async for chunk in client.stream("/v1/chat/completions", body)]
        return 1000 * (time.perf_counter() - start), last["usage"]["prompt_tokens"]

    async with _fleet(replace(options, threads=max((options.threads or 1) // 2, 1)), 1) as clients:
        length, pairs = _CHAT_TOKENS, []
        for _ in range(4):
            length = length * _CHAT_TOKENS // (await ask(clients[0]))[1]
        _, tokens = await ask(clients[0])
        for pair in range(_PAIRS):
            times = {client: (await ask(client))[0] for client in clients[:: (-1) ** pair]}
            pairs.append([times[client] for client in clients])
    added = statistics.median(routed - direct for routed, direct in pairs)
    return Overhead(tokens, statistics.median(direct for _, direct in pairs), added)
