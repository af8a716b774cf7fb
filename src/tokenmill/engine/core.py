"""The step: schedule, run, finish.

A drawn token enters its sequence as a placeholder. So a backend that runs ahead can start the next
step's `forward` before this one finishes. Its `sample` waits, since the rules need the token.

Tokens that the rules force join the sequence at once, and the next step scores them all.

Guesses never join it. They are rows at the end of its span, and one that comes true is a step whose
`forward` has already run. So the rules see the same calls with guesses as without.
"""

import contextlib
import copy
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tokenmill.backends.contract import Backend, Batch, Pick, Picked, Results
from tokenmill.engine.accounts import Accounts
from tokenmill.engine.batching import Tiles, assemble
from tokenmill.engine.beams import BeamSearch
from tokenmill.engine.interface import Request, Sink, Stats
from tokenmill.engine.job import Job
from tokenmill.engine.scheduler import Plan, Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.drafter import agreeing
from tokenmill.engine.speculation.planner import Planner
from tokenmill.engine.trace import Trace
from tokenmill.engine.transfers import Transfers
from tokenmill.options import Options
from tokenmill.outputs import RequestMetrics
from tokenmill.sampling.finish import Finish, Limits, length_limit
from tokenmill.sampling.rules import Progress, Rules
from tokenmill.sampling.steering import Rollback
from tokenmill.text.tokenizer import Tokenizer

_NOT_FINITE = Finish("error", detail="the model's logits are not finite")
_HANDED_OVER = Finish("length", detail="handed_over")


