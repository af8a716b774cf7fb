"""The order and arithmetic of a benchmark's rounds, on scripted clocks."""

import asyncio
from types import SimpleNamespace

import pytest

from tokenmill.bench.runner import SHAPES, PeerFigure, measure, read_graph
from tokenmill.estimate import cpu_probe
from tokenmill.estimate.limit import Precision, Rates
from tokenmill.estimate.workloads import FIGURES, default_names


def bench(ours, theirs=None, slowdowns=None):
    """Runs `prefill` on engines that take these seconds. Gives its figure and the events."""
    events, slowdowns = [], iter(slowdowns or [1] * len(ours))

    def engine(name, seconds):
        seconds = iter([1, *seconds])  # The first is the warm-up.

        async def complete(prompt, tokens):
            events.append(name)
            return [0, next(seconds)], []

        return complete

    def rates(seconds):
        events.append(seconds)
        return Rates(*[1e12 / next(slowdowns)] * 4)

    probe = SimpleNamespace(rehearse=False, measure=rates)
    graph, peer = read_graph(str(SHAPES["llama-3.2-1b"])), theirs and engine("theirs", theirs)
    [figure] = asyncio.run(
        measure(engine("ours", ours), probe, graph, Precision(), ["prefill"], len(ours), peer)
    )
    return figure, events


def test_a_probe_follows_each_run_and_lasts_as_long_within_bounds():
    figure, events = bench([0.01, 3, 600])
    assert events == ["ours", "ours", 0.5, "ours", 3, "ours", 10]
    assert figure.peer is None


def test_a_share_holds_when_the_probes_slow_down_with_their_runs():
    (quiet, _), (busy, _) = bench([2, 2, 2]), bench([2, 8, 4], slowdowns=[1, 4, 2])
    assert busy.tokens_per_second == quiet.tokens_per_second / 2
    assert busy.share_of_limit == pytest.approx(quiet.share_of_limit)


def test_the_ratio_to_a_peer_is_the_median_of_the_pairs():
    figure, events = bench([1, 2, 4], [3, 1, 8])
    assert events == ["theirs", "ours", *(e for s in (1, 2, 4) for e in ("theirs", "ours", s))]
    # The ratio of the two medians would be 1.5.
    assert figure.peer == PeerFigure(512 / 3, pytest.approx(2), 0.5, pytest.approx(3))


def test_probes_share_the_time_and_give_mean_rates(monkeypatch):
    calls = []
    clock = SimpleNamespace(perf_counter=lambda: sum(seconds for _, seconds in calls))
    monkeypatch.setattr(cpu_probe, "time", clock)

    def work(name, *seconds):
        seconds = iter(seconds)
        return lambda: calls.append((name, next(seconds))) or 12

    assert cpu_probe.mean_rates([work("a", 1, 1, 4), work("b", 3, 3)], 12) == [6, 4]
    assert [name for name, _ in calls] == list("abaab")
    assert cpu_probe.mean_rates([work("a", 2), work("b", 3)], 0) == [6, 4]


def test_the_longest_workload_runs_only_when_named():
    assert FIGURES.keys() - default_names("cuda") == {"decode_16k"}
    assert FIGURES.keys() - default_names("cpu") == {"decode_16k", "batch_128"}
