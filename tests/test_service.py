"""What running as a service takes: a port for monitors, and no need of a user or a home."""

import re
import socket

import httpx2
from support import refusal, routing, serving, wait_for

KEY = {"authorization": "Bearer key"}


def monitor_of(process):
    wait_for(lambda: "metrics at" in "".join(process.log))
    return re.search(r"metrics at (\S+)/metrics", "".join(process.log))[1]


def test_the_metrics_port_needs_no_key_and_serves_nothing_else(tiny):
    flags = "--metrics-port=0", "--api-key=key", "--cluster-secret=secret"
    body = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True}
    with serving(tiny, *flags) as worker, routing([worker[0]], *flags) as router:
        for count, (url, process) in enumerate([router, worker], 1):
            monitor = httpx2.Client(base_url=monitor_of(process), timeout=60)
            assert monitor.get("/health").status_code == 200
            assert httpx2.post(f"{url}/v1/completions", json=body, headers=KEY).is_success
            assert re.search(
                rf"generation_tokens_total.* {3 * count}\.0", monitor.get("/metrics").text
            )

            assert monitor.post("/v1/completions", json=body, headers=KEY).status_code == 404
            for path in "/", "/v1/models", "/openapi.json", "/metrics/../v1/models":
                assert monitor.get(path, headers=KEY).status_code == 404
            named = {"host": monitor.base_url.netloc.decode()}
            assert httpx2.get(f"{url}/metrics", headers=named).status_code == 401

        worker[1].kill()
        wait_for(lambda: httpx2.get(f"{monitor_of(router[1])}/health").status_code == 503)


def test_a_metrics_port_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flag = f"--metrics-port={taken.getsockname()[1]}"
        assert refusal(tiny, flag).endswith("pass another --metrics-port")
