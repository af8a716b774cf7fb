"""Leased blocks on the wire.

    GET    /cluster/v1/leases/ID?identity=...&first=N    the blocks from the Nth on, in frames
    DELETE /cluster/v1/leases/ID                         ends the lease

A frame is a count of blocks, a checksum and their pages. The checksum covers the engine's identity
and the blocks' keys too. The reader puts in its own, so the wrong blocks fail as damaged ones do.
The cache groups follow one another, each in frames of its own.
"""

import contextlib
import http.client
import struct
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

import numpy as np
from xxhash import xxh3_128

from tokenmill.backends.interface import Pages
from tokenmill.cluster.auth import lease_key
from tokenmill.engine.interface import PullFailed

LEASES = "/cluster/v1/leases/"
SILENT_SECONDS = 10.0
_HEAD = struct.Struct("<I16s")
_REFUSALS = {401: "unauthorized", 404: "lease_gone", 409: "mismatch"}


def _checksum(identity: str, keys: list[bytes], pages: Pages) -> bytes:
    hash = xxh3_128(identity.encode() + b"".join(keys))
    hash.update(pages.data)
    return hash.digest()


def frames(identity: str, runs: Iterable[tuple[list[bytes], Pages]]) -> Iterator[bytes]:
    for keys, pages in runs:
        yield _HEAD.pack(len(keys), _checksum(identity, keys, pages)) + pages.data


@dataclass(frozen=True)
class Peer:
    """A lease on another worker. `http.client` reads straight into a buffer, without the GIL."""

    url: str
    lease: str
    blocks: int
    secret: str = field(repr=False)

    def read(
        self, identity: str, keys: list[bytes], first: int, sizes: list[int]
    ) -> Generator[Pages]:
        with self._ask("GET", f"?identity={identity}&first={first}") as reply:
            while first < len(keys):
                count, checksum = _HEAD.unpack(_take(reply, _HEAD.size).data)
                if not 0 < count <= len(keys) - first:
                    raise PullFailed("damaged", f"{self.url} sent a frame of {count} blocks")
                pages = _take(reply, count * sizes[first]).reshape(count, sizes[first])
                if checksum != _checksum(identity, keys[first : first + count], pages):
                    raise PullFailed("damaged", f"{self.url} sent a frame with the wrong checksum")
                yield pages
                first += count

    def release(self) -> None:
        with contextlib.suppress(PullFailed), self._ask("DELETE"):  # Or it will expire.
            pass

    @contextlib.contextmanager
    def _ask(self, method: str, query: str = "") -> Iterator[http.client.HTTPResponse]:
        url = urlsplit(self.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        path = LEASES + quote(self.lease)
        headers = {"authorization": f"Bearer {lease_key(self.secret, self.lease)}"}
        try:
            with contextlib.closing(kind(url.netloc, timeout=SILENT_SECONDS)) as connection:
                connection.request(method, path + query, headers=headers)
                with connection.getresponse() as reply:
                    if reply.status != 200:
                        code = _REFUSALS.get(reply.status, "refused")
                        raise PullFailed(code, f"{self.url} gave {reply.status}")
                    yield reply
        except (OSError, http.client.HTTPException) as error:
            code = "timeout" if isinstance(error, TimeoutError) else "connection"
            raise PullFailed(code, f"{self.url}: {error!r}") from error


def _take(reply: http.client.HTTPResponse, size: int) -> Pages:
    data = np.empty(size, np.uint8)
    if reply.readinto(data.data) < size:
        raise PullFailed("lease_gone", "the blocks ended early")
    return data
