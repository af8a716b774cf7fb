"""The log says why a request failed, and holds none of its text."""

import json
import logging
import re
import uuid

import httpx2
import pytest
from starlette.testclient import TestClient
from support import routing, serving
from support.app_fixture import metric, one_model, wait_for

from tokenmill.backends.native.backend import NativeBackend
from tokenmill.options import Options
from tokenmill.server.app import create_worker
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store
from tokenmill.startup.loader import load

CHAT, PRIVATE, KEY = "/v1/chat/completions", "my diagnosis", "sk-private"
HI = {"messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 4}
FORGED = "x\nreq_0 POST /v1/chat/completions 200\x1b[2K\u2028"


@pytest.fixture(scope="module")
def client(tiny, tmp_path_factory):
    models = one_model(load(Options(str(tiny))), "m")
    app = create_worker(
        models, Settings(api_keys=[KEY]), Store(tmp_path_factory.mktemp("state"), 1)
    )
    return TestClient(app, headers={"x-api-key": KEY})


@pytest.fixture
def logged(client, caplog):
    """Sends a request, and gives its line in the log."""

    def send(path, body=None, method="POST", **headers):
        headers |= {"x-request-id": (id := uuid.uuid4().hex), "content-type": "application/json"}
        client.request(method, path, content=body and json.dumps(body), headers=headers)
        [line] = (text for text in caplog.messages if text.startswith(id))
        assert line.isprintable()
        assert not re.search("diagnosis|sk-", line)
        return line.removeprefix(id).strip()

    caplog.set_level(logging.INFO, "tokenmill")
    return send


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"temperature": -1}, "400, .*: temperature must be .* not -1"),
        ({"temperature": PRIVATE}, "400, .*: temperature: Input should be a valid number"),
        ({"model": "gpt-4"}, "404, .*: the model 'gpt-4' does not exist"),
        ({"model": FORGED}, r"404, .*: the model 'x\\n"),
        ({FORGED: 1, "n": 0}, "400, .*: "),
        ({"messages": [{"role": "user", "content": "a" * 2000}]}, "400, .*context length is 1024"),
        ({"messages": [{"role": "user", "content": [{"type": f"it's {PRIVATE}"}]}]}, "400, .*type"),
        ({"structured_outputs": {"regex": f"({PRIVATE}"}}, "400, .*does not compile"),
    ],
)
def test_a_refusal_logs_its_cause(logged, body, cause):
    assert re.match(f"POST {CHAT} {cause}", logged(CHAT, HI | body))


def test_a_request_with_no_route_logs_its_path(logged):
    assert logged(f"/v2/chat?key={KEY}").startswith("POST /v2/chat 404")
    assert logged("/a%0Ab%20200%1B").startswith("POST /a%0Ab%20200%1B 404")
    assert re.match(f"GET {CHAT} 405, .*: Method Not Allowed", logged(CHAT, method="GET"))
    for path in CHAT, "/metrics":
        line = logged(path, method="GET", **{"x-api-key": "sk-wrong"})
        assert re.match(f"GET {path} 401, .*: a valid API key is needed", line)


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
def test_a_stream_that_fails_is_logged_and_counted_as_a_failure(client, logged, monkeypatch, path):
    body = ({"input": PRIVATE, "max_output_tokens": 4} if "responses" in path else HI).copy()
    body["stream"] = True
    assert logged(path, body).startswith(f"POST {path} 200, ")
    monkeypatch.setattr(NativeBackend, "sample", lambda *_: {}[PRIVATE])
    assert re.match(f"POST {path} 200 then 500, .*KeyError", logged(path, body))
    counted = f'tokenmill:http_requests_total{{route="{path}",status="500"}} 1.0'
    assert counted in client.get("/metrics").text
    assert PRIVATE not in client.post(path, json=body).text  # It could be another client's.


def test_a_failure_in_the_background_is_logged(client, caplog, monkeypatch):
    monkeypatch.setattr(NativeBackend, "sample", lambda *_: 1 / 0)
    client.post("/v1/responses", json={"input": "Hi", "background": True, "stream": True})
    assert "in the background: internal error (ZeroDivisionError)" in caplog.text


def test_a_router_logs_refusals_hang_ups_and_streams_that_it_gives_up(tiny):
    def has(pattern):
        wait_for(lambda: re.search(pattern, "".join(router.log)))

    body = {"prompt": "Hi", "stream": True, "logit_bias": {65: 99}, "max_tokens": 1000, "n": 32}
    with (
        serving(tiny, "--threads=1") as (address, worker),
        routing([address], "--max-retries=0") as (url, router),
        httpx2.Client(base_url=url, timeout=60) as http,
    ):
        wait_for(lambda: metric(url, "tokenmill:worker_up") == 1)
        assert http.post("/v2/chat").status_code == 404
        has(f"POST /v2/chat 404, .*: {address} gave that status")
        assert http.post(CHAT, json=HI | {"n": 0}).status_code == 400
        has(f"POST {CHAT} 400, .*: n must be")
        with http.stream("POST", "/v1/completions", json=body) as reply:
            next(reply.iter_lines())
        has("POST /v1/completions 200 then 499, .*hung up")
        with http.stream("POST", "/v1/completions", json=body) as reply:
            next(lines := reply.iter_lines())
            worker.kill()
            assert '"error"' in "".join(lines)
        has("POST /v1/completions 200 then 500, .*workers failed this request")
        assert metric(url, "tokenmill:http_requests_total", status="500") == 1
