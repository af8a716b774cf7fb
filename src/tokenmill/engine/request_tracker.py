"""The open requests and their sequences: what each asks of a step, and what its results do to it.

A drawn token enters its sequence as pending, until its result comes. Tokens that a grammar
forces join the sequence as soon as they are known, and the next step scores them all.
"""

import itertools
import logging
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tokenmill.backends.interface import SampledToken, SampleRequest
from tokenmill.engine.beams import BeamSearch
from tokenmill.engine.interface import Request, Sink, WeightsLabel, failure
from tokenmill.engine.kv_transfer import KVTransfers
from tokenmill.engine.readiness import Readiness
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.planner import DraftPlanner
from tokenmill.engine.stats import StatsCollector
from tokenmill.options import Options
from tokenmill.outputs import RequestMetrics
from tokenmill.sampling.constraints import Rollback
from tokenmill.sampling.finish import Finish, Limits, length_limit
from tokenmill.sampling.sampling_state import Progress
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.identity import MIXED

logger = logging.getLogger(__name__)

_NOT_FINITE = Finish("error", detail="the model's logits are not finite")
_MOST_JUMPED = 256  # Forced tokens that join a sequence in one step.
_HANDED_OVER = Finish("length", detail="handed_over")


@dataclass(slots=True)
class PendingSample:
    """A sequence's share of a step's samples: scores of known tokens, then each choice's draw."""

    state: RequestState
    sequence: Sequence
    scores: int
    scored_choice: int | None  # Whose forced tokens those are. None for the prompt.
    choices: list[int]
    ends_request: bool = False  # It has read its prompt, and asks for no tokens.


# Most sequences only decode: one row gives one draw. The request and the choice then say it all.
Pending = PendingSample | tuple[RequestState, int]


