"""Encodes the media of running sequences, a few layers between one step and the next."""

from collections.abc import Iterator, Mapping

from tokenmill.engine.batching import EncoderCache
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.sources import run_turn


class TowerRunner:
    """Runs a model's towers. A pass encodes the media that one sequence's next step needs."""

    def __init__(self, media: EncoderCache, scheduler: Scheduler) -> None:
        self._media, self._scheduler = media, scheduler
        self._pass: tuple[Sequence, Iterator[None]] | None = None

    def take_turn(self, state_of: Mapping[Sequence, RequestState], step_seconds: float) -> bool:
        """False if there was nothing to encode."""
        self.drop_abandoned()
        if not self._pass:
            if not (waiting := self._scheduler.unencoded()):
                return False
            first = waiting[0]
            self._pass = first, self._media.fill(state_of[first].request, first.awaited_media)
        sequence, work = self._pass
        if run_turn(work, self._scheduler, sequence.tenant, step_seconds):
            sequence.awaited_media, self._pass = range(0), None
        return True

    def drop_abandoned(self) -> None:
        """Ends a pass whose sequence has ended or been preempted."""
        if self._pass and not self._pass[0].awaited_media:
            self._pass = None
