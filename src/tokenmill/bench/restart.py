"""What the disk cache saves: one long prompt, before and after its server is killed."""

import asyncio
import os
import random
import signal
import tempfile
from dataclasses import dataclass, replace

from tokenmill.bench.engines import at_url, launched, serve_arguments
from tokenmill.bench.runner import read_graph
from tokenmill.bench.timing import random_tokens
from tokenmill.options import Options

PROMPT, _OUTPUT = 4000, 16
KILL_SECONDS = 1  # After the reply.


@dataclass(frozen=True)
class Restart:
    """The seconds to the first token, and whether the two replies were equal."""

    cold_seconds: float
    restarted_seconds: float
    same_tokens: bool


async def measure_restart(options: Options) -> Restart:
    prompt = random_tokens(read_graph(options.model).vocab_size, random.Random())(PROMPT)

    async def one_life(folder: str) -> tuple[float, list[int]]:
        arguments = serve_arguments(replace(options, disk_cache="auto", disk_cache_dir=folder))
        with launched("serve", *arguments) as (url, pid):
            async with at_url(url) as complete:
                times, output = await complete(prompt, _OUTPUT)
            await asyncio.sleep(KILL_SECONDS)
            os.kill(pid, signal.SIGKILL)
        return times[1] - times[0], output

    with tempfile.TemporaryDirectory() as folder:
        (cold, first), (restarted, second) = await one_life(folder), await one_life(folder)
    return Restart(cold, restarted, first == second)
