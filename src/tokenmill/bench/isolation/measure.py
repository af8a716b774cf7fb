"""Measures each scenario on a fresh server with two keys. docs/soak.md has the method."""

import asyncio
import contextlib
import math
import secrets
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import httpx2

from tokenmill.bench.engines import serve_arguments
from tokenmill.bench.isolation.bystander import Bystander
from tokenmill.bench.isolation.scenarios import (
    COMPLETIONS,
    SCENARIOS,
    ServedModel,
    Traffic,
    one_stream,
    playing,
)
from tokenmill.bench.isolation.sender import Sender
from tokenmill.bench.isolation.server import (
    HEADROOM_BYTES,
    ProcessMonitor,
    http_client,
    monitored_server,
)
from tokenmill.errors import SetupError
from tokenmill.options import Options
from tokenmill.startup.loader import GeneratorPlan, outline_model
from tokenmill.weights.source import open_source

LEAST_SPEED_SHARE, MOST_REFUSAL_CPU_SECONDS = 1 / 3, 1.0
MOST_MEMORY_PER_BYTE, MOST_FIRST_TOKEN_RATIO = 10, 3
WINDOW_SECONDS = 3.0  # How long hostile traffic is watched.
_CACHE_TOKENS = 8192
_LARGE_BODY_BYTES = 30_000_000
_SATURATING = "many_streams", "long_prompts"
_PROMPT_TOKENS, _SAMPLES = (8, 256), 5
_REST_SECONDS, _MOST_REST_SECONDS = 0.1, 5.0


@dataclass(frozen=True)
class Cost:
    """What one play of a scenario costs a server that has no other traffic."""

    statuses: dict[str, int]
    errors: dict[str, str]
    body_bytes: int
    cpu_seconds: float  # Until the server came to rest after the hang-up.
    memory_bytes: int  # The rise of its resident memory.
    rest_seconds: float  # How long it worked on after the hang-up.

    def refusal_cpu_seconds(self) -> float | None:
        """For each request, if all were refused."""
        if self.statuses and all(status.startswith("4") for status in self.statuses):
            return self.cpu_seconds / sum(self.statuses.values())
        return None

    def memory_per_byte(self) -> float | None:
        """If it was one large body."""
        if sum(self.statuses.values()) == 1 and self.body_bytes >= _LARGE_BODY_BYTES:
            return self.memory_bytes / self.body_bytes
        return None


@dataclass(frozen=True)
class Harm:
    """What the other key suffers while a scenario is played again and again."""

    chat_seconds: float
    tokens_per_second: float
    tokens_per_second_alone: float
    stream_failed: bool
    statuses: dict[str, int]  # The hostile key's.

    def speed_share(self) -> float:
        alone = self.tokens_per_second_alone
        return self.tokens_per_second / alone if alone else 0.0


@dataclass(frozen=True)
class FirstToken:
    prompt_tokens: int
    seconds: float
    seconds_beside_one_stream: float

    def ratio(self) -> float:
        usual = self.seconds_beside_one_stream
        return self.seconds / usual if math.isfinite(usual) else math.inf


@dataclass(frozen=True)
class IsolationResult:
    """All that was measured under one scenario."""

    scenario: str
    lived: bool
    peak_bytes: int
    cost: Cost
    harm: Harm
    first_tokens: list[FirstToken] = field(default_factory=list)

    def misses(self) -> list[str]:
        """The names of the targets that it missed."""
        cost, harm = self.cost, self.harm
        met = {
            "lived": self.lived,
            "5xx": not any(status.startswith("5") for status in cost.statuses | harm.statuses),
            "answered": math.isfinite(harm.chat_seconds),
            "speed": harm.speed_share() >= LEAST_SPEED_SHARE and not harm.stream_failed,
            "refusal": (cost.refusal_cpu_seconds() or 0) < MOST_REFUSAL_CPU_SECONDS,
            "memory": (cost.memory_per_byte() or 0) <= MOST_MEMORY_PER_BYTE,
            "first token": all(one.ratio() <= MOST_FIRST_TOKEN_RATIO for one in self.first_tokens),
        }
        return [name for name, was_met in met.items() if not was_met]


def memory_cap(options: Options) -> int:
    options = replace(options, kv_cache_tokens=_CACHE_TOKENS)
    plan = outline_model(options, open_source(options.model))
    if not (isinstance(plan, GeneratorPlan) and plan.chat_format().template):
        raise SetupError("--workload isolation needs a MODEL with a chat template")
    plan.fit()
    return plan.bytes + plan.place.cache.bytes(plan.place.blocks) + HEADROOM_BYTES


