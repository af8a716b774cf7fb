"""vLLM's gRPC calls through `tokenmill pick`. Messages are written here, byte by byte."""

import contextlib
import gzip
import json
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode
from starlette.datastructures import Headers
from support.app_fixture import wait_for
from support.gateway import H2C, Call, envoy, pairs, picking

from tokenmill.errors import RequestError
from tokenmill.router.envoy.usage import GrpcReply, JsonReply
from tokenmill.router.envoy.vllm_grpc import METHODS

SERVICE = "vllm.grpc.engine.VllmEngine"
GENERATE, EMBED = f"/{SERVICE}/Generate", f"/{SERVICE}/Embed"
GRPC = {"content-type": "application/grpc"}
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress}
COUNTERS = "prompt_tokens_total", "cached_tokens_total", "generation_tokens_total"


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    """Of a number, of bytes, or of a list of numbers."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = b"".join(map(varint, value)) if isinstance(value, list) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def framed(message, encoding=None):
    data = COMPRESSORS[encoding](message) if encoding else message
    return struct.pack(">BI", bool(encoding), len(data)) + data


def ids(seed, count=400):
    return random.Random(seed).choices(range(150_000), k=count)


def tokenized(prompt):
    return field(1, b"request-1") + field(2, field(1, b"For reference") + field(2, prompt))


def text(prompt):
    return field(1, b"request-1") + field(3, str(prompt).encode())


def chunk(tokens, index=0):
    counts = field(2, 400) + field(3, len(tokens)) + field(4, 32)
    return field(1, field(1, tokens) + counts + field(7, index))


def complete(tokens, index=0):
    counts = field(3, 400) + field(4, len(tokens)) + field(5, 32)
    return field(2, field(1, tokens) + field(2, b"stop") + counts + field(8, index))


STREAM = [chunk([1, 2]), chunk([3], 1), complete([3], 1), chunk([4, 5]), complete([4, 5])]
EMBEDDING = field(1, struct.pack("<2f", 0.5, 1)) + field(2, 400) + field(3, 2)


@contextlib.contextmanager
def worker():
    """It gives its address and the request's checksum in its trailers."""

    def sign(request, context):
        context.set_trailing_metadata([("worker", address), ("crc", str(zlib.crc32(request)))])
        context.set_compression(grpc.Compression.Gzip)

    def generate(request, context):
        sign(request, context)
        if not request:
            context.abort(StatusCode.FAILED_PRECONDITION, "the worker's own refusal")
        yield from [chunk([7] * 500), *STREAM]  # Only a long message is compressed.

    def embed(request, context):
        sign(request, context)
        return EMBEDDING

    methods = {
        "Generate": grpc.unary_stream_rpc_method_handler(generate),
        "Embed": grpc.unary_unary_rpc_method_handler(embed),
    }
    handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
    server = grpc.server(ThreadPoolExecutor(2), handlers)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield f"http://{address}"
    finally:
        server.stop(0).wait()


@pytest.fixture(scope="module")
def running():
    flags = "--h2c", "--api-key=a", "--max-body-size=1MB"
    with worker() as first, worker() as second, picking([first, second], *flags) as picker:
        wait_for(lambda: picker.metric("up") == 2)
        yield picker


@pytest.fixture
def picker(running):
    yield running
    wait_for(lambda: running.metric("open_requests") == 0)
    assert "Traceback" not in "".join(running.process.log)


@contextlib.contextmanager
def counting(picker, *expected):
    before = list(map(picker.metric, COUNTERS))
    yield
    wait_for(lambda: picker.metric("open_requests") == 0)
    after = map(picker.metric, COUNTERS)
    assert tuple(new - old for new, old in zip(after, before, strict=True)) == expected


def begin(call, path, body, headers):
    """Sends the request, cut inside its prefix, and the reply's headers. Gives the worker."""
    call.open(path, headers)
    call.write("request", body[:3], end=False)
    call.write("request", body[3:])
    [chosen] = call.verdict()
    assert call.read("request") == body
    call.send(response_headers={"headers": pairs(headers)})
    assert next(call.answers).HasField("response_headers")
    return chosen


def pick(picker, path, message, encoding=None, reply=b"", trailers=True):
    with Call(picker) as call:
        headers = GRPC | {"grpc-encoding": encoding or "identity"}
        chosen = begin(call, path, framed(message, encoding), headers)
        if reply:
            call.write("response", reply, end=False)
            assert call.chunk("response").body == reply
        if trailers:
            call.send(response_trailers={})
            assert next(call.answers).HasField("response_trailers")
    return chosen


