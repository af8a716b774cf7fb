"""The commands and their flags. Each imports what it needs when it runs, so help is quick."""

import gc
import logging
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tokenmill.errors import RequestError, SetupError
from tokenmill.options import Options

app = typer.Typer(
    help="A fast, light LLM inference and serving engine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_MODEL = Argument(help="A Hugging Face id or a folder.", show_default=False)
Model = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
Url = Annotated[str | None, Option(help="Use the OpenAI-compatible server at this URL.")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N. auto is the CPU.")]
Backend = Annotated[str | None, Option(help="native or torch. Default: the device's own.")]
Quantization = Annotated[str | None, Option(help="none, int8 or int4 weights.")]
CacheType = Annotated[str | None, Option(help="auto, or int8 for half the KV cache's size.")]
LoadFormat = Annotated[str | None, Option(help="dummy makes random weights from config.json.")]
Threads = Annotated[int | None, Option(min=1, max=1024, help="Default: all usable cores.")]
Context = Annotated[int | None, Option(help="The context, in tokens. Default: the model's.")]
Memory = Annotated[str | None, Option(help="One budget for weights and caches, such as 4GB.")]
Template = Annotated[str | None, Option(metavar="FILE", help="A Jinja chat template to use.")]
Temperature = Annotated[float | None, Option(help="Default: the model's. 0 is greedy.")]
MaxTokens = Annotated[int | None, Option(help="The most tokens in a reply.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]


@app.command()
def serve(
    model: Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    served_model_name: Annotated[str | None, Option(help="Default: MODEL.")] = None,
    chat_template: Template = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of MODEL.")] = None,
    load_format: LoadFormat = None,
    device: Device = None,
    backend: Backend = None,
    quantization: Quantization = None,
    kv_cache_dtype: CacheType = None,
    threads: Threads = None,
    max_model_len: Context = None,
    memory: Memory = None,
    gpu_memory_utilization: Annotated[
        float, Option(help="The share of a GPU's memory to take.")
    ] = Options.gpu_memory_utilization,
    kv_cache_tokens: Annotated[int | None, Option(help="Fixes the KV cache's size.")] = None,
    max_output_tokens: Annotated[int | None, Option(help="Caps every request's output.")] = None,
    max_num_batched_tokens: Annotated[
        int | None, Option(help="The most tokens in a step. Default: 256, or 8192 on a GPU.")
    ] = None,
    max_num_seqs: Annotated[
        int, Option(help="Requests wait once this many sequences run.")
    ] = Options.max_num_seqs,
    reasoning_parser: Annotated[str | None, Option(help="Default: found in the template.")] = None,
    tool_call_parser: Annotated[str | None, Option(help="Default: found in the template.")] = None,
    loop_guard: Annotated[
        str | None, Option(help="off, stop or retry. Default: a loop only closes reasoning.")
    ] = None,
    stop_at_tool_response: Annotated[
        bool, Option(help="End a turn where the model makes up a <tool_response>.")
    ] = True,
    drain_timeout: Annotated[
        int, Option(min=0, max=86_400, help="Seconds that open requests get after SIGTERM.")
    ] = 30,
) -> None:
    """Serve MODEL over OpenAI's HTTP API."""
    from tokenmill.server import run

    options = Options(
        model,
        revision=revision,
        chat_template=chat_template,
        threads=threads,
        memory=memory,
        gpu_memory_utilization=gpu_memory_utilization,
        kv_cache_tokens=kv_cache_tokens,
        max_model_len=max_model_len,
        max_output_tokens=max_output_tokens,
        max_num_batched_tokens=max_num_batched_tokens,
        max_num_seqs=max_num_seqs,
        loop_guard=loop_guard,
        stop_at_tool_response=stop_at_tool_response,
        **_given(
            reasoning_parser=reasoning_parser,
            tool_call_parser=tool_call_parser,
            load_format=load_format,
            device=device,
            backend=backend,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
        ),
    )
    run.serve(options, host, port, served_model_name or model, drain_timeout)


@app.command()
def chat(
    model: OptionalModel = None,
    url: Url = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
    seed: Seed = None,
    chat_template: Template = None,
    device: Device = None,
    backend: Backend = None,
    quantization: Quantization = None,
    kv_cache_dtype: CacheType = None,
    threads: Threads = None,
    max_model_len: Context = None,
    memory: Memory = None,
) -> None:
    """Chat with MODEL, or with a server. Ctrl-C stops a reply and Ctrl-D leaves."""
    from tokenmill.cli import talk

    sampling = _given(temperature=temperature, max_tokens=max_tokens, seed=seed)
    engine = _given(
        chat_template=chat_template, threads=threads, max_model_len=max_model_len, memory=memory
    ) | _given(
        device=device, backend=backend, quantization=quantization, kv_cache_dtype=kv_cache_dtype
    )
    if url:
        _refuse_for_a_server(engine)
        talk.converse(talk.remote(url, model, sampling), system)
    else:
        talk.converse(talk.local(Options(_required(model), **engine), sampling), system)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, Argument(help="The text to continue.", show_default=False)],
    chat: Annotated[bool, Option("--chat", help="Send PROMPT as a user's message.")] = False,
    temperature: Temperature = None,
    max_tokens: MaxTokens = 256,
    seed: Seed = None,
    device: Device = None,
    backend: Backend = None,
    quantization: Quantization = None,
    kv_cache_dtype: CacheType = None,
    threads: Threads = None,
    max_model_len: Context = None,
    memory: Memory = None,
) -> None:
    """Print MODEL's continuation of PROMPT."""
    from tokenmill.cli import talk

    engine = _given(
        device=device, backend=backend, quantization=quantization, kv_cache_dtype=kv_cache_dtype
    )
    options = Options(model, threads=threads, max_model_len=max_model_len, memory=memory, **engine)
    answer = talk.local(options, _given(temperature=temperature, max_tokens=max_tokens, seed=seed))
    talk.show(answer([{"role": "user", "content": prompt}] if chat else prompt))


@app.command()
def bench(
    model: OptionalModel = None,
    url: Url = None,
    workload: Annotated[list[str] | None, Option(help="Run only this one. Repeatable.")] = None,
    runs: Annotated[int, Option(min=1, max=100, help="Report the median of this many.")] = 1,
    accuracy: Annotated[
        bool, Option("--accuracy", help="Compare outputs with the 16-bit model's, not speed.")
    ] = False,
    grammars: Annotated[
        bool, Option("--grammars", help="Time what a JSON schema costs, and what it saves.")
    ] = False,
    in_process: Annotated[bool, Option("--in-process", help="Call the engine, not HTTP.")] = False,
    transformers: Annotated[
        bool, Option("--transformers", help="Also time that package, on random weights.")
    ] = False,
    load_format: LoadFormat = None,
    device: Device = None,
    backend: Backend = None,
    quantization: Quantization = None,
    kv_cache_dtype: CacheType = None,
    threads: Threads = None,
    json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Measure MODEL, or a server, against this machine's limit.

    MODEL may also be llama-3.2-1b or llama-3.1-8b: those shapes, with random weights.
    """
    from tokenmill.cli.bench import report, report_accuracy, report_grammars

    if url:
        _refuse_for_a_server(_given(in_process=in_process or None, load_format=load_format))
    engine = _given(
        load_format=load_format,
        device=device,
        backend=backend,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
    )
    options = Options(model or "" if url else _required(model), threads=threads, **engine)
    if grammars:
        if url or transformers or accuracy or workload:
            raise SetupError("--grammars takes no --url, --transformers, --accuracy or --workload")
        return report_grammars(options, runs, as_json=json)
    if accuracy:
        if url or transformers or runs > 1:
            raise SetupError("--accuracy takes no --url, --transformers or --runs; leave them out")
        return report_accuracy(options, workload or [], as_json=json)
    report(
        options, url, workload or [], runs, in_process=in_process, peer=transformers, as_json=json
    )


def _refuse_for_a_server(flags: dict[str, Any]) -> None:
    if flags:
        raise SetupError(f"--{min(flags).replace('_', '-')} cannot reach a server; leave it out")


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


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
