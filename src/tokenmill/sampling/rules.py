"""One sequence's state machine: how its next token is drawn, and when it ends."""

import hashlib
import struct
from collections import Counter
from collections.abc import Sequence

from tokenmill.backends.contract import Draw
from tokenmill.params import SamplingParams
from tokenmill.sampling.finish import Finish, Limits, ending_tokens, length_limit
from tokenmill.sampling.steering import HELD_TOKENS, Guide, Retries, Rollback, Steering
from tokenmill.text.stream import TextStream
from tokenmill.text.tokenizer import Tokenizer

_GREEDY_BELOW = 1e-5
_BAN = -1e30  # Finite, so that a ban gives way where a grammar leaves nothing else.


class Rules:
    """The state is a function of the request, the choice, the tokens so far and their retries."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        seed: int,
        choice: int,
        limits: Limits,
        tokenizer: Tokenizer,
        guide: Guide | None = None,
    ) -> None:
        self._params, self._prompt, self._tokenizer, self._guide = params, prompt, tokenizer, guide
        self._stream = seed % 2**64, choice
        self._endings = ending_tokens(params, limits)
        if guide and (guide.answers or guide.calls or not params.ignore_eos):
            ends = {
                id: Finish("stop", None if id in limits.end_tokens else id)
                for id in guide.end_tokens
            }
            self._endings |= ends
        self._most, self._at_limit = length_limit(params, len(prompt), limits)
        self._bias = dict(params.logit_bias or {})
        self._retries = Retries()
        # So many of the latest tokens may yet be taken back.
        self.held = HELD_TOKENS if guide and guide.loop_guard == "retry" else 0
        self._rebuild([])

    def _rebuild(self, tokens: list[int]) -> None:
        params, guide = self._params, self._guide
        self._tokens: list[int] = []
        self._counts: Counter[int] = Counter()
        self._seen = dict.fromkeys(self._prompt, 0.0) if params.repetition_penalty != 1 else {}
        self._text = self._steering = None
        if params.stop or guide:
            self._text = TextStream(
                self._tokenizer, params, self._prompt, guide.turn if guide else None
            )
            self._steering = Steering(guide, self._text, self._retries) if guide else None
        for token in tokens:
            self.advance(token, may_retry=False)

    @property
    def on_last_token(self) -> bool:
        return len(self._tokens) + 1 >= self._most

    @property
    def constrained(self) -> bool:
        return bool(self._steering and self._steering.constraint)

    def forced(self) -> int | None:
        """The next token, if the model has no say in it."""
        return self._steering.forced() if self._steering else None

    def mask(self) -> bytes | None:
        """The slow part of `draw`. It is kept, so another thread can make it beforehand."""
        constraint = self._steering and self._steering.constraint
        return constraint.mask() if constraint and self.forced() is None else None

    def draw(self) -> Draw | int:
        if (token := self.forced()) is not None:
            return token
        params, bias = self._params, self._bias
        if len(self._tokens) < params.min_tokens:
            bias = bias | dict.fromkeys(self._endings, _BAN)
        if self._steering and (banned := self._steering.banned()):
            bias = bias | dict.fromkeys(banned, _BAN)
        counter = struct.pack("<3Q", *self._stream, len(self._prompt) + len(self._tokens))
        return Draw(
            allowed=params.allowed_token_ids,
            bias=bias,
            repetition_penalty=params.repetition_penalty,
            seen=self._seen,
            temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0,
            min_p=params.min_p,
            top_k=params.top_k,
            top_p=params.top_p,
            key=int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest(), "little"),
            mask=self.mask(),
        )

    def advance(self, token: int, *, may_retry: bool = True) -> Finish | Rollback | None:
        params = self._params
        may_retry = may_retry and not self.on_last_token
        self._tokens.append(token)
        if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
            self._counts[token] += 1
            repeats = params.frequency_penalty * self._counts[token]
            self._seen[token] = params.presence_penalty + repeats
        if token in self._endings:
            constraint = self._steering and self._steering.constraint
            failure = constraint and constraint.failure()
            return Finish("error", detail=failure) if failure else self._endings[token]
        if self._text:
            self._text.push(token)
            if self._text.stopped_by:
                return Finish("stop", self._text.stopped_by)
        outcome = self._steering.advance(token, may_retry=may_retry) if self._steering else None
        if isinstance(outcome, Rollback):
            self._rebuild(self._tokens[: outcome.length])
        if len(self._tokens) < self._most or (
            isinstance(outcome, Finish) and outcome.reason == "stop"
        ):
            return outcome
        return self._at_limit
