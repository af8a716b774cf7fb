"""Checks a request against a model's limits, so that the engine meets no bad one."""

from collections.abc import Collection
from dataclasses import replace

from tokenmill.engine.interface import Request
from tokenmill.errors import PromptTooLong, RequestError, check_range
from tokenmill.params import SamplingParams
from tokenmill.sampling.finish import Limits, ending_tokens, length_limit
from tokenmill.text.prompt import Prompt

_MAX_SALT_LENGTH = 1024


def token_ids(name: str, ids: Collection[int], limits: Limits) -> list[int]:
    """Plain ints within the vocabulary."""
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < limits.vocabulary:
        return list(ids)
    for id in ids:
        try:
            check_range(name, id, 0, limits.vocabulary - 1)
        except RequestError as error:
            raise RequestError(f"each token id in {error}", name) from None
    return list(map(int, ids))


def checked_params(params: SamplingParams, limits: Limits) -> SamplingParams:
    """A copy, checked afresh: the fields may have been edited since they were set."""
    params = replace(params)
    for name in "logprobs", "prompt_logprobs":
        check_range(name, getattr(params, name) or 0, 0, limits.logprobs)
    for name in "stop_token_ids", "allowed_token_ids", "logit_bias":
        token_ids(name, getattr(params, name) or (), limits)
    if params.routed_experts and not limits.has_experts:
        raise RequestError(
            "routed_experts needs a model with experts; leave it out", "routed_experts"
        )
    if params.use_beam_search and limits.logit_scores:
        raise RequestError(
            "a beam search ranks by log-probabilities, but --logprobs-mode gives logits",
            "use_beam_search",
        )
    endings = ending_tokens(params, limits)
    candidates = params.allowed_token_ids or range(limits.vocabulary)
    if params.min_tokens and all(token in endings for token in candidates):
        raise RequestError("min_tokens cannot be met: every allowed token stops", "min_tokens")
    return params


def checked_prompt(
    prompt: Prompt, tokens: list[int], params: SamplingParams, limits: Limits
) -> list[int]:
    if not tokens:
        raise RequestError("the prompt must not be empty", prompt.field)
    if len(tokens) + (params.max_tokens != 0) > limits.context:
        raise PromptTooLong(prompt.field, len(tokens), limits.context)
    salt = prompt.cache_salt
    if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= _MAX_SALT_LENGTH):
        raise RequestError(
            f"cache_salt must be a string of 1 to {_MAX_SALT_LENGTH} characters", "cache_salt"
        )
    return token_ids(prompt.field, tokens, limits)


def check_routed(request: Request, limits: Limits) -> None:
    """Checks what only a router sends: a prediction's tokens, and the output to resume from."""
    params = request.params
    most, _ = length_limit(params, len(request.prompt), limits)
    token_ids("prediction", request.prediction, limits)
    for choice, progress in (request.resume_from or {}).items():
        check_range("a resumed choice", choice, 0, params.n - 1)
        if params.use_beam_search or len(progress.tokens) >= max(most, 1):
            message = "the output so far leaves this worker nothing to go on with"
            raise RequestError(message, code="unavailable")
        retries = progress.retries
        retried = [*retries.bans.values(), *retries.scripts.values()] if retries else []
        for tokens in progress.tokens, *retried:
            token_ids("the output", tokens, limits)
