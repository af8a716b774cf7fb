"""One key plays the hostile scenarios, while a well-behaved key checks that it is still served."""

import asyncio
import time
from collections.abc import Callable

import httpx2

from tokenmill.bench.isolation.scenarios import SCENARIOS, Target, playing
from tokenmill.bench.isolation.sender import Sender
from tokenmill.bench.soak import scenarios
from tokenmill.bench.soak.bits import Bits
from tokenmill.bench.soak.client import Left, Visit, judged
from tokenmill.bench.soak.random_requests import Dice
from tokenmill.bench.soak.report import Report

SCENARIO_SECONDS = 3.0  # At least.
PATIENCE_SECONDS = 60.0
_ERRANDS = scenarios.completion, scenarios.chat, scenarios.grammar, scenarios.message


class HostileTraffic:
    """`http` has the well-behaved key."""

    def __init__(self, http: httpx2.AsyncClient, hostile_key: str, report: Report) -> None:
        self._http, self._hostile_key, self._report = http, hostile_key, report

    async def round(self, dice: Dice, progress: Callable[[], None]) -> None:
        """Plays each scenario once, on any chat model. `progress` is called after each."""
        cards = (await self._http.get("/v1/models")).raise_for_status().json()["data"]
        chatting = await scenarios.chat_models(self._http, cards)
        targets = [Target(c["id"], c["max_model_len"]) for c in cards if c["id"] in chatting]
        for name in dice.sample([*SCENARIOS], len(SCENARIOS)) if targets else ():
            await self._play(name, dice.choice(targets), dice)
            (await self._http.get("/health")).raise_for_status()
            progress()

    async def _play(self, name: str, target: Target, dice: Dice) -> None:
        """The well-behaved key makes one visit before the scenario, and repeats it throughout."""
        report, label = self._report, f"beside {name} on {target.name}"
        errand, seed = dice.choice(_ERRANDS), dice.random()

        async def visit() -> Bits | None:
            """Each has a fresh cache salt, so that it is computed again."""
            visit = Visit(self._http, "polite", Dice(), f"bystander {report.bystander_visits}")
            report.bystander_visits += 1
            try:
                with judged(report, label):
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        await errand([target.name], visit, Dice(seed))
                    return visit.bits
            except TimeoutError:
                report.fail("starved key", f"{label}: no answer in {PATIENCE_SECONDS:.0f} s")
            except Left:  # Its prompt is past the context.
                pass
            return None

        play, sender = SCENARIOS[name](target), Sender(str(self._http.base_url), self._hostile_key)
        before = await visit()
        async with playing(play, sender):
            end = time.monotonic() + SCENARIO_SECONDS
            while True:
                await asyncio.sleep(SCENARIO_SECONDS / 6)
                if (again := await visit()) and before and (paths := before.differences(again)):
                    report.fail("differing bits", f"{label}: {', '.join(paths[:4])}")
                if time.monotonic() > end:
                    break
        report.hostile[name] += sender.statuses
        for status in sender.statuses:
            if status.startswith("5"):
                error = sender.errors.get(status, "")[:300]
                report.fail("5xx", f"{name} on {target.name} got {status}: {error}")
