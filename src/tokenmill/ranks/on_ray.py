"""Ranks that Ray places. It only starts them: steps go over connections of our own."""

import contextlib
import functools
import logging
import os
import secrets
import select
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tokenmill.errors import SetupError
from tokenmill.ranks.channel import listen
from tokenmill.ranks.launcher import LOOPBACK, Site, Sockets, measure, start_process
from tokenmill.ranks.ray_cluster import connect

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 5
_WAIT_SECONDS = 300  # For room in the cluster, which may have to grow, and for a task to start.
_CUT_OFF_SECONDS = 10
_POLL_SECONDS = 0.1
_TOKEN_BYTES = 32


@dataclass(frozen=True)
class RayLauncher:
    """The `Launcher` of `ray`. Each rank is the child of a task in a placement group."""

    shards: int
    stages: int
    device: str
    threads: int | None  # For each rank.

    @functools.cache  # noqa: B019
    def survey(self) -> list[Site]:
        """A start plans many times, so one survey serves all equal launchers."""
        with ExitStack() as until:
            return [site for site, _ in self._place(until)]

    def launch(self, until: ExitStack) -> list[tuple[Site, Sockets]]:
        """Ranks call back, to a port that is open only meanwhile, each with tokens of its own."""
        placed = self._place(until)
        tokens = [[secrets.token_bytes(_TOKEN_BYTES) for _ in Sockets._fields] for _ in placed]
        is_spread = any(site.machine for site, _ in placed)
        with listen(ray.util.get_node_ip_address() if is_spread else LOOPBACK) as listener:
            tasks = [
                ray.remote(_supervise).options(**place).remote(listener.getsockname()[:2], own)
                for (_, place), own in zip(placed, tokens, strict=True)
            ]
            accepted = _accept(listener, {one for own in tokens for one in own}, tasks, until)
        return [
            (site, Sockets(*(accepted[token] for token in own)))
            for (site, _), own in zip(placed, tokens, strict=True)
        ]

    def _place(self, until: ExitStack) -> list[tuple[Site, dict[str, Any]]]:
        """Each rank's site, and the options of a task that runs there."""
        _join_cluster()
        count, gpus = self.shards * self.stages, int(self.device != "cpu")
        threads, together = self._fit(gpus)
        bundle = {"CPU": together * threads} | ({"GPU": together} if gpus else {})
        group = ray.util.placement_group([bundle] * (count // together), "PACK")
        until.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(group))
        if not group.wait(_ANSWER_SECONDS):
            lack = f"no room for {count} ranks of {threads} CPUs{' and a GPU' * gpus} each"
            logger.warning(f"the Ray cluster has {lack}; waiting up to {_WAIT_SECONDS} s")
            if not group.wait(_WAIT_SECONDS):
                raise SetupError(f"the Ray cluster has {lack}; add nodes, or lower --threads")
        strategy = functools.partial(PlacementGroupSchedulingStrategy, group)
        each = {"num_cpus": threads, "num_gpus": gpus, "max_retries": 0}
        places = [each | {"scheduling_strategy": strategy(n // together)} for n in range(count)]
        # A worker that has used a GPU must end, or it would keep that one, and memory on it.
        probe = ray.remote(max_calls=gpus)(_probe)
        with _starting():
            probes = [probe.options(**one).remote(self.device) for one in places]
            found = ray.get(probes, timeout=_WAIT_SECONDS)
        here = ray.get_runtime_context().get_node_id()
        sites = [
            Site("" if node == here else node, address, self.device, threads, free, total)
            for node, address, free, total in found
        ]
        if not any(site.machine for site in sites):
            sites = [site._replace(address=LOOPBACK) for site in sites]
        # Neighbours in this order share a stage.
        return sorted(zip(sites, places, strict=True), key=lambda pair: pair[0].machine)

    def _fit(self, gpus: int) -> tuple[int, int]:
        """A rank's threads, and the ranks in a bundle: a whole stage, if the nodes have room."""
        count, nodes = self.shards * self.stages, [n for n in ray.nodes() if n["Alive"]]
        sizes = [[int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU")] for node in nodes]

        def room(threads: int) -> list[int]:
            return [min(cores // threads, cards if gpus else count) for cores, cards in sizes]

        most = 1 if gpus else max(cores for cores, _ in sizes)
        fitting = (threads for threads in range(most, 0, -1) if sum(room(threads)) >= count)
        threads = self.threads or next(fitting, 1)
        whole_stages = sum(ranks // self.shards for ranks in room(threads))
        return threads, self.shards if whole_stages >= self.stages else 1


def _join_cluster() -> None:
    if ray.is_initialized():
        return
    if not (address := os.environ.get("RAY_ADDRESS")):
        raise SetupError(
            "--distributed-executor-backend ray needs a cluster; give its head node's HOST:PORT "
            "in --ray-address or RAY_ADDRESS, or use mp on one machine"
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    connect(address)


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1]
        raise SetupError(f"a rank did not start on its Ray node: {cause}") from None


def _accept(
    listener: socket.socket, tokens: set[bytes], tasks: list[Any], until: ExitStack
) -> dict[bytes, socket.socket]:
    """A connection for each token. Any other is closed unread."""
    accepted, deadline = dict[bytes, socket.socket](), time.monotonic() + _WAIT_SECONDS
    listener.settimeout(_POLL_SECONDS)
    while len(accepted) < len(tokens):
        with _starting():
            ended, _ = ray.wait(tasks, timeout=0)
            ray.get(ended)
        if ended or time.monotonic() > deadline:
            raise SetupError(f"a rank did not reach the engine at {listener.getsockname()[0]}")
        with contextlib.suppress(OSError), ExitStack() as unless_known:
            connection = unless_known.enter_context(listener.accept()[0])
            connection.settimeout(_ANSWER_SECONDS)
            if (token := connection.recv(_TOKEN_BYTES, socket.MSG_WAITALL)) in tokens - {*accepted}:
                accepted[token] = _tuned(connection)
                until.push(unless_known.pop_all())
    return accepted


def _tuned(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _probe(device: str) -> tuple[str, str, int, int]:
    """A task, which describes its node."""
    node = ray.get_runtime_context().get_node_id()
    return node, ray.util.get_node_ip_address(), *measure(device, unstarted=1)


def _supervise(engine: tuple[str, int], tokens: list[bytes]) -> None:
    """A task, which runs one rank. It kills a rank that is stopped, and so cannot end itself."""
    with ExitStack() as until:
        connections = (socket.create_connection(engine, _ANSWER_SECONDS) for _ in tokens)
        sockets = Sockets(*(until.enter_context(_tuned(one)) for one in connections))
        for connection, token in zip(sockets, tokens, strict=True):
            connection.sendall(token)
        if sys.platform == "linux":  # A rank that is cut off would keep its memory for 15 minutes.
            option = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT
            sockets.heartbeats.setsockopt(*option, 1000 * _CUT_OFF_SECONDS)
        process = start_process(sockets, until)
        # The engine sends no heartbeats, so there is something to read only once it is gone.
        while process.poll() is None:
            if select.select([sockets.heartbeats], [], [], _POLL_SECONDS)[0]:
                return
