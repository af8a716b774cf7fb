"""Runs workloads, with a probe of the machine before and after each."""

import logging
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenmill.backends.graph import Graph
from tokenmill.bench.timing import Complete, Timing, run
from tokenmill.estimate.limit import Precision, Rates, least_seconds
from tokenmill.estimate.probe import Probe
from tokenmill.estimate.workloads import FIGURES, Workload
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.options import WEIGHT_BITS, Options
from tokenmill.weights.source import open_source

logger = logging.getLogger(__name__)

# Folders that hold only a config.json, for random weights.
SHAPES = {folder.name: folder for folder in sorted(Path(__file__).with_name("shapes").iterdir())}
_USUAL_VOCABULARY = 32_000  # For a server whose model we cannot look up.


@dataclass(frozen=True)
class Figure:
    """One workload's result. Rates are medians over the runs, and percentiles pool them."""

    name: str
    tokens_per_second: float
    limit: float | None
    share_of_limit: float | None
    first_token_ms: dict[str, float]
    between_tokens_ms: dict[str, float]
    read_gb_per_second: float
    gflop_per_second: float
    quantised_gop_per_second: float


def read_graph(model: str) -> Graph:
    return Graph(build_model(Config(open_source(model).config())))


def read_precision(options: Options, graph: Graph | None) -> Precision:
    """For a quantised file, that of most of its tensors."""
    bits = WEIGHT_BITS[options.quantization]
    if bits == 16 and graph and options.load_format != "dummy":
        codings = open_source(options.model).codings(graph.tensor_shapes())
        bits = statistics.mode([coding.bits for coding in codings.values()] or [16])
    return Precision(bits, options.cache_bits(bits))


async def measure(
    complete: Complete,
    probe: Probe,
    graph: Graph | None,
    bits: Precision,
    names: list[str],
    runs: int,
) -> list[Figure]:
    vocabulary = graph.vocab_size if graph else _USUAL_VOCABULARY
    results: dict[Workload, list[tuple[Timing, Rates]]] = {}
    await run(complete, vocabulary, Workload(32, 8))  # A warm-up.
    for name in names:
        workload = FIGURES[name][0]
        if probe.rehearse and workload not in results:
            await run(complete, vocabulary, workload)
        while len(done := results.setdefault(workload, [])) < runs:
            logger.info(f"{name}: run {len(done) + 1} of {runs}")
            before = probe.measure()
            timing = await run(complete, vocabulary, workload)
            done.append((timing, before.best_of(probe.measure())))
    return [_figure(name, graph, bits, results[FIGURES[name][0]]) for name in names]


def _figure(
    name: str, graph: Graph | None, bits: Precision, results: list[tuple[Timing, Rates]]
) -> Figure:
    workload, kind = FIGURES[name]
    timings, rates = zip(*results, strict=True)
    speeds = [workload.tokens(kind) / timing.seconds(kind) for timing in timings]
    limit = share = None
    if graph:
        limits = [
            workload.tokens(kind) / least_seconds(graph, r, workload, kind, bits) for r in rates
        ]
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
        statistics.median(r.quantised_operations for r in rates) / 1e9,
    )


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1000 * float(np.percentile(seconds, p)) for p in (50, 90, 99) if seconds}
