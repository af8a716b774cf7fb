"""The display of `tokenmill bench --workload load`."""

import asyncio
import json
import logging
import tempfile
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table

from tokenmill.options import Options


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
        lists = {"growth": list(map(asdict, growth)), "refusals": list(map(asdict, refusals))}
        print(json.dumps({"model": options.model, "crowd": asdict(crowd)} | lists, indent=2))
        return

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
