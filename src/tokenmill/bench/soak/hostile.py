"""One key plays the hostile scenarios, while a well-behaved key checks that it is still served."""

import asyncio
import time
from collections.abc import Callable

import httpx2

from tokenmill.bench.isolation.scenarios import SCENARIOS, ServedModel, playing
from tokenmill.bench.isolation.sender import Sender
from tokenmill.bench.soak import scenarios
from tokenmill.bench.soak.client import ReplyBits, SoakClient, recording_failures
from tokenmill.bench.soak.random_requests import RandomRequests
from tokenmill.bench.soak.report import Report

SCENARIO_SECONDS = 3.0  # At least.
PATIENCE_SECONDS = 60.0
_BYSTANDER_SCENARIOS = scenarios.completion, scenarios.chat, scenarios.grammar, scenarios.message


class HostileTraffic:
    """Plays the isolation benchmark's scenarios. `http` has the well-behaved key."""

    def __init__(self, http: httpx2.AsyncClient, hostile_key: str, report: Report) -> None:
        self._http, self._hostile_key, self._report = http, hostile_key, report

    async def round(self, rng: RandomRequests, progress: Callable[[], None]) -> None:
        """Plays each scenario once, on any chat model. `progress` is called after each."""
        listed = (await self._http.get("/v1/models")).raise_for_status().json()["data"]
        chatting = await scenarios.chat_models(self._http, listed)
        targets = [ServedModel(c["id"], c["max_model_len"]) for c in listed if c["id"] in chatting]
        for name in rng.sample([*SCENARIOS], len(SCENARIOS)) if targets else ():
            await self._play(name, rng.choice(targets), rng)
            (await self._http.get("/health")).raise_for_status()
            progress()

    async def _play(self, name: str, target: ServedModel, rng: RandomRequests) -> None:
        """The well-behaved key runs one client before the traffic starts, and again throughout."""
        report, label = self._report, f"beside {name} on {target.name}"
        scenario, seed = rng.choice(_BYSTANDER_SCENARIOS), rng.random()

        async def run_bystander() -> ReplyBits | None:
            """Each has a fresh cache salt, so that it is computed again."""
            salt = f"bystander {report.bystander_clients}"
            client = SoakClient(self._http, "polite", RandomRequests(), salt)
            report.bystander_clients += 1
            try:
                with recording_failures(report, label):
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        await scenario([target.name], client, RandomRequests(seed))
                    return client.bits
            except TimeoutError:
                report.fail("starved key", f"{label}: no answer in {PATIENCE_SECONDS:.0f} s")
            return None

        play, sender = SCENARIOS[name](target), Sender(str(self._http.base_url), self._hostile_key)
        before = await run_bystander()
        async with playing(play, sender):
            end = time.monotonic() + SCENARIO_SECONDS
            while True:
                await asyncio.sleep(SCENARIO_SECONDS / 6)
                again = await run_bystander()
                if again and before and (paths := before.differences(again)):
                    report.fail("differing bits", f"{label}: {', '.join(paths[:4])}")
                if time.monotonic() > end:
                    break
        report.hostile[name] += sender.statuses
        for status in sender.statuses:
            if status.startswith("5"):
                error = sender.errors.get(status, "")[:300]
                report.fail("5xx", f"{name} on {target.name} got {status}: {error}")
