"""The server and the router over HTTPS, with certificates that OpenSSL's command makes."""

import re
import ssl
import subprocess

import httpx2
import pytest
from support import routing, serving, wait_for

from tokenmill import SetupError
from tokenmill.protocols.client import first_model
from tokenmill.server.settings import Settings
from tokenmill.server.tls import server_context

BODY = {"prompt": "Hi", "max_tokens": 8, "seed": 1, "logprobs": 1}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A certificate for 127.0.0.1 that is its own authority, and its key."""
    folder = tmp_path_factory.mktemp("tls")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a"
    make += " -addext subjectAltName=IP:127.0.0.1 -out cert.pem -keyout key.pem"
    subprocess.run(make.split(), cwd=folder, check=True, capture_output=True)
    return str(folder / "cert.pem"), str(folder / "key.pem")


def test_a_router_that_asks_for_certificates_before_a_worker_with_tls(tiny, pem, monkeypatch):
    cert, key = pem
    both = f"--ssl-certfile={cert}", f"--ssl-keyfile={key}", "--cluster-secret=s"
    mutual = f"--ssl-ca-certs={cert}", "--ssl-cert-reqs=2", "--metrics-port=0"
    anonymous, known = (ssl.create_default_context(cafile=cert) for _ in range(2))
    known.load_cert_chain(cert, key)
    with serving(tiny, "--served-model-name=m", "--threads=1", *both) as (worker, _):
        assert worker.startswith("https://")
        with pytest.raises(SetupError, match="CERTIFICATE_VERIFY_FAILED"):
            first_model(worker)
        monkeypatch.setenv("SSL_CERT_FILE", cert)
        assert first_model(worker) == "m"
        with routing([worker], *both, *mutual) as (router, process):
            wait_for(lambda: "metrics at" in "".join(process.log))
            probes = re.search(r"metrics at (http://.*)/metrics", "".join(process.log))[1]
            wait_for(lambda: httpx2.get(f"{probes}/health").is_success)
            direct, routed = (
                httpx2.post(f"{url}/v1/completions", json=BODY, verify=known).json()["choices"]
                for url in (worker, router)
            )
            assert routed == direct
            for url in router, router.replace("https", "http"):
                with pytest.raises(httpx2.TransportError):
                    httpx2.get(f"{url}/health", verify=anonymous)
            process.terminate()
            assert process.wait(60) == 0


def test_settings_that_cannot_work_are_refused_by_name(pem, tmp_path):
    cert, key = pem
    locked = str(tmp_path / "locked.pem")
    subprocess.run([*f"openssl pkey -aes128 -passout pass:word -in {key} -out".split(), locked])
    pair = {"ssl_certfile": cert, "ssl_keyfile": key}
    for fields, message in [
        ({"ssl_keyfile": key}, "need a file for --ssl-certfile"),
        ({"ssl_certfile": ""}, "need a file for --ssl-certfile"),
        ({"ssl_certfile": cert}, "must be a pair"),
        (pair | {"ssl_keyfile": locked}, "no passphrase"),
        (pair | {"ssl_certfile": f"{tmp_path}/none"}, "No such file"),
        (pair | {"ssl_cert_reqs": 2}, "needs --ssl-ca-certs"),
        (pair | {"ssl_ca_certs": key}, "--ssl-ca-certs must be"),
        (pair | {"ssl_ciphers": "nonsense"}, "--ssl-ciphers must be"),
    ]:
        with pytest.raises(SetupError, match=message):
            server_context(Settings(**fields))
