"""What long prompts do to running streams, on two workers that split them and two that do not."""

import asyncio
import itertools
import logging
import random
import secrets
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenmill.bench.engines import at_url, fleet
from tokenmill.bench.runner import read_graph
from tokenmill.bench.timing import Complete, random_tokens
from tokenmill.options import Options

logger = logging.getLogger(__name__)

_STREAMS, _STREAM_PROMPT, _STREAM_OUTPUT = 4, 16, 512
_PROMPTS, _PROMPT, _OUTPUT = 3, 4096, 8
_ROLES = {"split": ("prefill", "decode"), "unsplit": ("both", "both")}


@dataclass(frozen=True)
class Gaps:
    name: str
    gap_ms: dict[str, float]  # Between two tokens of a stream, while the long prompts run.
    stream_tokens_per_second: float
    # Medians of the long prompts. If split, the second token waits for the whole transfer.
    first_token_seconds: float
    second_token_seconds: float


async def measure_split(options: Options) -> list[Gaps]:
    fresh, results = random_tokens(read_graph(options.model).vocab_size, random.Random(0)), []
    secret = f"--cluster-secret={secrets.token_hex()}"
    for name, roles in _ROLES.items():
        logger.info(f"split: {name}")
        with fleet(options, [f"--role={role}" for role in roles], secret) as (url, *_):
            async with at_url(url) as complete:
                results.append(await _run(name, complete, fresh))
    return results


async def _run(name: str, complete: Complete, fresh: Callable[[int], list[int]]) -> Gaps:
    """A long prompt arrives as the one before it ends."""
    streams, long = list[list[float]](), list[list[float]]()

    async def stream() -> None:
        while len(long) < _PROMPTS:
            times, _ = await complete(fresh(_STREAM_PROMPT), _STREAM_OUTPUT)
            streams.append(times[1:])

    async def prompts() -> None:
        await complete(fresh(_STREAM_PROMPT), 32)  # By then the streams are under way.
        for _ in range(_PROMPTS):
            long.append((await complete(fresh(_PROMPT), _OUTPUT))[0])

    await asyncio.gather(*(stream() for _ in range(_STREAMS)), prompts())
    start, end = long[0][0], long[-1][-1]
    pairs = (pair for times in streams for pair in itertools.pairwise(times))
    gaps = [1000 * (after - before) for before, after in pairs if start < after and before < end]
    return Gaps(
        name,
        {f"p{rank}": float(np.percentile(gaps, rank)) for rank in (50, 99, 100)},
        len(gaps) / (end - start),
        statistics.median(times[1] - times[0] for times in long),
        statistics.median(times[2] - times[1] for times in long),
    )