def measure_isolation(
    options: Options, names: Sequence[str], cap: int
) -> Iterator[IsolationResult]:
    arguments = serve_arguments(options, f"--kv-cache-tokens={_CACHE_TOKENS}")
    for name in names:
        keys = secrets.token_hex(), secrets.token_hex()
        with monitored_server(arguments, keys) as (url, monitor):
            monitor.cap = cap
            try:
                result = asyncio.run(_measure(name, url, *keys, monitor))
            finally:
                monitor.kill()  # It may be in no state to drain.
        yield result


async def _measure(
    name: str, url: str, hostile_key: str, key: str, monitor: ProcessMonitor
) -> IsolationResult:
    async with http_client(url, key) as http:
        target = await _warm_up(http)
        play, bystander = SCENARIOS[name](target), Bystander(http, target)
        alone = await _speed_alone(bystander)
        cost = await _cost(play, Sender(url, hostile_key), monitor)
        harm = await _harm(play, Sender(url, hostile_key), bystander, alone)
        first_tokens = []
        if name in _SATURATING:
            waits = []
            for traffic in play, one_stream(target):
                await _rest(monitor)
                waits.append(await _first_tokens(traffic, Sender(url, hostile_key), bystander))
            first_tokens = list(map(FirstToken, _PROMPT_TOKENS, *waits))
        return IsolationResult(name, monitor.alive(), monitor.peak, cost, harm, first_tokens)


async def _warm_up(http: httpx2.AsyncClient) -> ServedModel:
    """Pays what only a first request does: imports, the weights' pages and the grammars' tables."""
    [model] = (await http.get("/v1/models")).json()["data"]
    target = ServedModel(model["id"], model["max_model_len"])
    await Bystander(http, target).chat_seconds()
    body = target.body(prompt="a", max_tokens=1, structured_outputs={"regex": "[a-z]+"})
    await http.post(COMPLETIONS, content=body)
    return target


async def _cost(play: Traffic, sender: Sender, monitor: ProcessMonitor) -> Cost:
    await _rest(monitor)
    cpu, memory, earlier_peak = monitor.cpu_seconds(), monitor.resident(), monitor.peak
    monitor.peak = memory
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(WINDOW_SECONDS):
            await play(sender)
    rest = await _rest(monitor)
    cpu, memory = monitor.cpu_seconds() - cpu, monitor.peak - memory
    monitor.peak = max(monitor.peak, earlier_peak)
    return Cost(dict(sender.statuses), sender.errors, sender.body_bytes, cpu, memory, rest)


async def _rest(monitor: ProcessMonitor) -> float:
    """Waits until the server uses next to no CPU, and returns how long that took."""
    for step in range(round(_MOST_REST_SECONDS / _REST_SECONDS)):
        before = monitor.cpu_seconds()
        await asyncio.sleep(_REST_SECONDS)
        if monitor.cpu_seconds() - before < 0.15 * _REST_SECONDS:
            return step * _REST_SECONDS
    return math.inf


async def _speed_alone(bystander: Bystander) -> float:
    async with bystander.streaming() as speed:
        await asyncio.sleep(WINDOW_SECONDS / 3)
        return speed()


async def _harm(play: Traffic, sender: Sender, bystander: Bystander, alone: float) -> Harm:
    third = WINDOW_SECONDS / 3
    async with bystander.streaming() as speed, playing(play, sender):
        await asyncio.sleep(third)
        wait, _ = await asyncio.gather(bystander.chat_seconds(), asyncio.sleep(2 * third))
        return Harm(wait, speed(), alone, bystander.stream_failed, dict(sender.statuses))


async def _first_tokens(play: Traffic, sender: Sender, bystander: Bystander) -> list[float]:
    """The median wait for each length of prompt. One request with no answer makes it infinite."""

    async def median(prompt_tokens: int) -> float:
        waits = list[float]()
        while len(waits) < _SAMPLES and math.inf not in waits:
            await asyncio.sleep(WINDOW_SECONDS / 20)  # Or each would arrive as a step begins.
            waits.append(await bystander.first_token_seconds(prompt_tokens))
        return math.inf if math.inf in waits else statistics.median(waits)

    async with playing(play, sender):
        await asyncio.sleep(WINDOW_SECONDS / 3)
        return [await median(count) for count in _PROMPT_TOKENS]
