"""`tokenmill route` over servers that are not ours."""

import http.client
import http.server
import json
import random
from types import SimpleNamespace

import httpx2
import msgspec
import openai
import pytest
from support import routing
from support.app_fixture import metric, wait_for
from support.other_server import EVENTS, other_server, reset

from tokenmill.errors import RequestError
from tokenmill.router.parsers import ReplyReader, claim

KEY = {"authorization": "Bearer a"}


@pytest.fixture(scope="module")
def running():
    flags = "--api-key=a", "--api-key=b", "--worker-key=theirs", "--stall-timeout=3"
    with (
        other_server() as first,
        other_server() as second,
        routing([first.url, second.url], *flags) as (url, _),
    ):
        client = httpx2.Client(base_url=url, headers=KEY, timeout=60)
        yield SimpleNamespace(url=url, http=client, workers=[first, second])


@pytest.fixture
def proxy(running):
    for worker in running.workers:
        reset(worker)
    wait_for(lambda: metric(running.url, "tokenmill:worker_up", KEY) == 2)
    return running


def chat(proxy, text="Hi", **more):
    body = {"model": "m", "messages": [{"role": "user", "content": text}]} | more
    return proxy.http.post("/v1/chat/completions", json=body)


def counts(proxy):
    return [len(worker.seen) for worker in proxy.workers]


def test_a_stream_arrives_as_it_is_written_and_its_usage_is_counted(proxy):
    names = "prompt_tokens", "prefix_cache_hits", "generation_tokens"

    def totals():
        return [metric(proxy.url, f"vllm:{name}_total", KEY, model_name="m") for name in names]

    client, before = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="a"), totals()
    for worker in proxy.workers:
        worker.go.clear()
    messages = [{"role": "user", "content": "Hi"}]
    stream = client.chat.completions.create(model="m", messages=messages, stream=True)
    assert next(stream).choices[0].delta.content == "Hi"
    for worker in proxy.workers:
        worker.go.set()
    assert [chunk.usage.prompt_tokens for chunk in stream] == [30]
    assert proxy.http.post("/tokenize", json={"prompt": "Hi"}).json()["usage"]  # It is not read.
    assert chat(proxy).is_success
    wait_for(
        lambda: [now - then for now, then in zip(totals(), before, strict=True)] == [60, 32, 4]
    )
    assert [model.id for model in client.models.list()] == ["m"]


@pytest.mark.parametrize(
    "event",
    [
        {"error": {"message": "No."}},
        {"type": "error", "message": "No."},
        {"type": "response.failed", "response": {"error": {"message": "No."}}},
    ],
)
def test_a_workers_error_event_counts_as_a_failure(proxy, event):
    def failures():
        return metric(proxy.url, "tokenmill:http_requests_total", KEY, status="500")

    before = failures()
    for worker in proxy.workers:
        worker.events = [EVENTS[0], event]
    assert "No." in chat(proxy, stream=True).text
    wait_for(lambda: failures() == before + 1)


def test_malformed_json_is_refused_on_a_msgspec_whose_error_is_no_value_error(monkeypatch):
    """As before its version 0.21. `make test-lowest` runs the real one."""

    def decode(*_, **__):
        raise msgspec.DecodeError

    monkeypatch.setattr(msgspec, "DecodeError", type("DecodeError", (Exception,), {}))
    monkeypatch.setattr(msgspec.json, "decode", decode)
    with pytest.raises(RequestError, match="not JSON"):
        claim("/v1/completions", "application/json").model(b"{")
    ReplyReader().read(b"[DONE]")


def test_prefixes_keep_to_their_workers(proxy):
    for turn in range(4):
        for topic in "abc":
            assert chat(proxy, topic * 2000 + str(turn)).is_success
    topics = [{one.body[100] for one in worker.seen} for worker in proxy.workers]
    assert sorted(map(len, topics)) == [1, 2]


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        b"\xff",
        b'{"messages": 3}',
        b'{"messages": [], "top_p": 7}',
        b'{"messages": [], "kv_transfer_params": {"remote_port": 1}}',
    ],
)
def test_an_invalid_body_reaches_no_worker(proxy, body):
    headers = {"content-type": "application/json"}
    assert proxy.http.post("/v1/chat/completions", content=body, headers=headers).status_code == 400
    assert counts(proxy) == [0, 0]


def test_what_only_we_lack_is_the_workers_to_judge(proxy):
    assert chat(proxy, guided_json={}, model="any").is_success


