"""What a router counts, beside the server's own metrics."""

import collections
import functools
from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge

from tokenmill.engine.interface import Stats
from tokenmill.router.worker import Worker

_GAUGES: dict[str, tuple[str, Callable[[Worker], float]]] = {
    "worker_up": ("1 if it takes requests.", lambda worker: worker.healthy),
    "worker_open_requests": ("From this router.", lambda worker: worker.load.requests),
    "worker_cached_blocks": ("As the picker knows.", lambda worker: len(worker.load.stored)),
}


class FleetMetrics:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.registry = registry = CollectorRegistry()
        self.totals = collections.defaultdict[str, Stats](lambda: Stats(0))  # By model.

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"tokenmill:{name}", meaning, labels, registry=registry)

        self.given_up = counter("requests_given_up", "Admitted, but no worker finished them.")
        moved = counter("failovers", "Requests that another worker went on with.", "numerics")
        # By whether the two workers have the same numerics.
        self.failovers = {True: moved.labels("same"), False: moved.labels("different")}
        self.sent = counter("worker_requests", "Requests sent.", "worker")
        self._gauges = {
            Gauge(f"tokenmill:{name}", meaning, ["worker"], registry=registry): read
            for name, (meaning, read) in _GAUGES.items()
        }
        for worker in workers:
            self.follow(worker)

    def follow(self, worker: Worker) -> None:
        self.sent.labels(worker.url)  # So that it shows as 0.
        for gauge, read in self._gauges.items():
            gauge.labels(worker.url).set_function(functools.partial(read, worker))

    def forget(self, worker: Worker) -> None:
        for metric in self.sent, *self._gauges:
            metric.remove(worker.url)
