"""The display of `tokenmill bench` for the workloads that start servers of their own."""

import asyncio
import json
import logging
import math
import signal
import tempfile
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from tokenmill.errors import SetupError
from tokenmill.options import Options, format_size

if TYPE_CHECKING:
    from tokenmill.bench.isolation.measure import FirstToken, IsolationResult

logger = logging.getLogger(__name__)

Row = dict[str, str]  # Each cell, by its column's heading.


def _table(rows: list[Row], **style: Any) -> Table:
    table = Table(*rows[0], box=box.SIMPLE_HEAD, **style)
    for row in rows:
        table.add_row(*row.values())
    return table


def print_json(options: Options, **results: object) -> None:
    print(json.dumps({"model": options.model} | results, indent=2, default=asdict))


def report_routing(options: Options, *, as_json: bool) -> None:
    from tokenmill.bench.routing import measure_overhead, measure_policies

    policies = asyncio.run(measure_policies(options))
    overhead = asyncio.run(measure_overhead(options))
    if as_json:
        return print_json(options, policies=policies, overhead=overhead)
    table = Table("", "tokens/s", "hit rate", "tokens/s from cold", box=box.SIMPLE_HEAD)
    for each in policies:
        speeds = f"{each.tokens_per_second:.1f}", f"{each.tokens_per_second_from_cold:.1f}"
        table.add_row(each.name, speeds[0], f"{each.hit_rate:.0%}", speeds[1])
    print(f"{options.model}, on two workers")
    Console().print(table)
    print(
        f"the router adds {overhead.added_ms:.2f} ms to the {overhead.direct_ms:.1f} ms of a "
        f"cached chat of {overhead.prompt_tokens:,} tokens"
    )


def report_simulation(options: Options, *, as_json: bool) -> None:
    from tokenmill.bench.simulation import measure_steps, simulate

    costs = asyncio.run(measure_steps(options))
    outcomes = list(simulate(costs))
    if as_json:
        return print_json(options, step_seconds=costs, simulated=outcomes)
    headings = "hit rate", "tokens/s", "first token, s", "a pick, ms\np50 / p99"
    table = Table("workers", "policy", *headings, box=box.SIMPLE_HEAD)
    for each in outcomes:
        picks = each.pick_ms.values() if each.policy == "picker" else ()
        table.add_row(
            f"{each.workers}",
            each.policy,
            f"{each.hit_rate:.1%}",
            f"{each.tokens_per_second:,.0f}",
            f"{each.first_token_seconds:.1f}",
            " / ".join(f"{ms:.2f}" for ms in picks),
        )
    steps = ", ".join(f"{1000 * seconds:.0f} ms for {rows}" for rows, seconds in costs.items())
    print(f"A simulation, not a run. A step of {options.model}, measured by its rows: {steps}")
    Console(width=140).print(table)


def report_split(options: Options, *, as_json: bool) -> None:
    from tokenmill.bench.split import measure_split

    results = asyncio.run(measure_split(options))
    if as_json:
        return print_json(options, results=results)
    rows = [
        {
            "": each.name,
            "streams' gap, ms\np50 / p99 / most": " / ".join(
                f"{ms:.0f}" for ms in each.gap_ms.values()
            ),
            "streams'\ntokens/s": f"{each.stream_tokens_per_second:.1f}",
            "long prompt's\nfirst token, s": f"{each.first_token_seconds:.2f}",
            "then its\nsecond, s": f"{each.second_token_seconds:.2f}",
        }
        for each in results
    ]
    print(f"{options.model}, on two workers")
    Console().print(_table(rows))


def report_restart(options: Options, *, as_json: bool) -> None:
    from tokenmill.bench.restart import PROMPT, measure_restart
    from tokenmill.bench.runner import with_shape

    result = asyncio.run(measure_restart(with_shape(options)))
    if as_json:
        return print_json(options, result=result)
    print(
        f"{options.model}: the first token after {PROMPT:,} takes {result.cold_seconds:.2f} s, and "
        f"after a kill {result.restarted_seconds:.2f} s, which is "
        f"{result.cold_seconds / result.restarted_seconds:.0f} times sooner; "
        f"the replies {'are equal' if result.same_tokens else 'DIFFER'}"
    )


