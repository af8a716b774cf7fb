"""A Ray cluster, and our deployment on it."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray._private.node import Node
from ray.serve.config import RequestRouterConfig

from tokenmill import host
from tokenmill.errors import SetupError
from tokenmill.options import Options
from tokenmill.ranks.ray_cluster import connect
from tokenmill.router.ray.picking import PickingRouter
from tokenmill.router.ray.replica import Replica
from tokenmill.server.settings import Settings

logger = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 256 << 20  # Only large bodies pass through it.
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


@contextlib.contextmanager
def joined(address: str | None, options: Options, replicas: int) -> Iterator[None]:
    """Without an address, a cluster of one node, which ends with this process."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    if address:
        connect(address)
    else:
        # Even with no dashboard and no usage reports, that server asks clouds' metadata addresses.
        Node.start_api_server = lambda *_, **__: None
        cores = replicas * (options.threads or max(host.usable_cores() // replicas, 1))
        ray.init(
            "local",
            num_cpus=cores,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
    try:
        if not address and options.device == "cuda" and _total("GPU") < replicas:
            raise SetupError(f"each replica needs a GPU, and there are {_total('GPU')}")
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def deployed(
    name: str,
    options: Options,
    models: Mapping[str, str],
    loras: Mapping[str, str],
    settings: Settings,
    replicas: int,
) -> Iterator[Any]:
    """Gives the handle, once every replica has loaded."""
    options = replace(options, threads=options.threads or _most_threads(replicas))
    gpus = int(options.device == "cuda")
    if _total("CPU") < replicas * (options.threads or 1) or _total("GPU") < replicas * gpus:
        logger.warning("the cluster is too small for these replicas; waiting for it to grow")
    deployment = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": options.threads, "num_gpus": gpus},
        max_ongoing_requests=replicas * settings.max_open_requests,  # The router admits them.
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        graceful_shutdown_wait_loop_s=0.1,
        health_check_period_s=2,
        health_check_timeout_s=10,
        logging_config=_QUIET,
        request_router_config=RequestRouterConfig(
            request_router_class=PickingRouter, request_routing_stats_period_s=1
        ),
    )
    own = Settings(
        aliases=settings.aliases,
        max_open_requests=host.ceil_div(settings.max_open_requests, replicas),
        max_body_bytes=settings.max_body_bytes,
        max_open_bytes=settings.max_open_bytes,
    )
    serve.start("Disabled", logging_config=_QUIET)  # Our router replaces its HTTP proxies.
    try:
        yield _run(deployment.bind(options, dict(models), dict(loras), own), name)
    finally:
        serve.delete(name)


def _run(application: Any, name: str) -> Any:
    try:
        return serve.run(application, name=name, route_prefix=None)
    except RuntimeError as error:
        status = serve.status().applications[name].deployments[Replica.__name__]
        *_, cause = status.message.strip().splitlines() or [str(error)]
        raise SetupError(f"a replica did not start: {cause.split('SetupError: ')[-1]}") from None


def _total(resource: str) -> int:
    return int(ray.cluster_resources().get(resource, 0))


def _most_threads(replicas: int) -> int:
    """With which they all still fit."""
    cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    fitting = (n for n in range(max(cores), 0, -1) if sum(c // n for c in cores) >= replicas)
    return next(fitting, 1)
