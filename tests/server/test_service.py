"""What running as a service takes: a port for monitors, and no need of a user or a home."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import httpx2
import pytest
from support import refusal, routing, serving, started, wait_for
from support.hubs import hub_with

import tokenmill

KEY = {"authorization": "Bearer key"}
STRANGER = 54_321  # Not in passwd.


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


@pytest.mark.slow
def test_a_metrics_port_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flag = f"--metrics-port={taken.getsockname()[1]}"
        assert refusal(tiny, flag).endswith("pass another --metrics-port")


class Stranger:
    """Runs commands under that id, with only the variables given, in a folder of its own."""

    def __init__(self, root):
        self.root, self.own = root, root / "own"
        root.chmod(0o755)
        (root / "closed").mkdir(0o700)
        self.own.mkdir()
        os.chown(self.own, STRANGER, STRANGER)
        paths = Path(tokenmill.__file__).parents[1], sysconfig.get_path("purelib")
        ids = f"--reuid={STRANGER}", f"--regid={STRANGER}", "--clear-groups"
        self._start = ["setpriv", *ids, "env", "-iC", self.own, f"PYTHONPATH={paths[0]}:{paths[1]}"]
        # Ours may lie in a home that is closed to others.
        for self._python in sys.executable, f"/usr/bin/python3.{sys.version_info.minor}":
            check = [*self._start, self._python, "-c", "import tokenmill.backends.native._kernels"]
            if subprocess.run(check, capture_output=True).returncode == 0:
                return
        pytest.skip("no other user can read this install")

    def command(self, *arguments, **variables):
        settings = [f"{name}={value}" for name, value in variables.items() if value]
        return [*self._start, *settings, self._python, "-m", "tokenmill", *arguments]


@pytest.fixture
def stranger():
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("only root can become another user, by setpriv")
    with tempfile.TemporaryDirectory() as root:  # pytest's own are closed to others.
        yield Stranger(Path(root))


def respond(url, **more):
    body = {"input": "Hi", "max_output_tokens": 16, "temperature": 0} | more
    return httpx2.post(f"{url}/v1/responses", json=body, timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize("home", [None, ".", "closed", "absent"])
def test_a_stranger_with_no_home_to_write_to(home, stranger, tiny):
    folder, home = shutil.copytree(tiny, stranger.root / "model"), home and stranger.root / home
    for path in folder, *folder.iterdir():
        path.chmod(0o755)
    command = stranger.command("serve", folder, "--port=0", "--quantization=int8", HOME=home)
    with started(command) as (url, process):
        assert "TOKENMILL_CACHE" in process.early_log
        assert "pass --state-dir" in process.early_log
        assert respond(url, store=False).json()["usage"]["output_tokens"] > 0
        assert (refused := respond(url)).status_code == 507
        assert "--state-dir" in refused.text

    with hub_with(tiny) as (hub, _):
        command = stranger.command("serve", "some/model", "--port=0", HOME=home, HF_ENDPOINT=hub)
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    [line] = done.stderr.splitlines()
    assert "set HF_HOME" in line
    assert not list(stranger.own.iterdir())


@pytest.mark.slow
def test_a_stranger_with_one_folder_and_then_with_it_read_only(stranger, tiny):
    def serve(*flags, **variables):
        flags = "--port=0", "--quantization=int8", *flags
        return started(stranger.command("serve", "some/model", *flags, **variables))

    own = stranger.own
    with hub_with(tiny) as (hub, _), serve(HOME=own, HF_ENDPOINT=hub) as (url, process):
        assert "cannot" not in process.early_log
        stored = respond(url).json()
        assert httpx2.get(f"{url}/v1/responses/{stored['id']}").json() == stored

    for folder in (own / ".cache").glob("**/"):
        folder.chmod(0o555)
    caches = {"HF_HOME": own / ".cache/huggingface", "TOKENMILL_CACHE": own / ".cache/tokenmill"}
    with serve(f"--state-dir={own}/state", HF_ENDPOINT=hub, **caches) as (url, process):
        assert not re.search("cannot|pack", process.early_log)
        [again], [before] = respond(url).json()["output"], stored["output"]
        assert again["content"] == before["content"]
