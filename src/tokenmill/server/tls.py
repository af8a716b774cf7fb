"""The server's side of TLS."""

import contextlib
import ssl
from collections.abc import Iterator

from tokenmill.errors import SetupError
from tokenmill.server.settings import Settings


def server_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _refusing("--ssl-certfile and --ssl-keyfile must be a pair in PEM, with no passphrase"):
        # With no password at all, OpenSSL would ask for one at the terminal.
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    if settings.ssl_ca_certs:
        with _refusing("--ssl-ca-certs must be a file of certificates in PEM"):
            context.load_verify_locations(settings.ssl_ca_certs)
    if settings.ssl_ciphers:
        with _refusing("--ssl-ciphers must be a list that OpenSSL knows"):
            context.set_ciphers(settings.ssl_ciphers)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    return context


@contextlib.contextmanager
def _refusing(message: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"{message}: {error}") from error
