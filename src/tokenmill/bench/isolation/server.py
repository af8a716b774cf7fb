"""The server under test: its limits on files and memory, and what it uses."""

import contextlib
import math
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import httpx2
import psutil

from tokenmill.bench.engines import launched
from tokenmill.bench.load.streams import allow_connections

HEADROOM_BYTES = 10**9  # What a server may hold beside its weights and cache.
_USUAL_FILES = 1024
_SAMPLE_SECONDS, _SEARCH_SECONDS = 0.01, 0.5  # Finding children reads every process's status.


def http_client(url: str, key: str) -> httpx2.AsyncClient:
    headers = {"x-api-key": key, "content-type": "application/json"}
    return httpx2.AsyncClient(base_url=url, headers=headers, timeout=None, trust_env=False)


@contextlib.contextmanager
def monitored_server(
    arguments: Sequence[str], keys: Sequence[str], log: Callable[[str], None] = lambda line: None
) -> Iterator[tuple[str, "ProcessMonitor"]]:
    """Runs `tokenmill serve` with these keys, temporary folders and the usual limit on files."""
    allow_connections()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        state = stack.enter_context(tempfile.TemporaryDirectory())
        flags = ["--host=127.0.0.1", f"--state-dir={state}", f"--disk-cache-dir={state}"]
        flags += (f"--api-key={key}" for key in keys)
        end = arguments.index("--") if "--" in arguments else len(arguments)  # The last flag wins.
        server = launched("serve", *arguments[:end], *flags, *arguments[end:], log=log)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft % 2**64, _USUAL_FILES), hard))
        try:
            url, pid = stack.enter_context(server)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        yield url, stack.enter_context(ProcessMonitor(pid))


class ProcessMonitor:
    """Samples the resident memory of a process and its children, and kills them above `cap`.

    That is how a container's limit acts, and it needs no privileges. `ulimit` would count address
    space that is never touched, such as threads' stacks.
    """

    def __init__(self, pid: int, cap: float = math.inf) -> None:
        self.cap, self.peak, self.over_cap = cap, 0, False
        self._processes = [psutil.Process(pid)]
        self._stopping, self._thread = threading.Event(), threading.Thread(target=self._watch)

    def __enter__(self) -> "ProcessMonitor":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopping.set()
        self._thread.join()

    def alive(self) -> bool:
        return not self.over_cap and self._processes[0].status() != psutil.STATUS_ZOMBIE

    def resident(self) -> int:
        total = 0
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def cpu_seconds(self) -> float:
        """With those of its children, living or ended."""
        total = 0.0
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def kill(self) -> None:
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _watch(self) -> None:
        server, searched = self._processes[0], -math.inf
        while not self._stopping.wait(_SAMPLE_SECONDS):
            if time.monotonic() > searched + _SEARCH_SECONDS:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._processes = [server, *server.children(recursive=True)]
                searched = time.monotonic()
            self.peak = max(self.peak, size := self.resident())
            if size > self.cap:
                self.over_cap = True
                self.kill()
