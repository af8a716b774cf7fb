"""What a model would need on this machine and how fast it would run, with no weights at hand."""

import math
from dataclasses import dataclass, field, replace

from tokenmill import host
from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.errors import SetupError
from tokenmill.estimate.disk import expert_reads, read_rate
from tokenmill.estimate.limit import Precision, Rates, least_seconds
from tokenmill.estimate.probe import open_probe
from tokenmill.estimate.workloads import FIGURES, Workload
from tokenmill.options import WEIGHT_BITS, Options
from tokenmill.startup.devices import choose_device
from tokenmill.startup.loader import GeneratorPlan, auto_precision, find_model, outline_model
from tokenmill.startup.placement import available_memory
from tokenmill.startup.pooler import PoolerPlan
from tokenmill.weights.identity import VERSION

SHARE_OF_LIMIT = 0.7  # docs/performance.md has the range that CPUs reach.


@dataclass(frozen=True)
class MachineInfo:
    version: str
    processor: str
    instruction_set: str
    threads: int
    has_gpu: bool
    memory_bytes: int  # For weights and caches.
    rates: Rates


@dataclass(frozen=True)
class OnDisk:
    """The weights that do not fit, in bytes."""

    experts: int
    tables: int
    per_token: float  # Read for each token of one stream.
    per_second: float  # Measured.


@dataclass
class Fit:
    """At one `--quantization`. It has a problem, or else the rest."""

    quantization: str
    problem: str | None = None
    bytes: int | None = None  # Without the cache.
    on_disk: OnDisk | None = None  # Not counted in `bytes`.
    cache_tokens: int | None = None
    n_cpu_moe: int = 0  # Layers whose experts leave the GPU. With any, no speed is estimated.
    estimated_tokens_per_second: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Forecast:
    name: str
    model_type: str
    task: str
    parameters: int
    context: int
    stored_bits: int  # Of most of its matrices, as they are held without `--quantization`.
    formats: str | None  # Of its chats. None without a template.
    fits: list[Fit]
    auto: str | None  # The precision that `--quantization auto` takes, if it would start.


def probe_machine(options: Options) -> MachineInfo:
    device, threads = choose_device(options), options.threads or host.usable_cores()
    memory, probe = max(0, available_memory(options)), open_probe(device, threads)
    return MachineInfo(
        VERSION,
        host.processor() if device == "cpu" else probe.name,
        probe.kind,
        threads,
        host.has_gpu(),
        memory,
        probe.measure(),
    )


def forecast(options: Options, rates: Rates) -> Forecast:
    """Refuses a model that is not supported, but not one that does not fit."""
    source = find_model(options)
    plan, stored, formats = outline_model(options, source), 16, None
    if isinstance(plan, GeneratorPlan):
        stored = round(Precision.of(options, plan.codings).weights)
        formats = chat_format.describe() if (chat_format := plan.chat_format()).template else None
    fits = [_fit(plan, options, rates)]
    for name, bits in WEIGHT_BITS.items():
        if bits < stored and (bits >= 8 or isinstance(plan, GeneratorPlan)):
            smaller = replace(options, quantization=name)
            fits.append(_fit(outline_model(smaller, source), smaller, rates))
    kind, parameters = source.config()["model_type"], sum(map(math.prod, plan.shapes.values()))
    auto = auto_precision(plan.options, source)
    return Forecast(
        options.model, kind, plan.task, parameters, plan.context, stored, formats, fits, auto
    )


def _fit(plan: GeneratorPlan | PoolerPlan, options: Options, rates: Rates) -> Fit:
    try:
        plan.fit()
        on_disk = _on_disk(plan) if isinstance(plan, GeneratorPlan) else None
    except SetupError as error:
        return Fit(options.quantization, str(error))
    fit, names = Fit(options.quantization, bytes=plan.bytes, on_disk=on_disk), ["prefill"]
    if isinstance(plan, GeneratorPlan):
        fit.bytes = plan.bytes - plan.place.disk_bytes
        fit.cache_tokens, names = plan.place.blocks * BLOCK_SIZE, ["prefill", "decode", "batch"]
        if plan.graph.on_cpu:
            return replace(fit, n_cpu_moe=len(plan.graph.on_cpu))
    precision = Precision.of(options, plan.codings)
    for name in names:
        workload, measure = FIGURES[name]
        seconds = least_seconds(plan.graph, rates, workload, measure, precision)
        if isinstance(plan, GeneratorPlan) and plan.encoder and measure == "prefill":
            seconds = least_seconds(plan.encoder.graph, rates, workload, measure, precision)
        if on_disk and isinstance(plan, GeneratorPlan):
            reads = expert_reads(plan.graph, workload, measure, plan.place.factory.max_rows)
            seconds += reads * on_disk.experts / on_disk.per_second
        fit.estimated_tokens_per_second[name] = SHARE_OF_LIMIT * workload.tokens(measure) / seconds
    return fit


def _on_disk(plan: GeneratorPlan) -> OnDisk | None:
    if not plan.place.disk_bytes or not (pageable := plan.place.factory.pageable):
        return None
    experts = plan.place.disk_bytes - pageable.tables
    per_token = experts * expert_reads(plan.graph, Workload(1, 1), "prefill", 1)
    return OnDisk(experts, pageable.tables, per_token, read_rate())
