"""The hostile key's HTTP client. It copies no body and parses no reply, so it needs little CPU."""

import asyncio
import contextlib
import socket
from collections import Counter
from urllib.parse import urlsplit

OPEN, CLOSED = "open", "closed"  # In place of a status: there is no reply yet; there will be none.
_KEPT_BYTES = 4096
_READ_BYTES = 2**18


class Sender:
    """Sends raw requests, each on a connection of its own. Cancelling one hangs up."""

    def __init__(self, url: str, key: str) -> None:
        self._address, self._key = ("127.0.0.1", urlsplit(url).port), key
        self.statuses = Counter[str]()
        self.errors: dict[str, str] = {}  # The first error's text, by status.
        self.body_bytes = 0

    async def post(self, path: str, body: bytes, *, withheld: int = 0) -> bytes:
        """Returns the start of the reply. The body's last `withheld` bytes are never sent."""
        head = (
            f"POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
            f"x-api-key: {self._key}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\n\r\n"
        )
        self.body_bytes += len(body)
        return await self.send(head.encode(), memoryview(body)[: len(body) - withheld])

    async def send(self, *parts: bytes | memoryview) -> bytes:
        """Sends these bytes, if any, and reads until the server closes the connection."""
        loop, start, status = asyncio.get_running_loop(), b"", OPEN

        async def write() -> None:
            with contextlib.suppress(ConnectionError):  # A refusal need not wait for the body.
                for part in parts:
                    await loop.sock_sendall(connection, part)

        self.statuses[OPEN] += 1
        with socket.socket() as connection, contextlib.suppress(ConnectionError):
            connection.setblocking(False)
            await loop.sock_connect(connection, self._address)
            writer = asyncio.create_task(write())
            try:
                while data := await loop.sock_recv(connection, _READ_BYTES):
                    start += data[: _KEPT_BYTES - len(start)]
                    if status == OPEN:
                        status = self._recount(status, data.split(maxsplit=2)[1].decode())
                    if status == "200" and b'"server_error"' in data:  # A stream has failed.
                        status = self._recount(status, "500")
                        self.errors.setdefault(status, _line(data, b'"server_error"'))
                    await asyncio.sleep(0)  # Or a fast reply would keep the loop to itself.
            finally:
                writer.cancel()
                await asyncio.wait([writer])
        if status == OPEN:
            self._recount(status, CLOSED)
        elif status != "200":
            text = start.partition(b"\r\n\r\n")[2].decode(errors="replace")
            self.errors.setdefault(status, text)
        return start

    def _recount(self, old: str, new: str) -> str:
        self.statuses[new] += 1
        self.statuses -= Counter([old])
        return new


def _line(data: bytes, mark: bytes) -> str:
    return next(line for line in data.splitlines() if mark in line).decode(errors="replace")
