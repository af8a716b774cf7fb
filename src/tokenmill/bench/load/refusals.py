"""How soon a request past each limit is refused."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass

import httpx2
import psutil

from tokenmill.bench.load.streams import cpu_seconds
from tokenmill.bench.load.tiny_model import CONTEXT, chat, text, tool
from tokenmill.protocols.fields import Json

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@dataclass(frozen=True)
class RefusalTiming:
    name: str
    bytes: int
    status: int
    ms: float
    cpu_ms: float  # The server's.
    message: str


def _cases() -> Iterator[tuple[str, str, Json]]:
    hello = chat(1, 20)
    yield "a body of 33 MB", _COMPLETIONS, {"prompt": "a" * 33_000_000}
    yield "129 levels", _COMPLETIONS, {"prompt": json.loads("[" * 128 + "]" * 128)}
    yield "n of 129", _COMPLETIONS, {"prompt": "a", "n": 129}
    yield "4,097 prompts", _COMPLETIONS, {"prompt": ["a"] * 4097}
    yield "a million prompts", _COMPLETIONS, {"prompt": ["a"] * 10**6}
    yield "ids past the context", _COMPLETIONS, {"prompt": [5] * CONTEXT}
    yield "a million ids", _COMPLETIONS, {"prompt": [5] * 10**6}
    yield "text past the context", _CHAT, chat(1, 6 * CONTEXT)
    yield "4 MB of text", _CHAT, chat(1, 4_000_000)
    yield "30 MB of text", _CHAT, chat(1, 30_000_000)
    yield "200,000 messages", _CHAT, chat(100_000, 10)
    yield "10,001 items", "/v1/responses", {"input": hello["messages"] * 10_001}
    yield "513 tools", _CHAT, hello | {"tools": list(map(tool, range(513)))}
    yield "65 stops", _CHAT, hello | {"stop": ["a"] * 65}
    for name, grammar in {
        "a schema of 1 MiB": {"json": {"description": text(2**20)}},
        "a schema of 50,001 values": {"json": {"enum": list(range(50_001))}},
        "a regex of 8,193 characters": {"regex": "a" * 8193},
        "a grammar of 65,537": {"grammar": "a" * 65_537},
    }.items():
        yield name, _CHAT, hello | {"structured_outputs": grammar}


def measure_refusals(url: str, server: psutil.Process) -> list[RefusalTiming]:
    results, headers = [], {"content-type": "application/json"}
    with httpx2.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as http:
        http.post(_CHAT, json=chat(1, 20) | {"max_tokens": 1})  # A first request imports things.
        for name, path, body in _cases():
            content = json.dumps(body).encode()
            cpu, start = cpu_seconds(server), time.perf_counter()
            reply = http.post(path, content=content)
            times = 1000 * (time.perf_counter() - start), 1000 * (cpu_seconds(server) - cpu)
            message = reply.json().get("error", {}).get("message", "")
            results.append(RefusalTiming(name, len(content), reply.status_code, *times, message))
    return results
