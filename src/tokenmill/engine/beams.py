"""Beam search, as transformers does it. Beams are ordinary sequences, and share steps with all."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill import numerics
from tokenmill.backends.interface import SampledToken, SampleRequest
from tokenmill.engine.interface import Request
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.sampling.finish import Finish, Limits, ending_tokens, length_limit, output_rules


@dataclass(eq=False)
class _Beam:
    """An output that the search still follows."""

    sequence: Sequence
    path: list[SampledToken]
    logprob: float
    next_tokens: list[tuple[int, float]] | None = None  # The likeliest, once its step has run.
    forced: SampledToken | None = None  # The next token, if the model's rules leave no choice.
    scheduled: bool = True


class Finished(NamedTuple):
    """An output that has ended, with its score after the length penalty."""

    score: float
    path: list[SampledToken]
    finish: Finish


class BeamSearch:
    """One request's search. `enter` and `leave` hear of each sequence that it starts or ends."""

    def __init__(
        self,
        request: Request,
        limits: Limits,
        first: Sequence,
        scheduler: Scheduler,
        enter: Callable[[Sequence], None],
        leave: Callable[[Sequence], object],
    ) -> None:
        self._params = params = request.params
        self._scheduler, self._enter, self._leave = scheduler, enter, leave
        turn_ends = (
            request.constraint_spec.turn_ends(params.ignore_eos) if request.constraint_spec else ()
        )
        self._endings = ending_tokens(params, limits, turn_ends)
        self._most, self._at_limit = length_limit(params, len(request.prompt), limits)
        self._suppressed, self._suppressed_first = limits.suppressed, limits.suppressed_first
        self._rules, self._end_tokens = output_rules(params, limits), limits.end_tokens
        self._prompt = request.prompt
        self._beams = {first: _Beam(first, [], 0.0)}
        self._numbers = itertools.count(1)  # No two sequences may have one place in the queue.
        self._length = 0
        self.finished: list[Finished] = []  # The best first.

    def sample_request(self, sequence: Sequence, row: int) -> SampleRequest:
        """Enough tokens to fill the width, even if every ending and suppressed one is there."""
        spare = len(self._endings) + len(self._suppressed) + len(self._suppressed_first)
        spare += len(self._ruled_out(self._beams[sequence]))
        top = max(self._params.n + spare, self._params.logprobs or 0)
        return SampleRequest(row, self._forced(self._length + 1) or 0, top)

    def take(self, sequence: Sequence, sampled: SampledToken) -> None:
        self._beams[sequence].next_tokens = sampled.top
        if self._forced(self._length + 1) is not None:
            self._beams[sequence].forced = sampled._replace(
                top=sampled.top[: self._params.logprobs or 0]
            )

    def _forced(self, length: int) -> int | None:
        """The token that brings the output to this length, if the model's rules force one."""
        return self._rules.forced(len(self._prompt) + length - 1, length >= self._most)

    def _ruled_out(self, beam: _Beam) -> list[int]:
        output = beam.sequence.tokens[len(self._prompt) :]
        return self._rules.banned(self._prompt, output, self._end_tokens)

    def advance(self) -> bool:
        """Moves on by a token, if every beam has had its step. True once the search is over."""
        beams = list(self._beams.values())
        late = [beam for beam in beams if beam.next_tokens is None]
        if late:
            # One that waits for room may need the blocks of those that wait for it.
            crowded = not all(beam.sequence.blocks for beam in late)
            self._drop([b for b in beams if b not in late and (crowded or b.sequence.uncomputed)])
            return False
        self._length += 1
        going = self._force(beams) if beams[0].forced else self._choose(beams)
        self.finished = sorted(self.finished, key=lambda one: -one.score)[: self._params.n]
        over = not going or self._cannot_improve(going[0][0])
        self._beams = {}
        if not over:
            for logprob, parent, sampled in going:
                child = self._fork(parent, sampled.token)
                self._beams[child] = _Beam(child, [*parent.path, sampled], logprob)
        self._drop(beams)
        return over

    def close(self) -> None:
        self._drop(list(self._beams.values()))

    def _force(self, beams: list[_Beam]) -> list[tuple[float, _Beam, SampledToken]]:
        """A forced token costs a beam nothing."""
        going = [(beam.logprob, beam, beam.forced) for beam in beams if beam.forced]
        if self._length < self._most:
            return going
        for total, beam, sampled in going:
            self.finished.append(
                Finished(self._score(total), [*beam.path, sampled], self._at_limit)
            )
        return []

    def _choose(self, beams: list[_Beam]) -> list[tuple[float, _Beam, SampledToken]]:
        """The best that go on. An ending counts only if it is among the very best."""
        params, going = self._params, list[tuple[float, _Beam, SampledToken]]()
        banned = {*self._suppressed, *(self._suppressed_first if self._length == 1 else ())}
        banned.update(self._endings if self._length <= params.min_tokens else ())
        ruled_out = {beam: self._ruled_out(beam) for beam in beams}
        candidates = [
            (beam.logprob + logprob, beam, rank, token, logprob)
            for beam in beams
            for rank, (token, logprob) in enumerate(beam.next_tokens or (), 1)
            if token not in banned and token not in ruled_out[beam]
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        at_limit = self._at_limit if self._length >= self._most else None
        for place, (total, beam, rank, token, logprob) in enumerate(candidates):
            if len(going) == params.n:
                break
            sampled = SampledToken(
                token, logprob, rank, (beam.next_tokens or [])[: params.logprobs or 0]
            )
            if not (finish := self._endings.get(token, at_limit)):
                going.append((total, beam, sampled))
            elif place < params.n:
                self.finished.append(Finished(self._score(total), [*beam.path, sampled], finish))
        return going

    def _score(self, logprob: float) -> float:
        return logprob / numerics.power(self._length, self._params.length_penalty)

    def _cannot_improve(self, best: float) -> bool:
        if len(self.finished) < self._params.n:
            return False
        return self._rules.early_stopping or self._score(best) <= self.finished[-1].score

    def _fork(self, parent: _Beam, token: int) -> Sequence:
        child = self._scheduler.fork(parent.sequence, next(self._numbers))
        child.tokens.append(token)
        self._enter(child)
        return child

    def _drop(self, beams: list[_Beam]) -> None:
        for beam in beams:
            if beam.scheduled:
                beam.scheduled = False
                self._leave(beam.sequence)
