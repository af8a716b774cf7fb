"""The picker's life: bind, find the workers, serve, drain."""

import asyncio
import logging
import signal
import ssl
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc
import uvloop
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import (
    add_ExternalProcessorServicer_to_server,
)
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from prometheus_client import start_http_server

from tokenmill.cluster.auth import host_port
from tokenmill.errors import SetupError
from tokenmill.router.envoy.candidates import CandidateFinder
from tokenmill.router.envoy.discovery import DnsDiscovery
from tokenmill.router.envoy.messages import Message
from tokenmill.router.envoy.stream import GatewayStream
from tokenmill.router.envoy.usage import UsageMetrics
from tokenmill.router.fleet import Fleet
from tokenmill.router.settings import RouterSettings
from tokenmill.server.keys import Keys
from tokenmill.server.run import listen
from tokenmill.server.settings import Settings, is_loopback

logger = logging.getLogger(__name__)

_HEALTH_NAMES = "liveness", "readiness", "envoy.service.ext_proc.v3.ExternalProcessor"


class Processor:
    """The gRPC service that a gateway calls, once for each HTTP request."""

    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self._finder, self._most_bytes = CandidateFinder(fleet), settings.max_body_bytes
        # A prompt's blocks depend on its tenant, so this must be the workers' own rule.
        self._keys, self._usage = Keys(settings), UsageMetrics(fleet.workers)
        fleet.metrics.registry.register(self._usage)

    async def Process(self, incoming: AsyncIterator[Message], call: Any) -> None:
        stream = GatewayStream(self._finder, self._keys, self._usage, self._most_bytes, call.write)
        await stream.run(incoming)


def credentials(cert: str | None, key: str | None) -> object | None:
    if not (cert and key):
        if cert or key:
            raise SetupError("give both --tls-cert and --tls-key, or neither")
        return None
    try:  # gRPC would only say that it cannot bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise SetupError(f"--tls-cert and --tls-key are no pair of PEM files: {error}") from error
    pair = Path(key).read_bytes(), Path(cert).read_bytes()
    return grpc.ssl_server_credentials([pair])  # type: ignore[no-any-return]


def pick(
    routing: RouterSettings,
    settings: Settings,
    tls: object | None,
    metrics_port: int | None,
    *,
    h2c: bool,
) -> None:
    fleet = Fleet(replace(routing, workers=()))
    discovery = DnsDiscovery(fleet, routing.urls, h2c=h2c)
    with listen(settings.host, settings.port) as probe:  # gRPC does not say why a port is refused.
        address = host_port(*probe.getsockname()[:2])
        if metrics_port is not None:
            _serve_metrics(fleet, settings.host, metrics_port)
    if not is_loopback(settings.host):
        logger.warning(f"anyone who can reach {address} can ask for picks; admit only the gateway")
    uvloop.run(_serve(fleet, discovery, settings, address, tls))


def _serve_metrics(fleet: Fleet, host: str, port: int) -> None:
    try:
        server, _ = start_http_server(port, host, fleet.metrics.registry)
    except OSError as error:
        raise SetupError(f"cannot listen on --metrics-port {port}: {error.strerror}") from error
    logger.info(f"metrics at http://{host_port(host, server.server_port)}/metrics")


async def _serve(
    fleet: Fleet, discovery: DnsDiscovery, settings: Settings, address: str, tls: object | None
) -> None:
    # A gateway chooses the size of its chunks, and a body that is too large is to get its 413.
    options = {"grpc.so_reuseport": 0, "grpc.max_receive_message_length": -1}
    server, checks = grpc.aio.server(options=list(options.items())), health.aio.HealthServicer()
    add_ExternalProcessorServicer_to_server(Processor(fleet, settings), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for name in _HEALTH_NAMES:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    if tls:
        server.add_secure_port(address, tls)
    else:
        server.add_insecure_port(address)

    stop = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await discovery.refresh()
    await fleet.start()
    following = asyncio.create_task(discovery.follow())
    await server.start()
    logger.info(f"picking at {address}{', over TLS' if tls else ''}")
    await stop.wait()
    await checks.enter_graceful_shutdown()
    await server.stop(settings.drain_seconds)
    following.cancel()
