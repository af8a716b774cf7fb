"""The display of `tokenmill bench --workload isolation`."""

import logging
import math
import signal
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from tokenmill import host
from tokenmill.errors import SetupError
from tokenmill.options import Options, format_size

if TYPE_CHECKING:
    from tokenmill.bench.isolation.measure import IsolationResult

logger = logging.getLogger(__name__)


def report_isolation(options: Options, names: list[str] | None = None, *, as_json: bool) -> None:
    import msgspec  # Only here, since a GPU's machine may lack it.

    from tokenmill.bench.isolation.measure import measure_isolation, memory_cap
    from tokenmill.bench.isolation.scenarios import SCENARIOS

    if unknown := [name for name in names or () if name not in SCENARIOS]:
        raise SetupError(f"there is no scenario {unknown[0]!r}; use one of {', '.join(SCENARIOS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or a server would outlive it.
    options = replace(options, threads=options.threads or host.usable_cores())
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
    Console(width=160).print(_scenarios(results))
    if any(result.first_tokens for result in results):
        Console(width=160).print(_first_tokens(results))


def _record(result: "IsolationResult") -> dict[str, Any]:
    record: dict[str, Any] = asdict(result) | {"misses": result.misses()}
    record["cost"]["refusal_cpu_seconds"] = result.cost.refusal_cpu_seconds()
    record["cost"]["memory_per_byte"] = result.cost.memory_per_byte()
    record["harm"]["speed_share"] = result.harm.speed_share()
    return record


def _scenarios(results: list["IsolationResult"]) -> Table:
    headings = (
        *("statuses", "CPU s for\na refusal", "memory for\na body's byte", "at rest\nafter, s"),
        *("lived", "peak\nMB"),
        *("other key's\nchat, s", "its stream,\ntokens/s", "alone", "share", "targets"),
    )
    table = Table("scenario", *headings, box=box.SIMPLE_HEAD, collapse_padding=True)
    for result in results:
        cost, harm = result.cost, result.harm
        table.add_row(
            result.scenario,
            ", ".join(f"{status} ({count})" for status, count in sorted(cost.statuses.items())),
            _number(cost.refusal_cpu_seconds(), 2),
            _number(cost.memory_per_byte(), 1),
            _number(cost.rest_seconds, 1),
            "yes" if result.lived else "no",
            f"{result.peak_bytes / 1e6:.0f}",
            _number(harm.chat_seconds, 2),
            f"{harm.tokens_per_second:.1f}",
            f"{harm.tokens_per_second_alone:.1f}",
            f"{harm.speed_share():.0%}",
            _verdict(result),
        )
    return table


def _first_tokens(results: list["IsolationResult"]) -> Table:
    headings = "prompt's\ntokens", "other key's\nfirst token, ms", "beside\none stream", "ratio"
    table = Table("scenario", *headings, box=box.SIMPLE_HEAD)
    for result in results:
        for one in result.first_tokens:
            waits = (_number(1000 * s, 0) for s in (one.seconds, one.seconds_beside_one_stream))
            table.add_row(result.scenario, f"{one.prompt_tokens}", *waits, _number(one.ratio(), 1))
    return table


def _number(value: float | None, decimals: int) -> str:
    if value is None:
        return ""
    return f"{value:.{decimals}f}" if math.isfinite(value) else "never"


def _verdict(result: "IsolationResult") -> str:
    return f"missed: {', '.join(misses)}" if (misses := result.misses()) else "met"
