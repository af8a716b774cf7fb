"""Limits on the size of a reply, which a small request can make very large."""

from collections.abc import Sequence

from tokenmill.errors import RequestError
from tokenmill.protocols.completions import CompletionBody
from tokenmill.protocols.fields import Generation, SamplingBody

MAX_LOGPROBS = 1_000_000  # Of the prompts. An unstreamed reply may have as many for its output.
MAX_REPEATED_BYTES = 64_000_000
MAX_TOKEN_STATES = 32_768
MAX_STATE_NUMBERS = 8_388_608

# The memory that each takes, until the reply has been sent.
NUMBER_BYTES = 60
_LOGPROB_BYTES = 300
_REPEATED_TOKEN_BYTES = 8


def for_prompts(body: SamplingBody, generation: Generation, lengths: Sequence[int]) -> int:
    """About the bytes of what a reply says of prompts of these lengths. It refuses too many."""
    # A completion has its prompt's fields in each choice. Other dialects have them once.
    copies = generation.params.n if isinstance(body, CompletionBody) else 1
    size = 0
    if (top := generation.params.prompt_logprobs) is not None:
        if (count := sum(lengths) * (top + 1) * copies) > MAX_LOGPROBS:
            raise RequestError(
                f"a reply may have {MAX_LOGPROBS:,} log-probabilities of its prompts, not "
                f"{count:,}; ask for fewer prompts, choices or alternatives",
                "logprobs" if getattr(body, "prompt_logprobs", None) is None else "prompt_logprobs",
            )
        size = count * _LOGPROB_BYTES
    if isinstance(body, CompletionBody) and (body.echo or body.return_token_ids):
        characters = sum(
            len(prompt.content) for prompt in generation.prompts if isinstance(prompt.content, str)
        )
        repeated = copies * max(characters, sum(lengths) * _REPEATED_TOKEN_BYTES)
        check_repeated(repeated, "echo" if body.echo else "return_token_ids")
        size += repeated
    return size


def check_repeated(size: int, field: str) -> None:
    if size > MAX_REPEATED_BYTES:
        limit = f"a reply may repeat {MAX_REPEATED_BYTES:,} bytes of its request"
        raise RequestError(f"{limit}; ask for fewer prompts or choices", field)


def check_generated(logprobs: int) -> None:
    """Of an unstreamed reply so far. Its length is not known in advance."""
    if logprobs > MAX_LOGPROBS:
        limit = f"an unstreamed reply may have {MAX_LOGPROBS:,} log-probabilities"
        raise RequestError(f"{limit}; stream it, or ask for fewer", "logprobs")


def for_token_states(tokens: int, width: int) -> int:
    """As `for_prompts`, for the task `token_embed`."""
    if tokens > (most := min(MAX_TOKEN_STATES, MAX_STATE_NUMBERS // width)):
        raise RequestError(f"token_embed takes {most:,} tokens at once", "input")
    return tokens * width * NUMBER_BYTES
