"""The display of `tokenmill bench`."""

import asyncio
import contextlib
import json
import logging
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table

from tokenmill import host
from tokenmill.backends.native.machine import instruction_set
from tokenmill.bench.runner import Figure, measure, own_server, read_graph
from tokenmill.bench.workloads import FIGURES
from tokenmill.client import first_model
from tokenmill.errors import SetupError

logger = logging.getLogger(__name__)


def report(
    model: str | None,
    url: str | None,
    names: list[str],
    runs: int,
    threads: int | None,
    *,
    as_json: bool,
) -> None:
    if unknown := [name for name in names if name not in FIGURES]:
        raise SetupError(f"there is no workload {unknown[0]!r}; use one of {', '.join(FIGURES)}")
    isa, threads = instruction_set(), threads or host.usable_cores()
    graph = read_graph(model) if model else None
    with contextlib.nullcontext(url) if url else own_server(str(model), threads) as address:
        served = first_model(address)
        if graph is None:
            try:
                graph = read_graph(served)
            except SetupError:
                logger.info(f"the limit needs the shape of {served}; name its MODEL beside --url")
        figures = asyncio.run(
            measure(address, served, graph, names or list(FIGURES), runs, threads)
        )

    if as_json:
        header = {"model": served, "instruction_set": isa, "threads": threads, "runs": runs}
        print(json.dumps(header | {"workloads": list(map(asdict, figures))}, indent=2))
    else:
        print(f"{served}, against the limit of {isa} on {threads} threads")
        Console(width=120).print(_table(figures))


def _table(figures: list[Figure]) -> Table:
    def percentiles(milliseconds: dict[str, float]) -> str:
        return " / ".join(f"{value:.0f}" for value in milliseconds.values())

    table = Table("workload", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    latencies = "first token, ms\np50 / p90 / p99", "next token, ms\np50 / p90 / p99"
    for heading in "tokens/s", "limit", "share", *latencies, "GB/s", "GFLOP/s":
        table.add_column(heading, justify="right")
    for figure in figures:
        table.add_row(
            figure.name,
            f"{figure.tokens_per_second:.1f}",
            f"{figure.limit:.1f}" if figure.limit else "",
            f"{figure.share_of_limit:.0%}" if figure.share_of_limit else "",
            percentiles(figure.first_token_ms),
            percentiles(figure.between_tokens_ms),
            f"{figure.read_gb_per_second:.1f}",
            f"{figure.gflop_per_second:.0f}",
        )
    return table
