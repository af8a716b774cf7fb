"""Runs workloads, in turns with a probe of the machine and with any peer."""

import logging
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokenmill.backends.graph import Graph
from tokenmill.bench.timing import Complete, Timing, run
from tokenmill.estimate.limit import Precision, Rates, least_seconds
from tokenmill.estimate.probe import Probe
from tokenmill.estimate.workloads import FIGURES, Workload
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.options import Options
from tokenmill.weights.source import open_source

logger = logging.getLogger(__name__)

# Folders that hold only a config.json, for random weights.
SHAPES = {folder.name: folder for folder in sorted(Path(__file__).with_name("shapes").iterdir())}
_USUAL_VOCABULARY = 32_000  # For a server whose model we cannot look up.
# A probe lasts as long as its run, within these bounds. One pass over its memory takes about 30 ms.
_MIN_PROBE_SECONDS, _MAX_PROBE_SECONDS = 0.5, 10.0


@dataclass(frozen=True)
class PeerFigure:
    """A peer's median speed, and the median and range of our speed over its, pair by pair."""

    tokens_per_second: float
    ratio: float
    min_ratio: float
    max_ratio: float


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
    int4_gop_per_second: float
    peer: PeerFigure | None


@dataclass(frozen=True)
class _Round:
    """The peer's run, ours and a probe, taken one after another."""

    theirs: Timing | None
    ours: Timing
    rates: Rates


def with_shape(options: Options) -> Options:
    """If the model is a shape's name, options for that shape with random weights."""
    if options.model in SHAPES:
        return replace(options, model=str(SHAPES[options.model]), load_format="dummy")
    return options


def read_graph(model: str) -> Graph:
    return Graph(build_model(Config(open_source(model).config())))


def read_precision(options: Options, graph: Graph | None) -> Precision:
    as_stored = options.quantization == "none" and options.load_format != "dummy"
    codings = (
        open_source(options.model).codings(graph.tensor_shapes()) if graph and as_stored else {}
    )
    return Precision.of(options, codings)


async def measure(
    complete: Complete,
    probe: Probe,
    graph: Graph | None,
    bits: Precision,
    names: list[str],
    runs: int,
    peer: Complete | None = None,
) -> list[Figure]:
    vocabulary = graph.vocab_size if graph else _USUAL_VOCABULARY

    async def warm_up(workload: Workload) -> None:
        for engine in filter(None, (peer, complete)):
            await run(engine, vocabulary, workload)

    async def take_round(workload: Workload) -> _Round:
        # Our run is in the middle, so that it is next in time to both things that it is divided by.
        theirs = await run(peer, vocabulary, workload) if peer else None
        ours = await run(complete, vocabulary, workload)
        seconds = min(max(ours.seconds("whole"), _MIN_PROBE_SECONDS), _MAX_PROBE_SECONDS)
        return _Round(theirs, ours, probe.measure(seconds))

    rounds: dict[Workload, list[_Round]] = {}
    await warm_up(Workload(32, 8))
    for name in names:
        workload = FIGURES[name][0]
        if probe.rehearse and workload not in rounds:
            await warm_up(workload)
        while len(done := rounds.setdefault(workload, [])) < runs:
            logger.info(f"{name}: run {len(done) + 1} of {runs}")
            done.append(await take_round(workload))
    return [_figure(name, graph, bits, rounds[FIGURES[name][0]]) for name in names]


def _figure(name: str, graph: Graph | None, bits: Precision, rounds: list[_Round]) -> Figure:
    workload, kind = FIGURES[name]
    timings, rates = [each.ours for each in rounds], [each.rates for each in rounds]
    tokens = workload.tokens(kind)
    speeds = [tokens / timing.seconds(kind) for timing in timings]
    limit = share = peer = None
    if graph:
        limits = [tokens / least_seconds(graph, r, workload, kind, bits) for r in rates]
        limit = statistics.median(limits)
        share = statistics.median(a / b for a, b in zip(speeds, limits, strict=True))
    if theirs := [tokens / each.theirs.seconds(kind) for each in rounds if each.theirs]:
        ratios = [a / b for a, b in zip(speeds, theirs, strict=True)]
        peer = PeerFigure(
            statistics.median(theirs), statistics.median(ratios), min(ratios), max(ratios)
        )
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
        statistics.median(r.int4_operations for r in rates) / 1e9,
        peer,
    )


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1000 * float(np.percentile(seconds, p)) for p in (50, 90, 99) if seconds}
