"""What an engine counts and traces, beside its work."""

import contextlib
import time
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from tokenmill.engine.interface import Stats
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.scheduler import SchedulerOutput
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.trace import Trace


class StatsCollector:
    """Keeps an engine's totals, its requests' metrics and its trace."""

    def __init__(self, blocks: int, trace: Trace | None) -> None:
        self.totals, self.trace = Stats(blocks), trace

    def scheduled(
        self, scheduled: SchedulerOutput, state_of: Mapping[Sequence, RequestState]
    ) -> None:
        for sequence in scheduled.preempted:
            state_of[sequence].metrics.preemptions += 1
            self.totals.preemptions += 1
            self.mark(state_of[sequence].number, "preempted")
        for sequence in scheduled.admitted:
            if state_of[sequence].metrics.queue_wait is None:
                self._admitted(state_of[sequence], sequence)
        for sequence, tokens in scheduled.loaded.items():
            self._loaded(state_of[sequence], sequence, tokens)

    def ran(
        self, sequences: Collection[Sequence], state_of: Mapping[Sequence, RequestState]
    ) -> None:
        size = len(sequences)
        for state in {state_of[sequence] for sequence in sequences}:
            metrics = state.metrics
            metrics.steps += 1
            if size > metrics.batch_size:
                metrics.batch_size = size

    def tracing(
        self, scheduled: SchedulerOutput, state_of: Mapping[Sequence, RequestState]
    ) -> contextlib.AbstractContextManager[None]:
        return self.trace.step(scheduled, state_of) if self.trace else contextlib.nullcontext()

    def mark(self, track: int, name: str, **details: Any) -> None:
        if self.trace:
            self.trace.mark(track, name, **details)

    def transfer(self, track: int, state: str, code: str = "", **details: Any) -> None:
        # A new counter, since other threads read the old one.
        self.totals.transfers = self.totals.transfers + Counter([(state, code)])
        self.mark(track, state, **details | ({"code": code} if code else {}))

    def _loaded(self, state: RequestState, sequence: Sequence, tokens: int) -> None:
        self.totals.disk_tokens += tokens
        self.mark(state.number, "loaded", tokens=tokens)
        # A sequence that starts over has been through its prompt once already.
        if not state.metrics.preemptions and len(sequence.tokens) == sequence.prompt_length:
            state.cached_tokens += tokens
            self.totals.cached_tokens += tokens

    def _admitted(self, state: RequestState, sequence: Sequence) -> None:
        state.metrics.queue_wait = time.time() - state.metrics.arrival_time
        state.cached_tokens = cached = sequence.computed
        self.totals.prompt_tokens += len(sequence.tokens) + len(state.request.encoder_tokens)
        self.totals.cached_tokens += cached
        if self.trace:
            self.trace.span(state.number, "queued", state.metrics.arrival_time, cached=cached)
        if state.leased_tokens > cached:
            self.transfer(state.number, "recomputed", tokens=state.leased_tokens - cached)
