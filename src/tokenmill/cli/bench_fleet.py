"""The display of `tokenmill bench` for the workloads that start servers of their own."""

import asyncio
import json
from dataclasses import asdict, replace

from rich import box
from rich.console import Console
from rich.table import Table

from tokenmill import host
from tokenmill.cli.bench_isolation import report_isolation
from tokenmill.cli.bench_load import report_load
from tokenmill.options import Options


def report_routing(options: Options, *, as_json: bool) -> None:
    from tokenmill.bench.routing import measure_overhead, measure_policies

    options = replace(options, threads=options.threads or host.usable_cores())
    policies = asyncio.run(measure_policies(options))
    overhead = asyncio.run(measure_overhead(options))
    if as_json:
        results = {"policies": list(map(asdict, policies)), "overhead": asdict(overhead)}
        print(json.dumps({"model": options.model} | results, indent=2))
        return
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
        results = {"step_seconds": costs, "simulated": list(map(asdict, outcomes))}
        print(json.dumps({"model": options.model} | results, indent=2))
        return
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

    options = replace(options, threads=options.threads or host.usable_cores())
    results = asyncio.run(measure_split(options))
    if as_json:
        print(json.dumps({"model": options.model, "results": list(map(asdict, results))}, indent=2))
        return
    headings = (
        "streams' gap, ms\np50 / p99 / most",
        "streams'\ntokens/s",
        "long prompt's\nfirst token, s",
    )
    table = Table("", *headings, "then its\nsecond, s", box=box.SIMPLE_HEAD)
    for each in results:
        table.add_row(
            each.name,
            " / ".join(f"{ms:.0f}" for ms in each.gap_ms.values()),
            f"{each.stream_tokens_per_second:.1f}",
            f"{each.first_token_seconds:.2f}",
            f"{each.second_token_seconds:.2f}",
        )
    print(f"{options.model}, on two workers")
    Console().print(table)


FLEET_WORKLOADS = {
    "routing": report_routing,
    "split": report_split,
    "simulation": report_simulation,
    "load": report_load,
    "isolation": report_isolation,
}
