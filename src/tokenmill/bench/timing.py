"""Runs one workload on fresh random token ids, and times it."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tokenmill.estimate.workloads import Measure, Workload

# Asks for this many tokens after a prompt. Gives its times, as in `Timing`, and the tokens.
Complete = Callable[[list[int], int], Awaitable[tuple[list[float], list[int]]]]


@dataclass(frozen=True)
class Timing:
    """For each request: when it was sent, then when each chunk of tokens came."""

    requests: list[list[float]]

    def seconds(self, measure: Measure) -> float:
        sent, first, *_ = times = self.requests[0]
        whole = max(map(max, self.requests)) - min(map(min, self.requests))
        return {"prefill": first - sent, "decode": times[-1] - first, "whole": whole}[measure]

    def first_token_waits(self) -> list[float]:
        return [times[1] - times[0] for times in self.requests]

    def token_gaps(self) -> list[float]:
        return [b - a for times in self.requests for a, b in itertools.pairwise(times[1:])]


def random_tokens(vocabulary: int, rng: random.Random) -> Callable[[int], list[int]]:
    """A source of token ids. It avoids control tokens, which sit at a vocabulary's two ends."""
    return lambda count: rng.choices(range(vocabulary // 8, vocabulary * 7 // 8), k=count)


async def run(complete: Complete, vocabulary: int, workload: Workload) -> Timing:
    fresh = random_tokens(vocabulary, random.Random())
    prefix, requests = fresh(workload.prefix), []

    async def converse() -> None:
        history = prefix.copy()
        for _ in range(workload.turns):
            history += fresh(workload.new)
            times, output = await complete(history, workload.output)
            requests.append(times)
            # A server that does not return ids has to read stand-ins for its own answer.
            history += output or fresh(workload.output)

    await asyncio.gather(*(converse() for _ in range(workload.streams)))
    return Timing(requests)
