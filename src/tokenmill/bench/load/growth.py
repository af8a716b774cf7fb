"""What ten times the usual prompt, tool list and batch file cost, in this process."""

import gc
import itertools
import json
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx2

from tokenmill.batch.ledger import Ledger
from tokenmill.batch.runner import run
from tokenmill.bench.load.tiny_model import chat, tool
from tokenmill.errors import RequestError
from tokenmill.options import Options
from tokenmill.protocols.fields import Json
from tokenmill.server.app import create_worker
from tokenmill.server.model_registry import list_models
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store

TURNS, TURN_CHARACTERS, TOOLS, LINES = 5, 600, 20, 200  # The usual.
_RUNS = 3
_CHAT = "/v1/chat/completions"

Job = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Growth:
    """Each figure is for the usual size, and for ten times that."""

    name: str
    cpu_ms: list[float]
    peak_bytes: list[int]  # Python's and numpy's.


async def measure_growth(options: Options) -> list[Growth]:
    registry, fresh = list_models(options, {"m": options.model}, {}), itertools.count(10**6)
    service, brief = registry.models[0].load(), {"max_tokens": 4, "temperature": 0}

    def request(body: Json) -> Job:
        content = json.dumps(body | brief).encode()

        async def send() -> None:
            if (reply := await http.post(_CHAT, content=content)).is_error:
                raise RequestError(f"the benchmark's request was refused: {reply.text}")

        return send

    def prompt(times: int) -> Job:
        return request(chat(TURNS * times, TURN_CHARACTERS))

    def tools(times: int) -> Job:
        """The last is new each time, so that the grammar is compiled and the prompt is cached."""
        some = [*map(tool, range(TOOLS * times - 1)), tool(next(fresh))]
        return request(chat(1, 20) | {"tools": some, "tool_choice": "required"})

    def batch(times: int) -> Job:
        file, line = Path(folder, f"{next(fresh)}"), {"url": _CHAT, "body": chat(1, 20) | brief}
        lines = (json.dumps(line | {"custom_id": f"{n}"}) for n in range(LINES * times))
        file.write_text("\n".join(lines))

        async def work() -> None:
            ledger = Ledger("m", file, file.with_suffix(".out"))
            await run(service, "m", ledger, 2 * options.max_num_seqs, lambda: None)
            if ledger.failures:
                raise RequestError(f"{ledger.failures} lines of the benchmark's batch failed")

        return work

    with tempfile.TemporaryDirectory() as folder:
        app = create_worker(registry, Settings(), Store(folder, 1))
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app),
            base_url="http://localhost",
            headers={"content-type": "application/json"},
        ) as http:
            results = []
            for make in prompt, tools, batch:
                (cpu, peak), (cpu_10, peak_10) = [await _cost(partial(make, n)) for n in (1, 10)]
                results.append(Growth(make.__name__, [cpu, cpu_10], [peak, peak_10]))
    return results


async def _cost(make: Callable[[], Job]) -> tuple[float, int]:
    """A first run fills the prefix cache, which leaves the model next to nothing to do."""
    seconds = []
    for _ in range(1 + _RUNS):
        job = make()
        gc.collect()
        start = time.process_time()
        await job()
        seconds.append(time.process_time() - start)
    job = make()
    tracemalloc.start()
    try:
        await job()
        return 1000 * statistics.median(seconds[1:]), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
