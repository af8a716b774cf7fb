"""The flags of `tokenmill serve`."""

from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from tokenmill.cli import flags
from tokenmill.errors import SetupError
from tokenmill.options import SPECS, Options
from tokenmill.server.settings import Settings

_PYTHON_ONLY = {"jump_forward"}
_FOR_ONE_MODEL = {"revision", "chat_template", "trace", "runner"}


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
        list[str],
        Argument(
            metavar="MODEL...", help="Hugging Face ids, folders or GGUF files.", show_default=False
        ),
    ],
    *,
    config: Annotated[  # `ServeCommand` has put its flags in its place.
        str | None, Option(metavar="FILE", help="Flags in YAML. The command line wins.")
    ] = None,
    server: flags.Values,
    served_model_name: Annotated[
        list[str] | None,
        Option(help="One for each MODEL, or several for a lone one. Default: MODEL."),
    ] = None,
    lora: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="A PEFT adapter to serve. Repeatable.")
    ] = None,
    engine: flags.Values,
    replicas: Annotated[
        int | None, Option(min=1, max=4096, help="Run so many copies on Ray Serve.")
    ] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Their cluster. Default: a local one.")
    ] = None,
) -> None:
    """Serve each MODEL over OpenAI's and Anthropic's HTTP APIs."""
    from tokenmill.server import run

    if ray_address is not None and not (replicas and ray_address):
        raise SetupError("--ray-address needs a HOST:PORT, and --replicas")
    names = served_model_name or models
    if len(models) == 1:
        server["aliases"] = dict.fromkeys(names[1:], names[0])
        names = names[:1]
    if len({*names}) != len(names) or len(names) != len(models):
        raise SetupError("each MODEL needs a --served-model-name of its own, or none")
    if len(models) > 1 and (refused := engine.keys() & _FOR_ONE_MODEL):
        raise SetupError(f"{flags.spelling(min(refused))} is for one MODEL; leave it out")
    loras = dict(one.partition("=")[::2] for one in lora or ())
    if len(loras) != len(lora or ()) or not all([*loras, *loras.values()]):
        raise SetupError("each --lora must be NAME=PATH, with a name of its own")
    options, settings = Options(models[0], **engine), Settings(**server)
    if not options.enable_prefix_caching and (settings.kv_events or settings.role != "both"):
        raise SetupError("--no-enable-prefix-caching takes no --kv-events or --role")
    named = dict(zip(names, models, strict=True))
    if replicas:
        from tokenmill.router.ray.run import serve as serve_on_ray

        return serve_on_ray(options, named, loras, settings, replicas, ray_address)
    run.serve(options, named, loras, settings)
