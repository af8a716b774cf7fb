"""How soon /health answers while the server is full, and what becomes of the excess."""

import asyncio
import json
import resource
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

STREAMS, EXCESS = 1000, 100
_PROBES, _PROBE_GAP_SECONDS = 100, 0.05


@dataclass(frozen=True)
class StreamLoad:
    streams: dict[int, int]  # By status.
    excess: dict[int, int]
    still_open: int  # After the last probe.
    health_ms: dict[str, float]
    health_cpu_ms: dict[str, float]  # All that the server's threads used meanwhile.


class _Connection(asyncio.Protocol):
    """Reads a status, and drops the rest. A real client would take a core from the server."""

    def __init__(self) -> None:
        self.status: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.ended = False

    def data_received(self, data: bytes) -> None:
        self.ended |= data.endswith(b"\r\n0\r\n\r\n")
        if not self.status.done():
            self.status.set_result(int(data.split(maxsplit=2)[1]))

    def connection_lost(self, error: Exception | None) -> None:
        self.ended = True
        if not self.status.done():
            self.status.set_result(0)


def allow_connections() -> None:
    """For this process and those that it starts. A common limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := 2 * (STREAMS + EXCESS)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard % 2**64), hard))


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def measure_streams(url: str, server: psutil.Process) -> StreamLoad:
    """The server must have room for just `STREAMS`."""
    loop, transports = asyncio.get_running_loop(), list[asyncio.BaseTransport]()

    async def ask(route: str, body: str = "") -> _Connection:
        port = urlsplit(url).port or 0
        transport, connection = await loop.create_connection(_Connection, "127.0.0.1", port)
        transports.append(transport)
        head = f"host: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        transport.write(f"{route} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        await connection.status
        return connection

    async def open_streams(count: int) -> list[_Connection]:
        endless = {"stream": True, "ignore_eos": True, "max_tokens": 2**31, "temperature": 0}
        bodies = (json.dumps({"prompt": f"Stream {n}"} | endless) for n in range(count))
        return await asyncio.gather(*(ask("POST /v1/completions", body) for body in bodies))

    try:
        streams, excess = await open_streams(STREAMS), await open_streams(EXCESS)
        walls, cpus = [], []
        for _ in range(_PROBES):
            await asyncio.sleep(_PROBE_GAP_SECONDS)
            cpu, start = cpu_seconds(server), time.perf_counter()
            healthy = (await ask("GET /health")).status.result() == 200
            walls.append(time.perf_counter() - start if healthy else float("inf"))
            cpus.append(cpu_seconds(server) - cpu)
        still_open = sum(not one.ended for one in streams)
    finally:
        for transport in transports:
            transport.close()
    return StreamLoad(
        _statuses(streams), _statuses(excess), still_open, _spread(walls), _spread(cpus)
    )


def _statuses(connections: list[_Connection]) -> dict[int, int]:
    return dict(Counter(one.status.result() for one in connections))


def _spread(seconds: list[float]) -> dict[str, float]:
    return {"median": 1000 * statistics.median(seconds), "most": 1000 * max(seconds)}
