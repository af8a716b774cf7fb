"""Rounds of a crowd of visits. After each, the idle server is audited and a sample replayed."""

import asyncio
import logging
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any

import httpx2
import msgspec
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tokenmill.bench.engines import launched
from tokenmill.soak.bits import Bits
from tokenmill.soak.dice import Dice
from tokenmill.soak.errands import Errand, offered
from tokenmill.soak.report import Report
from tokenmill.soak.visit import MANNERS, Failure, Left, Visit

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
    report, key = Report(), secrets.token_hex()

    def read_log(line: str) -> None:
        if line.startswith("Traceback"):
            report.failures["tracebacks"].append("in the server's log, above")
        if not line.startswith("req_"):
            logger.info(f"server: {line.rstrip()}")

    async def drive(url: str, pid: int) -> None:
        async with client(url, key) as http:
            await Soak(http, pid, seed, report).run(seconds)

    with tempfile.TemporaryDirectory() as state:
        fixed = "--host=127.0.0.1", f"--state-dir={state}", f"--api-key={key}"
        arguments = model, f"--kv-cache-tokens={_CACHE_TOKENS}", *flags, *fixed
        with launched("serve", *arguments, log=read_log) as (url, pid):
            asyncio.run(drive(url, pid))
    return report


def client(url: str, key: str) -> httpx2.AsyncClient:
    headers = {"x-api-key": key, "content-type": "application/json"}
    return httpx2.AsyncClient(base_url=url, headers=headers, timeout=None, trust_env=False)


class Soak:
    def __init__(self, http: httpx2.AsyncClient, pid: int, seed: int, report: Report) -> None:
        self._http, self._seed, self._report = http, seed, report
        self._server = psutil.Process(pid)
        self._errands: dict[str, Errand] = {}
        self._open: set[str] = set()
        self._watchdog = asyncio.timeout(None)

    async def run(self, seconds: float) -> None:
        """Whole rounds, and at least one."""
        self._errands, report = await offered(self._http), self._report
        start, number = time.monotonic(), 0
        while not number or report.seconds < seconds:
            number += 1
            lives = await self._watched(self._round(number))
            report.seconds = time.monotonic() - start
            if not lives:
                break
            report.memory.append((report.seconds, size := self._server.memory_info().rss))
            logger.info(
                f"{report.seconds:.0f} s: {report.requests.total():,} requests, "
                f"{sum(map(len, report.failures.values()))} failures, {size / 1e6:.1f} MB"
            )
        report.close()

    async def _watched(self, work: Coroutine[Any, Any, None]) -> bool:
        """A round waits for every visit, so one that hangs is soon the only one left."""
        try:
            async with asyncio.timeout(PATIENCE_SECONDS) as self._watchdog:
                await work
        except TimeoutError:
            for name in sorted(self._open) or ["/metrics"]:
                self._fail("hangs", f"{name}: nothing ended for {PATIENCE_SECONDS:.0f} s")
        except httpx2.HTTPError as error:
            self._fail("broken replies", f"the server is gone: {error!r}")
        except Failure as failure:
            self._fail(failure.check, str(failure))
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

        await asyncio.gather(*map(client, [iter(plan)] * CLIENTS))
        await self._audit()
        replayed = Counter[str]()
        for errand, turn, _ in plan:
            if (first := finished.get((errand, turn))) and replayed[errand] < REPLAYS_PER_ERRAND:
                replayed[errand] += 1
                again = await self._visit(errand, turn, "polite", f"alone {errand} {turn}")
                if paths := first.differences(again or Bits()):
                    self._fail("differing bits", f"{errand} {turn}: {', '.join(paths[:4])}")
        self._report.replays += replayed
        await self._audit()

    async def _visit(self, errand: str, turn: str, manner: str, salt: str | None) -> Bits | None:
        """Gives what it was told, if it stayed to the end."""
        name, bits = f"{errand} {turn}", None
        visit = Visit(self._http, manner, Dice(f"{self._seed} {name} manner"), salt)
        self._open.add(name)
        try:
            await self._errands[errand](visit, Dice(f"{self._seed} {name}"))
            bits = visit.bits
        except Left:
            pass
        except Failure as failure:
            self._fail(failure.check, f"{name}, {manner}: {failure}")
        except (httpx2.HTTPError, msgspec.DecodeError) as error:
            self._fail("broken replies", f"{name}, {manner}: {error!r}")
        self._open.remove(name)
        self._report.requests[errand] += visit.requests
        if not self._watchdog.expired():
            self._watchdog.reschedule(asyncio.get_running_loop().time() + PATIENCE_SECONDS)
        return bits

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

    def _fail(self, check: str, detail: str) -> None:
        logger.error(f"{check}: {detail}")
        self._report.failures[check].append(detail)
