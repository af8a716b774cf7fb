"""A generator's step: schedule, run, postprocess."""

import copy
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from tokenmill.backends.interface import Backend
from tokenmill.engine.batching import EncoderCache, assemble
from tokenmill.engine.disk_cache.cache import DiskCache, clear_files
from tokenmill.engine.interface import Request, Sink, Stats, WeightsLabel
from tokenmill.engine.kv_transfer import KVTransfers
from tokenmill.engine.overlap import StepInFlight
from tokenmill.engine.request_tracker import RequestTracker
from tokenmill.engine.scheduler import Scheduler, SchedulerOutput
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.sources import SourceRunner
from tokenmill.engine.speculation.planner import DraftPlanner
from tokenmill.engine.speculation.verifier import Verifier
from tokenmill.engine.stats import StatsCollector
from tokenmill.engine.towers import TowerRunner
from tokenmill.engine.trace import Trace
from tokenmill.kv_cache.files import BlockFiles
from tokenmill.options import Options
from tokenmill.sampling.finish import Finish, Limits
from tokenmill.text.tokenizer import Tokenizer


class LoadedModel(NamedTuple):
    """All of an engine that holds weights, or what was computed with them."""

    backend: Backend
    planner: DraftPlanner | None
    media: EncoderCache | None
    sources: SourceRunner | None
    identity: str  # The fingerprint of its blocks.
    files: BlockFiles | None


