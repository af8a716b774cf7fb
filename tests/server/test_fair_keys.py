"""Keys share the queue, the router's slots and the threads that prepare requests."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from starlette.testclient import TestClient
from support import routing
from support.app_fixture import metric, serve_scripted, wait_for
from support.poolers import save_encoder

from tokenmill import LLM
from tokenmill.cluster.wire import HEARTBEAT_SECONDS
from tokenmill.frontend.service import Service
from tokenmill.sampling.grammar import Compiler
from tokenmill.server.app import create_worker
from tokenmill.server.middleware import GuardMiddleware
from tokenmill.server.model_registry import LocalModel, ModelRegistry
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store

A, B = {"x-api-key": "a"}, {"x-api-key": "b"}
COMPLETE = "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def worker(harmony_folder):
    with serve_scripted(
        harmony_folder, linked=True, api_keys=["a", "b"], cluster_secret="s", max_open_requests=8
    ) as one:
        yield one


@pytest.fixture(scope="module")
def router(worker, tmp_path_factory):
    flags = "--api-key=a", "--api-key=b", f"--state-dir={tmp_path_factory.mktemp('state')}"
    with routing([f"http://127.0.0.1:{worker.address[1]}"], "--cluster-secret=s", *flags) as (
        url,
        _,
    ):
        wait_for(lambda: metric(url, "tokenmill:worker_up", A) == 1)
        yield httpx2.Client(base_url=url, timeout=60)


def test_a_routed_chat_compiles_nothing_on_the_event_loop(worker, router, monkeypatch):
    loops, compile = [], Compiler.compile

    def watched(*arguments):
        loops.append(asyncio._get_running_loop())
        return compile(*arguments)

    monkeypatch.setattr(Compiler, "compile", watched)
    body = {"model": "linked", "messages": HI, "max_tokens": 1}
    router.post("/v1/chat/completions", json=body, headers=A).raise_for_status()
    assert set(loops) == {None}


@pytest.mark.parametrize("way", ["direct", "proxied", "linked"])
def test_a_full_queue_refuses_only_the_key_that_filled_it(worker, router, way):
    http, slots = worker.http if way == "direct" else router, worker.app.state.serving.slots
    if way == "linked":  # The model must be loaded, and the router must have heard that it is idle.
        http.post(COMPLETE, json={"model": "linked", "prompt": "Hi", "max_tokens": 1}, headers=A)
    wait_for(lambda: not slots.taken)
    time.sleep(2 * HEARTBEAT_SECONDS)
    with contextlib.ExitStack() as streams:
        streams.callback(worker.model.go.set)
        worker.model.go.clear()

        def status(key, prompts=1):
            body = {"prompt": ["Hi"] * prompts, "stream": True, "max_tokens": 1}
            body["model"] = "linked" if way == "linked" else "m"
            stream = http.stream("POST", COMPLETE, json=body, headers=key)
            return streams.enter_context(stream).status_code

        assert status(A, 20) == 200
        wait_for(lambda: slots.taken == 20)
        assert status(A) == 429
        assert [status(B) for _ in range(5)] == [200, 200, 200, 200, 429]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "Hi"}),
        ("/detokenize", {"tokens": [5]}),
        ("/v1/messages/count_tokens", {"messages": HI}),
    ],
)
def test_a_route_that_counts_takes_a_slot(worker, path, body):
    wait_for(lambda: not worker.app.state.serving.slots.taken)
    worker.model.go.clear()
    try:
        many = {"prompt": ["Hi"] * 8, "stream": True, "max_tokens": 1}
        with worker.http.stream("POST", COMPLETE, json=many, headers=A):
            replies = [worker.http.post(path, json=body, headers=key) for key in (A, B)]
    finally:
        worker.model.go.set()
    assert [reply.status_code for reply in replies] == [429, 200]


@pytest.mark.parametrize(
    ("path", "body", "method"),
    [
        ("/v1/messages/count_tokens", {"messages": HI}, "tokenize"),
        (COMPLETE, {"prompt": "Hi", "max_tokens": 1}, "prepare_checked"),
    ],
)
def test_slow_preparation_holds_up_no_other_key_and_no_small_request(
    worker, monkeypatch, path, body, method
):
    slots, go, work = worker.app.state.serving.slots, threading.Event(), getattr(Service, method)
    started, slow = [], body | {"cache_salt": "slow", "padding": "x" * 20_000}

    def held(self, prompt, *arguments):
        if prompt.cache_salt:
            started.append(1)
            go.wait(60)
        return work(self, prompt, *arguments)

    monkeypatch.setattr(Service, method, held)
    monkeypatch.setitem(vars(slots), "size", 99)
    arrived, enter = [], GuardMiddleware.__call__
    monkeypatch.setattr(
        GuardMiddleware, "__call__", lambda *given: arrived.append(1) or enter(*given)
    )
    with ThreadPoolExecutor(33) as clients:
        try:
            for _ in range(33):
                clients.submit(worker.http.post, path, json=slow, headers=A)
            wait_for(lambda: started and len(arrived) >= 33)
            for key, asked in (B, body), (B, slow | {"cache_salt": None}), (A, body):
                assert worker.http.post(path, json=asked, headers=key, timeout=10).is_success
        finally:
            go.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_fails_in_mid_reply_is_the_clients_fault(worker, router, stream):
    body = {"prompt": "Hi", "structured_outputs": {"regex": "[ab]a{99999999}"}, "stream": stream}
    for http in worker.http, router:
        reply = http.post(COMPLETE, json=body | {"model": "linked"}, headers=A)
        assert reply.status_code == (200 if stream else 400)
        assert "the grammar failed" in reply.text and "invalid_request_error" in reply.text


def test_a_free_thread_goes_to_the_key_that_has_the_fewest():
    from tokenmill.frontend.preparation import FairPool, Lane

    pool, order, gates = FairPool(2), [], [threading.Event(), threading.Event()]
    for gate in gates:
        pool.submit(Lane("a", "small"), gate.wait)
    later = [pool.submit(Lane(key, "small"), lambda key=key: order.append(key)) for key in "aacb"]
    assert later[2].cancel()
    gates[0].set()
    later[1].result(60)
    gates[1].set()
    assert order == ["b", "a", "a"]


def test_only_a_router_may_name_the_tenant(worker, monkeypatch):
    engine, tenants = worker.model.llm._service.engine, []
    submit = engine.submit
    monkeypatch.setattr(
        engine, "submit", lambda some, sink: tenants.append(some[0].tenant) or submit(some, sink)
    )
    for key in "s", "a":
        headers = {"x-api-key": key, "x-tokenmill-tenant": "named"}
        worker.http.post(COMPLETE, json={"prompt": "Hi", "max_tokens": 1}, headers=headers)
    assert [tenant == "named" for tenant in tenants] == [True, False]


def test_an_embedding_is_charged_to_its_key(tmp_path, monkeypatch):
    llm, tenants = LLM(save_encoder(tmp_path)), []
    service = llm._pooler
    submit = service.engine.submit
    monkeypatch.setattr(
        service.engine,
        "submit",
        lambda some, sink: tenants.append(some[0].tenant) or submit(some, sink),
    )
    registry = ModelRegistry([LocalModel("m", "embed", 64, load=lambda: service)])
    http = TestClient(create_worker(registry, Settings(api_keys=["a", "b"]), Store(None, 30)))
    for key in A, B, A:
        http.post("/v1/embeddings", json={"input": "Hi"}, headers=key).raise_for_status()
    assert tenants[0] == tenants[2] != tenants[1]
