"""The step of an embedder or a classifier: whole inputs, packed with no padding.

The scheduler's pool is one step's worth of blocks and its budget is endless, so it never cuts one.
"""

import copy
import itertools
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from tokenmill.backends.interface import Encoder, EncoderBatch, Rows, Span
from tokenmill.engine.interface import Event, PoolingRequest, Sink, Stats
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Rank, Sequence
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.pool import BlockPool
from tokenmill.outputs import RequestMetrics
from tokenmill.sampling.finish import Finish, Limits

_DONE = Finish("stop")
_NOT_FINITE = Finish("error", detail="the model's output is not finite")


class _Open(NamedTuple):
    request: PoolingRequest
    sink: Sink
    metrics: RequestMetrics


class PoolingCore:
    """An embedder's or a classifier's engine, one step at a time."""

    def __init__(self, encoder: Encoder, blocks: int, max_running: int, limits: Limits) -> None:
        self._encoder, self.limits = encoder, limits
        self._scheduler = Scheduler(KVCacheManager(BlockPool(blocks)), sys.maxsize, max_running)
        self._sequences: dict[str, Sequence] = {}
        self._open: dict[Sequence, _Open] = {}
        self._totals, self._numbers = Stats(blocks=blocks), itertools.count()
        self._served = 0  # The first turn that has not run.
        self._latest: tuple[Sink | None, int] = None, 0  # Who came last, and its input's turn.

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def stats(self) -> Stats:
        stats, scheduler = copy.copy(self._totals), self._scheduler
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        return stats

    def add(self, request: PoolingRequest, sink: Sink, arrival_time: float) -> None:
        """Callers' inputs take turns, so that a query does not wait for a whole corpus."""
        turn = self._latest[1] + 1 if sink is self._latest[0] else self._served
        self._latest = sink, turn
        rank = Rank(request.priority, turn, next(self._numbers))
        sequence = Sequence(rank, request.prompt, None, tenant=request.tenant)
        self._sequences[request.id] = sequence
        self._open[sequence] = _Open(request, sink, RequestMetrics(arrival_time))
        self._scheduler.add(sequence)

    def end(self, request_ids: list[str] | None, finish: Finish) -> None:
        for request_id in list(self._sequences) if request_ids is None else request_ids:
            if sequence := self._sequences.get(request_id):
                self._send(sequence, finish, None)

    def reset_prefix_cache(self, done: Future[None]) -> None:
        done.set_result(None)

    def close(self) -> None:
        pass

    def idle_work(self) -> Iterator[None]:
        return iter(())

    def step(self) -> bool:
        started, scheduled = time.perf_counter(), self._scheduler.schedule()
        sequences, step, now = list(scheduled.counts), EncoderBatch([]), time.time()
        for sequence in sequences:
            request, _, metrics = self._open[sequence]
            step.spans.append(Span(0, len(request.prompt), sequence.blocks))
            step.tokens += request.prompt
            step.types += request.types
            metrics.queue_wait, metrics.steps = now - metrics.arrival_time, 1
            metrics.batch_size = len(sequences)
        self._served = max(sequence.rank.arrival for sequence in sequences) + 1
        self._totals.prompt_tokens += len(step.tokens)
        states, row = self._encoder.encode(step), 0
        for sequence, span in zip(sequences, step.spans, strict=True):
            result = self._open[sequence].request.reduce(states[row : row + span.length])
            self._send(sequence, _DONE if np.isfinite(result).all() else _NOT_FINITE, result)
            row += span.length
        self._scheduler.charge(scheduled, time.perf_counter() - started)
        return True

    def _send(self, sequence: Sequence, finish: Finish, result: Rows | None) -> None:
        request, sink, metrics = self._open[sequence]
        sink(Event(request.id, 0, None, finish, None, 0, metrics, result))
        del self._open[sequence], self._sequences[request.id]
        self._scheduler.remove(sequence)
