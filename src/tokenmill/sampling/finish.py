"""How a choice ends, and the limits that can end it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tokenmill.outputs import FinishReason
from tokenmill.params import SamplingParams
from tokenmill.sampling.output_rules import OutputRules


@dataclass(frozen=True)
class Finish:
    """Why a choice ended."""

    reason: FinishReason
    stop: str | int | None = None
    detail: str | None = None

    @property
    def at_stop_token(self) -> bool:
        return self.reason == "stop" and not isinstance(self.stop, str) and not self.detail


@dataclass(frozen=True)
class SourceLimits:
    """What an encoder-decoder's encoder takes."""

    length: int  # The most positions.
    decoder_start: int  # The token that the decoder's prompt begins with.
    features: tuple[int, int] | None = None  # Their shape, if it takes those in place of tokens.


@dataclass(frozen=True)
class Limits:
    """What a loaded model and its options allow any request."""

    context: int
    output: int | None
    vocabulary: int
    logprobs: int
    end_tokens: frozenset[int]
    has_experts: bool = False
    short_context: int = 0  # With LongRoPE, longer prompts have other prefix keys.
    suppressed: tuple[int, ...] = ()  # Tokens that are never drawn.
    suppressed_first: tuple[int, ...] = ()  # And those that do not begin a reply.
    source: SourceLimits | None = None
    rules: OutputRules = field(default_factory=OutputRules)
    # The two halves of --logprobs-mode.
    processed_scores: bool = False
    logit_scores: bool = False


def ending_tokens(
    params: SamplingParams, limits: Limits, turn_ends: Iterable[int] = ()
) -> dict[int, Finish]:
    """Any `turn_ends` take the place of the model's own, whatever the parameters say."""
    ends = list(turn_ends) or (() if params.ignore_eos else limits.end_tokens)
    stops = {token: Finish("stop", token) for token in params.stop_token_ids or ()}
    return stops | {id: Finish("stop", None if id in limits.end_tokens else id) for id in ends}


def output_rules(params: SamplingParams, limits: Limits) -> OutputRules:
    """The model's rules, less those that the request overrides."""
    if params.structured_outputs or params.allowed_token_ids:
        return OutputRules()
    rules = replace(limits.rules, min_length=0) if params.min_tokens else limits.rules
    return replace(rules, forced_last=None) if params.ignore_eos else rules


def length_limit(params: SamplingParams, prompt_length: int, limits: Limits) -> tuple[int, Finish]:
    """The most tokens that a choice may have, and how it ends there."""
    left = limits.context - prompt_length
    caps = [cap for cap in (params.max_tokens, limits.output) if cap is not None]
    if caps and min(caps) <= left:
        return min(caps), Finish("length", detail="output")
    return left, Finish("length", detail="context")
