"""The open requests and their sequences: what each asks of a step, and what its results do to it.

A drawn token enters its sequence as a placeholder, until its result comes. Tokens that the rules
force join the sequence as soon as they are known, and the next step scores them all.
"""

import itertools
import logging
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tokenmill.backends.interface import Pick, Picked
from tokenmill.engine.beams import BeamSearch
from tokenmill.engine.interface import Request, Sink, failure
from tokenmill.engine.kv_transfer import Transfers
from tokenmill.engine.readiness import Readiness
from tokenmill.engine.request_state import Job
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.planner import Planner
from tokenmill.engine.stats import Accounts
from tokenmill.options import Options
from tokenmill.outputs import RequestMetrics
from tokenmill.sampling.constraints import Rollback
from tokenmill.sampling.finish import Finish, Limits, length_limit
from tokenmill.sampling.sampling_state import Progress
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_NOT_FINITE = Finish("error", detail="the model's logits are not finite")
_MOST_JUMPED = 256  # Forced tokens that join a sequence in one step.
_HANDED_OVER = Finish("length", detail="handed_over")


@dataclass(slots=True)
class Owed:
    """A sequence's share of a step's picks: scores of known tokens, then each choice's draw."""

    job: Job
    sequence: Sequence
    scores: int
    scored_choice: int | None  # Whose forced tokens those are. None for the prompt.
    choices: list[int]
    ends_request: bool  # It has read its prompt, and asks for no tokens.


