"""The flags and the display of `tokenmill info`."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tokenmill.cli import flags
from tokenmill.errors import SetupError
from tokenmill.options import Options, format_size

if TYPE_CHECKING:
    from tokenmill.estimate.forecast import Fit, Forecast, MachineInfo, OnDisk

_HEADINGS = {"prefill": "a prompt", "decode": "one stream", "batch": "32 streams"}


@flags.takes(
    engine=flags.engine_flags(
        "revision", "runner", "device", "kv_cache_dtype", "threads", "max_model_len", "memory"
    )
)
def info(
    model: flags.OptionalModel = None,
    *,
    engine: flags.Values,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not text.")] = False,
) -> None:
    """Show what this machine offers, and how MODEL would run on it. No weights are downloaded."""
    from tokenmill.estimate.forecast import forecast, probe_machine

    options = Options(model or "", **engine)
    machine = probe_machine(options)
    if not as_json:
        _show_machine(machine)
    found = forecast(options, machine.rates) if model else None
    if as_json:
        print(json.dumps({"machine": asdict(machine), "model": found and asdict(found)}, indent=2))
    elif found:
        _show_model(found)
    if found and all(fit.problem for fit in found.fits):
        raise SetupError(f"{model} is supported, but fits at no precision")


def _show_machine(machine: "MachineInfo") -> None:
    rates = machine.rates
    _show(
        f"tokenmill {machine.version}",
        processor=machine.processor,
        kernels=f"{machine.instruction_set} on {machine.threads} threads",
        GPU="visible; --device cuda uses it" if machine.has_gpu else "none",
        memory=f"{format_size(machine.memory_bytes)} for weights and caches",
        measured=f"{rates.bytes / 1e9:.0f} GB/s, {rates.operations / 1e9:.0f} GFLOP/s, "
        f"{rates.quantised_operations / 1e9:.0f} GOP/s in int8 and "
        f"{rates.int4_operations / 1e9:.0f} in int4",
    )


def _show_model(model: "Forecast") -> None:
    from tokenmill.estimate.forecast import SHARE_OF_LIMIT

    _show(
        f"\n{model.name} is supported",
        type=f"{model.model_type}, to {model.task}",
        size=f"{model.parameters / 1e6:,.1f} million parameters, in {model.stored_bits} bits",
        context=f"{model.context:,} tokens",
        **({"chat": model.formats or "no template"} if model.task == "generate" else {}),
    )
    print()
    if fitting := [fit for fit in model.fits if not fit.problem]:
        print(_row("quantization", max(map(_cells, fitting), key=len).keys()))
    for fit in model.fits:
        cells = [f"  {fit.problem}"] if fit.problem else _cells(fit).values()
        print(_row(fit.quantization, cells))
    for fit in fitting:
        if fit.on_disk:
            print(f"\nWith {fit.quantization}, {_disk_line(fit.on_disk)}")
        if fit.n_cpu_moe:
            print(f"\nWith {fit.quantization}, {fit.n_cpu_moe} layers' experts run on the CPU.")
    if model.auto:
        print(f"\n--quantization auto takes {model.auto}.")
    if fitting:
        print(
            f"\nSpeeds are estimates in tokens/s: {SHARE_OF_LIMIT:.0%} of this machine's limit. "
            "`tokenmill bench` measures them."
        )


def _disk_line(disk: "OnDisk") -> str:
    sizes = {"experts": disk.experts, "embeddings": disk.tables}
    parts = " and ".join(f"{format_size(size)} of {name}" for name, size in sizes.items() if size)
    if not disk.experts:
        return f"{parts} stay on disk, and a token reads one row."
    return (
        f"{parts} stay on disk, which reads {format_size(disk.per_second)}/s. "
        f"A token needs about {format_size(disk.per_token)} from there."
    )


def _cells(fit: "Fit") -> dict[str, str]:
    cells = {"memory": format_size(fit.bytes or 0)}
    if fit.cache_tokens:
        cells["cached tokens"] = f"{fit.cache_tokens:,}"
    for name, speed in fit.estimated_tokens_per_second.items():
        rounded = float(f"{speed:.2g}")
        cells[_HEADINGS[name]] = f"~{rounded:,.10g}"
    return cells


def _row(name: str, cells: Iterable[str]) -> str:
    return f"  {name:12}" + "".join(f"{cell:>15}" for cell in cells)


def _show(title: str, **facts: str) -> None:
    print(title, *(f"  {name:12}{fact}" for name, fact in facts.items()), sep="\n", flush=True)
