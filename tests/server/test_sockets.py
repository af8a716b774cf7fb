"""Silent sockets and stalled uploads take nothing from other clients."""

import contextlib
import resource
import socket
import threading

import httpx2
import psutil
import pytest
import uvicorn
from support import COMMAND, started
from support.app_fixture import wait_for

A, B = {"x-api-key": "a"}, {"x-api-key": "b"}
FILES = 300


def head(size):
    lines = "POST /tokenize HTTP/1.1", "Host: localhost", "X-Api-Key: a", f"Content-Length: {size}"
    return "\r\n".join([*lines, "Content-Type: application/json", "", ""]).encode()


def is_closed(connection):
    connection.settimeout(10)
    with contextlib.suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    limited = ["sh", "-c", f'ulimit -n {FILES} && ulimit -S -n 100 && exec "$@"', "sh"]
    flags = "--port=0", "--api-key=a", "--api-key=b", f"--state-dir={tmp_path_factory.mktemp('s')}"
    with started([*limited, *COMMAND, "serve", str(tiny), *flags]) as (url, process):
        httpx2.get(f"{url}/health", timeout=60).raise_for_status()
        yield url, process, ("127.0.0.1", httpx2.URL(url).port)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_the_soft_limit_on_files_is_raised(server):
    assert resource.prlimit(server[1].pid, resource.RLIMIT_NOFILE) == (FILES, FILES)


@pytest.mark.parametrize("sent", [b"", b"GET /he", head(99)], ids=["silent", "headers", "body"])
def test_more_silent_sockets_than_files_leave_health_alone(server, sent):
    url, process, address = server
    with contextlib.ExitStack() as sockets:
        for _ in range(FILES + 50):
            sockets.enter_context(socket.create_connection(address)).sendall(sent)
        assert httpx2.get(f"{url}/health", timeout=60).status_code == 200
    wait_for(
        lambda: any(
            "limit on open files (ulimit -n)" in line and "silent" in line for line in process.log
        )
    )


def test_stalled_uploads_share_one_budget_and_leave_another_key_its_share(server):
    url, process, address = server
    before, body = (
        psutil.Process(process.pid).memory_info().rss,
        head(30_000_000) + b" " * 29_000_000,
    )
    with contextlib.ExitStack() as sockets:
        for _ in range(20):
            (last := sockets.enter_context(socket.create_connection(address, 10))).sendall(body)
        assert psutil.Process(process.pid).memory_info().rss - before < 500_000_000
        assert b" 429 " in last.recv(99)
        small, json = b'{"prompt": "Hi"}', {"content-type": "application/json"}
        replies = [
            httpx2.post(
                f"{url}/tokenize", content=small.ljust(size), headers=key | json, timeout=60
            )
            for key, size in ((A, 29_000_000), (A, 0), (B, 29_000_000))
        ]
    assert [reply.status_code for reply in replies] == [429, 200, 200]
    assert "--max-open-bytes" in replies[0].text


@pytest.mark.parametrize(
    "sent",
    [b"GET / HTTP/1.1\r\nX: " + b"x" * 70_000, b"GET /health HTTP/1.1\r\n\r\n" * 1000],
    ids=["headers", "pipeline"],
)
def test_a_stranger_cannot_fill_the_memory(server, sent):
    with socket.create_connection(server[2]) as connection:
        connection.sendall(sent)
        assert is_closed(connection)


def test_a_body_has_a_deadline(scripted_app, monkeypatch):
    monkeypatch.setattr("tokenmill.server.uploads.STRIDE_SECONDS", 0.05)
    with socket.create_connection(scripted_app.address, 10) as connection:
        connection.sendall(head(99) + b"{")
        assert b" 408 " in connection.recv(99)
        assert is_closed(connection)


@pytest.fixture
def address(scripted_app):
    """The scripted app, behind the limits on connections."""
    from tokenmill.server.connections import protocol

    runner = uvicorn.Server(uvicorn.Config(scripted_app.app, http=protocol(99), log_config=None))
    listener = socket.create_server(("127.0.0.1", 0))
    thread = threading.Thread(target=runner.run, args=([listener],))
    thread.start()
    yield listener.getsockname()
    scripted_app.model.go.set()
    runner.should_exit = True
    thread.join()


def test_headers_have_a_deadline_and_a_running_request_has_none(
    scripted_app, address, monkeypatch, caplog
):
    monkeypatch.setattr("tokenmill.server.connections.HEADER_SECONDS", 0.3)
    scripted_app.model.go.clear()
    body = {"prompt": "Hi", "max_tokens": 1, "stream": True}
    with httpx2.stream("POST", f"http://127.0.0.1:{address[1]}/v1/completions", json=body) as reply:
        with socket.create_connection(address) as silent, socket.create_connection(address) as used:
            used.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert b" 200 " in used.recv(999)
            used.sendall(b"GET /")
            assert is_closed(silent) and is_closed(used)
        scripted_app.model.go.set()
        assert reply.read().endswith(b"[DONE]\n\n")
    assert caplog.text.count("headers must arrive in 0.3 s") == 1


def test_an_unread_reply_is_dropped_with_its_connection(scripted_app, address, monkeypatch, caplog):
    monkeypatch.setattr("tokenmill.server.connections.IDLE_SECONDS", 0.05)
    body = b'{"tokens": [%b1]}' % (b"1," * 200_000)
    monkeypatch.setattr(
        scripted_app.model.llm._service.tokenizer, "decode", lambda _: "x" * 20_000_000
    )
    with socket.create_connection(address) as connection:
        connection.sendall(head(len(body)).replace(b"/tok", b"/detok") + body)
        wait_for(lambda: "a reply was not read" in caplog.text)
        wait_for(lambda: not scripted_app.app.state.serving.memory.taken)