class Roster:
    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        limits: Limits,
        options: Options,
        accounts: Accounts,
        transfers: Transfers,
        planner: Planner | None,
    ) -> None:
        self._scheduler, self._tokenizer, self._limits = scheduler, tokenizer, limits
        self._accounts, self._transfers, self._planner = accounts, transfers, planner
        self._model = scheduler.pool.journal.model if options.enable_prefix_caching else None
        self._jumps, self._seeds = options.jump_forward, random.Random(options.seed)
        self._arrivals = itertools.count()
        self.jobs: dict[str, Job] = {}
        self.job_of: dict[Sequence, Job] = {}
        self.searches: dict[Job, BeamSearch] = {}
        self.readiness = Readiness()
        self._drawn: dict[Sequence, Job] = {}  # Steered ones, whose forced tokens are yet to join.

    def add(self, request: Request, sink: Sink, arrival_time: float) -> None:
        params, number = request.params, next(self._arrivals)
        # As in vLLM, a seed of -1 is no seed.
        seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else int(params.seed or 0)
        metrics, choices = RequestMetrics(arrival_time), dict.fromkeys(request.choices)
        self.jobs[request.id] = job = Job(request, sink, metrics, seed, number, choices)
        try:
            self._start(job)
        except BaseException as error:
            self._fail(job, error)

    def _start(self, job: Job) -> None:
        request = job.request
        if self._accounts.trace:
            self._accounts.trace.name(job.number, request.label or request.id)
        if request.record:  # Its choices have parted already, and share through the prefix cache.
            job.begin(self._limits, self._tokenizer)
        if request.source:
            self._transfers.pull(job, job.sequence(self._model, 0, []), request.source)
        else:
            self.enqueue(job)

    def enqueue(self, job: Job) -> None:
        request, params = job.request, job.request.params
        for choice, progress in (request.record or {0: Progress()}).items():
            self._scheduler.add(sequence := job.sequence(self._model, choice, progress.tokens))
            job.open[choice], self.job_of[sequence] = sequence, job
        if params.use_beam_search and params.max_tokens != 0:
            job.open[0] = None
            self.searches[job] = BeamSearch(
                request,
                request.within(self._limits),
                sequence,
                self._scheduler,
                lambda beam: self.job_of.update({beam: job}),
                self._remove,
            )

    def end(self, request_ids: list[str] | None, finish: Finish) -> None:
        """Ends these requests, or all."""
        for request_id in list(self.jobs) if request_ids is None else request_ids:
            if job := self.jobs.get(request_id):
                if search := self.searches.pop(job, None):
                    search.close()
                for choice in list(job.open):
                    self._emit(job, choice, None, finish)

    def pick(self, sequence: Sequence, rows: range, picks: list[Pick]) -> Owed | None:
        """Adds a sequence's picks, and moves it on as far as is known without their results.

        None if its request has failed, or if it sits the step out with nothing to score.
        """
        if not (job := self.job_of.get(sequence)):
            return None
        before = len(picks)
        try:
            return self._pick(job, sequence, rows, picks)
        except BaseException as error:
            del picks[before:]
            self._fail(job, error)
            return None

    def _fail(self, job: Job, error: BaseException) -> None:
        """Ends just the request whose own rules raised. A panic in Rust is no `Exception`."""
        logger.error("a request failed, and ends with an error", exc_info=error)
        self.end([job.request.id], failure(error))

    def _pick(self, job: Job, sequence: Sequence, rows: range, picks: list[Pick]) -> Owed | None:
        if len(rows) == sequence.gap:
            if self.readiness.may_draw(sequence, job):
                self._drawn.pop(sequence, None)
            elif not (rows := rows[:-1]):
                return None
        scored_choice = sequence.rank.choice if job.choices else None
        scores = job.scores(sequence, len(rows), rows.start)
        picks += scores
        sequence.advance(len(rows), self._scheduler.pool)
        whole = not sequence.gap
        ends = whole and job.request.params.max_tokens == 0
        if sequence.needs_logits_from is not None:
            sequence.needs_logits_from = None if whole else sequence.needs_logits_from + len(scores)
        if search := self.searches.get(job):
            picks += [search.pick(rows[-1])] * whole
            return Owed(job, sequence, len(scores), None, [0] * whole, False)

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
        return Owed(job, sequence, len(scores), scored_choice, list(draws), ends)

    def _draws(self, job: Job, sequence: Sequence, row: int) -> dict[int, Pick]:
        """A pick for each choice that takes its next token from this sequence's last row."""
        if job.choices:
            return job.draws([sequence.rank.choice], row)
        job.begin(self._limits, self._tokenizer)
        return job.draws(list(job.open), row)

    def finish(self, share: Owed, results: Iterator[Picked | None]) -> None:
        """Takes the results of a sequence's picks."""
        scored = list(itertools.islice(results, share.scores))
        drawn = {choice: next(results) for choice in share.choices}
        if not share.job.open:  # It was aborted while the step ran.
            return
        try:
            self._finish(share, scored, drawn)
        except BaseException as error:
            self._fail(share.job, error)

    def _finish(
        self, share: Owed, scored: list[Picked | None], drawn: dict[int, Picked | None]
    ) -> None:
        job, request = share.job, share.job.request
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
                request.params, len(request.prompt), request.within(self._limits)
            )
            return self.end([request.id], finish)

        for index, picked in drawn.items():
            if picked and job.metrics.time_to_first_token is None:
                job.metrics.time_to_first_token = time.time() - job.metrics.arrival_time
            if job in self.searches and picked:
                self.searches[job].take(share.sequence, picked)
            elif job in self.searches:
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
            job.lease = self._transfers.publish(job, job.sequence(self._model, 0, []))
            self.end([job.request.id], _HANDED_OVER)

    def _take(self, job: Job, index: int, picked: Picked) -> None:
        """Moves a choice on by a drawn token."""
        choice, sequence = job.choices[index], job.open[index]
        outcome = choice.rules.advance(picked.token)
        if sequence:
            sequence.tokens[-1] = picked.token
        if isinstance(outcome, Rollback):
            assert sequence, "a choice's last token is not retried"
            job.take_back(index, outcome.length)
            shorter = self._scheduler.truncate(sequence, len(job.request.prompt) + outcome.length)
            job.open[index], self.job_of[shorter] = shorter, self.job_of.pop(sequence)
            self.forget(sequence)
            self.readiness.forget(sequence)
            return
        self._emit(job, index, picked, outcome)
        if sequence and not outcome and job.request.guide:
            self._drawn[sequence] = job

    def settle(self, *, masks: bool) -> None:
        """Starts the grammars' work on the tokens just drawn, and adds the tokens that they force.

        It waits only a moment for those, or with `masks` for the masks too.
        """
        self.readiness.prepare(self._drawn.items())
        self.readiness.wait(masks=masks)
        drawn = list(self._drawn.items())
        for sequence, job in drawn:
            if sequence in self._drawn and self.readiness.has_forced(sequence):
                del self._drawn[sequence]
                try:
                    self._jump(job, sequence)
                except BaseException as error:
                    self._fail(job, error)
        # Forced tokens may have led into another grammar.
        self.readiness.prepare(pair for pair in drawn if pair[0] in self.job_of)

    def _jump(self, job: Job, sequence: Sequence) -> None:
        """Any forced token that is left out is drawn by a later step."""
        if not self._jumps or self.readiness.error(sequence):
            return
        choice, drawn = job.choices[sequence.rank.choice], len(sequence.tokens) - 1
        rules = choice.rules
        for _ in range(min(sequence.room(self._scheduler.pool), _MOST_JUMPED)):
            if choice.end or not rules.knows_forced or (token := rules.forced()) is None:
                break
            sequence.tokens.append(token)
            sequence.needs_logits_from = drawn
            if isinstance(finish := rules.advance(token), Finish):
                choice.end = len(sequence.tokens) - len(job.request.prompt), finish

    def search(self, job: Job) -> None:
        """Moves a beam search on. Its choices are known only at the end."""
        if (search := self.searches[job]).advance():
            for index, (_, path, finish) in enumerate(search.finished):
                for length, picked in enumerate(path, 1):
                    self._emit(job, index, picked, finish if length == len(path) else None)
            del self.searches[job]
            self.end([job.request.id], Finish("error", detail="too few tokens for so many beams"))

    def _fork(self, job: Job, parent: Sequence, choice: int) -> Sequence:
        job.open[choice] = child = self._scheduler.fork(parent, choice)
        self.job_of[child] = job
        return child

    def _release(self, job: Job, choice: int) -> None:
        if sequence := job.open[choice]:
            self._remove(sequence)
            job.open[choice] = None

    def _remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        del self.job_of[sequence]
        self._drawn.pop(sequence, None)
        self.readiness.forget(sequence)
        self.forget(sequence)

    def forget(self, sequence: Sequence) -> None:
        if self._planner:
            self._planner.forget(sequence)

    def _emit(self, job: Job, choice: int, picked: Picked | None, finish: Finish | None) -> None:
        request = job.request
        if finish:
            self._release(job, choice)
        self._accounts.totals.generated_tokens += picked is not None
        job.emit(choice, picked, finish)
        if finish:  # Only now, so that a choice whose end could not be sent is ended again.
            del job.open[choice]
            if not job.open:
                del self.jobs[request.id]
            self._accounts.mark(job.number, "finished", choice=choice, reason=finish.reason)
