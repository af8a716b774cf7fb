"""The flags that several commands take. The engine's are made from the fields of `Options`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args

from typer import Argument, Option

from tokenmill.errors import SetupError
from tokenmill.options import SPECS, TOKEN_COUNTS, Options, parse_duration, parse_size
from tokenmill.server.settings import Settings

Command = Callable[..., None]
Values = dict[str, Any]  # Of a group of flags, by field. A flag with no value is left out.

DEFAULT_URL = f"http://{Settings.host}:{Settings.port}"
HARDWARE = "device", "backend", "quantization", "dtype", "kv_cache_dtype", "threads"
_SHORT = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"]}
_MODEL = Argument(help="A Hugging Face id, a folder or a GGUF file.", show_default=False)
Model = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
Url = Annotated[str | None, Option(help="Use the OpenAI-compatible server at this URL.")]
Temperature = Annotated[float | None, Option(help="Default: the model's. 0 is greedy.")]
MaxTokens = Annotated[int | None, Option(help="The most tokens in a reply.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]


def takes(**groups: list[Parameter]) -> Callable[[Command], Command]:
    """Shows typer a group of flags in place of each named parameter, which gets their `Values`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**values: Any) -> None:
            for name, group in groups.items():
                values[name] = given(**{flag.name: values.pop(flag.name) for flag in group})
            command(**values)

        parameters = []
        for name, parameter in signature(command).parameters.items():
            parameters += groups.get(name, [parameter])
        gather.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        gather.__annotations__ = {one.name: one.annotation for one in parameters}
        return gather

    return decorate


def given(**values: Any) -> Values:
    return {name: value for name, value in values.items() if value is not None}


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def required(model: str | None) -> str:
    if model is None:
        raise SetupError("name a MODEL, or a server with --url")
    return model


def refuse_for_a_server(given: Values) -> None:
    if given:
        raise SetupError(f"{spelling(min(given))} cannot reach a server; leave it out")


def engine_flags(*names: str) -> list[Parameter]:
    """The flags for these fields of `Options`, which supplies their defaults and checks them."""
    return [_parameter(name, *_engine_flag(name), default=None) for name in names]


def _engine_flag(name: str) -> tuple[Any, Any]:
    spec, kind, default = SPECS[name], Options.__annotations__[name], getattr(Options, name)
    flag, sentences = spec.flag or spelling(name), [spec.help]
    if spec.choices:
        sentences.append(f"One of {', '.join(spec.choices)}.")
    if kind == Sequence[str]:
        kind = list[str]
        sentences.append("Repeatable.")
    elif default is True:
        flag += f"/--no-{flag.removeprefix('--')}"
        sentences.append("Default: on.")
    elif default:
        sentences.append(f"Default: {default}.")
    elif str in get_args(kind):  # typer takes no union, such as that of a size.
        kind = str
    metavar = spec.metavar
    if name in TOKEN_COUNTS:
        kind, metavar = str, "TOKENS"
    # Too many threads or too few are a usage error, as a bad port is.
    low, high = spec.bounds if spec.bounds and name == "threads" else (None, None)
    flags = flag, *_SHORT.get(name, ())
    option = Option(*flags, help=" ".join(sentences), metavar=metavar, min=low, max=high)
    return kind | None, option


def _size(flag: str, help: str) -> tuple[Any, Any]:
    return str, Option(flag, help=help, callback=lambda size: parse_size(size, flag))


def _duration(flag: str, help: str) -> tuple[Any, Any]:
    def parse(text: str | None) -> float | None:
        return None if text is None else parse_duration(text, flag)

    return str | None, Option(flag, help=help, metavar="DURATION", callback=parse)


def _switch(flag: str, help: str, **more: Any) -> tuple[Any, Any]:
    return bool | None, Option(flag, help=help, **more)


def _repeatable(flag: str, help: str, **more: Any) -> tuple[Any, Any]:
    return list[str] | None, Option(flag, help=f"{help} Repeatable.", **more)


def _text(help: str, **more: Any) -> tuple[Any, Any]:
    return str | None, Option(help=help, **more)


