"""A request's record: what its client has had, and so where another worker goes on from."""

import time
from dataclasses import replace

from tokenmill.backends.interface import SampledToken
from tokenmill.cluster import wire
from tokenmill.engine.interface import DEFAULT_VERSION, Event, Request, Sink, Stats
from tokenmill.errors import RequestError
from tokenmill.outputs import RequestMetrics
from tokenmill.sampling.finish import Finish
from tokenmill.sampling.sampling_state import Progress
from tokenmill.weights.identity import MIXED


class InflightRequest:
    """A request that is running on a worker, with all that another would need to resume it."""

    def __init__(
        self, message: wire.GenerateRequest, request: Request, sink: Sink, totals: Stats
    ) -> None:
        self.request, self._sink, self._totals = request, sink, totals
        self.open = {choice: Progress() for choice in request.choices}
        self.numerics: str | None = None  # Of the worker whose tokens the client had last.
        self.lease: wire.LeaseInfo | None = None  # From its hand-over until its next token.
        self._message = message
        self._fingerprint: str | None = None
        self._version = DEFAULT_VERSION
        self._metrics = self._earlier = RequestMetrics(time.time())
        self._cached = 0
        self._scores: list[SampledToken] | None = None  # The prompt's.
        self._beams: list[wire.Token] = []

    def next_message(self, hands_over: bool) -> wire.GenerateRequest:
        """What the next worker is sent."""
        self._earlier, self._beams = self._metrics, []
        self._message.resume_from = {} if self.numerics is None else self.open
        self._message.hands_over, self._message.lease = hands_over, self.lease
        return self._message

    def take(self, token: wire.Token, url: str) -> None:
        self.lease = token.lease
        if self.lease:
            self.lease.url = url
            return
        if not self.request.params.use_beam_search:
            return self._deliver(token)
        self._beams.append(token)  # A search starts again, so its client gets all or nothing.
        if token.finish and sum(bool(one.finish) for one in self._beams) == len(self.open):
            for one in self._beams:
                self._deliver(one)

    def abort(self) -> None:
        for choice in list(self.open):
            self._send(choice, None, Finish("abort"))

    def fail(self, error: RequestError) -> None:
        self._sink(Event(self.request.id, 0, None, None, None, 0, self._metrics, error=error))

    def _deliver(self, token: wire.Token) -> None:
        now, earlier = token.metrics, self._earlier
        if self.numerics is None:
            self._cached, self._scores = token.cached_tokens, token.prompt_scores
            self._totals.prompt_tokens += len(self.request.prompt + self.request.encoder_tokens)
            self._totals.cached_tokens += token.cached_tokens
            first = time.time() - earlier.arrival_time
            self._earlier = earlier = RequestMetrics(earlier.arrival_time, now.queue_wait, first)
        drafted = earlier.drafted_tokens + now.drafted_tokens
        accepted = earlier.accepted_tokens + now.accepted_tokens
        self._totals.drafted_tokens += drafted - self._metrics.drafted_tokens
        self._totals.accepted_tokens += accepted - self._metrics.accepted_tokens
        self._metrics = replace(earlier, drafted_tokens=drafted, accepted_tokens=accepted)
        self.numerics = token.numerics or self.numerics
        self._fingerprint = self.numerics if self._fingerprint in (None, self.numerics) else MIXED
        if token.sampled:
            progress = self.open[token.choice]
            progress.tokens.append(token.sampled.token)
            progress.retries = token.retries
            self._totals.generated_tokens += 1
        self._version = token.weight_version
        self._send(token.choice, token.sampled, token.finish)

    def _send(self, choice: int, sampled: SampledToken | None, finish: Finish | None) -> None:
        if finish:
            del self.open[choice]
        id, scores = self.request.id, self._scores
        event = Event(id, choice, sampled, finish, scores, self._cached, self._metrics)
        event.fingerprint, event.weight_version = self._fingerprint, self._version
        self._sink(event)