@pytest.mark.parametrize(
    ("path", "form", "encoding"),
    [
        (GENERATE, tokenized, None),
        (GENERATE, tokenized, "gzip"),
        (GENERATE, text, "deflate"),
        (EMBED, tokenized, None),
    ],
)
def test_two_grpc_requests_with_one_prefix_reach_one_worker(picker, path, form, encoding):
    """By load alone, they would take turns."""
    one, other = ids(f"{path}{encoding}"), ids(f"{encoding}{path}")
    first, second = (pick(picker, path, form(prefix + ids(0, 40))) for prefix in (one, other))
    assert first != second
    later = enumerate([other, other, one, one], 1)
    found = [pick(picker, path, form(prefix + ids(n, 40)), encoding) for n, prefix in later]
    assert found == [second, second, first, first]


def test_a_prompt_is_read_as_its_worker_would_cache_it():
    def read(*images, more=b""):
        places = b"".join(field(5, field(1, offset) + field(2, 16)) for offset, _ in images)
        hashes = b"".join(field(6, hash) for _, hash in images if hash)
        media = field(2, field(1, b"pixels")) + places + hashes
        return METHODS[GENERATE].read_request(tokenized(ids(0, 100)) + field(7, media) + more)

    plain, cat = read(), read((32, b"cat"))
    assert (len(plain.blocks), plain.tokens, plain.choices) == (6, 100, 1)
    assert read((9999, b"cat"), more=field(5, 1) + field(99, b"new")) == plain
    assert [read(more=field(4, field(15, n))).choices for n in (3, 2**32 - 1)] == [3, 128]
    assert set(cat.blocks) & set(read((32, b"dog")).blocks) == set(plain.blocks[:2])
    assert set(cat.blocks) & set(read((32, b"cat"), (70, b"dog")).blocks) == set(cat.blocks[:4])
    assert read((32, None)) == plain._replace(blocks=plain.blocks[:2])
    unpacked = field(2, b"".join(field(2, id) for id in ids(0, 100)))
    assert METHODS[GENERATE].read_request(unpacked) == plain


@pytest.mark.parametrize("encoding", [None, *COMPRESSORS])
@pytest.mark.parametrize(
    ("path", "messages", "expected"),
    [
        (GENERATE, STREAM, (400, 32, 5)),
        (GENERATE, [chunk([1, 2]), chunk([3]), complete([1, 2, 3])], (400, 32, 3)),
        (GENERATE, [complete([1, 2, 3]), complete([4], 1)], (400, 32, 4)),
        (GENERATE, [chunk([1, 2]), b"\xff", chunk([3])], (400, 32, 2)),
        (EMBED, [EMBEDDING], (400, 0, 0)),
    ],
)
def test_usage_is_the_same_however_a_reply_is_cut(path, messages, expected, encoding):
    data = b"".join(framed(one, encoding if n % 2 == 0 else None) for n, one in enumerate(messages))
    for size in 1, 4, 7, len(data):
        reply = GrpcReply(METHODS[path], Headers({"grpc-encoding": encoding or "identity"}), 1000)
        for start in range(0, len(data), size):
            reply.feed(data[start : start + size], ended=False)
        assert tuple(reply.tokens().values()) == expected


def test_usage_is_counted_at_the_trailers_or_when_the_client_hangs_up(picker):
    with counting(picker, 400, 32, 5):
        pick(picker, GENERATE, text(0), "gzip", b"".join(framed(one, "gzip") for one in STREAM))
    with counting(picker, 400, 32, 2):
        pick(picker, GENERATE, text(0), reply=framed(STREAM[0]) + b"\0\0", trailers=False)
    with counting(picker, 0, 0, 0):
        pick(picker, GENERATE, text(0), reply=b"<html>Bad gateway</html>")


def test_the_usage_of_json_is_counted_too(picker):
    body = json.dumps({"prompt": "Hi"}).encode()
    reply = json.dumps({"usage": {"prompt_tokens": 9, "completion_tokens": 4}}).encode()
    with counting(picker, 9, 0, 4), Call(picker) as call:
        begin(call, "/v1/completions", body, {"content-type": "application/json"})
        call.write("response", reply)
        assert call.read("response") == reply
    for kind, data, out in [
        ("text/event-stream", b"data: " + reply + b"\n\n", 4),
        ("application/json", reply, 0),  # It is over the limit.
    ]:
        reader = JsonReply(Headers({"content-type": kind}), 10)
        reader.feed(data[:20], ended=False)
        reader.feed(data[20:], ended=True)
        assert reader.tokens()["out"] == out


HI, GZIP = text("Hi"), {"grpc-encoding": "gzip"}
INVALID, EXHAUSTED = StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED
SHM = field(4, field(1, b"name"))
TENSORS = field(3, field(2, SHM)) + field(3, field(2, field(1, b"inline")))


