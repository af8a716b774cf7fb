"""`tokenmill serve --replicas`, on real Ray clusters of one node."""

import asyncio
import contextlib
import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import httpx2
import openai
import psutil
import pytest
from support import COMMAND, refusal, serving
from support.app_fixture import metric, wait_for
from support.fleets import LONGER, run_all
from support.poolers import save_encoder

from tokenmill.errors import RequestError, SetupError
from tokenmill.options import Options
from tokenmill.router.fleet import Fleet
from tokenmill.router.picker import RoutingRequest
from tokenmill.router.proxy import ProxiedReply
from tokenmill.router.ray.run import LOCAL, serve
from tokenmill.router.settings import RouterSettings
from tokenmill.server.settings import Settings


def replicas(process):
    """Ray names an actor's process after it."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            found += [child] * ("ServeReplica" in " ".join(child.cmdline()))
        except psutil.Error:
            continue
    return found


def served_by(process, id):
    wait_for(lambda: any(f"{id} routed" in line for line in process.log))
    [line] = (line for line in process.log if f"{id} routed" in line)
    return int(re.search(r"pid=(\d+)", line)[1])


def check_conversations(cluster):
    """Two stored conversations take turns. Gives the replicas that they are on."""
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="a", max_retries=0)
    talks = {client.conversations.create().id: [] for _ in "12"}
    for turn in range(3):
        for talk, turns in talks.items():
            reply = client.responses.create(
                conversation=talk, input=f"{talk}, turn {turn}", max_output_tokens=16
            )
            assert client.responses.retrieve(reply.id).output == reply.output
            turns.append((served_by(cluster.process, reply._request_id), reply.usage))
    for turns in talks.values():
        assert len({pid for pid, _ in turns}) == 1
        assert turns[2][1].input_tokens_details.cached_tokens > turns[1][1].input_tokens - 32
    return {turns[0][0] for turns in talks.values()}


def check_loopback(cluster):
    processes = [root := psutil.Process(cluster.process.pid), *root.children(recursive=True)]
    addresses = {one.laddr.ip for process in processes for one in process.net_connections()}
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)


def test_a_local_cluster_keeps_conversations_and_replaces_a_replica(tiny, tmp_path_factory):
    """One test, since a cluster is slow to start."""
    new = tmp_path_factory.mktemp
    models = tiny, str(save_encoder(new("embedder")))
    flags = "--served-model-name=m", "--served-model-name=e", "--threads=1"
    with (
        serving(*models, *flags) as (alone, _),
        serving(*models, *flags, "--replicas=2", f"--state-dir={new('state')}") as (url, process),
    ):
        cluster = SimpleNamespace(url=url, process=process)
        first = check_conversations(cluster)
        assert first == {one.pid for one in replicas(process)} and len(first) == 2
        check_loopback(cluster)

        def embed(url, input):
            reply = httpx2.post(f"{url}/v1/embeddings", json={"input": input}, timeout=60)
            return reply.status_code, reply.json().get("data")

        assert embed(url, "Hi") == embed(alone, "Hi") and embed(url, [])[0] == 400
        info = httpx2.get(f"{url}/tokenizer_info?model=e")
        assert info.json()["chat_template"] is None  # The embedder's, so the query reached it.

        with httpx2.stream("POST", url + LONGER[0][0], json=LONGER[0][1], timeout=60) as left:
            next(left.iter_lines())
        wait_for(lambda: metric(url, "tokenmill:worker_open_requests") == 0)

        def kill_both():  # So that streams are cut, whichever they are on.
            for pid in first:
                os.kill(pid, signal.SIGKILL)

        assert run_all(url, LONGER, kill_both) == run_all(alone, LONGER)
        assert metric(url, "tokenmill:failovers_total", numerics="same") > 0
        wait_for(lambda: len(check_conversations(cluster) - first) == 2)

        everyone = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(60) == 0
        assert not psutil.wait_procs(everyone, 30)[1]


@pytest.mark.parametrize(("claimed", "calls"), [(True, 2), (False, 1)])
def test_a_proxied_request_outlives_its_replica_if_it_is_safe_to_repeat(claimed, calls):
    from ray.exceptions import RayError

    from tokenmill.router.ray.deployment import Deployment

    async def lost():
        raise RayError

    async def answered():
        return 200, [], b"{}"

    async def run():
        handle, fleet = mock.Mock(), Fleet(RouterSettings(()))
        handle.http.remote.side_effect = lambda *_: next(outcomes)()
        worker = Deployment(handle, "http://ray", fleet._handle)
        worker.healthy, outcomes, send = True, iter([lost, answered]), mock.AsyncMock()
        ctx = SimpleNamespace(caller=SimpleNamespace(label="req", tenant=""))
        scope = {"ctx": ctx, "method": "POST", "raw_path": b"/", "query_string": b"", "headers": []}
        with contextlib.nullcontext() if claimed else pytest.raises(RequestError):
            await ProxiedReply(fleet, scope, b"", send, claimed).run(RoutingRequest(), [worker])
            assert send.call_args.args[0]["body"] == b"{}"
        assert handle.http.remote.call_count == calls

    asyncio.run(run())


HEAD = """
import sys, ray
from tokenmill.options import Options
from tokenmill.router.ray.cluster import joined
with joined(None, Options("", threads=1), 2):
    print(ray.get_runtime_context().gcs_address, flush=True)
    for line in sys.stdin:
        from ray import serve
        print(len(serve.status().applications), flush=True)
