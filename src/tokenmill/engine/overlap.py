"""Overlaps the host's work on one step with the device's work on the step before.

A backend that runs ahead starts the next step's `forward` on pending tokens. Only then are the last
step's tokens read. The next `sample` comes after that, since penalties and grammars need them.
"""

from tokenmill.backends.interface import Backend, Results
from tokenmill.engine.request_tracker import Pending, RequestTracker
from tokenmill.engine.sequence import Sequence


class StepInFlight:
    """The call of `sample` whose results have not been read yet, if there is one."""

    def __init__(self, tracker: RequestTracker) -> None:
        self._tracker = tracker
        self._open: tuple[list[Pending], Results] | None = None

    def __bool__(self) -> bool:
        return self._open is not None

    def start(self, rows: dict[Sequence, range], backend: Backend) -> None:
        """Asks for the samples of these rows of the last `forward`."""
        if rows:
            pending, requests = self._tracker.request_samples(rows)
            self._open = pending, backend.sample(requests)

    def finish(self) -> None:
        """Waits for the results, and gives each sequence its own."""
        if self._open:
            (pending, wait), self._open = self._open, None
            self._tracker.finish(pending, iter(wait()))
