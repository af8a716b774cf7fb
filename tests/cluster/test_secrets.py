"""The cluster secret and clients' keys go to no server that could use them. Versions must match."""

import contextlib
import http.server
import socket
import threading
from types import SimpleNamespace

import httpx2
import msgspec
import pytest
from support import refusal, routing, serving
from support.app_fixture import metric, wait_for
from support.other_server import other_server
from websockets.sync.client import connect

from tokenmill.cluster import wire
from tokenmill.cluster.transfer import LEASES, Peer

SECRET = "open-sesame"
FLAG = f"--cluster-secret={SECRET}"
HTTP = httpx2.Client(timeout=60)


class Impostor(http.server.BaseHTTPRequestHandler):
    """Says that it is one of our workers. `server.behave` may add headers, or change the status."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.path, dict(self.headers)))
        status, headers = self.server.behave(self)
        self.send_response(status)
        link = {wire.HEADER: wire.LINK, wire.VERSION_HEADER: wire.VERSION}
        for name, value in (link | {"content-length": "0"} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    do_DELETE = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def impostor(behave=lambda _: (200, {})):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Impostor) as server:
        server.url, server.seen, server.behave = (
            f"http://127.0.0.1:{server.server_port}",
            [],
            behave,
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def worker(tiny):
    with serving(tiny, FLAG, "--api-key=direct", "--threads=1") as (url, _):
        yield url


def ours(headers):
    return {name: value for name, value in headers.items() if "tokenmill" in name.lower()}


def check_nothing_opens(worker, seen):
    """No word of any header is a key to the worker, and nor are the headers sent again."""
    assert seen
    words = {word for _, headers in seen for value in headers.values() for word in value.split()}
    assert SECRET not in words
    for headers in *({"x-api-key": word} for word in words), *(headers for _, headers in seen):
        for path in "/v1/models", f"{wire.MODEL_INFO}?model=", f"{LEASES}other?identity=&first=0":
            assert HTTP.get(worker + path, headers=headers).status_code == 401


def test_a_server_that_only_claims_relays_or_replays_a_proof_gets_no_key(worker):
    def relay(request):
        headers = ours(request.headers) | {"host": request.headers["host"]}
        return 200, ours(HTTP.get(f"{worker}/health", headers=headers).headers)

    def redirect(request):
        link = request.path == wire.LINK
        return (307, {"location": f"ws{decoy.url[4:]}{wire.LINK}"}) if link else (200, {})

    old = ours(HTTP.get(f"{worker}/health", headers={"x-tokenmill-challenge": "1"}).headers)
    behaviours = relay, redirect, lambda _: (200, old), lambda _: (200, {"x-tokenmill-proof": "é "})
    with contextlib.ExitStack() as stack:
        decoy, *fakes = (stack.enter_context(impostor(one)) for one in (relay, *behaviours))
        url, router = stack.enter_context(routing([worker, *(one.url for one in fakes)], FLAG))
        wait_for(lambda: metric(url, "tokenmill:worker_up", worker=worker) == 1)
        wait_for(lambda: (router.early_log + "".join(router.log)).count("is down") >= len(fakes))
        assert HTTP.post(f"{url}/v1/completions", json={"prompt": "Hi"}).is_success
        assert metric(url, "tokenmill:worker_up") == 1
    check_nothing_opens(worker, [request for one in fakes for request in one.seen])
    assert not decoy.seen
    assert f"--advertised-url {fakes[0].url}" in router.early_log + "".join(router.log)


@pytest.mark.parametrize("flags", [[], ["--worker-key=theirs"]])
def test_another_kind_of_server_gets_only_the_worker_key(flags):
    """A client may use the secret as its key."""
    with other_server() as other, routing([other.url], FLAG, *flags) as (url, _):
        headers = {"authorization": f"Bearer {SECRET}", "x-api-key": SECRET}
        assert HTTP.get(f"{url}/unclaimed", headers=headers).is_success
    assert other.polls and other.seen
    for headers in *other.polls, *(one.headers for one in other.seen):
        assert headers["authorization"] == ("Bearer theirs" if flags else None)
        assert SECRET not in str(headers)


def test_a_pull_sends_a_key_to_its_lease_alone(worker):
    with impostor() as fake:
        Peer(fake.url, "abc", 1, SECRET).release()
    check_nothing_opens(worker, fake.seen)
    [(path, headers)] = fake.seen
    assert HTTP.delete(worker + path, headers=headers).status_code == 404  # Past the key's check.


def test_a_proof_answers_one_challenge_and_its_key_opens_one_worker():
    from tokenmill.cluster.auth import Challenge, Prover

    first, second, url = Prover(SECRET), Prover(SECRET), "http://127.0.0.1:1"
    proof = first.proof((challenge := Challenge(SECRET)).nonce, [url])
    assert challenge.key(proof, url) == first.key != second.key
    assert first.key not in proof
    assert Challenge(SECRET).key(proof, url) is None
    assert challenge.key(Prover("wrong").proof(challenge.nonce, [url]), url) is None


@contextlib.contextmanager
def mapped_port():
    """Passes each connection on to `target`, as Docker's --publish does."""

    def pump(source, sink):
        with contextlib.suppress(OSError), source:
            while data := source.recv(65536):
                sink.sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(mapped.target)
                for pair in ends, ends[::-1]:
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        mapped = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        threading.Thread(target=accept, daemon=True).start()
        yield mapped


def test_a_worker_is_reached_by_a_name_or_at_its_advertised_url(tiny):
    with (
        mapped_port() as mapped,
        serving(tiny, FLAG, "--api-key=a", f"--advertised-url={mapped.url}/v1") as (direct, _),
    ):
        mapped.target = "127.0.0.1", int(direct.rpartition(":")[2])
        named = direct.replace("127.0.0.1", "localhost")
        with routing([mapped.url, named], FLAG) as (url, _):
            wait_for(lambda: metric(url, "tokenmill:worker_up") == 2)
            assert HTTP.post(f"{url}/v1/completions", json={"prompt": "Hi"}).is_success


def test_a_router_names_a_worker_of_another_version():
    with (
        impostor(lambda _: (200, {wire.VERSION_HEADER: "0"})) as fake,
        routing([fake.url], FLAG) as (url, router),
    ):
        wait_for(lambda: "run the same release" in router.early_log + "".join(router.log))
        assert HTTP.get(f"{url}/health").status_code == 503
    assert wire.LINK not in dict(fake.seen)


def test_a_worker_tells_a_router_of_another_version_in_a_frame_that_every_release_reads(worker):
    headers = {"authorization": f"Bearer {SECRET}"}  # As from 0.1.0, which names no version.
    with connect(f"ws{worker[4:]}{wire.LINK}", additional_headers=headers, proxy=None) as link:
        [frame] = map(msgspec.msgpack.decode, link)
    assert frame == [["Status", 0, 0, False, wire.mismatch("1", wire.VERSION), {}]]


def test_the_secret_is_refused_as_the_worker_key():
    flags = "--worker=http://127.0.0.1:1", FLAG, f"--worker-key={SECRET}"
    assert "cannot be --cluster-secret" in refusal(*flags, command="route")
