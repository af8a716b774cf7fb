"""The soak test's loop."""

import asyncio
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tokenmill.bench.isolation.server import (
    HEADROOM_BYTES,
    ProcessMonitor,
    http_client,
    monitored_server,
)
from tokenmill.bench.soak.client import (
    BEHAVIOURS,
    CheckFailed,
    ReplyBits,
    SoakClient,
    recording_failures,
)
from tokenmill.bench.soak.hostile import HostileTraffic
from tokenmill.bench.soak.random_requests import RandomRequests
from tokenmill.bench.soak.report import WARM_UP_SECONDS, Report
from tokenmill.bench.soak.scenarios import Scenario, supported_scenarios

logger = logging.getLogger(__name__)

CONCURRENCY = 16
CLIENTS_PER_SCENARIO = 12  # In a round.
# In the warm-up's first round. Each model keeps 64 compiled grammars, and a cache that filled only
# later would look like a leak.
WARM_UP_TOOL_CLIENTS = 600
REPLAYS_PER_SCENARIO = 2
PATIENCE_SECONDS = 120.0
REST_SECONDS = 3.0  # Before a sample of the memory. An idle server gives back what it has freed.
_SETTLE_SECONDS = 60.0
_CACHE_TOKENS = 2048  # Less than the clients need at once.
_BUSY = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"


def soak(model: str, flags: Sequence[str], seconds: float, seed: int) -> Report:
    """`flags` go to `tokenmill serve`."""
    report, keys = Report(), [secrets.token_hex() for _ in range(3)]
    main_key, bystander_key, hostile_key = keys

    def read_log(line: str) -> None:
        if line.startswith("Traceback"):
            report.failures["tracebacks"].append("in the server's log, above")
        if not line.startswith("req_"):
            logger.info(f"server: {line.rstrip()}")

    async def drive(url: str, server: ProcessMonitor) -> None:
        async with http_client(url, main_key) as main, http_client(url, bystander_key) as bystander:
            hostile = HostileTraffic(bystander, hostile_key, report)
            await Soak(main, server, seed, report, hostile).run(seconds)

    arguments = model, f"--kv-cache-tokens={_CACHE_TOKENS}", *flags
    with monitored_server(arguments, keys, read_log) as (url, server):
        asyncio.run(drive(url, server))
    return report


