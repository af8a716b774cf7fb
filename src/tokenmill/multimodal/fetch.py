"""The bytes behind the URL of an image, a video or a recording."""

import base64
import contextlib
import threading
import time
from collections.abc import Collection
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

if TYPE_CHECKING:
    import httpx2

MAX_BYTES = 32_000_000  # For all of a request's downloads together, as is the time.
MAX_SECONDS = 20
_MAX_REDIRECTS = 5


def is_remote(source: object) -> bool:
    return isinstance(source, str) and source.lstrip()[:6].lower().startswith(("http:", "https:"))


class Fetcher:
    """Reads one request's URLs within its limits, or raises `ValueError` with the cause."""

    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._bytes_left, self._deadline = MAX_BYTES, time.monotonic() + MAX_SECONDS

    def read(self, url: str) -> bytes:
        if is_remote(url):
            return self._download(url.strip())
        scheme, _, rest = url.strip().partition(":")
        if scheme.lower() != "data":
            raise ValueError("its URL must be a data URL, or http(s)")
        _, found, data = rest.partition(";base64,")  # A recording's type may have a comma.
        if not found:
            raise ValueError("its data URL must be in base64")
        return base64.urlsafe_b64decode(unquote_to_bytes(data) + b"==")

    def _download(self, url: str) -> bytes:
        import httpx2

        left = max(self._deadline - time.monotonic(), 0.01)
        client = httpx2.Client(headers={"accept-encoding": "identity"}, timeout=left)
        # That timeout is for each read, and a host could send its headers a byte at a time.
        (alarm := threading.Timer(left, client.close)).start()
        try:
            with client:
                request = client.build_request("GET", url)
                for _ in range(1 + _MAX_REDIRECTS):
                    self._check(request.url)
                    with contextlib.closing(client.send(request, stream=True)) as response:
                        if not response.next_request:
                            return self._body(response)
                    request = response.next_request
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            self._spend(0)
            raise ValueError(f"it could not be fetched ({error})") from error
        finally:
            alarm.cancel()
        raise ValueError(f"its URL redirects more than {_MAX_REDIRECTS} times")

    def _check(self, url: "httpx2.URL") -> None:
        port = url.port or (443 if url.scheme == "https" else 80)
        if not self._hosts & {url.host, url.netloc.decode(), f"{url.host}:{port}"}:
            raise ValueError(
                f"the host {url.host[:99]!r} needs --allowed-media-host; or send a data URL"
            )
        self._spend(0)

    def _body(self, response: "httpx2.Response") -> bytes:
        if not response.is_success:
            raise ValueError(f"its URL answered {response.status_code}")
        data = bytearray()
        for piece in response.iter_raw():
            self._spend(len(piece))
            data += piece
        return bytes(data)

    def _spend(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0 or time.monotonic() > self._deadline:
            raise ValueError(f"a request may fetch {MAX_BYTES:,} bytes, within {MAX_SECONDS} s")
