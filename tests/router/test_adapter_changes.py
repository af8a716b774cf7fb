"""Requests through a router while its workers' adapters come, go and are replaced."""

import asyncio
import contextlib
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from support.adapters import save_adapter
from support.app_fixture import serve_app, serve_registry, wait_for

from tokenmill import LoRARequest, exchange
from tokenmill.errors import RequestError
from tokenmill.options import Options
from tokenmill.router.fleet import Fleet
from tokenmill.router.run import create_router
from tokenmill.router.settings import RouterSettings
from tokenmill.router.worker import Worker
from tokenmill.server.model_registry import list_models
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store
from tokenmill.server.worker import link

BODY = {"prompt": "Hi", "max_tokens": 12, "ignore_eos": True, "seed": 1, "logprobs": 0}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    return [save_adapter(tiny, tmp_path_factory.mktemp("adapter"), seed) for seed in (0, 1)]


@pytest.fixture
def cluster(tiny, folders, tmp_path, monkeypatch):
    """Two workers and their router, in this process. Each has the first adapter as "tuned"."""
    monkeypatch.setattr(link, "_CHANGE_SECONDS", 0.02)
    settings = Settings(state_dir=tmp_path, allow_runtime_lora_updating=True)
    with contextlib.ExitStack() as stack:
        workers = []
        for _ in range(2):
            registry = list_models(Options("", threads=1), {"m": str(tiny)}, {})
            workers.append(stack.enter_context(serve_registry(registry, settings)))
            load(workers[-1], "tuned", folders[0])
        # A request that waited for a restart would outlast its client.
        fleet = Fleet(RouterSettings([str(one.http.base_url) for one in workers], None, 600))
        app = create_router(fleet, settings, Store(tmp_path, 30))
        router = stack.enter_context(serve_app(app, fleet.start))
        wait_for(lambda: len(fleet.healthy) == 2)
        yield SimpleNamespace(router=router, fleet=fleet, workers=workers)


def load(worker, name, folder):
    body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
    assert worker.http.post("/v1/load_lora_adapter", json=body).is_success


def load_and_greet(cluster, index, name, folder):
    known = cluster.fleet.workers[index]
    before = known.offers
    load(cluster.workers[index], name, folder)
    wait_for(lambda: known.offers != before)


def ask(server, model):
    return server.http.post("/v1/completions", json=BODY | {"model": model})


def bits(reply):
    assert reply.is_success, reply.text
    return reply.json()["choices"], reply.json()["system_fingerprint"]


def ask_across(cluster, model, change):
    """The router prepares a request, `change` runs, and only then is the request sent on."""

    async def prepare_then_change(*arguments):
        prepared = await prepare(*arguments)
        await asyncio.to_thread(change)
        return prepared

    prepare = exchange.prepare
    with mock.patch.object(exchange, "prepare", prepare_then_change):
        return ask(cluster.router, model)


def test_a_prepared_request_runs_on_its_own_weights_or_is_refused_at_once(cluster, folders):
    def everywhere(name):
        return lambda: [load_and_greet(cluster, index, name, folders[1]) for index in (0, 1)]

    base, old = (bits(ask(cluster.workers[0], model)) for model in ("m", "tuned"))
    assert bits(ask_across(cluster, "m", everywhere("second"))) == base
    assert bits(ask_across(cluster, "tuned", everywhere("third"))) == old

    # Each worker in turn: the first still leaves one with the old weights.
    reply = ask_across(cluster, "tuned", lambda: load_and_greet(cluster, 0, "tuned", folders[1]))
    assert bits(reply) == old
    load_and_greet(cluster, 0, "tuned", folders[0])
    reply = ask_across(cluster, "tuned", everywhere("tuned"))
    assert (reply.status_code, "replaced or unloaded" in reply.text) == (503, True)
    assert bits(ask(cluster.router, "tuned")) == bits(ask(cluster.workers[0], "tuned")) != old


def test_a_worker_refuses_other_weights_before_its_router_has_heard_of_them(cluster, folders):
    old = bits(ask(cluster.workers[0], "tuned"))
    versions = {one.app.state.links: one.app.state.links.versions() for one in cluster.workers}
    with mock.patch.object(link.RouterLinks, "versions", lambda links: versions[links]):
        load(cluster.workers[0], "tuned", folders[1])
        assert [bits(ask(cluster.router, "tuned")) for _ in range(2)] == [old, old]
        load(cluster.workers[1], "tuned", folders[1])
        reply = ask(cluster.router, "tuned")
    assert (reply.status_code, "replaced or unloaded" in reply.text) == (503, True)


def test_a_router_hears_that_an_adapters_files_changed_before_they_were_read(cluster, folders):
    """As for one from --lora, which is read only when it is first used."""
    [model] = cluster.workers[0].app.state.serving.models.registry.models
    model.adapter_digests["late"] = "as at the start"
    model.adapters["late"] = LoRARequest("late", 1, str(folders[1]))
    wait_for(lambda: cluster.fleet.registry.lists("late"))
    assert ask(cluster.router, "late").status_code == 503
    wait_for(lambda: ask(cluster.router, "late").is_success)
    assert bits(ask(cluster.router, "late")) == bits(ask(cluster.workers[0], "late"))


def test_an_adapter_is_served_as_loaded_by_the_one_worker_that_has_it(cluster, folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "adapter")
    load_and_greet(cluster, 1, "lone", folder)
    shutil.rmtree(folder)
    load_and_greet(cluster, 1, "tuned", folders[1])
    expected = bits(ask(cluster.workers[1], "lone"))
    assert [bits(ask(cluster.router, "lone")) for _ in range(2)] == [expected, expected]


@pytest.mark.parametrize(
    ("model", "loaded", "goes_on"),
    [("m", "tuned", True), ("tuned", "second", True), ("tuned", "tuned", False)],
)
def test_a_stream_moves_only_to_its_own_weights(cluster, folders, model, loaded, goes_on):
    """After three tokens, both workers load an adapter, and then the stream's worker fails it."""

    async def failing_once(worker, *arguments):
        async with contextlib.aclosing(tokens(worker, *arguments)) as stream:
            async for token in stream:
                yield token
                sent.append(worker)
                if len(sent) == 3:
                    for index in 0, 1:
                        await asyncio.to_thread(load_and_greet, cluster, index, loaded, folders[1])
                    raise RequestError("it failed", code="server_error")

    expected, tokens, sent = bits(ask(cluster.workers[0], model)), Worker.tokens, []
    with mock.patch.object(Worker, "tokens", failing_once):
        reply = ask(cluster.router, model)
    if goes_on:
        assert (bits(reply), len(set(sent))) == (expected, 2)
    else:
        assert (reply.status_code, "replaced or unloaded" in reply.text) == (503, True)
