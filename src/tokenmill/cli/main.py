"""The commands and their flags. Each imports what it needs when it runs, so help is quick."""

import gc
import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tokenmill
from tokenmill.cli import flags, models
from tokenmill.cli.info import info
from tokenmill.cli.launch import launch
from tokenmill.cli.route import pick, route
from tokenmill.cli.serve import ServeCommand, serve
from tokenmill.cli.soak import PASS_THROUGH, soak
from tokenmill.cli.transcribe import transcribe
from tokenmill.cli.verify import verify
from tokenmill.errors import RequestError, SetupError
from tokenmill.options import Options

# The fields of `Options` that all of this file's commands take, and those that all but bench do.
_HARDWARE = "device", "backend", "quantization", "dtype", "kv_cache_dtype", "threads"
_COMMON = (
    *_HARDWARE,
    *("chat_template", "speculative", "max_model_len", "memory", "disk_cache"),
    *("tensor_parallel_size", "pipeline_parallel_size", "distributed_executor_backend"),
    "n_cpu_moe",
)

app = typer.Typer(
    help="A fast, light LLM inference and serving engine.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(tokenmill.__version__)
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        Option("--version", "-v", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


app.command()(info)
app.command(cls=ServeCommand)(serve)
app.command()(models.pull)
app.command("list")(models.list_models)
app.command()(models.rm)
app.command()(models.ps)
app.command(context_settings=PASS_THROUGH)(launch)
app.command()(route)
app.command()(pick)
app.command()(transcribe)
app.command()(verify)
app.command(context_settings=PASS_THROUGH)(soak)


@app.command()
@flags.takes(engine=flags.engine_flags(*_COMMON, "max_num_seqs", "trace"))
def batch(
    model: flags.Model,
    *,
    input_file: Annotated[Path, Option("--input-file", "-i", help="Requests, one a line.")],
    output_file: Annotated[Path, Option("--output-file", "-o", help="Results. A rerun resumes.")],
    engine: flags.Values,
) -> None:
    """Run a file of requests in OpenAI's batch format."""
    from tokenmill.cli.batch import run_batch

    run_batch(Options(model, trust_request_chat_template=True, **engine), input_file, output_file)


@app.command()
@flags.takes(engine=flags.engine_flags(*_COMMON))
def chat(
    model: flags.OptionalModel = None,
    *,
    url: flags.Url = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    temperature: flags.Temperature = None,
    max_tokens: flags.MaxTokens = None,
    seed: flags.Seed = None,
    engine: flags.Values,
) -> None:
    """Chat with MODEL, or with a server. Ctrl-C stops a reply and Ctrl-D leaves."""
    from tokenmill.cli import talk

    sampling = flags.given(temperature=temperature, max_tokens=max_tokens, seed=seed)
    if url:
        flags.refuse_for_a_server(engine)
        talk.converse(talk.remote(url, model, sampling), system)
    else:
        talk.converse(talk.local(Options(_required(model), **engine), sampling), system)


@app.command()
@flags.takes(engine=flags.engine_flags(*_COMMON))
def generate(
    model: flags.Model,
    prompt: Annotated[str, Argument(help="The text to continue.", show_default=False)],
    *,
    chat: Annotated[bool, Option("--chat", help="Send PROMPT as a user's message.")] = False,
    temperature: flags.Temperature = None,
    max_tokens: flags.MaxTokens = 256,
    seed: flags.Seed = None,
    engine: flags.Values,
) -> None:
    """Print MODEL's continuation of PROMPT."""
    from tokenmill.cli import talk

    sampling = flags.given(temperature=temperature, max_tokens=max_tokens, seed=seed)
    answer = talk.local(Options(model, **engine), sampling)
    talk.show(answer([{"role": "user", "content": prompt}] if chat else prompt))


@app.command()
@flags.takes(engine=flags.engine_flags(*_HARDWARE, "load_format", "disk_cache"))
def bench(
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
    from tokenmill.bench.features import FEATURE_WORKLOADS, Peers
    from tokenmill.bench.speculation import TEXT_WORKLOADS
    from tokenmill.cli import bench as display
    from tokenmill.cli.bench_fleet import FLEET_WORKLOADS, report_isolation

    names = workload or []
    if url:
        load_format = engine.get("load_format")
        flags.refuse_for_a_server(
            flags.given(in_process=in_process or None, load_format=load_format)
        )
    disk_cache = engine.pop("disk_cache", "auto")  # Workloads with fixed prompts go without.
    model = (model or "") if url else _required(model)
    options = Options(model, speculative="off", disk_cache="off", **engine)
    if options.quantization == "auto":
        raise SetupError("bench measures one precision; give --quantization none, int8 or int4")
    if scenario and names != ["isolation"]:
        raise SetupError("--scenario needs --workload isolation")
    if (audio or faster_whisper) and names != ["speech"]:
        raise SetupError("--audio and --faster-whisper need --workload speech")
    if peer:
        kinds = FLEET_WORKLOADS, FEATURE_WORKLOADS, TEXT_WORKLOADS
        if special := [name for name in names if any(name in each for each in kinds)]:
            raise SetupError(f"--workload {special[0]} takes no --peer")
        if accuracy or grammars or speculative or lora or onnx:
            raise SetupError(
                "--peer takes no --accuracy, --grammars, --speculative, --lora or --onnx"
            )
    if "draft-head" in names:
        given = url, peer, accuracy, grammars, lora, onnx, in_process, transformers
        if any(given) or runs > 1 or len(names) > 1 or len(speculative or ()) > 1:
            raise SetupError(
                "--workload draft-head takes only the engine's flags, one --speculative and --json"
            )
        options = replace(options, speculative=speculative[0] if speculative else "auto")
        return display.report_draft_head(options, as_json=json)
    if chosen := FLEET_WORKLOADS.keys() & set(names):
        others = url, accuracy, grammars, speculative, lora, onnx, in_process, transformers
        if any(others) or runs > 1 or len(names) > 1:
            raise SetupError(f"--workload {min(chosen)} takes only the engine's flags and --json")
        if scenario:
            return report_isolation(options, scenario, as_json=json)
        return FLEET_WORKLOADS[min(chosen)](options, as_json=json)
    if lora or onnx or set(names) & set(FEATURE_WORKLOADS):
        if url or accuracy or grammars or speculative or len(names) != 1:
            raise SetupError(
                f"name one --workload of {', '.join(FEATURE_WORKLOADS)}, and leave out --url, "
                "--accuracy, --grammars and --speculative"
            )
        peers = Peers(transformers, onnx, lora or [], audio, faster_whisper)
        return display.report_feature(options, names[0], peers, runs, as_json=json)
    if speculative or (not accuracy and set(names) & set(TEXT_WORKLOADS)):
        if url or transformers or accuracy or grammars or in_process:
            raise SetupError(
                "drafters are timed on servers of their own; leave out --url, --transformers, "
                "--accuracy, --grammars and --in-process"
            )
        names, drafters = names or ["edit", "chat"], speculative or ["auto"]
        return display.report_speculation(options, drafters, names, runs, as_json=json)
    if grammars:
        if url or transformers or accuracy or names:
            raise SetupError("--grammars takes no --url, --transformers, --accuracy or --workload")
        return display.report_grammars(options, runs, as_json=json)
    if accuracy:
        if url or transformers or runs > 1:
            raise SetupError("--accuracy takes no --url, --transformers or --runs; leave them out")
        return display.report_accuracy(options, names, as_json=json)
    display.report(
        replace(options, disk_cache=disk_cache),
        url,
        names,
        runs,
        in_process=in_process,
        transformers=transformers,
        as_json=json,
        peer=peer,
    )


def _required(model: str | None) -> str:
    if model is None:
        raise SetupError("name a MODEL, or a server with --url")
    return model


def main() -> None:
    gc.set_threshold(50_000)  # At the default, the collector takes a tenth of the start-up.
    logger = logging.getLogger("tokenmill")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="tokenmill")
    except (SetupError, RequestError) as error:
        sys.exit(f"error: {error}")
