"""The step: schedule, run, finish.

A drawn token enters its sequence as a placeholder. So a backend that runs ahead can start the next
step's `forward` before this one finishes. Its `sample` waits, since the rules need the token.

Tokens that the rules force join the sequence at once, and the next step scores them all.
"""

import contextlib
import copy
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tokenmill.backends.contract import Backend, Batch, Pick, Picked, Results, Span
from tokenmill.cache.keys import root_key
from tokenmill.engine.interface import Request, Sink, Stats
from tokenmill.engine.job import Choice, Job
from tokenmill.engine.scheduler import Plan, Scheduler
from tokenmill.engine.sequence import Rank, Sequence
from tokenmill.engine.trace import Trace
from tokenmill.options import Options
from tokenmill.outputs import RequestMetrics
from tokenmill.sampling.finish import Finish, Limits, length_limit
from tokenmill.sampling.rules import Rules
from tokenmill.sampling.steering import Rollback
from tokenmill.text.tokenizer import Tokenizer

_NOT_FINITE = Finish("error", detail="the model's logits are not finite")


@dataclass(slots=True)
class _Owed:
    """A sequence's share of a step's picks: scores of known tokens, then each choice's draw."""

    job: Job
    scores: int
    scored_choice: int | None  # Whose forced tokens those are. None for the prompt.
    choices: list[int]
    ends_request: bool  # It has read its prompt, and asks for no tokens.