def compressed(data):
    return b"\1" + framed(data)[1:]


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"\0\0", {}, INVALID, "ends before"),
        (framed(HI)[:-1], {}, INVALID, "ends before"),
        (framed(HI) * 2, {}, INVALID, "takes one"),
        (b'{"text": "Hi"}', {}, INVALID, "not framed"),
        (framed(HI[:-1]), {}, INVALID, "not a valid GenerateRequest"),
        (framed(HI, "gzip"), {}, INVALID, "does not say how"),
        (framed(HI, "deflate"), GZIP, INVALID, "not valid gzip"),
        (compressed(gzip.compress(HI)[:-1]), GZIP, INVALID, "not valid gzip"),
        (compressed(gzip.compress(HI) * 2), GZIP, INVALID, "not valid gzip"),
        (compressed(HI), {"grpc-encoding": "snappy"}, StatusCode.UNIMPLEMENTED, "'snappy'"),
        (framed(bytes(1_100_000)), {}, EXHAUSTED, "--max-body-size"),
        (framed(bytes(1_100_000), "gzip"), GZIP, EXHAUSTED, "decompressed"),
        (framed(HI + field(6, field(2, 1))), {}, INVALID, "kv_transfer_params is"),
        (framed(HI + field(6, field(2, 1)) + field(6, b"")), {}, INVALID, "kv_transfer_params is"),
        (framed(HI + field(8, b"{}"), "gzip"), GZIP, INVALID, "kv_transfer_params_json"),
        (framed(HI + field(7, field(2, SHM))), {}, INVALID, "inline"),
        (framed(HI + field(7, TENSORS)), {}, INVALID, "inline"),
        (framed(HI), {"authorization": "Bearer b"}, StatusCode.UNAUTHENTICATED, "API key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_is_a_grpc_status_that_names_its_cause(picker, body, headers, status, cause):
    with Call(picker) as call:
        call.open(GENERATE, GRPC | headers)
        call.write("request", body)
        reply = call.verdict()
    assert (call.grpc_status, cause in reply.text) == (status.value[0], True)
    assert not reply.text.startswith("{")


def test_any_grpc_method_gets_a_status_and_no_content_type_escapes_the_parser(picker):
    with Call(picker) as call:
        call.open(f"/{SERVICE}/GetModelInfo", GRPC, subset=[])
        assert "no healthy worker" in call.verdict().text
        assert call.grpc_status == StatusCode.UNAVAILABLE.value[0]
    with Call(picker) as call:
        call.open(GENERATE, {"content-type": "text/plain"})
        call.write("request", framed(HI + field(8, b"{}")))
        assert (call.verdict().status_code, call.grpc_status) == (400, None)


def test_a_damaged_message_is_read_or_refused():
    media = field(5, field(1, 3)) + field(6, b"cat")
    whole = tokenized(ids(0, 20)) + field(4, field(15, 2)) + field(7, media)
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        try:
            assert 1 <= METHODS[GENERATE].read_request(bytes(damaged)).choices <= 128
        except RequestError:
            refused += 1
    assert 0 < refused < 1000


@pytest.mark.slow
def test_a_grpc_client_behind_envoy(picker):
    def ask(path, request, key="a", **more):
        metadata = [("authorization", f"Bearer {key}")]
        call = channel.unary_stream(path)(request, timeout=60, metadata=metadata, **more)
        assert list(call) == ([EMBEDDING] if path == EMBED else [chunk([7] * 500), *STREAM])
        trailers = dict(call.trailing_metadata())
        assert trailers["crc"] == str(zlib.crc32(request))
        return trailers["worker"]

    with envoy(picker, H2C) as address, grpc.insecure_channel(address) as channel:
        for path, form, compression, count, usage in [
            (GENERATE, tokenized, grpc.Compression.NoCompression, 100_000, (400, 32, 505)),
            (GENERATE, text, grpc.Compression.Gzip, 400, (400, 32, 505)),
            (EMBED, tokenized, grpc.Compression.Deflate, 400, (400, 0, 0)),
        ]:
            one, other = (ids(f"{compression}{n}", count // 2) * 2 for n in range(2))
            with counting(picker, *(6 * tokens for tokens in usage)):
                first, second, *later = (
                    ask(path, form(prefix + ids(n, 40)), compression=compression)
                    for n, prefix in enumerate([one, other, other, other, one, one])
                )
            assert first != second
            assert later == [second, second, first, first]

        large = text("a" * 1_100_000)
        for request, more, status, cause in [
            (HI[:-1], {}, INVALID, "the message is not a valid GenerateRequest"),
            (HI + field(8, b"{}"), {}, INVALID, "kv_transfer_params_json is not supported"),
            (HI, {"key": "b"}, StatusCode.UNAUTHENTICATED, "a valid API key is needed"),
            (large, {}, EXHAUSTED, "the body is over"),
            (large, {"compression": grpc.Compression.Gzip}, EXHAUSTED, "the message, once"),
            (b"", {}, StatusCode.FAILED_PRECONDITION, "the worker's own refusal"),
        ]:
            with pytest.raises(grpc.RpcError) as refusal:
                ask(GENERATE, request, **more)
            assert (refusal.value.code(), refusal.value.details()[: len(cause)]) == (status, cause)
