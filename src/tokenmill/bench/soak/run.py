"""Rounds of a crowd of visits. After each, the idle server is audited and a sample replayed."""

import asyncio
import contextlib
import logging
import math
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tokenmill.bench.engines import launched
from tokenmill.bench.isolation.server import (
    HEADROOM_BYTES,
    ProcessMonitor,
    client,
    usual_file_limit,
)
from tokenmill.bench.load.streams import allow_connections
from tokenmill.bench.soak.bits import Bits
from tokenmill.bench.soak.client import MANNERS, Failure, Left, Visit, judged
from tokenmill.bench.soak.hostile import HostileTraffic
from tokenmill.bench.soak.random_requests import Dice
from tokenmill.bench.soak.report import Report
from tokenmill.bench.soak.scenarios import Errand, offered

logger = logging.getLogger(__name__)

CLIENTS = 16
VISITS_PER_ERRAND = 12  # In a round.
REPLAYS_PER_ERRAND = 2
PATIENCE_SECONDS = 120.0
_SETTLE_SECONDS = 60.0
_CACHE_TOKENS = 2048  # Less than the clients need at once.
_BUSY = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"


def soak(model: str, flags: Sequence[str], seconds: float, seed: int) -> Report:
    """`flags` go to `tokenmill serve`."""
    report, keys = Report(), [secrets.token_hex() for _ in range(3)]
    crowd_key, bystander_key, hostile_key = keys

    def read_log(line: str) -> None:
        if line.startswith("Traceback"):
            report.failures["tracebacks"].append("in the server's log, above")
        if not line.startswith("req_"):
            logger.info(f"server: {line.rstrip()}")

    async def drive(url: str, server: ProcessMonitor) -> None:
        async with client(url, crowd_key) as crowd, client(url, bystander_key) as bystander:
            hostile = HostileTraffic(bystander, hostile_key, report)
            await Soak(crowd, server, seed, report, hostile).run(seconds)

    allow_connections()
    with contextlib.ExitStack() as stack:
        state = stack.enter_context(tempfile.TemporaryDirectory())
        fixed = "--host=127.0.0.1", f"--state-dir={state}", *(f"--api-key={key}" for key in keys)
        arguments = model, f"--kv-cache-tokens={_CACHE_TOKENS}", *flags, *fixed
        with usual_file_limit():
            url, pid = stack.enter_context(launched("serve", *arguments, log=read_log))
        asyncio.run(drive(url, stack.enter_context(ProcessMonitor(pid))))
    return report


class Soak:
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
        self._errands: dict[str, Errand] = {}
        self._open: set[str] = set()
        self._watchdog = asyncio.timeout(None)

    async def run(self, seconds: float) -> None:
        """Whole rounds. The first loads the models, and so has no hostile traffic and no cap."""
        self._errands, report = await offered(self._http), self._report
        start, number = time.monotonic(), 0
        while number < (2 if self._hostile else 1) or report.seconds < seconds:
            number += 1
            lives = await self._watched(self._round(number))
            report.seconds = time.monotonic() - start
            if not lives:
                break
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
        """A round waits for every visit, so one that hangs is soon the only one left."""
        try:
            async with asyncio.timeout(PATIENCE_SECONDS) as self._watchdog:
                await work
        except TimeoutError:
            for name in sorted(self._open) or ["/metrics"]:
                self._report.fail("hangs", f"{name}: nothing ended for {PATIENCE_SECONDS:.0f} s")
        except httpx2.HTTPError as error:
            self._report.fail("broken replies", f"the server is gone: {error!r}")
        except Failure as failure:
            self._report.fail(failure.check, str(failure))
        else:
            return True
        return False

    async def _round(self, number: int) -> None:
        dice, finished = Dice(f"{self._seed} {number}"), dict[tuple[str, str], Bits]()
        plan = [
            (errand, f"{number}.{turn}", dice.choices([*MANNERS], [*MANNERS.values()])[0])
            for errand in self._errands
            for turn in range(VISITS_PER_ERRAND)
        ]
        dice.shuffle(plan)

        async def client(queue: Iterator[tuple[str, str, str]]) -> None:
            for errand, turn, manner in queue:
                self._report.manners[manner] += 1
                if bits := await self._visit(errand, turn, manner, None):
                    finished[errand, turn] = bits

        traffic = list(map(client, [iter(plan)] * CLIENTS))
        if self._hostile and number > 1:
            traffic.append(self._hostile.round(dice, self._progress))
        await asyncio.gather(*traffic)
        await self._audit()
        replayed = Counter[str]()
        for errand, turn, _ in plan:
            if (first := finished.get((errand, turn))) and replayed[errand] < REPLAYS_PER_ERRAND:
                replayed[errand] += 1
                again = await self._visit(errand, turn, "polite", f"alone {errand} {turn}")
                if paths := first.differences(again or Bits()):
                    self._report.fail("differing bits", f"{errand} {turn}: {', '.join(paths[:4])}")
        self._report.replays += replayed
        await self._audit()

    async def _visit(self, errand: str, turn: str, manner: str, salt: str | None) -> Bits | None:
        """Gives what it was told, if it stayed to the end."""
        name, bits = f"{errand} {turn}", None
        visit = Visit(self._http, manner, Dice(f"{self._seed} {name} manner"), salt)
        self._open.add(name)
        with contextlib.suppress(Left), judged(self._report, f"{name}, {manner}"):
            await self._errands[errand](visit, Dice(f"{self._seed} {name}"))
            bits = visit.bits
        self._open.remove(name)
        self._report.requests[errand] += visit.requests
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
                raise Failure("leaked blocks", f"with no client left, {state}")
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