@pytest.mark.parametrize(
    "path", ["/v1/audio/../a%2Fb?x=%20&y", "/v1/audio/transcriptions", "/v1/chat/completions"]
)
def test_an_unclaimed_path_or_protocol_passes_untouched_and_by_load(proxy, path):
    body = b"[" * 999 + random.Random(0).randbytes(9999)
    for _ in range(2):
        connection = http.client.HTTPConnection(proxy.url.removeprefix("http://"))
        connection.request("POST", path, body, KEY | {"content-type": "audio/wav", "x-mine": "1"})
        assert connection.getresponse().getheader("set-cookie") == "a=b"
    for worker in proxy.workers:
        [seen] = worker.seen
        assert (seen.path, seen.body, seen.headers["x-mine"]) == (path, body, "1")
        assert "cookie" not in seen.headers


def test_a_client_cannot_choose_an_address_and_its_key_stays_here(proxy):
    with other_server() as decoy:
        address = decoy.url.removeprefix("http://")
        names = "x-gateway-destination-endpoint", "x-prefiller-host-port", "host"
        for worker in proxy.workers:
            worker.status = 307
        for target in "/x", f"{decoy.url}/x", f"//{address}/x", f"/@{address}/x":
            connection = http.client.HTTPConnection(proxy.url.removeprefix("http://"))
            connection.request(
                "GET", target, None, dict.fromkeys(names, address) | {"x-api-key": "a"}
            )
            assert connection.getresponse().status == 307
        assert not decoy.seen
    seen = proxy.workers[0].seen + proxy.workers[1].seen
    assert len(seen) == 4
    for one in seen:
        assert address not in one.headers.values()
        assert (one.headers["authorization"], one.headers["x-api-key"]) == ("Bearer theirs", None)


@pytest.mark.parametrize("status", [None, 429, 503])
def test_a_worker_that_drops_or_refuses_a_request_is_passed_over(proxy, status):
    proxy.workers[0].status = status
    assert all(chat(proxy).is_success for _ in range(4))
    assert counts(proxy)[0] > 0
    proxy.workers[1].status = status
    assert chat(proxy).status_code == (status or 503)
    before = sum(counts(proxy))
    assert proxy.http.put("/unclaimed").status_code == (status or 503)
    assert sum(counts(proxy)) == before + 1  # It may not be safe to repeat.


def test_health_checks_take_workers_out_and_back_in(proxy):
    first, second = proxy.workers
    first.awake.clear()
    assert all(chat(proxy).is_success for _ in range(2))  # One of them waits for the stall's end.
    second.health = 503
    wait_for(lambda: proxy.http.get("/health").status_code == 503)
    assert chat(proxy).headers["retry-after"] == "1"
    first.awake.set()
    wait_for(lambda: chat(proxy).is_success)


def test_a_stored_response_stays_with_its_worker_and_its_key(proxy):
    def create(headers=None, **more):
        return proxy.http.post("/v1/responses", json={"input": "Hi"} | more, headers=headers)

    id = create().json()["id"]
    for _ in range(2):
        assert proxy.http.get(f"/v1/responses/{id}").is_success
        id = create(previous_response_id=id).json()["id"]
    other = {"authorization": "Bearer b"}
    assert create(other, previous_response_id=id).status_code == 404
    assert proxy.http.get(f"/v1/responses/{id}", headers=other).status_code == 404
    assert create(conversation="conv_1").json()["error"]["param"] == "conversation"
    assert sorted(counts(proxy)) == [0, 5]


@pytest.mark.parametrize(
    "events",
    [
        EVENTS,
        [
            {"message": {"id": "c", "usage": {"input_tokens": 14, "cache_read_input_tokens": 16}}},
            {"usage": {"output_tokens": 2, "input_tokens": None}},
        ],
        [
            {"response": {"id": "c", "usage": None}},
            {"delta": '"usage"', "usage": 3},
            {
                "response": {
                    "usage": {"input_tokens": 30, "output_tokens": 2}
                    | {"input_tokens_details": {"cached_tokens": 16}}
                }
            },
        ],
    ],
    ids=["chat", "messages", "responses"],
)
@pytest.mark.parametrize("size", [1, 7, 999])
def test_usage_in_each_dialect_however_it_is_cut(events, size):
    reader = ReplyReader()
    text = b"".join(b"event: x\r\ndata: %b\r\n\r\n" % json.dumps(one).encode() for one in events)
    for start in range(0, len(text), size):
        reader.read_events(text[start : start + size])
    assert (reader.id, reader.tokens()) == ("c", {"in": 30, "cached": 16, "out": 2})
