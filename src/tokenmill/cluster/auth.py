"""How routers and workers show that they have the cluster secret, which is never sent.

    router   x-tokenmill-challenge: NONCE
    worker   x-tokenmill-proof: RUN MAC...     a MAC of NONCE, RUN and each URL of its own
    router   authorization: Bearer KEY         a MAC of RUN

RUN is random for each worker's process, so the key opens only the one that gave the proof. The
router accepts a proof only for the URL that it reached. A server that passes the challenge on to a
real worker gets proofs for that worker's URLs, and none for its own.
"""

import functools
import hashlib
import hmac
import json
import secrets
from collections.abc import Iterable

CHALLENGE, PROOF = "x-tokenmill-challenge", "x-tokenmill-proof"
TENANT = "x-tokenmill-tenant"  # Whose request a router is passing on.


@functools.cache
def _stretched(secret: str) -> bytes:
    """Anyone can ask for a proof, so each guess at the secret is made slow."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(), b"tokenmill cluster", 100_000)


def _mac(secret: str, *fields: str) -> str:
    return hmac.digest(_stretched(secret), json.dumps(fields).encode(), "sha256").hex()


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def socket_url(host: str, port: int, scheme: str = "http") -> str:
    return f"{scheme}://{host_port(host, port)}"


def lease_key(secret: str, lease: str) -> str:
    """The bearer token that reads and ends one lease, and opens nothing else."""
    return _mac(secret, "lease", lease)


class Prover:
    """A worker's side of the exchange, which proves that it has the secret."""

    def __init__(self, secret: str) -> None:
        self._secret, self._run = secret, secrets.token_hex(16)

    @functools.cached_property
    def key(self) -> str:
        return _mac(self._secret, "key", self._run)

    def proof(self, nonce: str, urls: Iterable[str]) -> str:
        macs = (_mac(self._secret, "proof", nonce, self._run, url) for url in urls)
        return " ".join([self._run, *macs])


class Challenge:
    """A router's side of one exchange, which checks a worker's proof."""

    def __init__(self, secret: str) -> None:
        self._secret, self.nonce = secret, secrets.token_hex(16)

    def key(self, proof: str, url: str) -> str | None:
        """The key to the worker that gave this proof, if it is a proof for that URL."""
        run, *macs = proof.split(" ")
        right = _mac(self._secret, "proof", self.nonce, run, url).encode()
        proved = any(hmac.compare_digest(mac.encode(), right) for mac in macs)
        return _mac(self._secret, "key", run) if proved else None
