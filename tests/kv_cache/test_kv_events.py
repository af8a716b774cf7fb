"""The ZeroMQ socket, read by the rules of llm-d's subscriber."""

import socket

import httpx2
import msgspec
import psutil
import pytest
import zmq
from support import ids, refusal, serving
from support.adapters import save_adapter
from support.pictures import asking, picture, save_vlm


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def opened():
    def open(kind):
        sockets.append(one := zmq.Context.instance().socket(kind))
        one.rcvtimeo = 60_000
        return one

    sockets = []
    yield open
    for one in sockets:
        one.close(0)


def replayed(dealer, first):
    dealer.send_multipart([b"", first.to_bytes(8)])
    messages = []
    while (frames := dealer.recv_multipart())[-1]:
        messages.append(frames[1:])
    assert frames == [b"", b"", b"\xff" * 8, b""]
    return messages


def events(messages):
    for _, _, payload in messages:
        time, some, rank = msgspec.msgpack.decode(payload)
        assert isinstance(time, float) and rank is None
        yield from some


def until(subscriber, url, body, path="/v1/completions"):
    """The messages up to a request's last full block."""
    count = httpx2.post(url + path, json=body | {"max_tokens": 1}, timeout=60).json()["usage"]
    blocks, messages = count["prompt_tokens"] // 16, []
    while sum(event["type"] == "BlockStored" for event in events(messages)) < blocks:
        messages.append(subscriber.recv_multipart())
    return messages


def subscribed(subscriber, url):
    """A new subscriber misses what is sent before its subscription arrives."""
    subscriber.subscribe(b"kv@")
    for seed in range(1000, 2000):
        httpx2.post(f"{url}/v1/completions", json={"prompt": ids(16, seed), "max_tokens": 1})
        if subscriber.poll(300):
            break
    while subscriber.poll(300):
        subscriber.recv_multipart()


def test_stored_removed_and_cleared_blocks_and_their_replay(tiny, tmp_path, opened):
    port, again = free_port(), free_port()
    flags = f"--kv-events={port}", f"--kv-events-replay={again}", "--kv-cache-tokens=96"
    lora = f"--lora=tuned={save_adapter(tiny, tmp_path)}"
    with serving(tiny, "--served-model-name=m", lora, *flags) as (url, process):
        listening = [one for one in psutil.Process(process.pid).net_connections() if not one.raddr]
        assert [one.laddr.ip for one in listening] == ["127.0.0.1"] * 3
        (subscriber := opened(zmq.SUB)).connect(f"tcp://127.0.0.1:{port}")
        subscribed(subscriber, url)
        first = until(subscriber, url, {"prompt": ids(50)})
        second = until(subscriber, url, {"prompt": ids(90), "model": "tuned", "cache_salt": "s"})

        assert {topic for topic, _, _ in first} == {f"kv@{url.removeprefix('http://')}@m".encode()}
        stored = [one for one in events(first) if one["type"] == "BlockStored"]
        hashes = [hash for one in stored for hash in one["block_hashes"]]
        assert [one["parent_block_hash"] for one in stored] == [None, *hashes[:2]]
        assert [token for one in stored for token in one["token_ids"]] == ids(48)
        fixed = {"block_size": 16, "lora_id": None, "lora_name": None, "medium": "GPU"}
        assert fixed.items() <= stored[0].items()

        removed = [one for one in events(second) if one["type"] == "BlockRemoved"]
        assert set(hashes) <= {hash for one in removed for hash in one["block_hashes"]}
        tuned = [one for one in events(second) if one["type"] == "BlockStored"]
        assert [one["extra_keys"] for one in tuned] == [[["s"]], *[[None]] * 4]
        assert {one["lora_name"] for one in tuned} == {"tuned"}

        (dealer := opened(zmq.DEALER)).connect(f"tcp://127.0.0.1:{again}")
        assert replayed(dealer, int.from_bytes(first[0][1])) == first + second
        whole = replayed(dealer, 0)
        assert [int.from_bytes(number) for _, number, _ in whole] == list(range(len(whole)))
        assert next(events(whole)) == {"type": "AllBlocksCleared"}


def test_a_worker_can_connect_and_names_images_as_render_does(tmp_path, opened):
    port = (subscriber := opened(zmq.SUB)).bind_to_random_port("tcp://127.0.0.1")
    flags = f"--kv-events=connect:127.0.0.1:{port}", "--kv-events-name=pod-1"
    with serving(save_vlm(tmp_path), "--served-model-name=m", *flags) as (url, _):
        subscribed(subscriber, url)
        body = {"messages": asking("Tell me all that you see in this picture.", picture())}
        messages = until(subscriber, url, body, "/v1/chat/completions")
        features = httpx2.post(f"{url}/v1/chat/completions/render", json=body).json()["features"]
    [hash], [place] = features["mm_hashes"]["image"], features["mm_placeholders"]["image"]
    covered = {at // 16 for at in range(place["offset"], place["offset"] + place["length"])}
    extras = [one["extra_keys"] for one in events(messages)]
    assert extras == [[[hash]] if index in covered else [None] for index in range(len(extras))]
    assert messages[0][0] == b"kv@pod-1@m"


def test_a_bad_address_is_refused(tiny):
    assert "PORT, HOST:PORT" in refusal(tiny, "--kv-events=udp://x")
    assert "need --kv-events" in refusal(tiny, "--kv-events-replay=1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal(tiny, f"--kv-events={taken.getsockname()[1]}")
