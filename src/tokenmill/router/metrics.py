"""What a router counts, beside the server's own metrics."""

import collections
import functools
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge

from tokenmill.engine.interface import Stats
from tokenmill.router.worker import Worker


class FleetMetrics:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.registry = registry = CollectorRegistry()
        self.totals = collections.defaultdict[str, Stats](lambda: Stats(0))  # By model.

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"tokenmill:{name}", meaning, labels, registry=registry)

        self.given_up = counter("requests_given_up", "Admitted, but no worker finished them.")
        moved = counter("failovers", "Requests that another worker went on with.", "numerics")
        self._moved = {True: moved.labels("same"), False: moved.labels("different")}
        sent = counter("worker_requests", "Requests sent.", "worker")
        self.sent = {worker: sent.labels(worker.url) for worker in workers}.__getitem__

        gauges = {
            "worker_up": ("1 if it takes requests.", lambda worker: worker.healthy),
            "worker_open_requests": ("From this router.", lambda worker: worker.seat.requests),
            "worker_cached_blocks": (
                "As the picker knows.",
                lambda worker: len(worker.seat.stored),
            ),
        }
        for name, (meaning, read) in gauges.items():
            gauge = Gauge(f"tokenmill:{name}", meaning, ["worker"], registry=registry)
            for worker in workers:
                gauge.labels(worker.url).set_function(functools.partial(read, worker))

    def failover(self, same_numerics: bool) -> None:
        self._moved[same_numerics].inc()
