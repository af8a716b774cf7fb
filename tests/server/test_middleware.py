"""Keys, hosts, limits and the log."""

import gc
import json
import logging
import re
import socket

import pytest
from support.app_fixture import serve_scripted, wait_for

from tokenmill.server import replies, serving
from tokenmill.server.middleware import RequestContext

A, B = {"authorization": "Bearer a"}, {"x-api-key": "b"}
CHAT = {"messages": [{"role": "user", "content": "A secret. " * 30}], "max_tokens": 1}


@pytest.fixture(scope="module")
def keyed(scripted_folder, tmp_path_factory):
    limits = {"max_body_bytes": 10_000, "max_open_requests": 2}
    origins, state = ["https://app.example"], tmp_path_factory.mktemp("state")
    with serve_scripted(
        scripted_folder, api_keys=["a", "b"], allowed_origins=origins, state_dir=state, **limits
    ) as scripted_app:
        yield scripted_app


def routes(app):
    """A WebSocket's path is asked for with GET."""
    return [(verb, one.path) for one in app.routes for verb in getattr(one, "methods", ["GET"])]


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"authorization": "Bearer c"},
        {"authorization": "a"},
        {"x-api-key": ""},
        {"host": "x/health?"},
    ],
)
def test_only_health_and_the_page_answer_without_a_key(keyed, headers):
    assert len(routes(keyed.app)) > 25
    for method, path in [
        *routes(keyed.app),
        ("GET", "/nowhere"),
        ("POST", "/health"),
        ("GET", "/health/"),
        ("POST", "/"),
        ("GET", "/page/..%2Fmetrics"),
    ]:
        reply = keyed.http.request(method, path, headers=headers, content="{")
        keyless = {"/health": 200, "/": 200, "/page/{name}": 404} if method != "POST" else {}
        assert reply.status_code == keyless.get(path, 401), path


@pytest.mark.parametrize("path", ["/health", "/", "/page/main.js"])
def test_a_keyless_route_reads_no_body(keyed, path):
    assert keyed.http.request("GET", path, content="[" * 20_000).status_code == 200
    assert keyed.http.request("GET", "/metrics", content="[" * 20_000, headers=A).status_code == 413


def test_latencies_count_the_time_before_the_queue(keyed):
    def ahead():
        text = keyed.http.get("/metrics", headers=A).text
        sums = {k: float(v) for k, v in re.findall(r"vllm:(\w+)_seconds_sum\S+ (\S+)", text)}
        queue = sums["request_queue_time"]
        return (
            sums["time_to_first_token"] - queue - sums["request_prefill_time"],
            sums["e2e_request_latency"] - queue - sums["request_inference_time"],
        )

    before = ahead()
    keyed.http.post("/v1/chat/completions", json=CHAT, headers=A).raise_for_status()
    first, whole = (now - then for now, then in zip(ahead(), before, strict=True))
    assert first == pytest.approx(whole, abs=1e-9) and first > 1e-9


def test_one_key_sees_nothing_that_another_stored(keyed):
    def post(path, headers, **body):
        return keyed.http.post(path, json=body, headers=headers)

    conversation = post("/v1/conversations", A, items=[{"role": "user", "content": "a"}]).json()[
        "id"
    ]
    response = post("/v1/responses", A, input="Hi", background=True).json()["id"]
    item = keyed.http.get(f"/v1/conversations/{conversation}/items", headers=A).json()["last_id"]
    stored = [(verb, path) for verb, path in routes(keyed.app) if re.match("/v1/.*{id}", path)]
    assert len(stored) == 11
    for headers in B, A:
        for method, path in sorted(
            stored, key=lambda route: (route[0] == "DELETE", -len(route[1]))
        ):
            url = path.format(id=response if "responses" in path else conversation, item=item)
            status = keyed.http.request(method, url, headers=headers, json={}).status_code
            assert status == (404 if headers is B else 200), (method, path)
        for fields in (
            {"conversation": conversation},
            {"previous_response_id": response},
            {"input": [{"id": item}]},
        ):
            assert post("/v1/responses", B, **{"input": "Hi"} | fields).status_code == 404


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": CHAT["messages"], "max_output_tokens": 1}),
        ("/v1/completions", {"prompt": [5] * 99, "max_tokens": 1}),
        ("/inference/v1/generate", {"token_ids": [5] * 99, "sampling_params": {"max_tokens": 1}}),
    ],
)
def test_keys_and_salts_share_no_cache(keyed, path, body):
    def hits(headers, salt):
        text = keyed.http.post(path, json=body | {"cache_salt": path + salt}, headers=headers).text
        return int(re.search(r'"(?:cached|cache_read_input)_tokens":(\d+)', text)[1]) > 0

    assert [hits(A, ""), hits(A, ""), hits(B, ""), hits(A, "2")] == [False, True, False, False]


