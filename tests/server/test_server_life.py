"""Hang-ups, waits, stalls and shutdown. Where timing matters, the test hands out the steps."""

import json
import signal
import socket
import threading
import time

import httpx2
import openai
import pytest
import uvicorn
from support import BOS, SMOL, ids, serving
from support.app_fixture import one_model

from tokenmill.backends.interface import DeviceFault
from tokenmill.backends.native.backend import NativeBackend
from tokenmill.engine import local
from tokenmill.options import Options
from tokenmill.server import replies
from tokenmill.server.app import create_worker
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store
from tokenmill.startup.loader import load


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Harness:
    def __init__(self, engine, port):
        self.engine, self.port = engine, port
        self.url = f"http://127.0.0.1:{port}"
        self.steps = 0
        self.allowed = float("inf")

    def complete(self, **body):
        return httpx2.post(f"{self.url}/v1/completions", json=body, timeout=60)


@pytest.fixture
def server(tiny, monkeypatch):
    service = load(Options(str(tiny), max_num_batched_tokens=64, kv_cache_tokens=800))
    listener = socket.create_server(("127.0.0.1", 0))
    harness, forward = Harness(service.engine, listener.getsockname()[1]), NativeBackend.forward

    def gated(backend, batch):
        harness.steps += 1
        wait_for(lambda: harness.steps <= harness.allowed)
        forward(backend, batch)

    monkeypatch.setattr(NativeBackend, "forward", gated)
    runner = uvicorn.Server(
        uvicorn.Config(
            create_worker(one_model(service, "tiny"), Settings(), Store(None, 1)),
            log_level="warning",
        )
    )
    thread = threading.Thread(target=runner.run, args=([listener],))
    thread.start()
    yield harness
    harness.allowed, runner.should_exit = float("inf"), True
    thread.join()


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_in_mid_prefill_stops_the_work_and_keeps_its_blocks(server, stream):
    server.allowed = 2
    body = json.dumps({"prompt": ids(700), "stream": stream}).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        wait_for(lambda: server.steps == 3)
    wait_for(lambda: '"abort",model_name="tiny"} 1.0' in httpx2.get(f"{server.url}/metrics").text)
    server.allowed = float("inf")
    wait_for(lambda: server.engine.stats().used_blocks == 0)
    assert server.steps == 3
    usage = server.complete(prompt=ids(700), max_tokens=1).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 3 * 64


def test_a_waiting_stream_gets_comments_and_a_stall_turns_health_red(server, monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.02)
    server.allowed = 0
    body = {"prompt": "Hi", "stream": True}
    with httpx2.stream("POST", f"{server.url}/v1/completions", json=body) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": waiting"] * 2
        assert httpx2.get(f"{server.url}/health").status_code == 200
        monkeypatch.setattr(local, "STALL_SECONDS", 0)
        wait_for(lambda: server.steps)
        assert httpx2.get(f"{server.url}/health").status_code == 503
        server.allowed = float("inf")
        assert list(lines)[-1] == "data: [DONE]"
    wait_for(lambda: httpx2.get(f"{server.url}/health").status_code == 200)


def test_a_device_fault_turns_health_red_and_only_the_log_has_its_text(server, monkeypatch, caplog):
    def fault(*_):
        raise DeviceFault("an illegal memory access")

    monkeypatch.setattr(NativeBackend, "sample", fault)
    for reply in server.complete(prompt="Hi"), httpx2.get(f"{server.url}/health"):
        assert reply.is_server_error
        assert "illegal" not in reply.text
    assert "/health gives 503: the device has failed (an illegal memory access)" in caplog.text


def test_a_prompt_that_fits_the_model_but_not_the_cache(server):
    refusal = server.complete(prompt=ids(900))
    assert refusal.status_code == 400
    assert "800 tokens" in refusal.json()["error"]["message"]
    assert server.complete(prompt="Hi").status_code == 200


def test_a_huge_max_tokens_runs_to_the_end_of_the_context(server):
    reply = server.complete(prompt=ids(300), max_tokens=64_000, ignore_eos=True).json()
    [choice] = reply["choices"]
    assert (choice["finish_reason"], choice["finish_detail"]) == ("length", "context")
    assert reply["usage"]["completion_tokens"] == 500


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "Hi"},
        {"prompt": "<s>Hi"},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": "Hi"}], "add_special_tokens": True},
    ],
)
def test_one_bos_on_every_route(server, body):
    route = "v1/completions" if "prompt" in body else "v1/chat/completions"
    reply = httpx2.post(
        f"{server.url}/{route}", json=body | {"return_token_ids": True, "max_tokens": 1}
    ).json()
    tokens = httpx2.post(f"{server.url}/tokenize", json=body).json()["tokens"]
    assert (reply | reply["choices"][0])["prompt_token_ids"] == tokens
    assert (tokens[0], tokens.count(BOS)) == (BOS, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_an_engine_error_reaches_the_sdk(server, monkeypatch, stream):
    monkeypatch.setattr(NativeBackend, "sample", lambda *_: 1 / 0)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(client.completions.create(model="tiny", prompt="Hi", stream=stream))


@pytest.mark.parametrize(
    ("deadline", "tokens", "reason"), [(600, 40, "length"), (0, 8000, "abort")]
)
def test_sigterm_drains_up_to_the_deadline(deadline, tokens, reason):
    with serving(SMOL, f"--drain-timeout={deadline}") as (url, process):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        stream = client.completions.create(
            model=SMOL, prompt="Hi", max_tokens=tokens, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == reason
        assert process.wait(60) == 0
        wait_for(lambda: len(process.log) > 1)
        assert all(line.startswith(("finishing", "req_")) for line in process.log)
