"""`tokenmill route` over two of our own workers, each with several models."""

import contextlib
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx2
import openai
import pytest
from support import ids, refusal, routing, serving
from support.adapters import save_adapter
from support.app_fixture import metric, wait_for
from support.fleets import fleet, lasting
from support.pictures import asking, picture, save_vlm
from support.poolers import save_encoder
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tokenmill.cluster import wire

KEY = {"authorization": "Bearer a"}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    new = tmp_path_factory.mktemp
    models = {"chat": tiny, "eye": save_vlm(new("eye")), "embedder": save_encoder(new("embedder"))}
    flags = [f"--served-model-name={name}" for name in models]
    flags += [f"--lora=tuned={save_adapter(tiny, new('tuned'))}", "--threads=1"]
    flags += ["--cluster-secret=secret", "--api-key=direct"]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(serving(*map(str, models.values()), *flags))[0] for _ in "12"
        ]
        keys = "--api-key=a", "--api-key=b", f"--state-dir={new('state')}"
        url, _ = stack.enter_context(routing(workers, "--cluster-secret=secret", *keys))
        wait_for(lambda: metric(url, "tokenmill:worker_up", KEY) == 2)
        yield SimpleNamespace(
            url=url,
            workers=workers,
            http=httpx2.Client(base_url=url, headers=KEY, timeout=60),
            direct=httpx2.Client(base_url=workers[0], headers={"x-api-key": "direct"}, timeout=60),
        )


SHORT = {"max_tokens": 12, "seed": 2**64 - 1}
ODD = {"type": "integer", "maximum": 9, "description": "\ud800", "examples": [10**30]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": ODD}}}}]
SAME = [
    ("/v1/completions", {"prompt": ["Hi", [1, 2]], "n": 2, "echo": True, "logprobs": 2} | SHORT),
    ("/v1/completions", {"prompt": "Hello", "max_tokens": 0, "n": 2, "prompt_logprobs": 1}),
    ("/v1/completions", {"prompt": "Hi", "model": "tuned", "logprobs": 0} | SHORT),
    ("/v1/completions", {"prompt": "Hi", "logit_bias": {"65": 5}, "cache_salt": "\ud800"} | SHORT),
    ("/v1/completions", {"prompt": "Hi", "use_beam_search": True, "n": 3} | SHORT),
    ("/v1/completions", {"prompt": "Hi", "prediction": "Ho", "priority": -(2**63)} | SHORT),
    ("/v1/chat/completions", {"messages": HI, "structured_outputs": {"regex": "[a-c]+"}} | SHORT),
    ("/v1/chat/completions", {"messages": HI, "structured_outputs": {"json": ODD}} | SHORT),
    ("/v1/chat/completions", {"messages": HI, "tools": TOOLS, "tool_choice": "required"} | SHORT),
    (
        "/v1/chat/completions",
        {"model": "eye", "messages": asking("?", picture(), picture(seed=1)), "logprobs": True}
        | SHORT,
    ),
    (
        "/v1/messages",
        {"model": "chat", "messages": [*HI, {"role": "assistant", "content": "O"}]} | SHORT,
    ),
    ("/v1/messages/count_tokens", {"model": "chat", "messages": HI}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 9, "seed": 1}),
    ("/v1/responses/input_tokens", {"input": "Hi"}),
    (
        "/v1/responses/compact",
        {"input": "Hi", "structured_outputs": {"regex": "[a-c]{5}"}, "seed": 1},
    ),
    ("/v1/messages", {"model": "claude-haiku-4-5", "messages": HI} | SHORT),
    ("/v1/chat/completions/render", {"model": "eye", "messages": asking("?", picture())}),
    ("/inference/v1/generate", {"token_ids": [1, 2], "sampling_params": SHORT}),
    ("/tokenize", {"messages": HI}),
    ("/tokenize", {"model": "embedder", "prompt": "Hi"}),
    ("/v1/embeddings", {"input": ["One", "Two"]}),
    ("/v1/rerank", {"query": "One", "documents": ["Two"], "model": "embedder"}),
    # And the same refusals.
    ("/v1/completions", {"prompt": "Hi", "model": "nobody"}),
    ("/v1/completions", {"prompt": "Hi", "model": "embedder"}),
    ("/v1/completions", {"prompt": "Hi", "model": 7}),
    ("/v1/completions", {"prompt": ids(2000)}),
    ("/v1/completions", {"prompt": "Hi", "kv_transfer_params": {"remote_host": "127.0.0.1"}}),
    ("/v1/chat/completions", {"messages": HI, "structured_outputs": {"regex": "("}}),
    ("/v1/embeddings", {"input": "One", "model": "chat"}),
    ("/v1/embeddings", {"input": []}),
    ("/v1/nothing", {}),
]


@pytest.mark.parametrize(("path", "body"), SAME)
def test_the_router_answers_as_a_worker_does(cluster, path, body):
    sent = {"content": json.dumps(body), "headers": {"content-type": "application/json"}}
    routed, direct = (
        (reply.status_code, lasting(reply.json() | {"request_id": None}))
        for reply in (cluster.http.post(path, **sent), cluster.direct.post(path, **sent))
    )
    assert routed == direct
    assert routed[0] < 500


