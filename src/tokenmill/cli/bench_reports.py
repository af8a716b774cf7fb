"""The display of `tokenmill bench`."""

import asyncio
import contextlib
import json
import logging
import tempfile
from dataclasses import asdict, replace

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from tokenmill import host
from tokenmill.bench import engines
from tokenmill.bench.features import FEATURE_WORKLOADS, FeatureInputs, measure_feature
from tokenmill.bench.peer import transformers_speeds
from tokenmill.bench.runner import (
    Figure,
    PeerFigure,
    measure,
    read_graph,
    read_precision,
    with_shape,
)
from tokenmill.bench.speculation import TEXT_WORKLOADS, measure_speculation
from tokenmill.cli.bench_fleet import FLEET_WORKLOADS, print_json
from tokenmill.errors import SetupError
from tokenmill.estimate.probe import open_probe
from tokenmill.estimate.workloads import FIGURES, default_names
from tokenmill.options import Options, format_size
from tokenmill.startup.devices import choose_device

logger = logging.getLogger(__name__)


def report(
    options: Options,
    url: str | None,
    names: list[str],
    runs: int,
    *,
    in_process: bool,
    transformers: bool,
    as_json: bool,
    peer: str | None = None,
) -> None:
    """With a `url`, the options only say which limit to compare with. `peer` is a URL too."""
    if unknown := [name for name in names if name not in FIGURES]:
        known = ", ".join(
            [*FIGURES, *TEXT_WORKLOADS, *FEATURE_WORKLOADS, *FLEET_WORKLOADS, "draft-head"]
        )
        raise SetupError(f"there is no workload {unknown[0]!r}; use one of {known}")
    device, threads = choose_device(options), options.threads or host.usable_cores()
    names = names or default_names(device)
    title = options.model
    if url:
        from tokenmill.protocols.client import first_model

        title = first_model(url)
    options = replace(options, model=options.model or title, device=device, threads=threads)
    options = with_shape(options)
    try:
        graph = read_graph(options.model)
    except SetupError:
        if transformers or not url or options.model != title:
            raise
        graph = None
        logger.info(f"the limit needs the shape of {title}; name its MODEL beside --url")

    probe, theirs = open_probe(device, threads), {}
    if transformers:
        theirs = transformers_speeds(options, names)

    async def ours(options: Options) -> list[Figure]:
        if url:
            engine = engines.at_url(url)
        else:
            engine = engines.in_process(options) if in_process else engines.own_server(options)
        # The peer is first, so that a wrong URL shows before a model has loaded.
        other = engines.at_url(peer) if peer else contextlib.nullcontext()
        async with other as peer_complete, engine as complete:
            bits = read_precision(options, graph)
            return await measure(complete, probe, graph, bits, names, runs, peer_complete)

    with tempfile.TemporaryDirectory() as folder:  # Random prompts must not push real ones out.
        figures = asyncio.run(ours(replace(options, disk_cache_dir=folder)))
    if as_json:
        header = {"model": title, "device": device, "instruction_set": probe.kind, "peer": peer}
        rows = [asdict(figure) | {"transformers": theirs.get(figure.name)} for figure in figures]
        print(json.dumps(header | {"threads": threads, "runs": runs, "workloads": rows}, indent=2))
    else:
        print(f"{title}, against the limit of {probe.name}")
        if peer:
            print(f"in turns with {peer}; a ratio is our speed over the peer's")
        Console(width=180).print(_table(figures, theirs))


def report_accuracy(options: Options, names: list[str], *, as_json: bool) -> None:
    from tokenmill.bench.accuracy import measure_accuracy

    results = measure_accuracy(options, names)
    if as_json:
        return print_json(options, texts=results)
    table = Table("text", "tokens", "mean KL", "same top token", box=box.SIMPLE_HEAD)
    for each in results:
        table.add_row(each.name, f"{each.tokens}", f"{each.kl:.5f}", f"{each.same_top_token:.1%}")
    print(f"{options.model}, against its 16-bit form")
    Console().print(table)


def report_grammars(options: Options, pairs: int, *, as_json: bool) -> None:
    from tokenmill.bench.grammars import measure_grammars

    result = measure_grammars(options, pairs)
    if as_json:
        return print_json(options, pairs=pairs, **asdict(result))
    print(f"{options.model}, medians of {pairs} interleaved pairs")
    print(f"throughput of 32 streams with a schema: {result.throughput:.1%} of that without")
    print(f"a schema of mostly fixed keys: {result.jump_gain:.2f} times as fast with jump-forward")


