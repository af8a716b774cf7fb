"""The step of an embedder or a classifier: inputs or chunks of them, packed with no padding."""

import copy
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from tokenmill.backends.interface import BLOCK_SIZE, EncoderBatch, Rows
from tokenmill.engine.interface import Event, PoolingRequest, Sink, Stats
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import QueueOrder, Sequence
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.pool import BlockPool
from tokenmill.kv_cache.sliding import SlidingTable
from tokenmill.outputs import RequestMetrics
from tokenmill.sampling.finish import Finish, Limits

# Runs a step, and gives the last states of some rising rows, in memory of their own.
Encode = Callable[[EncoderBatch, list[int]], Rows]

_DONE = Finish("stop")
_NOT_FINITE = Finish("error", detail="the model's output is not finite")


class WholeInputScheduler(Scheduler):
    """A scheduler with an endless budget, which cuts no input. One of over `rows` runs alone."""

    def __init__(self, blocks: int, rows: int, max_running: int) -> None:
        super().__init__(KVCacheManager(BlockPool(blocks)), sys.maxsize, max_running)
        self._rows = rows

    def _fits(self, sequence: Sequence, hits: list[int], tables: list[SlidingTable]) -> bool:
        blocks = sum(one.blocks_needed for one in (*self.running, sequence))
        return not self.running or blocks * BLOCK_SIZE <= self._rows


class _Open(NamedTuple):
    """An input that has not finished."""

    request: PoolingRequest
    sink: Sink
    metrics: RequestMetrics
    states: list[Rows]  # Those that it needs, of its chunks so far.


class PoolingCore:
    """An embedder's or a classifier's engine, one step at a time."""

    fault: str | None = None

    def __init__(self, encode: Encode, scheduler: Scheduler, limits: Limits) -> None:
        self._encode, self._scheduler, self.limits = encode, scheduler, limits
        self._sequences: dict[str, Sequence] = {}
        self._open: dict[Sequence, _Open] = {}
        self._totals, self._numbers = Stats(blocks=scheduler.cache.full.size), itertools.count()
        self._served = 0  # The first turn that has not finished.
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
        order = QueueOrder(request.priority, turn, next(self._numbers))
        sequence = Sequence(order, request.prompt, None, tenant=request.tenant)
        self._sequences[request.id] = sequence
        self._open[sequence] = _Open(request, sink, RequestMetrics(arrival_time), [])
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
        step, now = EncoderBatch([]), time.time()
        wanted = [self._lay_out(sequence, n, step) for sequence, n in scheduled.counts.items()]
        self._totals.prompt_tokens += len(step.tokens)
        states, row = self._encode(step, [row for rows in wanted for row in rows]), 0
        for (sequence, count), rows in zip(scheduled.counts.items(), wanted, strict=True):
            request, _, metrics, own = self._open[sequence]
            if not metrics.steps:
                metrics.queue_wait = now - metrics.arrival_time
            metrics.steps, metrics.batch_size = metrics.steps + 1, len(wanted)
            if not sequence.computed:  # It may have been preempted.
                own.clear()
            if rows:
                own.append(states[row : row + len(rows)])
                row += len(rows)
            sequence.advance(count, self._scheduler.cache)
            if not sequence.uncomputed:
                self._served = max(self._served, sequence.order.arrival + 1)
                result = request.reduce(np.concatenate(own))
                self._send(sequence, _DONE if np.isfinite(result).all() else _NOT_FINITE, result)
        self._scheduler.charge(scheduled, time.perf_counter() - started)
        return True

    def _lay_out(self, sequence: Sequence, count: int, step: EncoderBatch) -> range:
        """Adds a chunk to the step, and gives the step's rows whose states the request needs."""
        request, start = self._open[sequence].request, sequence.computed
        shift, end = len(step.tokens) - start, start + count
        step.spans.append(sequence.span(start, count))
        step.tokens += request.prompt[start:end]
        step.types += request.types[start:end]
        return range(max(start, request.rows.start) + shift, min(end, request.rows.stop) + shift)

    def _send(self, sequence: Sequence, finish: Finish, result: Rows | None) -> None:
        request, sink, metrics, _ = self._open[sequence]
        sink(Event(request.id, 0, None, finish, None, 0, metrics, result))
        del self._open[sequence], self._sequences[request.id]
        self._scheduler.remove(sequence)
