"""What an engine counts and traces, beside its work."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tokenmill.engine.interface import Stats
from tokenmill.engine.request_state import Job
from tokenmill.engine.scheduler import Plan
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.trace import Trace


class Accounts:
    def __init__(self, blocks: int, trace: Trace | None) -> None:
        self.totals, self.trace = Stats(blocks), trace

    def plan(self, plan: Plan, job_of: Mapping[Sequence, Job]) -> None:
        for sequence in plan.preempted:
            job_of[sequence].metrics.preemptions += 1
            self.totals.preemptions += 1
            self.mark(job_of[sequence].number, "preempted")
        for sequence in plan.admitted:
            if job_of[sequence].metrics.queue_wait is None:
                self._admitted(job_of[sequence], sequence)

    def mark(self, track: int, name: str, **details: Any) -> None:
        if self.trace:
            self.trace.mark(track, name, **details)

    def transfer(self, track: int, state: str, code: str = "", **details: Any) -> None:
        # A new counter, since other threads read the old one.
        self.totals.transfers = self.totals.transfers + Counter([(state, code)])
        self.mark(track, state, **details | ({"code": code} if code else {}))

    def _admitted(self, job: Job, sequence: Sequence) -> None:
        job.metrics.queue_wait = time.time() - job.metrics.arrival_time
        job.cached_tokens = cached = sequence.computed
        self.totals.prompt_tokens += len(sequence.tokens)
        self.totals.cached_tokens += cached
        if self.trace:
            self.trace.span(job.number, "queued", job.metrics.arrival_time, cached=cached)
        if job.leased_tokens > cached:
            self.transfer(job.number, "recomputed", tokens=job.leased_tokens - cached)
