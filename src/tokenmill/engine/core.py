"""The step: schedule, run, finish.

A backend that runs ahead starts the next step's `forward` on placeholders, before this one
finishes. Its `sample` waits, since the rules need the tokens.

Guesses never join a sequence. They are rows at the end of its span, and one that comes true is a
step whose `forward` has already run. So the rules see the same calls with guesses as without.
"""

import contextlib
import copy
import time

from tokenmill.backends.interface import Backend, Results, SampleRequest
from tokenmill.engine.batching import EncoderCache, assemble
from tokenmill.engine.interface import Request, Sink, Stats
from tokenmill.engine.kv_transfer import KVTransfers
from tokenmill.engine.request_tracker import PendingSample, RequestTracker
from tokenmill.engine.scheduler import Scheduler, SchedulerOutput
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.drafter import agreeing
from tokenmill.engine.speculation.planner import Planner
from tokenmill.engine.stats import StatsCollector
from tokenmill.engine.trace import Trace
from tokenmill.options import Options
from tokenmill.sampling.finish import Finish, Limits
from tokenmill.text.tokenizer import Tokenizer


class Core:
    """Not thread-safe: `LocalEngine` gives it a thread."""

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        limits: Limits,
        options: Options,
        trace: Trace | None,
        planner: Planner | None,
        tiles: EncoderCache | None,
        identity: str,
    ) -> None:
        self._backend, self._scheduler, self._trace = backend, scheduler, trace
        self.limits, self._planner, self._tiles = limits, planner, tiles
        self._collector = collector = StatsCollector(scheduler.pool.size, trace)
        self.transfers = KVTransfers(scheduler.pool, backend, collector, identity)
        self._tracker = RequestTracker(
            scheduler, tokenizer, limits, options, collector, self.transfers, planner
        )
        self._state_of = self._tracker.state_of
        self._last_rows: dict[Sequence, range] = {}  # Those that the last step computed and kept.
        self._unfinished: tuple[list[PendingSample], Results] | None = None
        self._last_seconds = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._tracker.states) or self.transfers.busy

    def stats(self) -> Stats:
        stats, scheduler = copy.copy(self._collector.totals), self._scheduler
        stats.used_blocks = scheduler.pool.size - scheduler.pool.free
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        stats.waiting += len(self.transfers.pulls)
        return stats

    def add(self, request: Request, sink: Sink, arrival_time: float) -> None:
        self._tracker.add(request, sink, arrival_time)

    def end(self, request_ids: list[str] | None, finish: Finish) -> None:
        self._tracker.end(request_ids, finish)

    def close(self) -> None:
        self._tracker.readiness.close()
        self.transfers.close()
        self._scheduler.pool.event_log.reset()
        if self._trace:
            self._trace.close()

    def step(self) -> bool:
        for state in self.transfers.tend() if self.transfers.busy else ():
            self._tracker.enqueue(state)
        planner = self._planner if self._planner and self._planner.due() else None
        if planner:
            self._finish_step()
        started = time.perf_counter()
        self._tracker.readiness.begin_step(self._tracker.states.values(), self._last_seconds)
        self._tracker.settle(masks=False)
        scheduled = self._scheduler.schedule()
        self._collector.scheduled(scheduled, self._state_of)
        for sequence in scheduled.preempted:
            self._tracker.forget(sequence)
        with (
            self._trace.step(scheduled, self._state_of) if self._trace else contextlib.nullcontext()
        ):
            self._run(scheduled, self._draft(scheduled, planner) if planner else {})
        for sequence in scheduled.counts if planner else ():
            sequence.trim(self._scheduler.pool)
        for state in list(self._tracker.searches):
            self._tracker.search(state)
        self._last_seconds = time.perf_counter() - started
        self._scheduler.charge(scheduled, self._last_seconds)
        return bool(scheduled.counts) or not self.busy or self._tracker.readiness.is_repaying

    def _run(self, scheduled: SchedulerOutput, drafts: dict[Sequence, list[int]]) -> None:
        ahead, decoding = bool(self._unfinished), set(scheduled.counts.values()) == {1}
        batch, rows = assemble(scheduled, drafts, self._state_of, self._tiles)
        started = time.perf_counter()
        if rows:
            self._backend.forward(batch)
        self._finish_step()
        self._tracker.settle(masks=True)

        # The step before may just have ended some.
        self._last_rows = rows = {s: some for s, some in rows.items() if s in self._state_of}
        for state in {self._state_of[sequence] for sequence in rows}:
            state.metrics.steps += 1
            state.metrics.batch_size = max(state.metrics.batch_size, len(rows))
        while rows:
            picks = list[SampleRequest]()
            owed = [self._tracker.pick(sequence, some, picks) for sequence, some in rows.items()]
            self._unfinished = list(filter(None, owed)), self._backend.sample(picks)
            if self._backend.runs_ahead and not batch.has_drafts and not self._tracker.searches:
                break
            self._finish_step()
            if drafts:
                self._tracker.settle(masks=True)
            rows = self._accept(drafts)
        # Where this step waited for another, and another will wait for it, their times cancel.
        if self._planner and decoding and ahead == bool(self._unfinished):
            self._planner.costs.record(len(batch.tokens), time.perf_counter() - started)

    def _draft(self, scheduled: SchedulerOutput, planner: Planner) -> dict[Sequence, list[int]]:
        """Only for a step in which all sequences draw, and whose blocks are all in place."""
        states = {sequence: self._state_of[sequence] for sequence in scheduled.counts}
        drawing = all(
            state.choices and scheduled.counts[s] == s.uncomputed for s, state in states.items()
        )
        ready = states and drawing and not scheduled.copies and not scheduled.recent_copies
        drafts = planner.propose(states, self._last_rows) if ready else {}
        if not drafts and (ready or len(states) > 1):  # A lone prompt loses nothing by waiting.
            planner.pause(len(states))
        self._collector.totals.drafts += len(drafts)
        for sequence, tokens in drafts.items():
            states[sequence].metrics.drafted_tokens += len(tokens)
            self._collector.totals.drafted_tokens += len(tokens)
        return drafts

    def _accept(self, drafts: dict[Sequence, list[int]]) -> dict[Sequence, range]:
        """The rows of the guesses that have just come true. `drafts` keeps those still open."""
        rows = {}
        for sequence in self._last_rows.keys() & drafts.keys() & self._state_of.keys():
            guessed, kept = drafts.pop(sequence), self._last_rows[sequence]
            if sequence.paused:
                continue
            if right := agreeing(guessed, sequence.tokens[sequence.computed :]):
                rows[sequence] = range(kept.stop, kept.stop + right)
                self._last_rows[sequence] = range(kept.start, kept.stop + right)
                self._state_of[sequence].metrics.accepted_tokens += right
                self._collector.totals.accepted_tokens += right
            if right == sequence.uncomputed:
                drafts[sequence] = guessed[right:]
        return dict(sorted(rows.items(), key=lambda item: item[1].start))

    def _finish_step(self) -> None:
        if self._unfinished:
            (owed, wait), self._unfinished = self._unfinished, None
            results = iter(wait())
            for share in owed:
                self._tracker.finish(share, results)