"""


def last_words(*arguments):
    """Ray's own log comes before them."""
    command = [*COMMAND, "serve", "--port=0", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_cluster_at_an_address(tiny, tmp_path, monkeypatch):
    for name, value in (LOCAL | {"RAY_AUTH_TOKEN": "t", "RAY_USAGE_STATS_ENABLED": "0"}).items():
        monkeypatch.setenv(name, value)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], **pipes) as head:
        flags = "--replicas=2", f"--ray-address={head.stdout.readline().strip()}"
        with monkeypatch.context() as other:
            other.setenv("RAY_AUTH_TOKEN", "wrong")
            assert last_words(tiny, *flags).startswith("error: cannot join")
        assert re.match("error: a replica did not start: .*/none", last_words("/none", *flags))
        with serving(tiny, *flags) as (url, _):  # It is killed, and leaves its replicas behind.
            flags += (f"--port={url.rpartition(':')[2]}",)
        with serving(tiny, *flags, f"--state-dir={tmp_path}") as (url, process):
            assert len(check_conversations(SimpleNamespace(url=url, process=process))) == 2
            process.terminate()
            assert process.wait(60) == 0
        assert head.communicate("\n", 60)[0].split()[-1] == "0"


@pytest.mark.parametrize("listening", [False, True])
def test_an_address_without_ray_gives_one_line(tiny, listening):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert f"no Ray cluster answers at {address}" in refusal(
            tiny, "--replicas=2", f"--ray-address={address}"
        )


def test_local_replicas_that_do_not_fit_together_are_refused(tiny, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("tokenmill.host.free_memory", lambda: 10**9)
    monkeypatch.setitem(sys.modules, "tokenmill.router.ray.cluster", None)  # None may start.
    with pytest.raises(SetupError, match="memory"):
        serve(Options(str(tiny)), {"m": str(tiny)}, {}, Settings(), 4096, None)


def test_flags_that_replicas_cannot_take(tiny):
    assert "--replicas" in refusal(tiny, "--ray-address=127.0.0.1:1")
    assert "/none" in refusal("/none", "--replicas=2")
    assert "--kv-events" in refusal(tiny, "--replicas=2", "--kv-events=5557")
    assert "HOST:PORT" in refusal(tiny, "--replicas=2", "--ray-address=ray://127.0.0.1:1")
