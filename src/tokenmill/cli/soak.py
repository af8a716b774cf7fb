"""`tokenmill soak`, and its display."""

import signal
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

from tokenmill.cli.flags import Model

if TYPE_CHECKING:
    from tokenmill.bench.soak.report import Report

PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}
_METRICS = {
    "tokens generated": "generation_tokens",
    "tokens found cached": "prefix_cache_hits",
    "tokens drafted": "spec_decode_num_draft_tokens",
    "of those, accepted": "spec_decode_num_accepted_tokens",
    "preemptions": "num_preemptions",
    "blocks in use at the end": "blocks_in_use",
}
_MEMORY_POINTS = 8


def soak(
    context: Context,
    model: Model,
    minutes: Annotated[float, Option(min=0, help="The round under way then is finished.")] = 30,
    seed: Annotated[int, Option(help="Chooses the requests.")] = 0,
) -> None:
    """Serve MODEL under rude and hostile traffic, and check the replies, the bits and the memory.

    More models, and any other flags after MODEL, go to `serve`.
    """
    from tokenmill.bench.soak import run

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the server would outlive it.
    report = run.soak(model, context.args, 60 * minutes, seed)
    show(report)
    raise Exit(1 if report.failures else 0)


def show(report: "Report") -> None:
    from tokenmill.bench.soak.report import CHECKS

    print(f"{'':26}{'requests':>10}{'replays':>10}")
    for kind, count in sorted(report.requests.items()):
        print(f"{kind:26}{count:10,}{report.replays[kind]:10,}")
    print(f"{'all':26}{report.requests.total():10,}{report.replays.total():10,}")
    print()
    for scenario, statuses in sorted(report.hostile.items()):
        counts = ", ".join(f"{status} ({count:,})" for status, count in sorted(statuses.items()))
        print(f"{scenario:26}{counts}")
    visits = {f"visits: {manner}": count for manner, count in report.behaviours.most_common()}
    sections = (
        visits | {"visits: well-behaved key": report.bystander_clients},
        {label: report.metrics.get(name, 0) for label, name in _METRICS.items()},
        {check: len(report.failures.get(check, ())) for check in CHECKS},
    )
    for section in sections:
        print("", *(f"{label:26}{count:10,.0f}" for label, count in section.items()), sep="\n")
    print(f"\npeak memory: {report.peak_bytes / 1e6:.1f} MB")
    if (growth := report.growth()) is None:
        print("memory growth: not judged, since the run ended within its warm-up")
    else:
        samples = report.warm_memory()
        shown = samples[:: -max(len(samples) // _MEMORY_POINTS, 1)][::-1]
        points = ", ".join(f"{size / 1e6:.1f} at {time / 60:.0f} min" for time, size in shown)
        print(f"memory after the warm-up, in MB: {points}; {growth / 1e6:+.1f} by a fitted line")
    for check, details in report.failures.items():
        print(f"{check}, the first: {details[0]}")
    print(f"{'FAILED' if report.failures else 'passed'} after {report.seconds / 60:.1f} minutes")
