"""`tokenmill pick` over real gRPC: with a test as its gateway, and behind Envoy itself."""

import asyncio
import contextlib
import json
import queue
import random
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import httpx2
import openai
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from support import refusal, serving
from support.adapters import save_adapter
from support.app_fixture import wait_for
from support.gateway import DESTINATION, H2C, HTTP, Call, envoy, pairs, picking
from support.other_server import other_server
from support.pictures import asking, picture, save_vlm

from tokenmill.router.envoy.candidates import CandidateFinder, Candidates
from tokenmill.router.envoy.discovery import DnsDiscovery
from tokenmill.router.fleet import Fleet
from tokenmill.router.parsers import claim
from tokenmill.router.picker import RoutingRequest
from tokenmill.router.settings import RouterSettings

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
KEYS = "--api-key=a", "--api-key=b", "--cluster-secret=secret"
HI = [{"role": "user", "content": "Hi"}]
PROTOBUF = {"content-type": "application/grpc"}


def exchange(picker, path, body=None, choice=0, **more):
    """All that a gateway does. The reply's `worker` is who gave it."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    method = "POST" if data else "GET"
    with Call(picker) as call:
        call.open(path, method=method, **more)
        call.write("request", data or b"")
        if not isinstance(verdict := call.verdict(), list):
            return verdict
        assert not data or call.read("request") == data
        url = f"http://{verdict[choice]}{path}"
        reply = HTTP.request(method, url, content=data, headers=call.headers)
        reply.worker = verdict[choice]
        served = {"envoy.lb": {f"{DESTINATION}-served": reply.worker}}
        call.send(served, response_headers={"headers": pairs(reply.headers)})
        assert next(call.answers).HasField("response_headers")
        call.write("response", reply.content[:30], end=False)
        call.write("response", reply.content[30:])
        assert call.read("response") == reply.content
        return reply


def comparable(reply):
    return [(one["message"], one["logprobs"]) for one in reply["choices"]]


@pytest.fixture(scope="module")
def workers(tiny, tmp_path_factory):
    new = tmp_path_factory.mktemp
    flags = [str(save_vlm(new("eye"))), "--served-model-name=chat", "--served-model-name=eye"]
    flags += [f"--lora=tuned={save_adapter(tiny, new('tuned'))}", "--threads=1", *KEYS]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        each = [serving(tiny, *flags, f"--state-dir={new('state')}") for _ in "12"]
        urls = [url for url, _ in pool.map(stack.enter_context, each)]
        for url in urls:  # Or the first to load a model would get every request.
            for model in "chat", "eye":
                body = {"model": model, "messages": HI, "max_tokens": 1}
                HTTP.post(url + CHAT, json=body, headers={"x-api-key": "a"})
        yield urls


@pytest.fixture(scope="module")
def running(workers):
    with picking(workers, *KEYS, "--fallbacks=1", "--max-body-size=1MB") as picker:
        wait_for(lambda: picker.metric("up") == 2)
        yield picker


@pytest.fixture
def picker(running):
    yield running
    wait_for(lambda: running.metric("open_requests") == 0)
    assert "Traceback" not in "".join(running.process.log)


@pytest.mark.parametrize("flags", [[], ["--worker-key=theirs"]])
def test_another_kind_of_server_is_never_sent_the_secret(flags):
    def sent(key, path="/unclaimed"):
        with Call(picker) as call:
            call.open(path, {"authorization": f"Bearer {key}"}, "GET")
            assert call.verdict() == picker.workers
        kept = {name: value for name, value in call.headers.items() if name not in call.removed}
        return (kept | call.added).get("authorization")

    theirs = "Bearer theirs" if flags else None
    with other_server() as other, picking([other.url], *KEYS, *flags) as picker:
        assert {headers["authorization"] for headers in other.polls} == {theirs}
        assert sent("secret") == theirs
        assert sent("a") == (theirs or "Bearer a")
        assert sent("secret", "/health") is None


def test_a_reply_has_the_same_bits_as_from_a_worker(picker):
    body = {"messages": HI, "max_tokens": 12, "seed": 1, "logprobs": True, "user": "u" * 300_000}
    before = picker.metric("generation_tokens_total")
    reply = exchange(picker, CHAT, body)
    generated = picker.metric("generation_tokens_total") - before
    assert generated == reply.json()["usage"]["completion_tokens"] > 0
    [other] = set(picker.workers) - {reply.worker}
    direct = HTTP.post(f"http://{other}{CHAT}", json=body, headers={"x-api-key": "a"})
    assert comparable(reply.json()) == comparable(direct.json())


@pytest.mark.parametrize(
    ("path", "more"),
    [
        (CHAT, {"model": "chat"}),
        (CHAT, {"model": "tuned", "cache_salt": "s"}),
        (CHAT, {"model": "eye"}),
        ("/v1/messages", {"model": "chat"}),
    ],
)
def test_a_prompt_goes_to_the_worker_that_reported_its_blocks(picker, path, more):
    """The picker sent neither prompt, and each worker has the other's under another key.

    It is asked with a grammar that cannot be compiled, and an image that cannot be fetched.
    """
    bodies = []
    for worker, other in picker.workers, picker.workers[::-1]:
        text = f"{path} {worker} " * 8
        messages = [{"role": "user", "content": text}]
        if more["model"] == "eye":
            messages += [{"role": "assistant", "content": "So"}, *asking("?", picture())]
        bodies.append(body := {"messages": messages, "max_tokens": 1} | more)
        for to, key in (worker, "a"), (other, "b"):
            assert HTTP.post(f"http://{to}{path}", json=body, headers={"x-api-key": key}).is_success

    def picks(key):
        found = []
        for body in bodies[0], bodies[0], bodies[1], bodies[1]:
            with Call(picker) as call:
                call.open(path, {"authorization": f"Bearer {key}"})
                text = json.dumps(body | {"structured_outputs": {"regex": "("}})
                call.write("request", re.sub('data:[^"]+', "http://127.0.0.1:1/a", text).encode())
                found.append(call.verdict()[0])
            wait_for(lambda: picker.metric("open_requests") == 0)
        return found

    first, second = picker.workers
    # Until the workers' next reports, those requests may still count as load.
    wait_for(lambda: picks("a") == [first, first, second, second])
    wait_for(lambda: picks("b") == [second, second, first, first])


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"model": "absent", "messages": HI}, 404),
        ({"messages": [{"role": "user", "content": "x" * 2000}]}, 400),
        ({"messages": [{"role": "user", "content": "x" * 200_000}]}, 400),
        ({"messages": HI, "structured_outputs": {"regex": "("}}, 400),
    ],
)
def test_what_only_a_model_can_judge_is_left_to_its_worker(picker, body, status):
    reply = exchange(picker, CHAT, body)
    assert (reply.status_code, reply.worker in picker.workers) == (status, True)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, b"{", 400, "not JSON"),
        (CHAT, b"[" * 9999, 400, "nested"),
        (CHAT, b" " * 1_200_000, 413, "--max-body-size"),
        (CHAT, {"messages": 3}, 400, "messages"),
        (CHAT, {"messages": HI, "kv_transfer_params": {"a": 1}}, 400, "kv_transfer_params"),
        ("/v1/%63ompletions?a", {"prompt": "", "kv_transfer_params": {"a": 1}}, 400, "kv_transfer"),
        (RESPONSES, {"input": "Hi", "conversation": "conv_1"}, 400, "conversations are not"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, 400, "item_reference"),
        (RESPONSES, {"input": "Hi", "previous_response_id": "a"}, 404, "previous_response_id"),
        ("/v1/conversations", b"{}", 400, "conversations are not"),
        ("/%63luster/card", None, 404, "for routers"),
        ("/sleep?level=1", b"", 403, "for trainers"),
        ("/update_weights_from_disk", {"model_path": "a"}, 403, "for trainers"),
        ("/init_weight_transfer_engine", b"{}", 403, "for trainers"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("kind", ["application/json", ""])
def test_a_refusal_names_its_cause_and_reaches_no_worker(picker, path, body, status, cause, kind):
    reply = exchange(picker, path, body, headers={"content-type": kind})
    assert (reply.status_code, hasattr(reply, "worker")) == (status, False)
    assert cause in reply.text


def test_a_key_is_needed_except_for_health(picker):
    for path, expected in ("/v1/models", httpx2.Response), ("/health", list):
        with Call(picker) as call:
            call.open(path, {"authorization": "Bearer wrong"}, "GET")
            assert isinstance(call.verdict(), expected)


def test_the_subset_binds_and_a_clients_headers_do_not(picker):
    first, second = picker.workers
    own = {DESTINATION: first, f"{DESTINATION}-subset": first, "x-prefiller-host-port": first}
    for subset in [second], f"127.0.0.1:1, {second}":
        with Call(picker) as call:
            call.open("/v1/models", own, "GET", subset)
            assert call.verdict() == [second]
            assert call.removed == [f"{DESTINATION}-subset", "x-prefiller-host-port"]
    assert exchange(picker, "/v1/models", subset=["127.0.0.1"]).is_success
    for subset in [], "", ["127.0.0.1:1"], 3:
        reply = exchange(picker, "/v1/models", subset=subset)
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")


def test_an_unclaimed_body_flows_both_ways_before_it_ends_and_goes_by_load(picker):
    data, chosen = random.Random(0).randbytes(999), set()
    with Call(picker) as first, Call(picker) as second:
        for call, path in (first, "/a.Service/Method"), (second, CHAT):
            call.open(path, PROTOBUF)
            chosen.add(call.verdict()[0])
            call.send(response_headers={})
            assert next(call.answers).HasField("response_headers")
            for side in ["request", "response"] * 2:
                call.write(side, data, end=False)
                assert (chunk := call.chunk(side)).body == data and not chunk.end_of_stream
        assert (chosen, picker.metric("open_requests")) == (set(picker.workers), 2)
        for kind in "request_trailers", "response_trailers":
            first.send(**{kind: {}})
            assert next(first.answers).HasField(kind)
        assert picker.metric("open_requests") == 1


def test_trailers_can_end_a_claimed_body(picker):
    with Call(picker) as call:
        call.open(CHAT)
        call.write("request", data := json.dumps({"messages": HI}).encode(), end=False)
        call.send(request_trailers={})
        assert sorted(call.verdict()) == sorted(picker.workers)
        assert (chunk := call.chunk("request")).body == data and not chunk.end_of_stream
        assert next(call.answers).HasField("request_trailers")


@pytest.mark.parametrize("kind", ["request_headers", "request_body", "response_body", None])
def test_a_message_out_of_order_ends_its_request(picker, kind):
    with Call(picker) as call:
        call.open("/v1/models", method="GET")
        assert isinstance(call.verdict(), list)
        call.send(**{kind: {}} if kind else {})
        assert f"{kind or 'an empty message'} out of order" in call.verdict().text


def test_a_gateway_in_another_mode_is_told_so(picker):
    reply = exchange(picker, "/v1/models", protocol_config={"request_body_mode": "BUFFERED"})
    assert (reply.status_code, "FULL_DUPLEX_STREAMED" in reply.text) == (500, True)


def test_a_gateway_may_hang_up_while_it_is_written_to(picker):
    for _ in range(20):
        with Call(picker) as call:
            call.open("/upload", PROTOBUF)
            call.write("request", bytes(3_000_000))
            call.verdict()
    assert exchange(picker, "/v1/models").is_success


@pytest.mark.parametrize(("stream", "choice"), [(False, 0), (True, 0), (False, 1)])
def test_a_stored_response_stays_with_its_key_and_the_worker_that_served_it(picker, stream, choice):
    body = {"input": "Hi", "max_output_tokens": 2, "stream": stream}
    reply = exchange(picker, RESPONSES, body, choice)
    for _ in range(2):
        id = re.search(r"resp_\w+", reply.text)[0]
        assert exchange(picker, f"{RESPONSES}/{id}").json()["id"] == id
        reply = exchange(picker, RESPONSES, body | {"previous_response_id": id}, choice=-1)
        assert reply.is_success
    stranger = exchange(picker, f"{RESPONSES}/{id}", headers={"authorization": "Bearer b"})
    assert (stranger.status_code, hasattr(stranger, "worker")) == (404, False)


def test_a_full_worker_gives_429_a_lost_one_503_and_sigterm_drains(tiny):
    with serving(tiny, "--max-open-requests=1") as (url, worker), picking([url]) as picker:
        with Call(picker) as call:
            call.open("/upload", PROTOBUF)
            assert call.verdict() == picker.workers
            assert exchange(picker, CHAT, {"messages": HI}).status_code == 429
            worker.kill()
            wait_for(lambda: picker.metric("up") == 0)
            assert exchange(picker, CHAT, {"messages": HI}).status_code == 503

            watch = health_pb2_grpc.HealthStub(picker.channel).Watch
            states = watch(health_pb2.HealthCheckRequest(service="readiness"), timeout=60)
            assert (state := next(states)).status == state.SERVING
            picker.process.terminate()
            assert next(states).status == state.NOT_SERVING
            states.cancel()
            call.write("request", b"still")
            assert call.read("request") == b"still"
        assert picker.process.wait(60) == 0


@contextlib.contextmanager
def grpc_server():
    """It speaks only h2c. Its method returns each message as it comes, and then a trailer."""

    def echo(requests, context):
        context.set_trailing_metadata([("port", str(port))])
        yield from requests

    server, checks = grpc.server(ThreadPoolExecutor(4)), health.HealthServicer()
    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Echo", methods)])
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", checks=checks, server=server)
    finally:
        server.stop(0).wait()


def test_h2c_workers_are_checked_over_grpc_and_the_picker_serves_tls(tmp_path):
    cert, key = tmp_path / "cert", tmp_path / "key"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), *names, "-out", cert, "-keyout", key], check=True)
    flags = "--h2c", "--fallbacks=2", f"--tls-cert={cert}", f"--tls-key={key}"
    with (
        grpc_server() as first,
        grpc_server() as second,
        other_server() as only_http1,
        picking([first.url, second.url, only_http1.url], *flags) as picker,
    ):
        trust = grpc.ssl_channel_credentials(cert.read_bytes())
        picker.channel = grpc.secure_channel(picker.address, trust)
        check = health_pb2_grpc.HealthStub(picker.channel).Check
        for name in "", "liveness", "readiness", "envoy.service.ext_proc.v3.ExternalProcessor":
            reply = check(health_pb2.HealthCheckRequest(service=name))
            assert reply.status == reply.SERVING
        with Call(picker) as call:
            call.open(CHAT)
            call.write("request", json.dumps({"model": "any", "messages": HI}).encode())
            assert sorted(call.verdict()) == sorted(picker.workers[:2])
        first.checks.set("", reply.NOT_SERVING)
        second.server.stop(0)
        wait_for(lambda: picker.metric("up") == 0)


def test_the_workers_follow_their_name(monkeypatch):
    resolve, answer = socket.getaddrinfo, []

    def lookup(host, port, *rest, **more):
        if host != "pool.test":
            return resolve(host, port, *rest, **more)
        if isinstance(answer, Exception):
            raise answer
        return [(0, 0, 0, "", (one, port)) for one in answer]

    async def hosts_after(*answers):
        nonlocal answer
        fleet = Fleet(RouterSettings([]))
        pool, found = DnsDiscovery(fleet, [f"http://pool.test:{server.server_port}"], h2c=False), []
        for answer in answers:  # noqa: B007
            await pool.refresh()
            await fleet.start()
            samples = (one for family in fleet.metrics.registry.collect() for one in family.samples)
            urls = {one.labels["worker"] for one in samples if "worker" in one.labels}
            assert urls == {worker.url for worker in fleet.workers}
            found.append((len(urls), len(CandidateFinder(fleet).unclaimed("/", "").eligible(None))))
        return found

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    with other_server() as server:  # It is on the first address alone.
        one, two = ["127.0.0.1"], ["127.0.0.1", "::1"]
        outage, gone = socket.gaierror(socket.EAI_AGAIN, ""), socket.gaierror(socket.EAI_NONAME, "")
        found = asyncio.run(hosts_after(gone, one, two, outage, two[1:], one, gone))
    assert found == [(0, 0), (1, 1), (2, 1), (2, 1), (1, 0), (1, 1), (0, 0)]


@pytest.mark.parametrize("route", ["", "/compact", "/input_tokens"])
def test_only_the_route_that_stores_a_response_has_it_remembered(route):
    finder = CandidateFinder(Fleet(RouterSettings([])))
    parser = claim(RESPONSES + route, "application/json")
    candidates = asyncio.run(finder.claimed(parser, b'{"input": "Hi"}', ""))
    assert candidates.stores == (not route)


def test_a_prefill_worker_is_the_last_resort():
    prefill, other = workers = Fleet(
        RouterSettings(["http://127.0.0.1:1", "http://127.0.0.1:2"])
    ).workers
    prefill.role, prefill.healthy, other.healthy = "prefill", True, True
    assert Candidates(RoutingRequest(), workers).eligible(None) == [other]
    other.healthy = False
    assert Candidates(RoutingRequest(), workers).eligible(None) == [prefill]


@pytest.mark.slow
def test_a_bad_start_gives_one_line(picker, tmp_path):
    (tmp_path / "grpc.py").write_text("raise ImportError")
    worker, port = f"--worker=http://{picker.workers[0]}", picker.address.partition(":")[2]
    cases = {
        "is in use": ([f"--port={port}"], {}),
        "--metrics-port": ([f"--metrics-port={port}"], {}),
        "PEM": ([f"--tls-cert={__file__}", f"--tls-key={__file__}"], {}),
        ".[cluster]": ([], {"PYTHONPATH": str(tmp_path)}),
    }
    with ThreadPoolExecutor() as pool:
        lines = pool.map(
            lambda one: refusal(worker, *one[0], command="pick", **one[1]), cases.values()
        )
    for cause, line in zip(cases, lines, strict=True):
        assert cause in line


@pytest.mark.slow
def test_http1_workers_behind_envoy(picker):
    first, second = picker.workers
    with envoy(picker) as address:
        client, direct = (
            openai.OpenAI(base_url=f"http://{one}/v1", api_key="a", max_retries=0, timeout=60)
            for one in (address, first)
        )
        asked = {"model": "chat", "messages": HI, "max_tokens": 12, "seed": 1, "logprobs": True}
        expected = direct.chat.completions.create(**asked)
        whole = client.chat.completions.create(**asked, user="u" * 900_000)
        assert comparable(whole.to_dict()) == comparable(expected.to_dict())
        deltas = (
            one.choices[0].delta for one in client.chat.completions.create(**asked, stream=True)
        )
        assert "".join(one.content or "" for one in deltas) == expected.choices[0].message.content

        long = {"model": "chat", "prompt": "Behind Envoy. " * 40, "max_tokens": 1}
        known = picker.metric("cached_blocks")
        direct.completions.create(**long)
        wait_for(lambda: picker.metric("cached_blocks") > known)
        reply = client.completions.create(**long, extra_headers={DESTINATION: second})
        assert reply.usage.prompt_tokens_details.cached_tokens > 500

        id, short = None, {"model": "chat", "input": "Hi", "max_output_tokens": 2}
        for _ in range(3):
            *_, last = client.responses.create(**short, previous_response_id=id, stream=True)
            id = client.responses.create(**short, previous_response_id=last.response.id).id
            assert client.responses.retrieve(id).id == id
        assert client.responses.delete(id) is None
        with pytest.raises(openai.BadRequestError, match="conversations are not served"):
            client.conversations.create()
        with pytest.raises(openai.APIStatusError, match="--max-body-size"):
            client.chat.completions.create(**asked, user="u" * 1_100_000)

        with client.completions.create(**long | {"max_tokens": 400}, n=8, stream=True) as stream:
            next(stream)
        wait_for(lambda: picker.metric("open_requests") == 0)


@pytest.mark.slow
def test_envoy_takes_the_fallback_and_says_so(picker):
    """Envoy has the wrong port for one worker, so whatever is picked is served by the other."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        workers = [picker.workers[0], f"127.0.0.1:{closed.getsockname()[1]}"]
        with envoy(SimpleNamespace(address=picker.address, workers=workers)) as address:
            client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="a", max_retries=0)
            for text in "abcd":  # New prompts go round.
                id = client.responses.create(input=text * 99, max_output_tokens=1).id
                assert exchange(picker, f"{RESPONSES}/{id}").json()["id"] == id


@pytest.mark.slow
def test_h2c_workers_behind_envoy():
    with (
        grpc_server() as first,
        grpc_server() as second,
        picking([first.url, second.url], "--h2c") as picker,
        envoy(picker, H2C) as address,
        grpc.insecure_channel(address) as channel,
    ):
        outboxes, echo = [queue.Queue(), queue.Queue()], channel.stream_stream("/test.Echo/Echo")
        calls = [echo(iter(outbox.get, None), timeout=60) for outbox in outboxes]
        for size in 1, 3_000_000, 0:
            for outbox, call in zip(outboxes, calls, strict=True):
                outbox.put(data := random.Random(size).randbytes(size))
                assert next(call) == data
        assert picker.metric("open_requests") == 2
        for outbox, call in zip(outboxes, calls, strict=True):
            outbox.put(None)
            assert list(call) == []
        ports = {dict(call.trailing_metadata())["port"] for call in calls}
        assert ports == {one.partition(":")[2] for one in picker.workers}
        assert picker.metric("open_requests") == 0

        for one in first, second:
            one.server.stop(0)
        wait_for(lambda: picker.metric("up") == 0)
        with pytest.raises(grpc.RpcError, match="no healthy worker"):
            next(echo(iter([b""]), timeout=60))