def _count(flag: str, help: str, low: int, high: int | None = None) -> tuple[Any, Any]:
    return int | None, Option(flag, help=help, min=low, max=high)


# The type and the flag of each field of `Settings`.
SERVER_FLAGS = {
    "host": _text("The address to listen on."),
    "port": _count("--port", "0 takes a free one.", 0, 65535),
    "metrics_port": _count(
        "--metrics-port", "Serve /metrics and /health there too, with no key.", 0, 65535
    ),
    "drain_seconds": _count(
        "--drain-timeout", "Seconds that open requests get after SIGTERM.", 0, 86_400
    ),
    "api_keys": _repeatable("--api-key", "Clients must send one.", envvar="TOKENMILL_API_KEY"),
    "allowed_hosts": _repeatable("--allowed-host", "A name for a keyless server on loopback."),
    "allowed_origins": _repeatable("--allowed-origin", "A web origin that may call it, or *."),
    "ssl_certfile": _text("Serve HTTPS with this certificate, in PEM.", metavar="FILE"),
    "ssl_keyfile": _text("Its private key, unless that file has it too.", metavar="FILE"),
    "ssl_ca_certs": _text("The authorities that sign clients' certificates.", metavar="FILE"),
    "ssl_cert_reqs": _count(
        "--ssl-cert-reqs", "A client's certificate: 0 unasked, 1 optional, 2 required.", 0, 2
    ),
    "ssl_ciphers": _text("Those of TLS 1.2, as OpenSSL lists them."),
    "max_body_bytes": _size("--max-body-size", "A larger request gets 413."),
    "max_audio_bytes": _size("--max-audio-size", "A larger recording to transcribe gets 413."),
    "max_audio_seconds": _count("--max-audio-seconds", "A longer one gets 400.", 1),
    "max_open_requests": _count("--max-open-requests", "With so many open, more get 429.", 1),
    "max_open_bytes": _size(
        "--max-open-bytes", "With so much memory in open requests, large ones get 429."
    ),
    "state_dir": _text("For stored responses. Default: the user's data folder."),
    "state_days": _count("--state-days", "How long a response is kept.", 1, 100_000),
    "cluster_secret": _text(
        "Authenticates a router to its workers.", envvar="TOKENMILL_CLUSTER_SECRET"
    ),
}
# And of those that only a worker has.
WORKER_FLAGS = {
    "keep_alive": _duration(
        "--keep-alive", "A model leaves when idle for so long. Default: 5m with no MODEL, else -1."
    ),
    "allow_model_management": _switch(
        "--allow-model-management", "Let clients pull and delete models."
    ),
    "allow_runtime_lora_updating": _switch(
        "--allow-runtime-lora-updating",
        "Let clients load adapters from any path or id, and unload them.",
        envvar="VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    ),
    "allow_weight_updates": _switch(
        "--allow-weight-updates",
        "Let a trainer pause the model, and replace its weights from any path or address.",
    ),
    "advertised_urls": _repeatable(
        "--advertised-url",
        "Its URL to a router, behind a proxy, a mapped port or an HTTPS name.",
        metavar="URL",
    ),
    "role": _text("prefill, decode or both: its part in a router's long prompts."),
    "kv_events": _text("Publish cached blocks over ZeroMQ, with no key.", metavar="[HOST:]PORT"),
    "kv_events_replay": _text("Send missed events again from here.", metavar="[HOST:]PORT"),
    "kv_events_name": _text("This worker's name in their topic. Default: HOST:PORT."),
}


def server_flags(*names: str, **defaults: Any) -> list[Parameter]:
    """The flags for these fields of `Settings`, with its defaults unless others are given."""
    usual = {name: value or None for name, value in asdict(Settings()).items()}
    sizes = {"max_body_bytes": "32MB", "max_audio_bytes": "2GB", "max_open_bytes": "400MB"}
    defaults = usual | sizes | defaults
    flags = SERVER_FLAGS | WORKER_FLAGS
    return [_parameter(name, *flags[name], default=defaults[name]) for name in names]


def _parameter(name: str, kind: Any, option: Any, default: Any) -> Parameter:
    annotation = Annotated[kind, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
