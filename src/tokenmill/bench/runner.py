"""Runs workloads against a server, with a probe of the machine before and after each."""

import contextlib
import logging
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.graph import Graph
from tokenmill.bench.limit import Probe, Rates, least_seconds
from tokenmill.bench.workloads import FIGURES, Timing, Workload, run
from tokenmill.client import Client
from tokenmill.errors import SetupError
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.weights.files import read_json
from tokenmill.weights.hub import ModelSource

logger = logging.getLogger(__name__)

_USUAL_VOCABULARY = 32_000  # For a server whose model we cannot look up.


@dataclass(frozen=True)
class Figure:
    """Rates and the share are medians over the runs; the percentiles pool them."""

    name: str
    tokens_per_second: float
    limit: float | None
    share_of_limit: float | None
    first_token_ms: dict[str, float]
    between_tokens_ms: dict[str, float]
    read_gb_per_second: float
    gflop_per_second: float


def read_graph(model: str) -> Graph:
    return Graph(build_model(Config(read_json(ModelSource(model).folder / "config.json"))))


@contextlib.contextmanager
def own_server(model: str, threads: int) -> Iterator[str]:
    """Serves the model on a free loopback port, and gives its URL."""
    command = [sys.executable, "-m", "tokenmill", "serve", "--port=0", f"--threads={threads}"]
    with subprocess.Popen([*command, "--", model], stderr=subprocess.PIPE, text=True) as server:
        try:
            line = ""
            for line in server.stderr or ():
                if url := re.search(r"http://127\.0\.0\.1:\d+", line):
                    yield url[0]
                    return
            raise SetupError(line.strip().removeprefix("error: ") or "the server did not start")
        finally:
            server.terminate()


async def measure(
    url: str, model: str, graph: Graph | None, names: list[str], runs: int, threads: int
) -> list[Figure]:
    probe = Probe(threads)
    vocabulary = graph.vocab_size if graph else _USUAL_VOCABULARY
    results: dict[Workload, list[tuple[Timing, Rates]]] = {}
    async with contextlib.aclosing(Client(url)) as client:
        await run(client, model, vocabulary, Workload(32, 8))  # A warm-up.
        for name in names:
            workload = FIGURES[name][0]
            while len(done := results.setdefault(workload, [])) < runs:
                logger.info(f"{name}: run {len(done) + 1} of {runs}")
                before = probe.measure()
                timing = await run(client, model, vocabulary, workload)
                done.append((timing, before.best_of(probe.measure())))
    return [_figure(name, graph, results[FIGURES[name][0]]) for name in names]


def _figure(name: str, graph: Graph | None, results: list[tuple[Timing, Rates]]) -> Figure:
    workload, kind = FIGURES[name]
    timings, rates = zip(*results, strict=True)
    speeds = [workload.tokens(kind) / timing.seconds(kind) for timing in timings]
    limit = share = None
    if graph:
        limits = [workload.tokens(kind) / least_seconds(graph, r, workload, kind) for r in rates]
        limit = statistics.median(limits)
        share = statistics.median(a / b for a, b in zip(speeds, limits, strict=True))
    return Figure(
        name,
        statistics.median(speeds),
        limit,
        share,
        _percentiles([wait for timing in timings for wait in timing.first_token_waits()]),
        _percentiles([gap for timing in timings for gap in timing.token_gaps()]),
        statistics.median(r.bytes for r in rates) / 1e9,
        statistics.median(r.operations for r in rates) / 1e9,
    )


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1000 * float(np.percentile(seconds, p)) for p in (50, 90, 99) if seconds}
