"""The flags of `tokenmill route` and `tokenmill pick`."""

from typing import Annotated

from typer import Option

from tokenmill.cli import flags
from tokenmill.router.settings import RouterSettings
from tokenmill.server.settings import Settings

StallTimeout = Annotated[
    int, Option(min=1, max=86_400, help="A worker that is silent for so many seconds is lost.")
]
WorkerKey = Annotated[
    str | None,
    Option(envvar="TOKENMILL_WORKER_KEY", help="The API key of workers that are not tokenmill's."),
]


@flags.takes(
    server=flags.server_flags(*flags.SERVER_FLAGS, max_open_requests=65_536, max_open_bytes="4GB"),
    media=flags.engine_flags("allowed_media_hosts"),
)
def route(
    worker: Annotated[
        list[str],
        Option(metavar="URL", help="tokenmill's or any OpenAI-compatible server. Repeatable."),
    ],
    *,
    server: flags.Values,
    media: flags.Values,
    worker_key: WorkerKey = None,
    stall_timeout: StallTimeout = RouterSettings.stall_seconds,
    max_retries: Annotated[
        int, Option(min=0, max=100, help="How often a request may move to another worker.")
    ] = RouterSettings.max_retries,
    split_tokens: Annotated[
        int, Option(min=1, help="So many uncached tokens send a prompt to a prefill worker.")
    ] = RouterSettings.split_tokens,
) -> None:
    """Serve several workers as one: by what each has cached, and past any that fails."""
    from tokenmill.router import run

    secret = server.pop("cluster_secret", None)  # For its workers. It is no key to the router.
    routing = RouterSettings(
        worker, secret, stall_timeout, max_retries, worker_key, split_tokens, **media
    )
    run.route(routing, Settings(**server))


@flags.takes(
    server=flags.server_flags(
        "host", "port", "cluster_secret", "drain_seconds", "api_keys", "max_body_bytes", port=9002
    )
)
def pick(
    worker: Annotated[
        list[str],
        Option(metavar="URL", help="A name stands for all of its addresses. Repeatable."),
    ],
    *,
    server: flags.Values,
    h2c: Annotated[
        bool, Option("--h2c", help="The workers speak only HTTP/2, as gRPC servers do.")
    ] = False,
    fallbacks: Annotated[
        int, Option(min=0, max=100, help="Name so many more workers, for the gateway's retries.")
    ] = 0,
    tls_cert: Annotated[str | None, Option(metavar="FILE", help="Serve TLS. In PEM.")] = None,
    tls_key: Annotated[str | None, Option(metavar="FILE", help="That certificate's key.")] = None,
    metrics_port: Annotated[
        int | None, Option(min=0, max=65535, help="Serve Prometheus metrics there.")
    ] = None,
    worker_key: WorkerKey = None,
    stall_timeout: StallTimeout = RouterSettings.stall_seconds,
) -> None:
    """Tell Envoy, or a Kubernetes inference gateway, which worker gets each request."""
    from tokenmill.router.envoy import run

    settings = Settings(**server)
    routing = RouterSettings(worker, settings.cluster_secret, stall_timeout, fallbacks, worker_key)
    run.pick(routing, settings, run.credentials(tls_cert, tls_key), metrics_port, h2c=h2c)
