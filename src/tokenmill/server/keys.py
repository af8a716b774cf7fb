"""Who a request is from: a client with an API key, a router, or another worker."""

import hashlib
import hmac

from starlette.datastructures import Headers

from tokenmill.cluster import auth
from tokenmill.cluster.transfer import LEASES
from tokenmill.errors import RequestError
from tokenmill.server.settings import Settings, origin


class Keys:
    """The server's API keys and cluster secret, against which it checks a request's headers."""

    def __init__(self, settings: Settings) -> None:
        self._keys, self._secret = list(map(_digest, settings.api_keys)), settings.cluster_secret
        self._prover = auth.Prover(self._secret) if self._secret else None
        self._urls = [origin("--advertised-url", url) for url in settings.advertised_urls]
        self._scheme = settings.scheme
        self.required = bool(self._keys)

    def proof(self, nonce: str, address: tuple[str, int]) -> str | None:
        """The answer to a router's challenge. `address` is our own end of its connection."""
        urls = auth.socket_url(*address, self._scheme), *self._urls
        return self._prover.proof(nonce, urls) if self._prover else None

    def has_secret(self, headers: Headers) -> bool:
        """Whether they hold the cluster secret, or the key that a router derives from it."""
        if not (self._secret and self._prover):
            return False
        return bool(_match(headers, [_digest(self._secret), _digest(self._prover.key)]))

    def speaks_for_all(self, headers: Headers) -> bool:
        """Whether the request may affect every client. With several keys, that takes the secret."""
        return len(set(self._keys)) <= 1 or self.has_secret(headers)

    def opens_lease(self, path: str, headers: Headers) -> bool:
        if not (self._secret and path.startswith(LEASES)):
            return False
        key = auth.lease_key(self._secret, path.removeprefix(LEASES))
        return bool(_match(headers, [_digest(key)]))

    def tenant(self, headers: Headers) -> str:
        """Whose cached blocks and stored items the request may use."""
        if not self._keys:
            return ""
        if digest := _match(headers, self._keys):
            return digest.hex()
        if self._secret and self.has_secret(headers):
            return _digest(self._secret).hex()
        raise RequestError(
            "a valid API key is needed, as a bearer token or in x-api-key", code="invalid_api_key"
        )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _match(headers: Headers, digests: list[bytes]) -> bytes | None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    bearer = bearer.strip() if scheme.lower() == "bearer" else ""
    for offered in map(_digest, [headers.get("x-api-key", ""), bearer]):
        if sum(hmac.compare_digest(offered, digest) for digest in digests):
            return offered
    return None
