"""How a router treats its workers."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.errors import SetupError
from tokenmill.server.settings import check_secret, origin


@dataclass(frozen=True)
class RouterSettings:
    """A router's workers, keys and retries. docs/cluster.md describes each."""

    workers: Sequence[str]
    secret: str | None = None
    stall_seconds: int = 10
    max_retries: int = 2
    worker_key: str | None = None
    split_tokens: int = 256
    allowed_media_hosts: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.secret is not None:
            check_secret("--cluster-secret", self.secret)
        if self.worker_key is not None:
            check_secret("--worker-key", self.worker_key)
            if self.worker_key == self.secret:
                raise SetupError(
                    "--worker-key goes to any server, so it cannot be --cluster-secret"
                )
        if len(set(self.urls)) < len(self.urls):
            raise SetupError("a --worker is given twice; leave one out")

    @property
    def urls(self) -> list[str]:
        return [origin("--worker", url) for url in self.workers]