class Core:
    """Not thread-safe: `LocalEngine` gives it a thread."""

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        limits: Limits,
        options: Options,
        identity: str,
        trace: Trace | None,
    ) -> None:
        self._backend, self._scheduler, self._tokenizer = backend, scheduler, tokenizer
        self._options, self._identity, self._trace = options, identity, trace
        self.limits = limits
        self._seeds = random.Random(options.seed)
        self._arrivals = itertools.count()
        self._jobs: dict[str, Job] = {}
        self._job_of: dict[Sequence, Job] = {}
        self._totals = Stats(blocks=scheduler.pool.size)
        self._unfinished: tuple[list[_Owed], Results] | None = None
        self._masker = ThreadPoolExecutor(1, "tokenmill-masks")

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def stats(self) -> Stats:
        stats, scheduler = copy.copy(self._totals), self._scheduler
        stats.used_blocks = scheduler.pool.size - scheduler.pool.free
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        return stats

    def add(self, request: Request, sink: Sink, arrival_time: float) -> None:
        params, options = request.params, self._options
        sequence = Sequence(
            Rank(request.priority, next(self._arrivals)),
            request.prompt.copy(),
            root_key(self._identity, request.cache_salt) if options.enable_prefix_caching else None,
            needs_logits_from=None if params.prompt_logprobs is None else 0,
        )
        # As in vLLM, a seed of -1 is no seed.
        seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else int(params.seed or 0)
        choices = dict.fromkeys(range(params.n)) | {0: sequence}
        job = Job(request, sink, RequestMetrics(arrival_time), seed, sequence.rank.arrival, choices)
        if self._trace:
            self._trace.name(job.number, request.label or request.id)
        self._jobs[request.id] = self._job_of[sequence] = job
        self._scheduler.add(sequence)

    def end(self, request_ids: list[str] | None, finish: Finish) -> None:
        """Ends these requests, or all."""
        for request_id in list(self._jobs) if request_ids is None else request_ids:
            if job := self._jobs.get(request_id):
                for choice in list(job.open):
                    self._emit(job, choice, None, finish)

    def close(self) -> None:
        if self._trace:
            self._trace.close()

    def step(self) -> None:
        plan = self._scheduler.schedule()
        self._account(plan)
        with self._trace.step(plan, self._job_of) if self._trace else contextlib.nullcontext():
            self._run(plan)

    def _run(self, plan: Plan) -> None:
        batch = Batch([], [], plan.copies)
        for sequence, count in plan.counts.items():
            batch.tokens += sequence.tokens[sequence.computed : sequence.computed + count]
            batch.spans.append(Span(sequence.computed, count, sequence.blocks))
        if plan.counts:
            self._forward(batch, plan)
        self._finish_step()

        picks, owed, row = list[Pick](), [], 0
        for sequence, count in plan.counts.items():
            if sequence in self._job_of:  # The step before may just have ended it.
                owed.append(self._pick(sequence, count, row, picks))
            row += count
        for job in {share.job for share in owed}:
            job.metrics.steps += 1
            job.metrics.batch_size = max(job.metrics.batch_size, len(owed))
        if owed:
            self._unfinished = owed, self._backend.sample(picks)
        if not self._backend.runs_ahead:
            self._finish_step()

    def _forward(self, batch: Batch, plan: Plan) -> None:
        """Masks are made while the model runs. If `forward` blocks, that takes another thread."""
        choices = (
            job.choices[sequence.rank.choice]
            for sequence, count in plan.counts.items()
            if (job := self._job_of[sequence]).choices and count == sequence.gap
        )
        masked = (
            [] if self._backend.runs_ahead else [c.rules for c in choices if c.rules.constrained]
        )
        masks = self._masker.submit(list, map(Rules.mask, masked)) if masked else None
        self._backend.forward(batch)
        if masks:
            masks.result()

    def _pick(self, sequence: Sequence, count: int, row: int, picks: list[Pick]) -> _Owed:
        """Adds a sequence's picks, and moves it on as far as is known without their results."""
        job = self._job_of[sequence]
        scored_choice = sequence.rank.choice if job.choices else None
        scores, draws = self._scores(sequence, count, row), self._draws(sequence, count, row)
        picks += scores
        self._scheduler.advance(sequence, count)
        whole = not sequence.gap
        if sequence.needs_logits_from is not None:
            sequence.needs_logits_from = None if whole else sequence.needs_logits_from + len(scores)

        going_on = [choice for choice in draws if not job.choices[choice].rules.on_last_token]
        # All forks come first, while the parent still holds just the prompt.
        twins = {
            choice: job.open[choice] or self._fork(job, sequence, choice) for choice in going_on
        }
        for choice, pick in draws.items():
            if choice in twins:
                twins[choice].tokens.append(~len(picks))
            picks.append(pick)
        if whole and not twins:
            self._release(job, sequence.rank.choice)
        ends = whole and job.request.params.max_tokens == 0
        return _Owed(job, len(scores), scored_choice, list(draws), ends)

    def _scores(self, sequence: Sequence, count: int, row: int) -> list[Pick]:
        """Picks for the known tokens that this step's rows predict and that lack a score."""
        if sequence.needs_logits_from is None:
            return []
        job, start = self._job_of[sequence], sequence.computed
        end, params = min(start + count, len(sequence.tokens) - 1), job.request.params
        top = (params.logprobs if job.choices else params.prompt_logprobs) or 0
        return [
            Pick(row + at - start, sequence.tokens[at + 1], top)
            for at in range(sequence.needs_logits_from, end)
        ]

    def _draws(self, sequence: Sequence, count: int, row: int) -> dict[int, Pick]:
        """A pick for each choice that takes its next token from this sequence's last row."""
        job = self._job_of[sequence]
        request, params = job.request, job.request.params
        indices = [sequence.rank.choice]
        if count < sequence.gap or params.max_tokens == 0:
            return {}
        if not job.choices:
            indices, shared = list(job.open), (self.limits, self._tokenizer, request.guide)
            job.choices = [
                Choice(Rules(params, request.prompt, job.seed, index, *shared)) for index in indices
            ]
        return {
            index: Pick(row + count - 1, job.choices[index].rules.draw(), params.logprobs or 0)
            for index in indices
            if not job.choices[index].end
        }

    def _finish_step(self) -> None:
        if self._unfinished:
            (owed, wait), self._unfinished = self._unfinished, None
            results = iter(wait())
            for share in owed:
                scored = list(itertools.islice(results, share.scores))
                self._finish(share, scored, {choice: next(results) for choice in share.choices})

    def _finish(
        self, share: _Owed, scored: list[Picked | None], drawn: dict[int, Picked | None]
    ) -> None:
        job, request = share.job, share.job.request
        if not job.open:  # It was aborted while the step ran.
            return
        if None in scored:
            return self.end([request.id], _NOT_FINITE)
        if share.scored_choice is None:
            job.prompt_scores += filter(None, scored)
        else:
            choice = job.choices[share.scored_choice]
            for picked in scored:
                self._emit(job, share.scored_choice, picked, choice.next_finish())
        if share.ends_request:
            _, finish = length_limit(request.params, len(request.prompt), self.limits)
            return self.end([request.id], finish)

        for index, picked in drawn.items():
            if picked is None:
                self._emit(job, index, None, _NOT_FINITE)
                continue
            if job.metrics.time_to_first_token is None:
                job.metrics.time_to_first_token = time.time() - job.metrics.arrival_time
            self._take(job, index, picked)

    def _take(self, job: Job, index: int, picked: Picked) -> None:
        """Moves a choice on by a drawn token, and then by those that it forces."""
        choice, sequence = job.choices[index], job.open[index]
        outcome = choice.rules.advance(picked.token)
        if sequence:
            sequence.tokens[-1] = picked.token
        if isinstance(outcome, Rollback):
            assert sequence, "a choice's last token is not retried"
            job.take_back(index, outcome.length)
            shorter = self._scheduler.truncate(sequence, len(job.request.prompt) + outcome.length)
            job.open[index], self._job_of[shorter] = shorter, self._job_of.pop(sequence)
            return
        self._emit(job, index, picked, outcome)
        if outcome or not sequence or not self._options.jump_forward:
            return
        drawn = len(sequence.tokens) - 1
        while not choice.end and (token := choice.rules.forced()) is not None:
            sequence.tokens.append(token)
            sequence.needs_logits_from = drawn
            if isinstance(finish := choice.rules.advance(token), Finish):
                choice.end = len(sequence.tokens) - len(job.request.prompt), finish

    def _fork(self, job: Job, parent: Sequence, choice: int) -> Sequence:
        job.open[choice] = child = self._scheduler.fork(parent, choice)
        self._job_of[child] = job
        return child

    def _release(self, job: Job, choice: int) -> None:
        if sequence := job.open[choice]:
            self._scheduler.remove(sequence)
            del self._job_of[sequence]
            job.open[choice] = None

    def _emit(self, job: Job, choice: int, picked: Picked | None, finish: Finish | None) -> None:
        request = job.request
        if finish:
            self._release(job, choice)
            del job.open[choice]
            if not job.open:
                del self._jobs[request.id]
        self._totals.generated_tokens += picked is not None
        job.emit(choice, picked, finish)
        if finish and self._trace:
            self._trace.mark(job.number, "finished", choice=choice, reason=finish.reason)

    def _account(self, plan: Plan) -> None:
        for sequence in plan.preempted:
            self._job_of[sequence].metrics.preemptions += 1
            self._totals.preemptions += 1
            if self._trace:
                self._trace.mark(self._job_of[sequence].number, "preempted")
        for sequence in plan.admitted:
            job = self._job_of[sequence]
            if job.metrics.queue_wait is None:
                job.metrics.queue_wait = time.time() - job.metrics.arrival_time
                job.cached_tokens = sequence.computed
                self._totals.prompt_tokens += len(sequence.tokens)
                self._totals.cached_tokens += sequence.computed
                if self._trace:
                    self._trace.span(
                        job.number, "queued", job.metrics.arrival_time, cached=job.cached_tokens
                    )