@dataclass(slots=True)
class _Owed:
    """A sequence's share of a step's picks: scores of known tokens, then each choice's draw."""

    job: Job
    sequence: Sequence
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
        trace: Trace | None,
        planner: Planner | None,
        tiles: Tiles | None,
        identity: str,
    ) -> None:
        self._backend, self._scheduler, self._tokenizer = backend, scheduler, tokenizer
        self._options, self._journal, self._trace = options, scheduler.pool.journal, trace
        self.limits, self._planner, self._tiles = limits, planner, tiles
        self._seeds = random.Random(options.seed)
        self._arrivals = itertools.count()
        self._jobs: dict[str, Job] = {}
        self._job_of: dict[Sequence, Job] = {}
        self._searches: dict[Job, BeamSearch] = {}
        self._last_rows: dict[Sequence, range] = {}  # Those that the last step computed and kept.
        self._model = self._journal.model if options.enable_prefix_caching else None
        self._accounts = Accounts(scheduler.pool.size, trace)
        self.transfers = Transfers(scheduler.pool, backend, self._accounts, identity)
        self._unfinished: tuple[list[_Owed], Results] | None = None
        self._masker = ThreadPoolExecutor(1, "tokenmill-masks")

    @property
    def busy(self) -> bool:
        return bool(self._jobs) or self.transfers.busy

    def stats(self) -> Stats:
        stats, scheduler = copy.copy(self._accounts.totals), self._scheduler
        stats.used_blocks = scheduler.pool.size - scheduler.pool.free
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        stats.waiting += len(self.transfers.pulls)
        return stats

    def add(self, request: Request, sink: Sink, arrival_time: float) -> None:
        params, number = request.params, next(self._arrivals)
        # As in vLLM, a seed of -1 is no seed.
        seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else int(params.seed or 0)
        metrics, choices = RequestMetrics(arrival_time), dict.fromkeys(request.choices)
        self._jobs[request.id] = job = Job(request, sink, metrics, seed, number, choices)
        if self._trace:
            self._trace.name(job.number, request.label or request.id)
        if request.record:  # Its choices have parted already, and share through the prefix cache.
            job.begin(self.limits, self._tokenizer)
        if request.source:
            self.transfers.pull(job, job.sequence(self._model, 0, []), request.source)
        else:
            self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        request, params = job.request, job.request.params
        for choice, progress in (request.record or {0: Progress()}).items():
            job.open[choice] = sequence = job.sequence(self._model, choice, progress.tokens)
            self._job_of[sequence] = job
            self._scheduler.add(sequence)
        if params.use_beam_search and params.max_tokens != 0:
            job.open[0] = None
            self._searches[job] = BeamSearch(
                request,
                request.within(self.limits),
                sequence,
                self._scheduler,
                lambda beam: self._job_of.update({beam: job}),
                self._remove,
            )

    def end(self, request_ids: list[str] | None, finish: Finish) -> None:
        """Ends these requests, or all."""
        for request_id in list(self._jobs) if request_ids is None else request_ids:
            if job := self._jobs.get(request_id):
                if search := self._searches.pop(job, None):
                    search.close()
                for choice in list(job.open):
                    self._emit(job, choice, None, finish)

    def close(self) -> None:
        self._masker.shutdown()
        self.transfers.close()
        self._journal.reset()
        if self._trace:
            self._trace.close()

    def step(self) -> bool:
        for job in self.transfers.tend() if self.transfers.busy else ():
            self._enqueue(job)
        planner = self._planner if self._planner and self._planner.due() else None
        if planner:
            self._finish_step()
        plan = self._scheduler.schedule()
        self._accounts.plan(plan, self._job_of)
        for sequence in plan.preempted:
            self._forget(sequence)
        with self._trace.step(plan, self._job_of) if self._trace else contextlib.nullcontext():
            self._run(plan, self._draft(plan, planner) if planner else {})
        for sequence in plan.counts if planner else ():
            sequence.trim(self._scheduler.pool)
        for job in list(self._searches):
            self._search(job)
        return bool(plan.counts) or not self.transfers.busy

    def _run(self, plan: Plan, drafts: dict[Sequence, list[int]]) -> None:
        ahead, decoding = bool(self._unfinished), set(plan.counts.values()) == {1}
        batch, rows = assemble(plan, drafts, self._job_of, self._tiles)
        started = time.perf_counter()
        if rows:
            self._forward(batch, plan)
        self._finish_step()

        # The step before may just have ended some.
        self._last_rows = rows = {s: some for s, some in rows.items() if s in self._job_of}
        for job in {self._job_of[sequence] for sequence in rows}:
            job.metrics.steps += 1
            job.metrics.batch_size = max(job.metrics.batch_size, len(rows))
        while rows:
            picks = list[Pick]()
            owed = [self._pick(sequence, some, picks) for sequence, some in rows.items()]
            self._unfinished = owed, self._backend.sample(picks)
            if self._backend.runs_ahead and not batch.has_drafts and not self._searches:
                break
            self._finish_step()
            rows = self._accept(drafts)
        # Where this step waited for another, and another will wait for it, their times cancel.
        if self._planner and decoding and ahead == bool(self._unfinished):
            self._planner.costs.record(len(batch.tokens), time.perf_counter() - started)

    def _draft(self, plan: Plan, planner: Planner) -> dict[Sequence, list[int]]:
        """Only for a step in which all sequences draw, and whose blocks are all in place."""
        jobs = {sequence: self._job_of[sequence] for sequence in plan.counts}
        drawing = all(job.choices and plan.counts[s] == s.gap for s, job in jobs.items())
        ready = jobs and drawing and not plan.copies and not plan.recent_copies
        drafts = planner.propose(jobs, self._last_rows) if ready else {}
        if not drafts and (ready or len(jobs) > 1):  # A lone prompt loses nothing by waiting.
            planner.pause(len(jobs))
        self._accounts.totals.drafts += len(drafts)
        for sequence, tokens in drafts.items():
            jobs[sequence].metrics.drafted_tokens += len(tokens)
            self._accounts.totals.drafted_tokens += len(tokens)
        return drafts

    def _accept(self, drafts: dict[Sequence, list[int]]) -> dict[Sequence, range]:
        """The rows of the guesses that have just come true. `drafts` keeps those still open."""
        rows = {}
        for sequence in self._last_rows.keys() & drafts.keys() & self._job_of.keys():
            guessed, kept = drafts.pop(sequence), self._last_rows[sequence]
            if right := agreeing(guessed, sequence.tokens[sequence.computed :]):
                rows[sequence] = range(kept.stop, kept.stop + right)
                self._last_rows[sequence] = range(kept.start, kept.stop + right)
                self._job_of[sequence].metrics.accepted_tokens += right
                self._accounts.totals.accepted_tokens += right
            if right == sequence.gap:
                drafts[sequence] = guessed[right:]
        return dict(sorted(rows.items(), key=lambda item: item[1].start))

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

    def _pick(self, sequence: Sequence, rows: range, picks: list[Pick]) -> _Owed:
        """Adds a sequence's picks, and moves it on as far as is known without their results."""
        job = self._job_of[sequence]
        scored_choice = sequence.rank.choice if job.choices else None
        scores = job.scores(sequence, len(rows), rows.start)
        picks += scores
        sequence.advance(len(rows), self._scheduler.pool)
        whole = not sequence.gap
        ends = whole and job.request.params.max_tokens == 0
        if sequence.needs_logits_from is not None:
            sequence.needs_logits_from = None if whole else sequence.needs_logits_from + len(scores)
        if search := self._searches.get(job):
            picks += [search.pick(rows[-1])] * whole
            return _Owed(job, sequence, len(scores), None, [0] * whole, False)

        draws = self._draws(job, sequence, rows[-1]) if whole and not ends else {}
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
        return _Owed(job, sequence, len(scores), scored_choice, list(draws), ends)

    def _draws(self, job: Job, sequence: Sequence, row: int) -> dict[int, Pick]:
        """A pick for each choice that takes its next token from this sequence's last row."""
        if job.choices:
            return job.draws([sequence.rank.choice], row)
        job.begin(self.limits, self._tokenizer)
        return job.draws(list(job.open), row)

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
            _, finish = length_limit(
                request.params, len(request.prompt), request.within(self.limits)
            )
            return self.end([request.id], finish)

        for index, picked in drawn.items():
            if picked and job.metrics.time_to_first_token is None:
                job.metrics.time_to_first_token = time.time() - job.metrics.arrival_time
            if job in self._searches and picked:
                self._searches[job].take(share.sequence, picked)
            elif job in self._searches:
                self.end([request.id], _NOT_FINITE)
            elif picked:
                self._take(job, index, picked)
            else:
                self._emit(job, index, None, _NOT_FINITE)
        if request.hands_over and job.has_sent:
            self._hand_over(job)

    def _hand_over(self, job: Job) -> None:
        self._accounts.transfer(job.number, "prefilled")
        if job.open:
            job.lease = self.transfers.publish(job, job.sequence(self._model, 0, []))
            self.end([job.request.id], _HANDED_OVER)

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
            self._forget(sequence)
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

    def _search(self, job: Job) -> None:
        """Moves a beam search on. Its choices are known only at the end."""
        if (search := self._searches[job]).advance():
            for index, (_, path, finish) in enumerate(search.finished):
                for length, picked in enumerate(path, 1):
                    self._emit(job, index, picked, finish if length == len(path) else None)
            del self._searches[job]
            self.end([job.request.id], Finish("error", detail="too few tokens for so many beams"))

    def _fork(self, job: Job, parent: Sequence, choice: int) -> Sequence:
        job.open[choice] = child = self._scheduler.fork(parent, choice)
        self._job_of[child] = job
        return child

    def _release(self, job: Job, choice: int) -> None:
        if sequence := job.open[choice]:
            self._remove(sequence)
            job.open[choice] = None

    def _remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        del self._job_of[sequence]
        self._forget(sequence)

    def _forget(self, sequence: Sequence) -> None:
        if self._planner:
            self._planner.forget(sequence)

    def _emit(self, job: Job, choice: int, picked: Picked | None, finish: Finish | None) -> None:
        request = job.request
        if finish:
            self._release(job, choice)
            del job.open[choice]
            if not job.open:
                del self._jobs[request.id]
        self._accounts.totals.generated_tokens += picked is not None
        job.emit(choice, picked, finish)
        if finish:
            self._accounts.mark(job.number, "finished", choice=choice, reason=finish.reason)
