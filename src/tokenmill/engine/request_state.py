"""An open request, and the events that it sends."""

import collections
from dataclasses import dataclass, field, fields
from operator import attrgetter

from tokenmill.backends.interface import SampledToken, SampleRequest
from tokenmill.engine.coordinates import Coordinates
from tokenmill.engine.interface import Event, Request, Sink, WeightsLabel
from tokenmill.engine.sequence import QueueOrder, Sequence
from tokenmill.kv_cache.leases import Lease
from tokenmill.kv_cache.sources import SourceKey
from tokenmill.outputs import RequestMetrics
from tokenmill.sampling.constraints import Retries
from tokenmill.sampling.finish import Finish, Limits
from tokenmill.sampling.sampling_state import SamplingState
from tokenmill.text.tokenizer import Tokenizer

_METRICS = attrgetter(*(one.name for one in fields(RequestMetrics)))
_Held = tuple[SampledToken, Retries | None, str]  # With its weights' version.


@dataclass(slots=True)
class ChoiceState:
    """One of a request's `n` outputs, from the end of the prompt on."""

    sampling: SamplingState
    held: collections.deque[_Held] = field(default_factory=collections.deque)  # Not yet sent.
    scored: int = 0  # Tokens sent or held. Forced ones are in the sequence before they are scored.
    end: tuple[int, Finish] | None = None  # How many there will be, if a forced one ends it.
    sample: SampleRequest | None = None  # For its last draw. While it decodes, the next reuse it.

    def next_finish(self) -> Finish | None:
        """That of the next forced token to be scored."""
        return self.end[1] if self.end and self.end[0] == self.scored + 1 else None


@dataclass(eq=False)
class RequestState:
    """An open request. Choice 0 computes the prompt, and the others fork from it at its end."""

    request: Request
    sink: Sink
    metrics: RequestMetrics
    seed: int
    number: int  # In order of arrival.
    open: dict[int, Sequence | None]  # Choices that have not ended; None if not in the scheduler.
    limits: Limits
    weights: WeightsLabel
    choices: dict[int, ChoiceState] = field(default_factory=dict)  # From the prompt's end on.
    prompt_scores: list[SampledToken] = field(default_factory=list)
    cached_tokens: int = 0
    has_sent: bool = False
    has_slow_masks: bool = False
    lease: Lease | None = None
    leased_tokens: int = 0  # Those that another engine has computed for it.

    def sequence(self, model: str | None, choice: int, output: list[int]) -> Sequence:
        """`model` starts its keys. Without one, it stays out of the prefix cache."""
        request, source_key = self.request, None
        root = None if model is None else request.root(model)
        if given := request.encoder_input:
            source_key = SourceKey(root or b"%d" % self.number, given.length)
            if given.features is not None:
                root = None  # Or a long recording would leave blocks for each window.
        return Sequence(
            QueueOrder(request.priority, self.number, choice),
            request.prompt + output,
            root,
            needs_logits_from=0 if request.params.scores_prompt else None,
            extra_keys=request.extra_keys(),
            prompt_length=len(request.prompt),
            tenant=request.tenant,
            both_ways=tuple((p.places[0], p.places[-1] + 1) for p in request.pieces if p.both_ways),
            slots=1 if request.resume_from else request.params.n,
            coordinates=Coordinates.of(request.pieces),
            source_key=source_key,
        )

    def begin(self, tokenizer: Tokenizer) -> None:
        """Gives each open choice its `SamplingState`."""
        request, limits = self.request, self.request.within(self.limits)
        choices = {}  # An exception must not leave it with only some of them.
        first = SamplingState(
            request.params, request.prompt, self.seed, limits, tokenizer, request.constraint_spec
        )
        for index in self.open:
            choices[index] = choice = ChoiceState(first.for_choice(index) if index else first)
            if request.resume_from:
                choice.sampling.resume(request.resume_from[index])
                choice.scored = len(request.resume_from[index].tokens)
        self.choices = choices

    def listed(self, sequence: Sequence) -> int:
        """About how many tokens are listed in the draws from this sequence's last row."""
        if self.choices:
            return self.choices[sequence.order.choice].sampling.listed
        params = self.request.params
        lists = params.logit_bias, params.allowed_token_ids, params.stop_token_ids
        seen = len(self.request.prompt) if params.repetition_penalty != 1 else 0
        return len(self.open) * (seen + sum(len(one or ()) for one in lists))

    def scores(self, sequence: Sequence, count: int, row: int) -> list[SampleRequest]:
        """Requests for the known tokens that these rows predict and that lack a score."""
        if sequence.needs_logits_from is None:
            return []
        start, params = sequence.computed, self.request.params
        end = min(start + count, len(sequence.tokens) - 1)
        top = (params.logprobs if self.choices else params.prompt_logprobs) or 0
        is_processed = self.limits.processed_scores and bool(self.choices)  # A prompt is not.
        wanted = top, params.routed_experts, is_processed, self.limits.logit_scores
        return [
            SampleRequest(row + at - start, sequence.tokens[at + 1], *wanted)
            for at in range(sequence.needs_logits_from, end)
        ]

    def draws(self, indices: list[int], row: int) -> dict[int, SampleRequest]:
        """A request for each of these choices that has a token still to draw."""
        params, limits, draws = self.request.params, self.limits, {}
        mode = limits.processed_scores, limits.logit_scores
        wanted = params.logprobs or 0, params.routed_experts, *mode
        for index in indices:
            if not (choice := self.choices[index]).end:
                draws[index] = choice.sample = SampleRequest(row, choice.sampling.draw(), *wanted)
        return draws

    def emit(self, index: int, sampled: SampledToken | None, finish: Finish | None) -> None:
        """Sends what can no longer be taken back."""
        if not self.choices:
            return self._send(index, finish, sampled)
        choice = self.choices[index]
        if sampled:
            choice.scored += 1
            if not choice.sampling.held:
                return self._send(index, finish, sampled, choice.sampling.retries)
            choice.held.append((sampled, choice.sampling.retries, self.weights.version))
        elif self.request.resume_from is not None:
            choice.held.clear()
        while len(choice.held) > (1 if finish else choice.sampling.held):
            self._send(index, None, *choice.held.popleft())
        if finish and choice.held:
            self._send(index, finish, *choice.held.pop())
        elif finish:
            self._send(index, finish)

    def take_back(self, index: int, length: int) -> None:
        choice = self.choices[index]
        for _ in range(choice.scored - length):
            choice.held.pop()
        choice.scored = length

    def _send(
        self,
        index: int,
        finish: Finish | None,
        sampled: SampledToken | None = None,
        retries: Retries | None = None,
        version: str | None = None,
    ) -> None:
        request = self.request
        whole = len(self.prompt_scores) == len(request.prompt) - 1 and request.params.scores_prompt
        scores = self.prompt_scores if whole else None
        metrics = RequestMetrics(*_METRICS(self.metrics))  # `copy.copy` is too slow for each token.
        event = Event(request.id, index, sampled, finish, scores, self.cached_tokens, metrics)
        event.retries, event.lease, self.has_sent = retries, self.lease, True
        event.fingerprint = self.weights.fingerprint
        event.weight_version = version or self.weights.version
        self.sink(event)