@pytest.mark.parametrize(
    ("headers", "refusal"),
    [
        *(
            ({"host": host}, None)
            for host in (
                "localhost:1",
                "[::1]:8000",
                "host.docker.internal",
                "HOST.containers.internal:9",
            )
        ),
        ({"origin": "http://localhost:3000"}, None),
        ({"host": "elsewhere.example"}, "--allowed-host"),
        ({"host": "127.0.0.1.example"}, "--allowed-host"),
        ({"origin": "https://elsewhere.example"}, "--allowed-origin"),
        ({"origin": "null"}, "--allowed-origin"),
    ],
)
def test_without_a_key_the_host_and_origin_are_checked(scripted_app, headers, refusal):
    reply = scripted_app.http.get("/v1/models", headers=headers)
    assert reply.status_code == (403 if refusal else 200)
    assert not refusal or refusal in reply.text


def test_cors(keyed, scripted_app):
    def allowed(server, origin):
        asks = {"origin": origin, "access-control-request-method": "POST"}
        return server.http.options("/v1/messages", headers=asks).headers.get(
            "access-control-allow-origin"
        )

    assert allowed(keyed, "https://app.example") == "https://app.example"
    assert (
        allowed(keyed, "https://other.example") is allowed(scripted_app, "http://localhost") is None
    )


def test_limits_on_a_body(keyed):
    def post(content):
        return keyed.http.post(
            "/v1/messages", content=content, headers=A | {"content-type": "application/json"}
        )

    for large in b" " * 10_001, iter([b" " * 6000] * 2):
        assert post(large).json()["error"]["type"] == "request_too_large"
    deep = post(b'{"x": ' + b"[" * 200 + b"]" * 200 + b"}")
    assert (deep.status_code, "nested" in deep.text) == (400, True)


def test_a_full_queue(keyed):
    keyed.model.go.clear()
    with keyed.http.stream(
        "POST", "/v1/completions", json={"prompt": ["a", "b"], "stream": True}, headers=A
    ):
        refused = keyed.http.post("/v1/chat/completions", json=CHAT, headers=A)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    keyed.model.go.set()
    wait_for(lambda: keyed.http.post("/v1/chat/completions", json=CHAT, headers=A).is_success)


@pytest.mark.parametrize(
    "limit",
    [(serving, "BACKLOG_TOKENS", 20), (replies, "UNREAD_SECONDS", 0)],
    ids=["backlog", "time"],
)
def test_a_client_that_does_not_read_is_cut_off(scripted_app, monkeypatch, limit):
    monkeypatch.setattr(*limit)
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.02)
    engine, scripted_app.model.script = scripted_app.model.llm._service.engine, lambda _: " on"
    before = engine.stats().generated_tokens
    # Each event repeats the request's id, so a few fill the socket's buffers.
    body = json.dumps({"token_ids": [5], "stream": True, "request_id": "x" * 1_000_000}).encode()
    head = (
        "POST /inference/v1/generate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    )
    with socket.create_connection(scripted_app.address) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        wait_for(lambda: engine.stats().generated_tokens > before and not engine.stats().running)
        assert engine.stats().generated_tokens < before + 4000


@pytest.mark.parametrize(
    "body",
    [json.dumps(CHAT), json.dumps(CHAT | {"stream": True}), '{"n": 0}', "{", " " * 10_001],
    ids=["whole", "stream", "refused", "not JSON", "too large"],
)
def test_a_request_is_freed_without_the_collector(keyed, body):
    def visits():
        return sum(
            type(one) is RequestContext and one.caller.label == label for one in gc.get_objects()
        )

    label, headers = f"freed-{len(body)}", A | {"content-type": "application/json"}
    gc.disable()
    try:
        headers["x-request-id"] = label
        keyed.http.post("/v1/chat/completions", content=iter([body.encode()]), headers=headers)
        wait_for(lambda: not visits())
    finally:
        gc.enable()


def test_a_request_has_an_id_and_a_log_line(scripted_app, caplog):
    with caplog.at_level(logging.INFO, "tokenmill"):
        reply = scripted_app.http.post(
            "/v1/chat/completions?q=secret", json=CHAT, headers={"x-request-id": "job-7"}
        )
        wait_for(lambda: "job-7" in caplog.text)
    assert reply.headers["x-request-id"] == "job-7"
    [line] = (text for text in caplog.messages if "job-7" in text)
    assert re.fullmatch(
        r"job-7 POST /v1/chat/completions 200, [\d.]+ s, \d+ in, \d+ cached, 1 out", line
    )
    assert (
        scripted_app.http.get("/nowhere", headers={"x-request-id": "a b"}).headers["x-request-id"][
            :4
        ]
        == "req_"
    )
