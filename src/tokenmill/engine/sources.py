"""Encodes the sources of running sequences, a few layers between one step and the next."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.interface import Encoder, EncoderBatch, Rows, Span
from tokenmill.engine.interface import EncoderInput
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.scheduler import Scheduler, SchedulerOutput
from tokenmill.engine.sequence import Sequence
from tokenmill.kv_cache.sources import SourceBlocks

# A turn of the encoder ends at its first pause after this long, or as long as the last step took.
TURN_SECONDS = 0.02


def run_turn(work: Iterator[None], scheduler: Scheduler, tenant: str, step_seconds: float) -> bool:
    """Gives an encoder a turn, which the tenant pays for. True if its work is done."""
    started, seconds = time.perf_counter(), max(TURN_SECONDS, step_seconds)
    is_done = all(time.perf_counter() - started < seconds for _ in work)
    scheduler.charge(SchedulerOutput(leader=tenant), time.perf_counter() - started)
    return is_done


@dataclass
class _Pass:
    """One run of the encoder. It holds its sources, since their sequences may end meanwhile."""

    sources: list[SourceBlocks]
    pieces: Iterator[None]
    tenant: str  # It pays for the time.


class SourceRunner:
    """Runs an encoder-decoder's encoder. A pass takes as many sources as fit in its `blocks`."""

    def __init__(
        self,
        encoder: Encoder,
        blocks: int,
        to_rows: Callable[[Rows], Rows] | None,
        scheduler: Scheduler,
    ) -> None:
        assert scheduler.cache.sources
        self._encoder, self._blocks, self._to_rows = encoder, blocks, to_rows
        self._scheduler, self._pool = scheduler, scheduler.cache.sources
        self._pass: _Pass | None = None

    def take_turn(self, state_of: Mapping[Sequence, RequestState], step_seconds: float) -> bool:
        """False if there was nothing to encode."""
        self.drop_abandoned()
        if not (current := self._pass or self._begin(state_of)):
            return False
        if run_turn(current.pieces, self._scheduler, current.tenant, step_seconds):
            for source in current.sources:
                source.is_encoded = True
            self._end(current)
        return True

    def drop_abandoned(self) -> None:
        """Ends a pass that no sequence waits for."""
        if self._pass and all(source.holders == 1 for source in self._pass.sources):
            self._end(self._pass)

    def _begin(self, state_of: Mapping[Sequence, RequestState]) -> _Pass | None:
        waiting, inputs = self._scheduler.unencoded(), dict[SourceBlocks, EncoderInput]()
        batch, used = EncoderBatch([]), 0
        for sequence in waiting:
            source, given = sequence.source, state_of[sequence].request.encoder_input
            assert source and given
            if source not in inputs and (end := used + len(source.table)) <= self._blocks:
                inputs[source] = given
                batch.spans.append(Span(0, given.length, list(range(used, end)), [source.table]))
                batch.tokens += given.tokens
                used = end
        if not inputs:
            return None
        if self._to_rows:
            features = (one.features for one in inputs.values() if one.features is not None)
            batch.features = np.concatenate(list(map(self._to_rows, features)))
        pieces = self._encoder.encode_in_pieces(batch)
        self._pass = _Pass(list(map(self._pool.hold, inputs)), pieces, waiting[0].tenant)
        return self._pass

    def _end(self, current: _Pass) -> None:
        self._pass = None
        for source in current.sources:
            self._pool.release(source)