class RequestTracker:
    """The engine's open requests. It turns their rows into samples, and samples into events."""

    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        limits: Limits,
        options: Options,
        collector: StatsCollector,
        transfers: KVTransfers,
    ) -> None:
        self._scheduler, self._tokenizer, self._limits = scheduler, tokenizer, limits
        self._collector, self._transfers = collector, transfers
        self.planner: DraftPlanner | None = None
        self._weights = WeightsLabel()
        model = scheduler.cache.full.event_log.model
        self._model = model if options.enable_prefix_caching else None
        self._jumps, self._seeds = options.jump_forward, random.Random(options.seed)
        self._arrivals = itertools.count()
        self.states: dict[str, RequestState] = {}
        self.state_of: dict[Sequence, RequestState] = {}
        self.searches: dict[RequestState, BeamSearch] = {}
        self.readiness = Readiness()
        self._awaiting_forced: dict[Sequence, RequestState] = {}  # Constrained, and just drawn.

    def add(self, request: Request, sink: Sink, arrival_time: float) -> None:
        params, number = request.params, next(self._arrivals)
        seed = params.seed
        if seed is None or seed == -1:  # As in vLLM, -1 is no seed.
            seed = self._seeds.getrandbits(64)
        metrics, choices = RequestMetrics(arrival_time), dict.fromkeys(request.choices)
        state = RequestState(
            request, sink, metrics, int(seed), number, choices, self._limits, self._weights
        )
        self.states[request.id] = state
        try:
            if self._collector.trace:
                self._collector.trace.name(number, request.label or request.id)
            if request.resume_from:  # Its choices have parted, and share through the prefix cache.
                state.begin(self._tokenizer)
            if (remote := request.remote_blocks) and self._transfers.backend:
                self._transfers.pull(state, state.sequence(self._model, 0, []), remote)
            else:
                self.enqueue(state)
        except BaseException as error:
            self._fail(state, error)

    def enqueue(self, state: RequestState) -> None:
        request, params = state.request, state.request.params
        for choice, progress in (request.resume_from or {0: Progress()}).items():
            self._scheduler.add(sequence := state.sequence(self._model, choice, progress.tokens))
            state.open[choice], self.state_of[sequence] = sequence, state
        if params.use_beam_search and params.max_tokens != 0:
            state.open[0] = None
            self.searches[state] = BeamSearch(
                request,
                request.within(self._limits),
                sequence,
                self._scheduler,
                lambda beam: self.state_of.update({beam: state}),
                self._remove,
            )

    def end(self, request_ids: list[str] | None, finish: Finish) -> None:
        """Ends these requests, or all."""
        for request_id in list(self.states) if request_ids is None else request_ids:
            if state := self.states.get(request_id):
                if search := self.searches.pop(state, None):
                    search.close()
                for choice in list(state.open):
                    self._emit(state, choice, None, finish)

    def relabel(self, weights: WeightsLabel) -> None:
        """The tokens from now on are of these weights."""
        self._weights = weights
        for state in self.states.values():
            is_mixed = state.choices and state.weights.fingerprint != weights.fingerprint
            state.weights = weights._replace(fingerprint=MIXED) if is_mixed else weights

    def give_up_blocks(self) -> None:
        """Preempts every sequence. A request that has drawn no token starts over."""
        for state in [state for state in self.states.values() if not state.choices]:
            if search := self.searches.pop(state, None):
                search.close()
            self._release(state, 0)
            state.prompt_scores = []
            self.enqueue(state)
        for sequence in self._scheduler.preempt_all():
            self.forget_drafts(sequence)

    def request_samples(
        self, rows: dict[Sequence, range]
    ) -> tuple[list[Pending], list[SampleRequest]]:
        """Also moves the sequences on as far as is known without the results."""
        pending, samples, cache = list[Pending](), list[SampleRequest](), self._scheduler.cache
        for sequence, own in rows.items():
            if not (state := self.state_of.get(sequence)):
                continue
            before, choice = len(samples), state.choices.get(index := sequence.order.choice)
            try:
                if (  # It only decodes, so the request of its last draw serves again.
                    choice
                    and (sample := choice.sample)
                    and sequence.needs_logits_from is None
                    and sequence.computed + 1 == len(sequence.tokens)
                    and not (choice.sampling.on_last_token or state.request.hands_over)
                ):
                    if choice.sampling.is_plain or self._may_draw(state, sequence):
                        sequence.advance(1, cache)
                        sequence.tokens.append(~before)  # Pending that result.
                        sample.row, sample.token = own.start, choice.sampling.redraw(sample.token)
                        samples.append(sample)
                        pending.append((state, index))
                elif one := self._request_samples(state, sequence, own, samples):
                    pending.append(one)
            except BaseException as error:
                del samples[before:]
                self._fail(state, error)
        return pending, samples

    def _fail(self, state: RequestState, error: BaseException) -> None:
        """Ends just the request whose own sampling raised. A panic in Rust is no `Exception`."""
        logger.error("a request failed, and ends with an error", exc_info=error)
        self.end([state.request.id], failure(error))

    def _may_draw(self, state: RequestState, sequence: Sequence) -> bool:
        if may_draw := self.readiness.may_draw(sequence, state):
            self._awaiting_forced.pop(sequence, None)
        return may_draw

    def _request_samples(
        self, state: RequestState, sequence: Sequence, rows: range, samples: list[SampleRequest]
    ) -> PendingSample | None:
        """Adds to `samples`. None if the sequence sits the step out, with nothing to score."""
        sits_out = len(rows) == sequence.uncomputed and not self._may_draw(state, sequence)
        if sits_out and not (rows := rows[:-1]):
            return None
        scored_choice = sequence.order.choice if state.choices else None
        scores = state.scores(sequence, len(rows), rows.start)
        samples += scores
        sequence.advance(len(rows), self._scheduler.cache)
        is_last_chunk = not sequence.uncomputed
        ends = is_last_chunk and state.request.params.max_tokens == 0
        if (first := sequence.needs_logits_from) is not None:
            sequence.needs_logits_from = None if is_last_chunk else first + len(scores)
        if search := self.searches.get(state):
            if is_last_chunk:
                samples.append(search.sample_request(sequence, rows[-1]))
            return PendingSample(state, sequence, len(scores), None, [0] if is_last_chunk else [])

        draws = self._draws(state, sequence, rows[-1]) if is_last_chunk and not ends else {}
        going_on = [choice for choice in draws if not state.choices[choice].sampling.on_last_token]
        # All forks come first, while the parent still holds just the prompt.
        twins = {choice: self._own_sequence(state, sequence, choice) for choice in going_on}
        for choice, sample in draws.items():
            if choice in twins:
                twins[choice].tokens.append(~len(samples))  # Pending that result.
            samples.append(sample)
        if is_last_chunk and not twins:
            self._release(state, sequence.order.choice)
        return PendingSample(state, sequence, len(scores), scored_choice, list(draws), ends)

    def _draws(self, state: RequestState, sequence: Sequence, row: int) -> dict[int, SampleRequest]:
        """A request for each choice that takes its next token from this sequence's last row."""
        if state.choices:
            return state.draws([sequence.order.choice], row)
        state.begin(self._tokenizer)
        return state.draws(list(state.open), row)

    def finish(self, pending: list[Pending], results: Iterator[SampledToken | None]) -> None:
        """Gives each sequence its own results. A request may have ended while the step ran."""
        for one in pending:
            try:
                if isinstance(one, tuple):
                    (state, index), sampled = one, next(results)
                    if state.open:
                        self._take(state, index, sampled)
                else:
                    state = one.state
                    self._finish(one, results)
            except BaseException as error:
                self._fail(state, error)

    def _finish(self, pending: PendingSample, results: Iterator[SampledToken | None]) -> None:
        scored = list(itertools.islice(results, pending.scores))
        drawn = {choice: next(results) for choice in pending.choices}
        state, request = pending.state, pending.state.request
        if not state.open:
            return
        if None in scored:
            return self.end([request.id], _NOT_FINITE)
        if pending.scored_choice is None:
            state.prompt_scores += filter(None, scored)
        else:
            choice = state.choices[pending.scored_choice]
            for sampled in scored:
                self._emit(state, pending.scored_choice, sampled, choice.next_finish())
        if pending.ends_request:
            limits = request.within(self._limits)
            _, finish = length_limit(request.params, len(request.prompt), limits)
            return self.end([request.id], finish)

        for index, sampled in drawn.items():
            if sampled and state.metrics.time_to_first_token is None:
                state.metrics.time_to_first_token = time.time() - state.metrics.arrival_time
            if state not in self.searches:
                self._take(state, index, sampled)
            elif sampled:
                self.searches[state].take(pending.sequence, sampled)
            else:
                self.end([request.id], _NOT_FINITE)
        if request.hands_over and state.has_sent:
            self._hand_over(state)

    def _hand_over(self, state: RequestState) -> None:
        self._collector.transfer(state.number, "prefilled")
        if state.open:
            state.lease = self._transfers.publish(state, state.sequence(self._model, 0, []))
            self.end([state.request.id], _HANDED_OVER)

    def _take(self, state: RequestState, index: int, sampled: SampledToken | None) -> None:
        """Moves a choice on by a drawn token."""
        if not sampled:
            return self._emit(state, index, None, _NOT_FINITE)
        choice, sequence = state.choices[index], state.open[index]
        outcome = choice.sampling.advance(sampled.token)
        if sequence:
            sequence.tokens[-1] = sampled.token
        if not outcome:
            self._collector.totals.generated_tokens += 1
            state.emit(index, sampled, None)
            if sequence and state.request.constraint_spec:
                self._awaiting_forced[sequence] = state
        elif isinstance(outcome, Rollback):
            assert sequence, "a choice's last token is not retried"
            state.take_back(index, outcome.length)
            shorter = self._scheduler.truncate(sequence, len(state.request.prompt) + outcome.length)
            state.open[index], self.state_of[shorter] = shorter, self.state_of.pop(sequence)
            self.forget_drafts(sequence)
            self.readiness.forget(sequence)
        else:
            self._emit(state, index, sampled, outcome)

    def advance_grammars(self, *, masks: bool) -> None:
        """Starts the grammars' work on the tokens just drawn, and adds the tokens that they force.

        It waits only a moment for those, or with `masks` for the masks too.
        """
        self.readiness.prepare(self._awaiting_forced.items())
        self.readiness.wait(masks=masks)
        drawn = list(self._awaiting_forced.items())
        for sequence, state in drawn:
            if sequence in self._awaiting_forced and self.readiness.has_forced(sequence):
                del self._awaiting_forced[sequence]
                try:
                    self._jump_forward(state, sequence)
                except BaseException as error:
                    self._fail(state, error)
        # Forced tokens may have led into another grammar.
        self.readiness.prepare(pair for pair in drawn if pair[0] in self.state_of)

    def _jump_forward(self, state: RequestState, sequence: Sequence) -> None:
        """Any forced token that is left out is drawn by a later step."""
        if not self._jumps or self.readiness.error(sequence):
            return
        choice, drawn = state.choices[sequence.order.choice], len(sequence.tokens) - 1
        sampling = choice.sampling
        for _ in range(min(sequence.room(self._scheduler.cache), _MOST_JUMPED)):
            if choice.end or not sampling.knows_forced or (token := sampling.forced()) is None:
                break
            sequence.tokens.append(token)
            sequence.needs_logits_from = drawn
            if isinstance(finish := sampling.advance(token), Finish):
                choice.end = len(sequence.tokens) - len(state.request.prompt), finish

    def advance_searches(self) -> None:
        """Moves the beam searches on. Their choices are known only at the end."""
        for state, search in list(self.searches.items()):
            if not search.advance():
                continue
            for index, (_, path, finish) in enumerate(search.finished):
                for length, sampled in enumerate(path, 1):
                    self._emit(state, index, sampled, finish if length == len(path) else None)
            del self.searches[state]
            self.end([state.request.id], Finish("error", detail="too few tokens for so many beams"))

    def _own_sequence(self, state: RequestState, parent: Sequence, choice: int) -> Sequence:
        """The choice's sequence. If it has none yet, it forks from `parent`."""
        if not (own := state.open[choice]):
            state.open[choice] = own = self._scheduler.fork(parent, choice)
            self.state_of[own] = state
        return own

    def _release(self, state: RequestState, choice: int) -> None:
        if sequence := state.open[choice]:
            self._remove(sequence)
            state.open[choice] = None

    def _remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        del self.state_of[sequence]
        self._awaiting_forced.pop(sequence, None)
        self.readiness.forget(sequence)
        self.forget_drafts(sequence)

    def forget_drafts(self, sequence: Sequence) -> None:
        if self.planner:
            self.planner.forget(sequence)

    def _emit(
        self, state: RequestState, choice: int, sampled: SampledToken | None, finish: Finish | None
    ) -> None:
        if finish:
            self._release(state, choice)
        self._collector.totals.generated_tokens += sampled is not None
        state.emit(choice, sampled, finish)
        if finish:  # Only now, so that a choice whose end could not be sent is ended again.
            del state.open[choice]
            if not state.open:
                del self.states[state.request.id]
            self._collector.mark(state.number, "finished", choice=choice, reason=finish.reason)
