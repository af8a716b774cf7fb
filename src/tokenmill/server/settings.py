"""How the server is set up, beside its engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.errors import SetupError


@dataclass(frozen=True)
class Settings:
    """docs/server.md describes each."""

    host: str = "127.0.0.1"
    port: int = 8000
    drain_seconds: int = 30
    api_keys: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    max_body_bytes: int = 32_000_000
    max_open_requests: int = 1024
    state_dir: str | None = None
    state_days: int = 30

    def __post_init__(self) -> None:
        for key in self.api_keys:
            if not (key and key.isascii() and key.isprintable() and " " not in key):
                raise SetupError(
                    "an API key must be printable ASCII, with no spaces, and not empty"
                )