class Soak:
    """Runs rounds of clients. After each, it audits the idle server and replays a sample."""

    def __init__(
        self,
        http: httpx2.AsyncClient,
        server: ProcessMonitor,
        seed: int,
        report: Report,
        hostile: HostileTraffic | None = None,
    ) -> None:
        self._http, self._server, self._seed, self._report = http, server, seed, report
        self._hostile = hostile
        self._scenarios: dict[str, Scenario] = {}
        self._open: set[str] = set()
        self._watchdog = asyncio.timeout(None)

    async def run(self, seconds: float) -> None:
        """Whole rounds. The first loads the models, and so has no hostile traffic and no cap."""
        self._scenarios, report = await supported_scenarios(self._http), self._report
        start, number = time.monotonic(), 0
        while number < (2 if self._hostile else 1) or report.seconds < seconds:
            number += 1
            counts = dict.fromkeys(self._scenarios, CLIENTS_PER_SCENARIO)
            if number == 1 and seconds > WARM_UP_SECONDS and "tools" in counts:
                counts["tools"] = WARM_UP_TOOL_CLIENTS
            lives = await self._watched(self._round(number, counts))
            report.seconds = time.monotonic() - start
            if not lives:
                break
            await asyncio.sleep(REST_SECONDS)
            report.memory.append((report.seconds, size := self._server.resident()))
            if self._server.cap == math.inf:
                self._server.cap = size + HEADROOM_BYTES
            logger.info(
                f"{report.seconds:.0f} s: {report.requests.total():,} requests, "
                f"{sum(map(len, report.failures.values()))} failures, {size / 1e6:.1f} MB"
            )
        if self._server.over_cap:
            report.fail(
                "memory cap", f"the server was killed above {self._server.cap / 1e6:.0f} MB"
            )
        report.peak_bytes = self._server.peak
        report.close()

    async def _watched(self, work: Coroutine[Any, Any, None]) -> bool:
        """A round waits for every client, so one that hangs is soon the only one left."""
        try:
            async with asyncio.timeout(PATIENCE_SECONDS) as self._watchdog:
                await work
        except TimeoutError:
            for name in sorted(self._open) or ["/metrics"]:
                self._report.fail("hangs", f"{name}: nothing ended for {PATIENCE_SECONDS:.0f} s")
        except httpx2.HTTPError as error:
            self._report.fail("broken replies", f"the server is gone: {error!r}")
        except CheckFailed as failure:
            self._report.fail(failure.check, str(failure))
        else:
            return True
        return False

    async def _round(self, number: int, counts: dict[str, int]) -> None:
        rng, finished = RandomRequests(f"{self._seed} {number}"), dict[str, ReplyBits]()
        names, weights = zip(*BEHAVIOURS.items(), strict=True)
        plan = [
            (scenario, f"{scenario} {number}.{index}", behaviour)
            for scenario, count in counts.items()
            for index, behaviour in enumerate(rng.choices(names, weights, k=count))
        ]
        rng.shuffle(plan)

        async def run_clients(queue: Iterator[tuple[str, str, str]]) -> None:
            for scenario, name, behaviour in queue:
                self._report.behaviours[behaviour] += 1
                if bits := await self._run_client(scenario, name, behaviour, None):
                    finished[name] = bits

        traffic = list(map(run_clients, [iter(plan)] * CONCURRENCY))
        if self._hostile and number > 1:
            traffic.append(self._hostile.round(rng, self._progress))
        await asyncio.gather(*traffic)
        await self._audit()
        replayed = Counter[str]()
        for scenario, name, _ in plan:
            if name in finished and replayed[scenario] < REPLAYS_PER_SCENARIO:
                replayed[scenario] += 1
                again = await self._run_client(scenario, name, "polite", f"alone {name}")
                if paths := finished[name].differences(again or ReplyBits()):
                    self._report.fail("differing bits", f"{name}: {', '.join(paths[:4])}")
        self._report.replays += replayed
        await self._audit()

    async def _run_client(
        self, scenario: str, name: str, behaviour: str, salt: str | None
    ) -> ReplyBits | None:
        """Gives the replies' bits, if the client stayed to the end. `name` seeds its requests."""
        seed, bits = f"{self._seed} {name}", None
        client = SoakClient(self._http, behaviour, RandomRequests(f"{seed} manner"), salt)
        self._open.add(name)
        with recording_failures(self._report, f"{name}, {behaviour}"):
            await self._scenarios[scenario](client, RandomRequests(seed))
            bits = client.bits
        self._open.remove(name)
        self._report.requests[scenario] += client.requests
        self._progress()
        return bits

    def _progress(self) -> None:
        if not self._watchdog.expired():
            self._watchdog.reschedule(asyncio.get_running_loop().time() + PATIENCE_SECONDS)

    async def _audit(self) -> None:
        """With no client left, the server must come to rest with every block free."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            self._report.metrics = metrics = await self._metrics()
            if not any(metrics[name] for name in _BUSY):
                return
            if time.monotonic() > deadline:
                state = ", ".join(f"{name} is {metrics[name]:g}" for name in _BUSY)
                raise CheckFailed("leaked blocks", f"with no client left, {state}")
            await asyncio.sleep(0.05)

    async def _metrics(self) -> dict[str, float]:
        """Summed over the models."""
        text = (await self._http.get("/metrics")).raise_for_status().text
        families = text_string_to_metric_families(text)
        samples = {family.name.removeprefix("vllm:"): family.samples for family in families}
        caches = zip(samples["kv_cache_usage_perc"], samples["cache_config_info"], strict=True)
        used = sum(share.value * int(size.labels["num_gpu_blocks"]) for share, size in caches)
        sums = {name: sum(one.value for one in some) for name, some in samples.items()}
        return sums | {"blocks_in_use": round(used)}