def test_a_workers_redirect_leads_back_to_the_router(cluster):
    reply = cluster.http.post("/v1/completions/", json={"prompt": "Hi"}, follow_redirects=True)
    assert (reply.status_code, str(reply.url)) == (200, f"{cluster.url}/v1/completions")


def test_a_workers_refusal_keeps_its_status(tiny):
    """Until a model has loaded, the router cannot know that its cache has shrunk its context."""
    flags = [tiny, "--served-model-name=a", "--served-model-name=b", "--kv-cache-tokens=64"]
    with fleet(tiny, list(map(str, flags))) as (url, _, _):
        reply = httpx2.post(f"{url}/v1/completions", json={"prompt": ids(99)}, timeout=60)
        assert (reply.status_code, reply.json()["error"]["code"]) == (
            400,
            "context_length_exceeded",
        )


def test_it_lists_the_workers_models(cluster):
    routed, direct = (
        [(one["id"], one["task"], one["parent"]) for one in http.get("/v1/models").json()["data"]]
        for http in (cluster.http, cluster.direct)
    )
    assert routed == direct


def cached(cluster, body, key="a"):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    reply = cluster.http.post(
        path, json=body | {"max_tokens": 1}, headers={"authorization": f"Bearer {key}"}
    )
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture
def even(cluster):
    """Both workers have their models loaded, and have since reported that they are idle."""
    for worker in cluster.workers:
        for model in "chat", "eye":
            body = {"model": model, "prompt": "Hi", "max_tokens": 1}
            reply = httpx2.post(
                f"{worker}/v1/completions", json=body, headers=cluster.direct.headers, timeout=60
            )
            reply.raise_for_status()
    time.sleep(4 * wire.HEARTBEAT_SECONDS)


def test_an_open_requests_tiles_send_no_cached_prompt_astray(cluster, even):
    body = {"model": "eye", "messages": asking("Why? " * 80, picture(seed=7))}
    cached(cluster, body)
    with ThreadPoolExecutor(1) as pool:
        long = body | {"max_tokens": 1400, "ignore_eos": True}
        running = pool.submit(cluster.http.post, "/v1/chat/completions", json=long)
        while not running.done():
            assert cached(cluster, body) > 400
    assert running.result().is_success


def test_each_prefix_finds_its_worker_again_and_both_are_used(cluster, even):
    def sent():
        name = "tokenmill:worker_requests_total"
        return [metric(cluster.url, name, KEY, worker=one) for one in cluster.workers]

    prompt, before = {"prompt": ids(200, 99)}, sent()
    seen = [{"model": "eye", "messages": asking("", picture(seed=seed))} for seed in (5, 6)]
    bodies = [prompt, prompt | {"cache_salt": "s"}, prompt | {"model": "tuned"}, *seen]
    assert max(cached(cluster, body) for body in bodies) <= 16
    assert cached(cluster, prompt, "b") == 0
    for _ in range(3):  # An odd number of bodies, so that taking turns would miss.
        assert min(cached(cluster, body) for body in bodies) >= 100
    assert all(now > then + 3 for now, then in zip(sent(), before, strict=True))
    assert metric(cluster.url, "vllm:prefix_cache_hits_total", KEY, model_name="chat") >= 9 * 192


def test_a_new_router_learns_what_is_cached(cluster):
    bodies = [{"prompt": ids(100, seed), "max_tokens": 1} for seed in range(200, 205)]
    for life in range(2):
        with routing(cluster.workers, "--cluster-secret=secret") as (url, _):
            wait_for(lambda: metric(url, "tokenmill:worker_up") == 2)
            for body in bodies[life:]:
                usage = httpx2.post(f"{url}/v1/completions", json=body).json()["usage"]
                assert usage["prompt_tokens_details"]["cached_tokens"] == 96 * life


def test_stored_turns_outlive_the_worker_that_served_them(tiny, tmp_path):
    flags = ["--served-model-name=m", "--threads=1"]
    with fleet(tiny, flags, flags, flags=[f"--state-dir={tmp_path}"]) as (url, _, workers):

        def talk(address, between):
            client = openai.OpenAI(base_url=f"{address}/v1", api_key="a", max_retries=0)
            greedy = {"model": "m", "temperature": 0, "max_output_tokens": 9, "input": "Hi there"}
            conversation = client.conversations.create().id
            first = client.responses.create(**greedy, conversation=conversation)
            between()
            replies = [
                client.responses.retrieve(first.id),
                client.responses.create(**greedy, previous_response_id=first.id),
                client.responses.create(**greedy, conversation=conversation),
            ]
            return [(one.output_text, one.usage.input_tokens) for one in replies]

        assert talk(url, workers[0][1].kill) == talk(workers[1][0], lambda: None)
        assert metric(url, "tokenmill:worker_requests_total", worker=workers[0][0]) >= 1