class Core:
    """A generator's engine, one step at a time. `LocalEngine` gives it its only thread.

    It steps only between `load` and `unload`. Its requests outlive those.
    """

    _backend: Backend

    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        limits: Limits,
        options: Options,
        trace: Trace | None,
    ) -> None:
        self._scheduler, self.limits = scheduler, limits
        self._collector = collector = StatsCollector(scheduler.cache.full.size, trace)
        self.transfers = KVTransfers(scheduler.cache, collector)
        self._tracker = RequestTracker(
            scheduler, tokenizer, limits, options, collector, self.transfers
        )
        self._state_of = self._tracker.state_of
        self._in_flight = StepInFlight(self._tracker)
        self._verifier = Verifier(self._tracker, self._in_flight, collector.totals)
        self._planner: DraftPlanner | None = None
        self._media: EncoderCache | None = None
        self._encoder: TowerRunner | SourceRunner | None = None
        self._disk: DiskCache | None = None
        self._files: BlockFiles | None = None
        self._last_seconds = 0.0

    def load(self, model: LoadedModel, label: WeightsLabel) -> None:
        scheduler, state_of = self._scheduler, self._state_of
        self.transfers.identity = model.identity
        self._backend = self.transfers.backend = model.backend
        self._planner = self._tracker.planner = model.planner
        self._media, self._encoder, self._files = model.media, model.sources, model.files
        if media := model.media:
            self._encoder = TowerRunner(media, scheduler)
            scheduler.encoded = lambda one, span: media.encoded(state_of[one].request, span)
        if model.files:
            self._disk = DiskCache(model.files, scheduler, model.backend, state_of)
            scheduler.second_level = self._disk
        self.relabel(label)

    def unload(self) -> None:
        """Drops the model, and every block in memory. Open requests will compute theirs again."""
        self._give_up_blocks()
        if self._disk:
            self._disk.close()
        self._clear_pools()
        if self._disk:
            self._disk.join()
        self._disk = self._scheduler.second_level = self._scheduler.encoded = None
        self._planner = self._tracker.planner = self._media = self._encoder = None
        self.transfers.backend, self.transfers.identity = None, ""
        del self._backend

    def relabel(self, label: WeightsLabel) -> None:
        self._tracker.relabel(label)

    def finish_step(self) -> None:
        """Waits for the tokens that a GPU is still drawing."""
        self._in_flight.finish()

    def empty_cache(self) -> None:
        """In memory. Open requests will compute their blocks again."""
        self._give_up_blocks()
        self._clear_pools()

    @property
    def has_requests(self) -> bool:
        return bool(self._tracker.states)

    @property
    def busy(self) -> bool:
        return self.has_requests or self.transfers.busy

    @property
    def fault(self) -> str | None:
        return backend.fault if (backend := self.transfers.backend) else None

    def stats(self) -> Stats:
        stats, scheduler = copy.copy(self._collector.totals), self._scheduler
        stats.used_blocks = scheduler.cache.full.size - scheduler.cache.full.free
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        stats.waiting += len(self.transfers.pulls)
        return stats

    def add(self, request: Request, sink: Sink, arrival_time: float) -> None:
        self._tracker.add(request, sink, arrival_time)

    def end(self, request_ids: list[str] | None, finish: Finish) -> None:
        self._tracker.end(request_ids, finish)
        if self._encoder:
            self._encoder.drop_abandoned()

    def reset_prefix_cache(self, done: Future[None]) -> None:
        self._clear_pools()
        if self._disk:
            self._disk.clear(done)
        elif self._files:  # The model is not loaded.
            clear_files(self._files, done)
        else:
            done.set_result(None)

    def close(self) -> None:
        if self._disk:
            self._disk.close()
            self._scheduler.second_level = None  # A cycle would keep the weights in memory.
        self._tracker.readiness.close()
        self.transfers.close()
        self._scheduler.cache.full.event_log.reset()
        if trace := self._collector.trace:
            trace.close()

    def idle_work(self) -> Iterator[None]:
        if not self.transfers.backend:
            return iter(())
        if self._disk:
            self._disk.idle()
        return self._backend.touch_blocks(self._scheduler.cache.full.first_unused)

    def step(self) -> bool:
        """Schedules, runs and postprocesses. False if it can only wait for other threads."""
        planner = self._due_planner()
        started = time.perf_counter()
        scheduled = self._schedule(planner)
        with self._collector.tracing(scheduled, self._state_of):
            self._run(scheduled, planner)
        self._postprocess(scheduled, planner, started)
        if self._encoder and self._encoder.take_turn(self._state_of, self._last_seconds):
            return True
        return bool(scheduled.counts) or not self.busy or self._tracker.readiness.is_over_allowance

    def _due_planner(self) -> DraftPlanner | None:
        """The planner, if this step is to draft."""
        if not (self._planner and self._planner.due()):
            return None
        self._in_flight.finish()  # Drafters need the last step's tokens.
        return self._planner

    def _schedule(self, planner: DraftPlanner | None) -> SchedulerOutput:
        tracker = self._tracker
        if planner:
            planner.observe(self._verifier.computed_rows())
        if self.transfers.busy:
            for state in self.transfers.poll():
                tracker.enqueue(state)
        tracker.readiness.begin_step(tracker.states.values(), self._last_seconds)
        tracker.advance_grammars(masks=False)
        scheduled = self._scheduler.schedule()
        self._collector.scheduled(scheduled, self._state_of)
        for sequence in scheduled.preempted:
            tracker.forget_drafts(sequence)
        return scheduled

    def _run(self, scheduled: SchedulerOutput, planner: DraftPlanner | None) -> None:
        drafts = self._verifier.propose(scheduled, planner) if planner else {}
        batch, rows = assemble(scheduled, drafts, self._state_of, self._media)
        was_ahead, started = bool(self._in_flight), time.perf_counter()
        if rows:
            self._backend.forward(batch)
        self._in_flight.finish()  # The step before, while the device works on this one.
        self._sample(rows)
        if drafts:
            self._verifier.verify(drafts, self._backend)
        elif self._tracker.searches or not self._backend.runs_ahead:
            self._in_flight.finish()
        # Where this step waited for another, and another will wait for it, their times cancel.
        if self._planner and was_ahead == bool(self._in_flight) and scheduled.is_decode:
            self._planner.costs.record(len(batch.tokens), time.perf_counter() - started)

    def _sample(self, rows: dict[Sequence, range]) -> None:
        self._tracker.advance_grammars(masks=True)
        if not rows.keys() <= self._state_of.keys():  # The step before has just ended some.
            rows = {sequence: own for sequence, own in rows.items() if sequence in self._state_of}
        self._collector.ran(rows, self._state_of)
        if self._planner:
            self._verifier.begin(rows)
        self._in_flight.start(rows, self._backend)

    def _postprocess(
        self, scheduled: SchedulerOutput, planner: DraftPlanner | None, started: float
    ) -> None:
        if planner:
            for sequence in scheduled.counts:
                sequence.trim(self._scheduler.cache)
        self._tracker.advance_searches()
        self._last_seconds = time.perf_counter() - started
        self._scheduler.charge(scheduled, self._last_seconds)
        if self._disk:
            self._disk.stepped(scheduled, self._last_seconds)

    def _give_up_blocks(self) -> None:
        self._in_flight.finish()
        for state in self.transfers.finish():
            self._tracker.enqueue(state)
        self._tracker.give_up_blocks()
        self._verifier.begin({})
        if self._encoder:
            self._encoder.drop_abandoned()

    def _clear_pools(self) -> None:
        for pool in self._scheduler.cache.pools:
            pool.clear()
        if sources := self._scheduler.cache.sources:
            sources.clear()
