"""One sequence's state machine: how its next token is drawn, and when it ends."""

import copy
import hashlib
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from tokenmill.backends.interface import Draw
from tokenmill.params import SamplingParams
from tokenmill.sampling.constraints import (
    HELD_TOKENS,
    ConstraintSpec,
    Retries,
    Rollback,
    open_constraints,
)
from tokenmill.sampling.finish import Finish, Limits, ending_tokens, length_limit, output_rules
from tokenmill.sampling.grammar_matcher import GrammarMatcher
from tokenmill.sampling.output_rules import OutputRules
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.tokenizer import Tokenizer

_GREEDY_BELOW = 1e-5
_BAN = -1e30  # Finite, so that a ban gives way where a grammar leaves nothing else.


@dataclass
class Progress:
    """A choice's state at some token. All that follows is a function of this and the request."""

    tokens: list[int] = field(default_factory=list)
    retries: Retries | None = None


class SamplingState:
    """One choice's sampling state: its penalties, stop conditions and constraints.

    It is a function of the request, the choice, the tokens so far and their retries.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        seed: int,
        limits: Limits,
        tokenizer: Tokenizer,
        spec: ConstraintSpec | None = None,
    ) -> None:
        self._params, self._prompt, self._tokenizer, self._spec = params, prompt, tokenizer, spec
        self._stream = seed % 2**64, 0  # The choice is 0. `for_choice` makes the others.
        turn_ends = spec.turn_ends(params.ignore_eos) if spec else ()
        self._endings = ending_tokens(params, limits, turn_ends)
        self._most, self._at_limit = length_limit(params, len(prompt), limits)
        self._bias = cast(dict[int, float], params.logit_bias or {})  # Checked, and so a dict.
        if limits.suppressed:
            self._bias = self._bias | dict.fromkeys(limits.suppressed, _BAN)
        self._suppressed_first = limits.suppressed_first
        self._rules, self._end_tokens = output_rules(params, limits), limits.end_tokens
        self._prompt_seen = dict.fromkeys(prompt, 0.0) if params.repetition_penalty != 1 else {}
        self._penalised = (
            params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        )
        lists = self._bias, self._suppressed_first, params.allowed_token_ids, params.min_tokens
        # Whether its draws differ only in their keys. They need no mask, and list no tokens.
        self.is_plain = not (spec or self._penalised or any(lists)) and self._rules == OutputRules()
        self._retries = Retries()
        self._to_replay: list[int] = []
        self.retries: Retries | None = None  # As of the last rollback. It is never edited.
        # So many of the latest tokens may yet be taken back.
        self.held = HELD_TOKENS if spec and spec.loop_guard == "retry" else 0
        self._reset()

    def for_choice(self, choice: int) -> "SamplingState":
        """A fresh state for another choice of the request, which shares what is read-only."""
        state = copy.copy(self)
        state._stream, state._retries = (self._stream[0], choice), Retries()
        state._reset()
        return state

    def resume(self, progress: Progress) -> None:
        """With a grammar the tokens are slow to replay, so that is left to `find_forced`."""
        self.retries = progress.retries
        self._retries = copy.deepcopy(progress.retries) or Retries()
        self._reset()
        self._to_replay = progress.tokens
        if not (self._spec and (self._spec.answers or self._spec.calls)):
            self._replay()

    def _replay(self) -> None:
        for token in self._to_replay:
            self.advance(token, may_retry=False)
        self._to_replay = []

    def _reset(self) -> None:
        params, spec = self._params, self._spec
        self._hash = hashlib.blake2b(struct.pack("<2Q", *self._stream), digest_size=8)
        self._tokens: list[int] = []
        self._to_replay = []
        self._counts: Counter[int] = Counter()
        self._seen: dict[int, float] = {}  # The penalties of its own tokens.
        self._text = self._constraints = None
        if spec:
            self._text = Detokenizer(self._tokenizer, params, self._prompt, spec.reply)
            self._constraints = open_constraints(spec, self._text, self._retries)
        elif params.stop:
            self._text = Detokenizer(self._tokenizer, params, self._prompt)

    @property
    def tokens_left(self) -> int:
        return self._most - len(self._to_replay or self._tokens)

    @property
    def on_last_token(self) -> bool:
        return len(self._to_replay or self._tokens) + 1 >= self._most

    @property
    def listed(self) -> int:
        """About how many tokens a draw lists, which is what it costs a backend to read."""
        banned = len(self._endings) if len(self._tokens) < self._params.min_tokens else 0
        allowed = len(self._params.allowed_token_ids or ())
        return len(self._bias) + len(self._prompt_seen) + len(self._seen) + allowed + banned

    @property
    def _matcher(self) -> GrammarMatcher | None:
        return self._constraints.active_matcher if self._constraints else None

    @property
    def has_work(self) -> bool:
        """Whether forced tokens or a mask are still to be found."""
        return bool(self._to_replay or ((matcher := self._matcher) and matcher.has_work))

    @property
    def knows_forced(self) -> bool:
        """Whether `forced` is quick."""
        return not self._to_replay and (not (matcher := self._matcher) or matcher.knows_forced)

    @property
    def ready(self) -> bool:
        """Whether `draw` is quick."""
        return not self._to_replay and (not (matcher := self._matcher) or matcher.ready)

    def find_forced(self) -> GrammarMatcher | None:
        """The slow part of `forced`, for another thread to do beforehand.

        That thread can then find the result's mask, even while the forced tokens are being taken.
        """
        self._replay()
        if matcher := self._matcher:
            matcher.find_forced()
        return matcher

    def forced(self) -> int | None:
        """The next token, if the model has no say in it."""
        self._replay()
        return self._constraints.forced() if self._constraints else None

    def draw(self) -> Draw | int:
        self._replay()
        mask = matcher.mask() if (matcher := self._matcher) else None
        if (token := self.forced()) is not None:
            return token
        if (token := self._ruled()) is not None:
            return token
        draw = self._draw(len(self._tokens), self._seen)
        if ruled_out := self._rules.banned(self._prompt, self._tokens, self._end_tokens):
            draw.bias = draw.bias | dict.fromkeys(ruled_out, _BAN)
        if self._constraints and (banned := self._constraints.banned()):
            draw.bias = draw.bias | dict.fromkeys(banned, _BAN)
        draw.mask = mask
        if (times := self._rules.timestamps) and self._prompt[-1] != times.first - 1:
            draw.mask, draw.timestamps_from = times.mask(self._tokens), times.first
        return draw

    def redraw(self, last: Draw | int) -> Draw | int:
        """As `draw`, but it may reuse an earlier draw that is done with."""
        if not self.is_plain or isinstance(last, int):
            return self.draw()
        last.key = self._key(len(self._tokens))
        return last

    def _ruled(self) -> int | None:
        """The next token, if the model's generation config forces one."""
        return self._rules.forced(len(self._prompt) + len(self._tokens), self.on_last_token)

    def draw_after(self, draft_tokens: list[int]) -> Draw | int:
        """For a drafter: what `draw` will be if these tokens come, ignoring constraints.

        It does not wait for a mask.
        """
        if not draft_tokens and self.ready:
            return self.draw()
        seen = self._seen
        if self._penalised:
            drafted = Counter(draft_tokens).items()
            seen = seen | {id: self._penalty(self._counts[id] + count) for id, count in drafted}
        return self._draw(len(self._tokens) + len(draft_tokens), seen)

    def _draw(self, length: int, seen: dict[int, float]) -> Draw:
        params, bias = self._params, self._bias
        if not length and self._suppressed_first:
            bias = bias | dict.fromkeys(self._suppressed_first, _BAN)
        if length < params.min_tokens:
            bias = bias | dict.fromkeys(self._endings, _BAN)
        return Draw(
            allowed=params.allowed_token_ids,
            bias=bias,
            repetition_penalty=params.repetition_penalty,
            seen=self._prompt_seen | seen if self._prompt_seen else seen,
            temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0,
            min_p=params.min_p,
            top_k=params.top_k,
            top_p=params.top_p,
            key=self._key(length),
        )

    def _key(self, length: int) -> int:
        """A hash of the seed, the choice and the position."""
        key = self._hash.copy()
        key.update((len(self._prompt) + length).to_bytes(8, "little"))
        return int.from_bytes(key.digest(), "little")

    def _penalty(self, count: int) -> float:
        return self._params.presence_penalty + self._params.frequency_penalty * count

    def advance(self, token: int, *, may_retry: bool = True) -> Finish | Rollback | None:
        constraints = self._constraints
        may_retry = may_retry and constraints is not None and not self.on_last_token
        is_cut_off = token == self._rules.forced_last and self.on_last_token
        self._tokens.append(token)
        if is_cut_off:
            return self._at_limit
        if self._penalised:
            self._counts[token] += 1
            self._seen[token] = self._penalty(self._counts[token])
        if token in self._endings:
            matcher = constraints and constraints.matcher
            failure = matcher and matcher.failure()
            return Finish("error", detail=failure) if failure else self._endings[token]
        if self._text:
            self._text.push(token)
            if self._text.stopped_by:
                return Finish("stop", self._text.stopped_by)
        outcome = constraints.advance(token, may_retry=may_retry) if constraints else None
        if isinstance(outcome, Rollback):
            self.resume(Progress(self._tokens[: outcome.length], self._retries))
        if len(self._tokens) < self._most:
            return outcome
        stopped = isinstance(outcome, Finish) and outcome.reason == "stop"
        return outcome if stopped else self._at_limit
