"""How a router treats its workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from tokenmill.errors import SetupError
from tokenmill.server.settings import check_secret


@dataclass(frozen=True)
class Routing:
    """docs/cluster.md describes each."""

    workers: Sequence[str]
    secret: str | None = None
    stall_seconds: int = 10
    max_retries: int = 2
    allowed_media_hosts: Sequence[str] = ()
    split_tokens: int = 256

    def __post_init__(self) -> None:
        if self.secret is not None:
            check_secret("--cluster-secret", self.secret)
        if len(set(self.urls)) < len(self.urls):
            raise SetupError("a --worker is given twice; leave one out")

    @property
    def urls(self) -> list[str]:
        return list(map(_origin, self.workers))


def _origin(url: str) -> str:
    try:
        parts = urlsplit(url)
        plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        plain = False
    if not plain or parts.path.rstrip("/") not in ("", "/v1") or set(url) & set("@?# "):
        raise SetupError("each --worker must be a URL such as http://HOST:PORT, and nothing more")
    return f"{parts.scheme}://{parts.netloc}"
