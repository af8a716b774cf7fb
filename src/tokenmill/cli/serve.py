"""The flags of `tokenmill serve`."""

import os
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from tokenmill.cli import flags
from tokenmill.errors import SetupError
from tokenmill.options import ONE_RANK, SPECS, Options
from tokenmill.server.settings import Settings

_PYTHON_ONLY = {"jump_forward"}
_FOR_ONE_MODEL = {
    "revision",
    "chat_template",
    "trace",
    "runner",
    "convert",
    "classifier_from_token",
}
_NOT_FOR_REPLICAS = {"keep_alive", "allow_runtime_lora_updating", "allow_weight_updates"}


class ServeCommand(TyperCommand):
    """A command that also takes vLLM's flags, which its help leaves out, and a --config file."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from tokenmill.cli.serve_args import Rewriter

        if not ctx.resilient_parsing:  # As it is while a shell completes a word.
            args = Rewriter(self.get_params(ctx)).rewrite(args)
        return super().parse_args(ctx, args)


@flags.takes(
    server=flags.server_flags(*flags.SERVER_FLAGS, *flags.WORKER_FLAGS),
    engine=flags.engine_flags(*(name for name in SPECS if name not in _PYTHON_ONLY)),
)
def serve(
    models: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL]...",
            help="Hugging Face ids, folders or GGUF files. Default: all that are downloaded.",
            show_default=False,
        ),
    ] = None,
    *,
    config: Annotated[  # `ServeCommand` has put its flags in its place.
        str | None, Option(metavar="FILE", help="Flags in YAML. The command line wins.")
    ] = None,
    server: flags.Values,
    served_model_name: Annotated[
        list[str] | None,
        Option(help="One for each MODEL, or several for a lone one. Default: MODEL."),
    ] = None,
    alias: Annotated[
        list[str] | None,
        Option(metavar="NAME=MODEL", help="Another name for a served model. Repeatable."),
    ] = None,
    lora: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="A PEFT adapter to serve. Repeatable.")
    ] = None,
    engine: flags.Values,
    replicas: Annotated[
        int | None, Option(min=1, max=4096, help="Run so many copies on Ray Serve.")
    ] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The cluster of replicas or ranks.")
    ] = None,
) -> None:
    """Serve each MODEL over OpenAI's, Anthropic's and Ollama's HTTP APIs."""
    from tokenmill.host import no_collections

    with no_collections():
        from tokenmill.server import run

    uses_ray = replicas or engine.get("distributed_executor_backend") == "ray"
    if ray_address is not None and not (uses_ray and ray_address):
        raise SetupError(
            "--ray-address needs a HOST:PORT, and --replicas or --distributed-executor-backend ray"
        )
    models = models or []
    aliases, loras = _pairs("--alias", "MODEL", alias), _pairs("--lora", "PATH", lora)
    changing = sorted(name for name in _NOT_FOR_REPLICAS if server.get(name, False) is not False)
    if replicas and changing:
        raise SetupError(f"--replicas takes no {flags.spelling(changing[0])}")
    if models and server.get("allow_model_management"):
        raise SetupError("--allow-model-management is for all downloaded models; name no MODEL")
    if len(models) != 1 and server.get("allow_weight_updates"):
        raise SetupError("--allow-weight-updates is for one MODEL")
    own = {"lora": lora, "replicas": replicas, "kv_events": server.get("kv_events")}
    if not models and (given := flags.given(**own)):
        raise SetupError(f"{flags.spelling(min(given))} needs a MODEL")
    names = served_model_name or models
    if len(models) == 1:
        aliases |= dict.fromkeys(names[1:], names[0])
        names = names[:1]
    if len({*names}) != len(names) or len(names) != len(models):
        raise SetupError("each MODEL needs a --served-model-name of its own, or none")
    if len(models) != 1 and (refused := engine.keys() & _FOR_ONE_MODEL):
        raise SetupError(f"{flags.spelling(min(refused))} is for one MODEL; leave it out")
    if loras or server.get("allow_runtime_lora_updating"):
        engine["enable_lora"] = True
    options = Options(models[0] if models else "", **engine)
    if options.ranks > 1 and (replicas or len(models) != 1):
        raise SetupError(f"ranks serve one MODEL, with no --replicas; {ONE_RANK}")
    settings = Settings(**server, aliases=aliases)
    if not options.enable_prefix_caching and (settings.kv_events or settings.role != "both"):
        raise SetupError("--no-enable-prefix-caching takes no --kv-events or --role")
    named = dict(zip(names, models, strict=True))
    if replicas:
        from tokenmill.router.ray.run import serve as serve_on_ray

        return serve_on_ray(options, named, loras, settings, replicas, ray_address)
    if ray_address:
        os.environ["RAY_ADDRESS"] = ray_address
    run.serve(options, named, loras, settings)


def _pairs(flag: str, value: str, given: list[str] | None) -> dict[str, str]:
    pairs = dict(one.partition("=")[::2] for one in given or ())
    if len(pairs) != len(given or ()) or not all([*pairs, *pairs.values()]):
        raise SetupError(f"each {flag} must be NAME={value}, with a name of its own")
    return pairs