def report_load(options: Options, *, as_json: bool) -> None:
    import psutil

    from tokenmill.bench.engines import launched, serve_arguments
    from tokenmill.bench.load import streams
    from tokenmill.bench.load.growth import measure_growth
    from tokenmill.bench.load.refusals import measure_refusals
    from tokenmill.bench.load.tiny_model import tiny_model

    logging.getLogger("tokenmill").setLevel(logging.WARNING)  # Or each request would log a line.
    streams.allow_connections()
    with tiny_model(options) as small, tempfile.TemporaryDirectory() as state:
        flags = f"--max-open-requests={streams.STREAMS}", f"--state-dir={state}"
        with launched("serve", *serve_arguments(small, *flags)) as (url, pid):
            refusals = measure_refusals(url, server := psutil.Process(pid))
            crowd = asyncio.run(streams.measure_streams(url, server))
        growth = asyncio.run(measure_growth(small))
    if as_json:
        return print_json(options, crowd=crowd, growth=growth, refusals=refusals)

    print(f"{options.model}'s tokenizer and template, on a tiny network")
    print(f"streams by status: {crowd.streams}; the excess: {crowd.excess}")
    print(
        f"/health with {crowd.still_open:,} open: "
        + "; ".join(
            f"{name} {ms:.1f} ms ({crowd.health_cpu_ms[name]:.0f} of CPU)"
            for name, ms in crowd.health_ms.items()
        )
    )
    headings = "CPU ms", "at 10x", "ratio", "peak MB", "at 10x", "ratio"
    sizes = Table("", *headings, box=box.SIMPLE_HEAD)
    for each in growth:
        pairs = each.cpu_ms, [size / 1e6 for size in each.peak_bytes]
        sizes.add_row(each.name, *(f"{n:.1f}" for a, b in pairs for n in (a, b, b / a)))
    limits = Table("", "status", "ms", "CPU ms", box=box.SIMPLE_HEAD)
    for one in refusals:
        limits.add_row(one.name, f"{one.status}", f"{one.ms:.0f}", f"{one.cpu_ms:.0f}")
    Console().print(sizes, limits)


def report_isolation(options: Options, names: list[str] | None = None, *, as_json: bool) -> None:
    import msgspec  # Only here, since a GPU's machine may lack it.

    from tokenmill.bench.isolation.measure import measure_isolation, memory_cap
    from tokenmill.bench.isolation.scenarios import SCENARIOS

    if unknown := [name for name in names or () if name not in SCENARIOS]:
        raise SetupError(f"there is no scenario {unknown[0]!r}; use one of {', '.join(SCENARIOS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or a server would outlive it.
    cap, results = memory_cap(options), []
    for result in measure_isolation(options, names or [*SCENARIOS], cap):
        logger.info(f"{result.scenario}: {_verdict(result)}")
        results.append(result)
    if as_json:  # msgspec writes an infinite wait as null.
        header = {"model": options.model, "threads": options.threads, "cap_bytes": cap}
        report = msgspec.json.encode(header | {"scenarios": list(map(_record, results))})
        print(msgspec.json.format(report).decode())
        return
    print(f"{options.model} on {options.threads} threads, capped at {format_size(cap)}")
    Console(width=160).print(_table(list(map(_scenario_row, results)), collapse_padding=True))
    if rows := [_wait_row(one.scenario, wait) for one in results for wait in one.first_tokens]:
        Console(width=160).print(_table(rows))


def _record(result: "IsolationResult") -> dict[str, Any]:
    record: dict[str, Any] = asdict(result) | {"misses": result.misses()}
    record["cost"]["refusal_cpu_seconds"] = result.cost.refusal_cpu_seconds()
    record["cost"]["memory_per_byte"] = result.cost.memory_per_byte()
    record["harm"]["speed_share"] = result.harm.speed_share()
    return record


def _scenario_row(result: "IsolationResult") -> Row:
    cost, harm = result.cost, result.harm
    return {
        "scenario": result.scenario,
        "statuses": ", ".join(f"{status} ({n})" for status, n in sorted(cost.statuses.items())),
        "CPU s for\na refusal": _number(cost.refusal_cpu_seconds(), 2),
        "memory for\na body's byte": _number(cost.memory_per_byte(), 1),
        "at rest\nafter, s": _number(cost.rest_seconds, 1),
        "lived": "yes" if result.lived else "no",
        "peak\nMB": f"{result.peak_bytes / 1e6:.0f}",
        "other key's\nchat, s": _number(harm.chat_seconds, 2),
        "its stream,\ntokens/s": f"{harm.tokens_per_second:.1f}",
        "alone": f"{harm.tokens_per_second_alone:.1f}",
        "share": f"{harm.speed_share():.0%}",
        "targets": _verdict(result),
    }


def _wait_row(scenario: str, wait: "FirstToken") -> Row:
    return {
        "scenario": scenario,
        "prompt's\ntokens": f"{wait.prompt_tokens}",
        "other key's\nfirst token, ms": _number(1000 * wait.seconds, 0),
        "beside\none stream": _number(1000 * wait.seconds_beside_one_stream, 0),
        "ratio": _number(wait.ratio(), 1),
    }


def _number(value: float | None, decimals: int) -> str:
    if value is None:
        return ""
    return f"{value:.{decimals}f}" if math.isfinite(value) else "never"


def _verdict(result: "IsolationResult") -> str:
    return f"missed: {', '.join(misses)}" if (misses := result.misses()) else "met"


FLEET_WORKLOADS = {
    "routing": report_routing,
    "split": report_split,
    "restart": report_restart,
    "simulation": report_simulation,
    "load": report_load,
    "isolation": report_isolation,
}
