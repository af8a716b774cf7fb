"""The flags of `tokenmill route` and `tokenmill pick`."""

from typing import Annotated

from typer import Option

from tokenmill.cli import flags
from tokenmill.options import parse_size
from tokenmill.router.settings import Routing
from tokenmill.server.settings import Settings

StallTimeout = Annotated[
    int, Option(min=1, max=86_400, help="A worker that is silent for so many seconds is lost.")
]
WorkerKey = Annotated[
    str | None,
    Option(envvar="TOKENMILL_WORKER_KEY", help="The API key of workers that are not tokenmill's."),
]


def route(
    worker: Annotated[
        list[str],
        Option(metavar="URL", help="tokenmill's or any OpenAI-compatible server. Repeatable."),
    ],
    host: flags.Host = Settings.host,
    port: flags.Port = Settings.port,
    metrics_port: flags.MetricsPort = None,
    cluster_secret: flags.ClusterSecret = None,
    worker_key: WorkerKey = None,
    stall_timeout: StallTimeout = Routing.stall_seconds,
    max_retries: Annotated[
        int, Option(min=0, max=100, help="How often a request may move to another worker.")
    ] = Routing.max_retries,
    split_tokens: Annotated[
        int, Option(min=1, help="So many uncached tokens send a prompt to a prefill worker.")
    ] = Routing.split_tokens,
    drain_timeout: flags.DrainTimeout = Settings.drain_seconds,
    api_key: flags.ApiKeys = None,
    allowed_host: flags.AllowedHosts = None,
    allowed_origin: flags.AllowedOrigins = None,
    allowed_media_host: flags.MediaHosts = None,
    max_body_size: flags.BodySize = "32MB",
    max_open_requests: flags.OpenRequests = 65_536,
    max_open_bytes: flags.OpenBytes = "4GB",
    state_dir: flags.StateDir = None,
    state_days: flags.StateDays = Settings.state_days,
) -> None:
    """Serve several workers as one: by what each has cached, and past any that fails."""
    from tokenmill.router import run

    hosts = allowed_media_host or ()
    routing = Routing(
        worker, cluster_secret, stall_timeout, max_retries, hosts, split_tokens, worker_key
    )
    settings = Settings(
        host=host,
        port=port,
        metrics_port=metrics_port,
        drain_seconds=drain_timeout,
        api_keys=api_key or (),
        allowed_hosts=allowed_host or (),
        allowed_origins=allowed_origin or (),
        max_body_bytes=parse_size(max_body_size, "--max-body-size"),
        max_open_requests=max_open_requests,
        max_open_bytes=parse_size(max_open_bytes, "--max-open-bytes"),
        state_dir=state_dir,
        state_days=state_days,
    )
    run.route(routing, settings)


def pick(
    worker: Annotated[
        list[str],
        Option(metavar="URL", help="A name stands for all of its addresses. Repeatable."),
    ],
    host: flags.Host = Settings.host,
    port: flags.Port = 9002,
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
    cluster_secret: flags.ClusterSecret = None,
    worker_key: WorkerKey = None,
    stall_timeout: StallTimeout = Routing.stall_seconds,
    drain_timeout: flags.DrainTimeout = Settings.drain_seconds,
    api_key: flags.ApiKeys = None,
    max_body_size: flags.BodySize = "32MB",
) -> None:
    """Tell Envoy, or a Kubernetes inference gateway, which worker gets each request."""
    from tokenmill.router.envoy import run

    settings = Settings(
        host=host,
        port=port,
        drain_seconds=drain_timeout,
        api_keys=api_key or (),
        max_body_bytes=parse_size(max_body_size, "--max-body-size"),
        cluster_secret=cluster_secret,
    )
    routing = Routing(worker, cluster_secret, stall_timeout, fallbacks, worker_key=worker_key)
    run.pick(routing, settings, run.credentials(tls_cert, tls_key), metrics_port, h2c=h2c)
