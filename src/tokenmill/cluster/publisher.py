"""Publishes KV events over ZeroMQ in vLLM's format, which llm-d's router reads."""

import collections
import itertools
import queue
import re
import threading
import time
from typing import Any

import msgspec

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.errors import SetupError
from tokenmill.kv_cache.events import BlockRemoved, BlockStored, Change
from tokenmill.kv_cache.keys import short

try:
    import zmq
except ImportError as error:
    raise SetupError(
        "--kv-events needs pyzmq; install the extra: pip install '.[cluster]'"
    ) from error

_REPLAYED_BATCHES = 10_000
_QUEUED_BATCHES = 100_000  # A subscriber that is further behind misses some.
_MEDIUM = "GPU"  # vLLM's name for the cache that attention reads, on any device.
_END = b"", (-1).to_bytes(8, signed=True), b""


class Publisher:
    """Follows a `KVEventLog`, and sends messages of a topic, a running number and a batch."""

    def __init__(self, address: str, replay: str | None, worker: str) -> None:
        self._worker = worker
        self._changes: queue.SimpleQueue[tuple[str, Change]] = queue.SimpleQueue()
        self._sent = collections.deque[tuple[bytes, bytes, bytes]](maxlen=_REPLAYED_BATCHES)
        jobs = [(self._publish, _open(zmq.PUB, address, "--kv-events"))]
        if replay:
            jobs.append((self._replay, _open(zmq.ROUTER, replay, "--kv-events-replay")))
        for job, socket in jobs:
            threading.Thread(None, job, "tokenmill-kv-events", [socket], daemon=True).start()

    def __call__(self, model: str, change: Change) -> None:
        self._changes.put((model, change))

    def _publish(self, socket: "zmq.Socket[bytes]") -> None:
        numbers = itertools.count()
        while True:
            changes = [self._changes.get()]
            changes += (self._changes.get() for _ in range(self._changes.qsize()))
            for model, some in itertools.groupby(changes, lambda pair: pair[0]):
                batch = time.time(), [_event(change) for _, change in some], None
                topic = f"kv@{self._worker}@{model}".encode()
                message = topic, next(numbers).to_bytes(8), msgspec.msgpack.encode(batch)
                self._sent.append(message)
                socket.send_multipart(message)

    def _replay(self, socket: "zmq.Socket[bytes]") -> None:
        """A subscriber that has seen a gap asks for all from some number on."""
        while True:
            asker, *_, first = socket.recv_multipart()
            missed = [message for message in list(self._sent) if message[1] >= first]
            for message in *missed, _END:
                socket.send_multipart([asker, b"", *message])


def _open(kind: int, address: str, flag: str) -> "zmq.Socket[bytes]":
    match = re.fullmatch(r"(connect:)?(?:tcp://)?(?:(.+):)?(\d{1,5})", address)
    if not match or int(match[3]) > 65_535:
        raise SetupError(f"{flag} must be PORT, HOST:PORT or connect:HOST:PORT, not {address!r}")
    host = "127.0.0.1" if match[2] in (None, "localhost") else match[2]
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.sndhwm, socket.linger, socket.ipv6 = _QUEUED_BATCHES, 0, ":" in host
    socket.maxmsgsize = 4096  # Nothing larger than a topic ever comes in.
    try:
        (socket.connect if match[1] else socket.bind)(f"tcp://{host}:{match[3]}")
    except zmq.ZMQError as error:
        raise SetupError(f"{flag} cannot use {address}: {error.strerror}") from error
    return socket


def _event(change: Change) -> dict[str, Any]:
    if isinstance(change, BlockRemoved):
        return {"type": "BlockRemoved", "block_hashes": [short(change.key)], "medium": _MEDIUM}
    if not isinstance(change, BlockStored):
        return {"type": "AllBlocksCleared"}
    start, (adapter, salt, media) = change.start, change.extra_keys
    extras = [hash for at, hash in media if at.start < start + BLOCK_SIZE and start < at.stop]
    if salt and not start:
        extras.append(salt.encode(errors="replace").decode())
    return {
        "type": "BlockStored",
        "block_hashes": [short(change.key)],
        "parent_block_hash": short(change.parent) if change.parent else None,
        "token_ids": change.tokens,
        "block_size": BLOCK_SIZE,
        "lora_id": None,
        "medium": _MEDIUM,
        "lora_name": adapter,
        "extra_keys": [extras or None],
    }
