"""How the server is set up, beside its engine."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tokenmill.errors import SetupError

ROLES = "prefill", "decode", "both"


@dataclass(frozen=True)
class Settings:
    """A server's address, keys and limits. docs/server.md describes each."""

    host: str = "127.0.0.1"
    port: int = 8000
    metrics_port: int | None = None
    drain_seconds: int = 30
    api_keys: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    max_body_bytes: int = 32_000_000
    max_audio_bytes: int = 2_000_000_000  # An hour of stereo at 48 kHz in float32 has 1.4 GB.
    max_audio_seconds: int = 4 * 3600
    max_open_requests: int = 1024
    max_open_bytes: int = 400_000_000
    state_dir: str | None = None
    state_days: int = 30
    cluster_secret: str | None = None
    advertised_urls: Sequence[str] = ()
    role: str = "both"
    kv_events: str | None = None
    kv_events_replay: str | None = None
    kv_events_name: str | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)  # From each to a served name.
    keep_alive: float | None = None
    allow_model_management: bool = False
    allow_runtime_lora_updating: bool = False
    allow_weight_updates: bool = False

    def __post_init__(self) -> None:
        for key in self.api_keys:
            check_secret("an API key", key)
        if self.cluster_secret is not None:
            check_secret("--cluster-secret", self.cluster_secret)
        for url in self.advertised_urls:
            origin("--advertised-url", url)
        if self.advertised_urls and not self.cluster_secret:
            raise SetupError("--advertised-url needs --cluster-secret")
        if self.role not in ROLES:
            raise SetupError(f"--role must be one of {', '.join(ROLES)}, not {self.role!r}")
        if self.role != "both" and not self.cluster_secret:
            raise SetupError(f"--role {self.role} needs --cluster-secret, which guards transfers")
        if not self.kv_events and (self.kv_events_replay or self.kv_events_name):
            raise SetupError("--kv-events-replay and --kv-events-name need --kv-events")
        if self.allow_weight_updates and self.keep_alive is not None:
            raise SetupError("--allow-weight-updates takes no --keep-alive; use /sleep")
        others = self.ssl_keyfile, self.ssl_ca_certs, self.ssl_ciphers
        if not self.ssl_certfile and {self.ssl_certfile, *others} != {None}:
            raise SetupError("the --ssl flags need a file for --ssl-certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise SetupError("--ssl-cert-reqs needs --ssl-ca-certs")

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"


def origin(flag: str, url: str) -> str:
    """A worker's URL without its path, which can only be empty or /v1."""
    try:
        parts = urlsplit(url)
        plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        plain = False
    if not plain or parts.path.rstrip("/") not in ("", "/v1") or set(url) & set("@?# "):
        raise SetupError(f"each {flag} must be a URL such as http://HOST:PORT, and nothing more")
    return f"{parts.scheme}://{parts.netloc}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def check_secret(name: str, secret: str) -> None:
    if not (secret and secret.isascii() and secret.isprintable() and " " not in secret):
        raise SetupError(f"{name} must be printable ASCII, with no spaces, and not empty")
