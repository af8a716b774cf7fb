"""The commands and their flags. Each imports what it needs when it runs, so help is quick."""

import gc
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tokenmill
from tokenmill.cli import flags, models
from tokenmill.cli.bench import bench
from tokenmill.cli.info import info
from tokenmill.cli.launch import launch
from tokenmill.cli.route import pick, route
from tokenmill.cli.serve import ServeCommand, serve
from tokenmill.cli.soak import PASS_THROUGH, soak
from tokenmill.cli.transcribe import transcribe
from tokenmill.cli.verify import verify
from tokenmill.errors import RequestError, SetupError
from tokenmill.options import Options

# The fields of `Options` that this file's commands take.
_COMMON = (
    *flags.HARDWARE,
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
app.command()(bench)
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
        talk.converse(talk.local(Options(flags.required(model), **engine), sampling), system)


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


def main() -> None:
    gc.set_threshold(50_000)  # At the default, the collector takes a tenth of the start-up.
    logger = logging.getLogger("tokenmill")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="tokenmill")
    except (SetupError, RequestError) as error:
        sys.exit(f"error: {error}")
