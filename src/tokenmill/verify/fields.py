"""A reply as flat fields, which are the same whether it came whole or in chunks."""

from collections.abc import Iterator
from typing import Any

from tokenmill.protocols.fields import Json

Piece = str | list[Any]  # A field is its pieces, joined.
Fields = dict[str, Piece]

TOKEN_IDS, TOKEN_NAMES = "token_ids", "logprobs.tokens"
_USAGE = "prompt_tokens", "completion_tokens", "total_tokens"  # The other counts follow traffic.
_ENDS = "finish_reason", "stop_reason", "finish_detail"
_NOT_SAID = "index", "parsed", "parsed_arguments"  # The last two are what OpenAI's SDK adds.
_ALIASES = {"reasoning": "reasoning_content", "reasoning_content": "reasoning"}


def of_choice(choice: Json) -> Iterator[tuple[str, Piece]]:
    """Those that name tokens come first, since they place a difference exactly."""
    logprobs = choice.get("logprobs") or {}
    scores = [_score(one) for one in logprobs.get("content") or ()]
    lists = {
        "prompt_token_ids": choice.get("prompt_token_ids"),
        TOKEN_IDS: choice.get(TOKEN_IDS),
        TOKEN_NAMES: logprobs.get("tokens") or [one["token"] for one in scores],
    }
    yield from ((name, list(values)) for name, values in lists.items() if values)
    yield from _leaves("text", choice.get("text"), is_delta=False)
    yield from _leaves("", choice.get("message"), is_delta=False)
    yield from _leaves("", choice.get("delta"), is_delta=True)
    lists = {f"logprobs.{name}": logprobs[name] for name in logprobs.keys() - {"tokens"}}
    lists |= {"logprobs.content": scores, "prompt_logprobs": choice.get("prompt_logprobs")}
    yield from ((name, list(values)) for name, values in sorted(lists.items()) if values)
    yield from ((name, [choice[name]]) for name in _ENDS if choice.get(name) is not None)


def of_reply(chunk: Json) -> Fields:
    """Those outside the choices. A later chunk's replace an earlier one's."""
    usage = chunk.get("usage") or {}
    counts = {name: usage.get(name) for name in _USAGE}
    details = usage.get("completion_tokens_details") or {}
    counts["reasoning_tokens"] = details.get("reasoning_tokens")
    fields: Fields = {f"usage.{name}": [n] for name, n in counts.items() if n is not None}
    prompt = "prompt_token_ids", "prompt_logprobs"
    return {name: list(chunk[name]) for name in prompt if chunk.get(name)} | fields


def is_required(name: str, saved: Fields) -> bool:
    """Whether a reply that lacks it was changed. A typed client drops what it does not know."""
    if name in _ALIASES:
        return _ALIASES[name] not in saved
    return name in ("text", "content", "finish_reason") or name.startswith("tool_calls")


def _score(entry: Json) -> Json:
    own = {name: entry.get(name) for name in ("token", "logprob", "bytes")}
    return own | {"top_logprobs": [_score(one) for one in entry.get("top_logprobs") or ()]}


def _leaves(path: str, value: Any, is_delta: bool) -> Iterator[tuple[str, str]]:
    """All that a message says, so that nothing can be added to it."""
    if isinstance(value, dict):
        for name, one in value.items():
            if name not in _NOT_SAID:
                yield from _leaves(f"{path}.{name}" if path else name, one, is_delta)
    elif isinstance(value, list):
        for place, one in enumerate(value):
            index = one.get("index") if is_delta and isinstance(one, dict) else None
            yield from _leaves(f"{path}[{place if index is None else index}]", one, is_delta)
    elif value not in (None, ""):
        yield path, str(value)