def test_a_full_fleet_gives_429_and_a_hang_up_frees_its_slot(tiny):
    flags, body = ["--threads=1", "--max-open-requests=2"], {"prompt": "Hi", "stream": True}
    body |= {"max_tokens": 1000, "ignore_eos": True}
    with fleet(tiny, flags, flags, flags=["--stall-timeout=100"]) as (url, _, workers):
        for _, process in workers:
            process.send_signal(signal.SIGSTOP)
        with httpx2.Client(base_url=url) as http, ThreadPoolExecutor(7) as threads:
            request = http.build_request("POST", "/v1/completions", json=body)
            replies = list(threads.map(lambda _: http.send(request, stream=True), range(7)))
            assert sorted(reply.status_code for reply in replies) == [200] * 4 + [429] * 3
            assert sum("retry-after" in reply.headers for reply in replies) == 3
            assert http.post("/tokenize", json={"prompt": "Hi"}).is_success
        wait_for(lambda: metric(url, "tokenmill:worker_open_requests") == 0)
        for _, process in workers:
            process.send_signal(signal.SIGCONT)
        assert httpx2.post(f"{url}/v1/completions", json={"prompt": "Hi"}, timeout=60).is_success
        assert sum(metric(one, "vllm:generation_tokens_total") for one, _ in workers) < 1000


def test_workers_of_two_kinds_are_not_mixed(tiny, tmp_path):
    (template := tmp_path / "template").write_text("{{ messages[0].content }}")
    usual = ["--served-model-name=m", "--threads=1"]
    with fleet(tiny, [*usual, f"--chat-template={template}"], usual, usual) as (url, _, workers):

        def count():
            reply = httpx2.post(f"{url}/v1/chat/completions", json={"messages": HI} | SHORT)
            return reply.json()["usage"]["prompt_tokens"]

        assert min(count() for _ in range(4)) > 2
        assert metric(url, "tokenmill:worker_requests_total", worker=workers[0][0]) == 0
        for _, process in workers[1:]:
            process.kill()
        wait_for(lambda: metric(url, "tokenmill:worker_up") == 1)
        assert count() == 2


def link_status(url, **headers):
    try:
        with connect(f"ws{url[4:]}{wire.LINK}", additional_headers=headers, proxy=None):
            return 101
    except InvalidStatus as error:
        return error.response.status_code


def test_only_the_secret_opens_a_link(cluster):
    [worker, _] = cluster.workers
    for key, status in (None, 401), ("direct", 401), ("secret", 101):
        assert link_status(worker, **{"authorization": f"Bearer {key}"} if key else {}) == status
    for http in cluster.direct, cluster.http:
        assert http.get(wire.MODEL_INFO, params={"model": "chat"}).status_code == 401
    for headers in {}, {"authorization": "Bearer secret"}:
        assert httpx2.get(f"{cluster.url}/v1/models", headers=headers).status_code == 401
    with routing([worker], "--cluster-secret=wrong") as (url, router):
        assert httpx2.get(f"{url}/health", timeout=60).status_code == 503
        wait_for(lambda: "check --cluster-secret" in "".join(router.log))


def test_without_a_secret_only_a_keyless_worker_links_and_a_bad_request_fails_alone(tiny):
    with serving(tiny, "--api-key=a") as (url, _):
        assert link_status(url, **KEY) == 401
    with serving(tiny, "--served-model-name=m", "--allowed-origin=*") as (url, _):
        assert link_status(url, origin="http://localhost") == 401
        shared_params = json.dumps([{"logit_bias": None, "max_tokens": 2}, None, None])
        records = [{0: wire.Progress([999])}, {5: wire.Progress()}, {0: wire.Progress([1, 2])}, {}]
        messages = [
            wire.GenerateRequest(
                id,
                "m",
                [1],
                "" if id else shared_params,
                seed=0,
                context=99,
                resume_from=resume_from,
            )
            for id, resume_from in enumerate(records)
        ]
        version = {wire.VERSION_HEADER: wire.VERSION}
        with connect(f"ws{url[4:]}{wire.LINK}", additional_headers=version, proxy=None) as link:
            link.send(wire.encode(messages))
            ends = {}
            while len(ends) < len(messages):
                for one in wire.decode_to_router(link.recv()):
                    if isinstance(one, wire.RequestFailed) or getattr(one, "finish", None):
                        ends[one.id] = type(one)
        assert ends == dict(enumerate([wire.RequestFailed] * 3 + [wire.Token]))


@pytest.mark.parametrize(
    ("workers", "cause"),
    [
        (["127.0.0.1:1"], "must be a URL"),
        (["http://127.0.0.1:99999"], "must be a URL"),
        (["http://me:word@127.0.0.1:1"], "must be a URL"),
        (["http://127.0.0.1:1", "http://127.0.0.1:1/v1/"], "twice"),
    ],
)
def test_a_bad_worker_is_refused(workers, cause):
    assert cause in refusal(*(f"--worker={url}" for url in workers), command="route")
