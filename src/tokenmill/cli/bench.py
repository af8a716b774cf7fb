"""The flags of `tokenmill bench`, and the choice of what it measures."""

from dataclasses import replace
from typing import Annotated

from typer import Context, Option

from tokenmill.cli import flags
from tokenmill.errors import SetupError
from tokenmill.options import Options

_FEATURE = "workload", "runs", "in_process", "transformers"
# The flags that each kind of benchmark takes, beside the engine's and --json.
_TAKES = {
    "standard": (*_FEATURE, "url", "peer"),
    "accuracy": ("accuracy", "workload", "in_process"),
    "grammars": ("grammars", "runs", "in_process"),
    "speculation": ("speculative", "workload", "runs"),
    "draft-head": ("speculative", "workload"),
    "embed": (*_FEATURE, "onnx"),
    "image": _FEATURE,
    "speech": (*_FEATURE, "audio", "faster_whisper"),
    "adapters": (*_FEATURE, "lora"),
    "isolation": ("workload", "scenario"),
}


@flags.takes(engine=flags.engine_flags(*flags.HARDWARE, "load_format", "disk_cache"))
def bench(
    context: Context,
    model: flags.OptionalModel = None,
    *,
    url: flags.Url = None,
    peer: Annotated[
        str | None, Option(metavar="URL", help="Take turns with this server, and give the ratio.")
    ] = None,
    workload: Annotated[list[str] | None, Option(help="Run only this one. Repeatable.")] = None,
    runs: Annotated[int, Option(min=1, max=100, help="Report the median of this many.")] = 1,
    accuracy: Annotated[
        bool, Option("--accuracy", help="Compare outputs with the 16-bit model's, not speed.")
    ] = False,
    grammars: Annotated[
        bool, Option("--grammars", help="Time what a JSON schema costs, and what it saves.")
    ] = False,
    speculative: Annotated[
        list[str] | None, Option(help="Time this drafter against off, on real text. Repeatable.")
    ] = None,
    lora: Annotated[
        list[str] | None, Option(help="For the workload adapters: one's path. Repeatable.")
    ] = None,
    onnx: Annotated[
        str | None, Option(help="For the workload embed: also time ONNX Runtime on this file.")
    ] = None,
    audio: Annotated[str | None, Option(help="For the workload speech: a recording.")] = None,
    faster_whisper: Annotated[
        str | None, Option(help="For the workload speech: also time that package on this model.")
    ] = None,
    scenario: Annotated[
        list[str] | None, Option(help="For the workload isolation: run only this one. Repeatable.")
    ] = None,
    in_process: Annotated[bool, Option("--in-process", help="Call the engine, not HTTP.")] = False,
    transformers: Annotated[
        bool, Option("--transformers", help="Also time that package, or sentence-transformers.")
    ] = False,
    engine: flags.Values,
    json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Measure MODEL, or a server, against this machine's limit.

    MODEL may also be a shape with random weights: llama-3.2-1b, llama-3.1-8b, gemma-3-1b,
    gemma-4-e4b, qwen3-4b, qwen3.5-0.8b, qwen3.5-4b, qwen3-30b-a3b-quarter or qwen4-35b-a3b.
    """
    from tokenmill import host
    from tokenmill.bench.features import FEATURE_WORKLOADS, FeatureInputs
    from tokenmill.bench.speculation import TEXT_WORKLOADS
    from tokenmill.cli import bench_reports as reports
    from tokenmill.cli.bench_fleet import FLEET_WORKLOADS, report_isolation

    names = workload or []
    if alone := {*FEATURE_WORKLOADS, *FLEET_WORKLOADS, "draft-head"}.intersection(names):
        kind = min(alone)
        if len(names) > 1:
            raise SetupError(f"--workload {kind} runs alone; leave the others out")
    elif accuracy or grammars:
        kind = "accuracy" if accuracy else "grammars"
    else:
        kind = "speculation" if speculative or set(names) & set(TEXT_WORKLOADS) else "standard"
    given = {name for name, value in (context.params | {"runs": runs > 1}).items() if value}
    if others := given - {"model", "json", *engine, *_TAKES.get(kind, ["workload"])}:
        raise SetupError(f"the {kind} benchmark takes no {flags.spelling(min(others))}")
    if url:
        load_format = engine.get("load_format")
        flags.refuse_for_a_server(
            flags.given(in_process=in_process or None, load_format=load_format)
        )

    disk_cache = engine.pop("disk_cache", "auto")  # Workloads with fixed prompts go without.
    engine.setdefault("threads", 1 if kind == "load" else host.usable_cores())
    model = (model or "") if url else flags.required(model)
    options = Options(model, speculative="off", disk_cache="off", **engine)
    if options.quantization == "auto":
        raise SetupError("bench measures one precision; give --quantization none, int8 or int4")

    if scenario:
        report_isolation(options, scenario, as_json=json)
    elif kind in FLEET_WORKLOADS:
        FLEET_WORKLOADS[kind](options, as_json=json)
    elif kind in FEATURE_WORKLOADS:
        peers = FeatureInputs(transformers, onnx, lora or [], audio, faster_whisper)
        reports.report_feature(options, kind, peers, runs, as_json=json)
    elif kind == "draft-head":
        reports.report_draft_head(options, speculative or ["auto"], as_json=json)
    elif kind == "speculation":
        names, drafters = names or ["edit", "chat"], speculative or ["auto"]
        reports.report_speculation(options, drafters, names, runs, as_json=json)
    elif kind == "grammars":
        reports.report_grammars(options, runs, as_json=json)
    elif kind == "accuracy":
        reports.report_accuracy(options, names, as_json=json)
    else:
        options = replace(options, disk_cache=disk_cache)
        reports.report(
            options,
            url,
            names,
            runs,
            in_process=in_process,
            transformers=transformers,
            as_json=json,
            peer=peer,
        )
