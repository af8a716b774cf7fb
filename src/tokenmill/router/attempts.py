"""Reservations and retries for all front ends: the proxy, remote engines (Ray too) and Envoy."""

from collections.abc import Iterable

from tokenmill.router.metrics import FleetMetrics
from tokenmill.router.picker import Picker, Reservation, ReservationHolder, RoutingRequest
from tokenmill.router.worker import Worker


class Attempts(ReservationHolder):
    """One request's attempts on workers. It holds a reservation on one worker at a time."""

    worker: Worker  # Of the latest attempt.

    def __init__(self, picker: Picker, metrics: FleetMetrics, max_retries: int) -> None:
        self._picker, self._metrics, self._retries_left = picker, metrics, max_retries
        self._excluded: set[Worker] = set()

    def candidates(self, workers: Iterable[Worker]) -> list[Worker]:
        return [one for one in workers if one.healthy and one not in self._excluded]

    def begin(self, request: RoutingRequest, workers: list[Worker]) -> Worker:
        """Ends any earlier attempt, and begins one on the worker where the request costs least."""
        self.release()
        return self.begin_with(self._picker.pick(request, [one.load for one in workers]), workers)

    def begin_with(self, reservation: Reservation, workers: list[Worker]) -> Worker:
        self.reservation = reservation
        self.worker = next(one for one in workers if one.load is reservation.load)
        self._metrics.sent.labels(self.worker.url).inc()
        return self.worker

    def retry(self, *, elsewhere: bool) -> bool:
        """Counts a failure, and says whether the request may go on."""
        if elsewhere:
            self._excluded.add(self.worker)
        self._retries_left -= 1
        return self._retries_left >= 0

    def fallbacks(self, workers: Iterable[Worker]) -> list[Worker]:
        """The others that the retries would allow, the least loaded first."""
        others = [one for one in self.candidates(workers) if one is not self.worker]
        others.sort(key=lambda one: one.load.streams + one.load.others)
        return others[: self._retries_left]
