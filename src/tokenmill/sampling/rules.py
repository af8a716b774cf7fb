"""One sequence's state machine: how its next token is drawn, and when it ends."""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.contract import Draw
from tokenmill.outputs import FinishReason
from tokenmill.params import SamplingParams
from tokenmill.text.stream import TextStream
from tokenmill.text.tokenizer import Tokenizer

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    stop: str | int | None = None
    detail: str | None = None


@dataclass(frozen=True)
class Limits:
    """What a loaded model and its options allow any request."""

    context: int
    output: int | None
    vocabulary: int
    logprobs: int
    end_tokens: frozenset[int]


def ending_tokens(params: SamplingParams, limits: Limits) -> dict[int, Finish]:
    end_tokens = () if params.ignore_eos else limits.end_tokens
    stops = {token: Finish("stop", token) for token in params.stop_token_ids or ()}
    return stops | dict.fromkeys(end_tokens, Finish("stop"))


def length_limit(params: SamplingParams, prompt_length: int, limits: Limits) -> tuple[int, Finish]:
    """The most tokens that a choice may have, and how it ends there."""
    room = limits.context - prompt_length
    asked = min((n for n in (params.max_tokens, limits.output) if n is not None), default=room + 1)
    return min(asked, room), Finish("length", detail="output" if asked <= room else "context")


class Rules:
    """The state is a function of the request, the choice and the tokens so far."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        seed: int,
        choice: int,
        limits: Limits,
        tokenizer: Tokenizer,
    ) -> None:
        self._params = params
        self._stream = seed % 2**64, choice
        self._prompt_length = len(prompt)
        self._generated = 0
        self._endings = ending_tokens(params, limits)
        self._most, self._at_limit = length_limit(params, len(prompt), limits)
        self._bias = dict(params.logit_bias or {})
        self._counts: Counter[int] = Counter()
        self._seen = dict.fromkeys(prompt, 0.0) if params.repetition_penalty != 1 else {}
        self._text = TextStream(tokenizer, params, prompt) if params.stop else None

    @property
    def on_last_token(self) -> bool:
        return self._generated + 1 >= self._most

    def draw(self) -> Draw:
        params, bias = self._params, self._bias
        if self._generated < params.min_tokens:
            bias = bias | dict.fromkeys(self._endings, -math.inf)
        counter = struct.pack("<3Q", *self._stream, self._prompt_length + self._generated)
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
        )

    def advance(self, token: int) -> Finish | None:
        params = self._params
        self._generated += 1
        if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
            self._counts[token] += 1
            repeats = params.frequency_penalty * self._counts[token]
            self._seen[token] = params.presence_penalty + repeats
        if token in self._endings:
            return self._endings[token]
        if self._text:
            self._text.push(token)
            if self._text.stopped_by:
                return Finish("stop", self._text.stopped_by)
        return self._at_limit if self._generated >= self._most else None
