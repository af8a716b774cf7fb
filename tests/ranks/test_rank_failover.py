"""A sharded worker behind a router loses a rank, on one machine and across Ray's nodes."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from support import routing, serving
from support.app_fixture import metric, wait_for
from support.fleets import LONGER, run_all
from support.rank_processes import ranks_of

FLAGS = "--served-model-name=m", "--threads=1"
HEAD = "10.0.0.1"
NODE = """
import sys, ray._private.node, ray.scripts.scripts
# These would ask clouds who they are, and look for a route to the internet.
ray._private.node.Node.start_api_server = lambda *_, **__: None
ray._private.services.node_ip_address_from_perspective = lambda *_: sys.argv[-1]
ray.scripts.scripts.main()
"""


def check_a_loss(model, flags, lose, cause):
    """`lose` takes a rank from the sharded worker, in the middle of its streams."""
    with (
        serving(model, *FLAGS, *flags) as (sharded, process),
        serving(model, *FLAGS) as (plain, _),
    ):
        undisturbed = run_all(plain, LONGER)
        short = [(path, body | {"max_tokens": 30}) for path, body in LONGER]
        assert run_all(sharded, short) == run_all(plain, short)
        with routing([sharded, plain]) as (url, _):  # Only now, or it would count those as load.
            wait_for(lambda: metric(url, "tokenmill:worker_up") == 2)
            assert run_all(url, LONGER, lose) == undisturbed
            assert metric(url, "tokenmill:failovers_total", numerics="same") > 0
        assert httpx2.get(f"{sharded}/health").status_code == 503
        assert any(cause in line for line in process.log)
        wait_for(lambda: not ranks_of())


@pytest.mark.slow
def test_the_router_moves_the_streams_of_a_worker_whose_rank_dies(tiny):
    check_a_loss(tiny, ["-tp=2"], lambda: ranks_of()[1].kill(), "rank 1 has died")


def ip(command, within=()):
    subprocess.run([*within, "ip", *command.split()], check=True)


@contextlib.contextmanager
def namespace(number):
    """One on the bridge, at 10.0.0.`number`. Gives the words that run a command within it."""
    holding = "unshare", "--net", "sh", "-c", "echo; exec cat"
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        within = "nsenter", f"--target={holder.pid}", "--net"
        ip(f"link add name to{number} type veth peer name eth0 netns {holder.pid}")
        ip(f"link set to{number} master switch up")
        for command in "link set lo up", f"address add 10.0.0.{number}/24 dev eth0":
            ip(command, within)
        ip("link set eth0 up", within)
        yield within


def start_node(address, *flags, within=()):
    flags += "--object-store-memory=80000000", "--node-ip-address", address
    command = *within, sys.executable, "-c", NODE, "start", "--disable-usage-stats", *flags
    subprocess.run(command, check=True, timeout=120)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs network namespaces")
def test_ranks_in_network_namespaces_serve_through_ray(tiny, request, monkeypatch):
    """It runs itself again in namespaces that lead nowhere, whose processes all end with it."""
    if os.getpid() != 1:
        apart = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        again = sys.executable, "-m", "pytest", "-q", "-m", "slow", request.node.nodeid
        ours = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "t", "RAY_USAGE_STATS_ENABLED": "0"}
        subprocess.run([*apart, *again], env=os.environ | ours, check=True, timeout=600)
        return

    for command in "link add name switch type bridge", f"address add {HEAD}/24 dev switch":
        ip(command)
    for link in "lo", "switch":
        ip(f"link set {link} up")
    start_node(HEAD, "--head", "--num-cpus=0", "--include-dashboard=false")
    on_ray = "--distributed-executor-backend=ray", f"--ray-address={HEAD}:6379"
    with namespace(2) as second, namespace(3) as third:
        start_node("10.0.0.2", f"--address={HEAD}:6379", "--num-cpus=1", within=second)
        start_node("10.0.0.3", f"--address={HEAD}:6379", "--num-cpus=1", within=third)
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Nor may the engine look.

        def kill():
            ranks = ranks_of()
            networks = {
                Path(f"/proc/{pid}/ns/net").readlink() for pid in (1, *(r.pid for r in ranks))
            }
            assert len(networks) == 3
            ranks[1].kill()

        check_a_loss(tiny, ["-tp=2", *on_ray], kill, "has died")

        def unplug():
            ip("link set to3 down")

        check_a_loss(tiny, ["-pp=2", *on_ray], unplug, "on 10.0.0.3 has hung")
