"""The life of `tokenmill serve --replicas`: join a cluster, deploy, route, remove."""

import asyncio
import importlib.util
import os
import secrets
import socket
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tokenmill import host
from tokenmill.errors import SetupError
from tokenmill.options import Options
from tokenmill.router.fleet import Fleet
from tokenmill.router.run import create_router
from tokenmill.router.settings import RouterSettings
from tokenmill.server.model_registry import list_models
from tokenmill.server.run import open_ports, run
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store

# Ray reads these as it is imported.
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",  # The picker has no locks.
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
}
LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps it on loopback.
    "RAY_AUTH_MODE": "token",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}


def serve(
    options: Options,
    models: Mapping[str, str],
    loras: Mapping[str, str],
    settings: Settings,
    replicas: int,
    address: str | None,
) -> None:
    if importlib.util.find_spec("ray") is None:
        raise SetupError("ray is missing; install tokenmill's extra: pip install '.[ray]'")
    if settings.role != "both" or settings.kv_events or options.trace or ":" in options.device:
        raise SetupError("--replicas takes no --role, --kv-events, --trace or numbered --device")
    if options.seed is not None:  # The router draws each request's seed, so that it can move.
        raise SetupError("--replicas takes no --seed; give each request a seed of its own")
    os.environ |= _ALWAYS
    if not address:
        options = _sharing_memory(options, replicas)
        # It refuses in one line what a replica here would.
        list_models(options, models, loras, settings.aliases)
        os.environ |= LOCAL | {"RAY_AUTH_TOKEN": secrets.token_hex()}
    from ray.serve import delete

    from tokenmill.router.ray.cluster import deployed, joined
    from tokenmill.router.ray.deployment import Deployment

    store = Store(settings.state_dir, settings.state_days)
    fleet = Fleet(RouterSettings((), allowed_media_hosts=options.allowed_media_hosts))
    with open_ports(settings) as ports, joined(address, options, replicas):
        # A restart at the same address replaces what a killed process left behind.
        name = f"tokenmill-{socket.gethostname()}-{ports.api.getsockname()[1]}"
        with deployed(name, options, models, loras, settings, replicas) as handle:

            async def start() -> None:
                await fleet.change(["http://ray"], partial(Deployment, handle))
                await asyncio.gather(*(worker.checked.wait() for worker in fleet.workers))

            what = f"{', '.join([*models, *loras])} on {replicas} replicas"
            # Ray tells this loop of each replica that goes, so they go while it runs.
            stop = partial(asyncio.to_thread, delete, name)
            run(create_router(fleet, settings, store), ports, settings, what, start, stop)


def _sharing_memory(options: Options, replicas: int) -> Options:
    """Or each would size its cache as if it were alone. The rest is for the processes."""
    if replicas == 1 or options.device == "cuda" or options.memory or options.kv_cache_tokens:
        return options
    return replace(options, memory=host.free_memory() * 3 // 4 // replicas)