def report_speculation(
    options: Options, drafters: list[str], names: list[str], runs: int, *, as_json: bool
) -> None:
    if unknown := [name for name in names if name not in TEXT_WORKLOADS]:
        known = ", ".join(TEXT_WORKLOADS)
        raise SetupError(f"drafters are timed on {known}; leave {unknown[0]!r} out")
    gains = asyncio.run(measure_speculation(options, drafters, names, runs))
    if as_json:
        return print_json(options, workloads=gains)
    headings = "tokens/s", "with off", "gain", "median gain", "after the first token", "accepted"
    table = Table("workload", "drafter", *headings, box=box.SIMPLE_HEAD)
    for each in gains:
        table.add_row(
            each.name,
            escape(each.drafter),
            f"{each.tokens_per_second:.1f}",
            f"{each.tokens_per_second_off:.1f}",
            f"{each.tokens_per_second / each.tokens_per_second_off:.2f}",
            f"{each.median_gain:.2f}",
            f"{each.decode_gain:.2f}",
            f"{each.accepted} of {each.drafted}",
        )
    print(f"{options.model}, against --speculative off")
    Console(width=140).print(table)


def report_draft_head(options: Options, heads: list[str], *, as_json: bool) -> None:
    from tokenmill.bench.draft_heads import measure_head

    if len(heads) > 1:
        raise SetupError("the draft-head benchmark takes one --speculative")
    running = replace(options, device=choose_device(options), speculative=heads[0])
    cost = measure_head(with_shape(running))
    gains = {rate: cost.estimate(rate) for rate in (0.6, 0.7, 0.8, 0.85, 0.9)}
    if as_json:
        return print_json(options, **asdict(cost), estimates=gains)
    step, *longer = cost.step_ms
    print(
        f"{options.model}: a decode step takes {step:.1f} ms. "
        f"The head has {format_size(cost.head_bytes)}."
    )
    print(f"a draft token: {cost.draft_token_ms / step:.3f} steps")
    print(
        f"a step with 1, 2, ... of them: {', '.join(f'{one / step:.2f}' for one in longer)} steps"
    )
    print(f"reading a prompt: {cost.head_prefill_ms / cost.prefill_ms:.1%} of its prefill")
    table = Table("acceptance rate", "estimated gain", "draft tokens", box=box.SIMPLE_HEAD)
    for rate, (gain, length) in gains.items():
        table.add_row(f"{rate:.0%}", f"{gain:.2f}", f"{length}")
    Console().print(table)


def report_feature(
    options: Options, name: str, peers: FeatureInputs, runs: int, *, as_json: bool
) -> None:
    unit, results = measure_feature(options, name, peers, runs)
    if as_json:
        return print_json(options, unit=unit, results=results)
    table = Table("", unit, "first against this", "least cosine", box=box.SIMPLE_HEAD)
    for each in results:
        cosine = "" if each.least_cosine is None else f"{each.least_cosine:.5f}"
        table.add_row(each.name, f"{each.speed:.4g}", f"{each.first_against_this:.2f}", cosine)
    print(f"{options.model}, {name}: medians of {runs} rounds")
    Console(width=140).print(table)


def _table(figures: list[Figure], theirs: dict[str, float]) -> Table:
    def percentiles(milliseconds: dict[str, float]) -> str:
        return " / ".join(f"{value:.0f}" for value in milliseconds.values())

    def against(peer: PeerFigure) -> list[str]:
        spread = f"{peer.min_ratio:.2f} to {peer.max_ratio:.2f}"
        return [f"{peer.tokens_per_second:.1f}", f"{peer.ratio:.2f}", spread]

    table = Table("workload", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    latencies = "first token, ms\np50 / p90 / p99", "next token, ms\np50 / p90 / p99"
    headings = ["tokens/s", "limit", "share", *latencies, "GB/s", "GFLOP/s", "GOP/s\nint8 / int4"]
    if figures[0].peer:
        headings += ["peer's\ntokens/s", "ratio", "range"]
    if theirs:
        headings.append("transformers")
    for heading in headings:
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
            f"{figure.quantised_gop_per_second:.0f} / {figure.int4_gop_per_second:.0f}",
            *(against(figure.peer) if figure.peer else []),
            *([f"{theirs[figure.name]:.1f}"] if theirs else []),
        )
    return table
