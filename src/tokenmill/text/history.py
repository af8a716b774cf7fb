"""A chat's messages, checked and put in the one form that the rest of the code reads."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.text.content_parts import STAND_INS

Message = dict[str, Any]

SYSTEM_ROLES = "system", "developer"
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool", "function")
_REASONING_FIELDS = "reasoning", "reasoning_content", "thinking"  # Templates read one of them.


def read_history(messages: Sequence[Any]) -> list[Message]:
    """Each message's content is text, and the results of calls line up with those calls."""
    read = [read_message(index, message) for index, message in enumerate(messages)]
    runs = [list(run) for _, run in itertools.groupby(read, lambda one: one["role"] == "assistant")]
    for run, following in itertools.pairwise(runs):
        callers = [index for index, one in enumerate(run) if "tool_calls" in one]
        # An agent may put a message of its own between a call and its result.
        if callers and (results := [one for one in following if one["role"] == "tool"]):
            caller = joined(run[callers[0] :])
            run[callers[0] :] = [caller | {"tool_calls": _pair(caller["tool_calls"], results)}]
    return [message for run in runs for message in run]


def joined(messages: Sequence[Message]) -> Message:
    """One message with the text, reasoning and calls of all."""
    whole = {name: value for one in reversed(messages) for name, value in one.items()}
    for name in whole.keys() & {"content", *_REASONING_FIELDS}:
        whole[name] = "\n\n".join(one[name] for one in messages if one.get(name))
    if "tool_calls" in whole:
        whole["tool_calls"] = [call for one in messages for call in one.get("tool_calls", ())]
    return whole


def _pair(calls: list[Message], results: list[Message]) -> list[Message]:
    """Gives each result its call's name and id. Returns the calls in the order of their results.

    Many templates show no ids, so only that order tells a model which result is whose.
    """
    places: dict[str, list[int]] = {}
    for index, call in reversed(list(enumerate(calls))):
        places.setdefault(call["id"], []).append(index)
    named = [own.pop() if (own := places.get(one["tool_call_id"])) else None for one in results]
    others = iter(sorted(index for own in places.values() for index in own))
    order = []
    for result, place in zip(results, named, strict=True):
        if place is None:
            place = next(others, None)
        if place is not None:
            result.update(tool_call_id=calls[place]["id"], name=calls[place]["function"]["name"])
            order.append(place)
    return [calls[index] for index in (*order, *others)]


def read_message(index: int, message: Any) -> Message:
    where = f"messages[{index}]"
    if not isinstance(message, Mapping) or (role := message.get("role")) not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}", "messages")
    plain = {name: value for name, value in message.items() if value is not None}
    if _lacks_content(message):
        raise RequestError(f"{where} has no content", "messages")
    content = plain.get("content", [])
    if role == "tool" and isinstance(content, dict) and "type" not in content:
        content = json.dumps(content, ensure_ascii=False, default=str)  # A function's own result.
    parts = content if isinstance(content, list) else [content]
    calls, old_call = plain.pop("tool_calls", None) or [], plain.pop("function_call", None)
    if not isinstance(plain.get("thinking", ""), str | list):  # Some clients keep state there.
        del plain["thinking"]
    thoughts = [text for name in _REASONING_FIELDS if (text := plain.pop(name, None))][:1]
    if role == "assistant":
        if not isinstance(calls, list):
            raise RequestError(f"{where}.tool_calls must be a list", "messages")
        if old_call and not calls:
            calls = [{"function": old_call}]
        if calls:
            plain["tool_calls"] = [_call(call, where) for call in calls]
        thoughts = thoughts or [text for text in map(_thought, parts) if text]
        if thoughts:
            reasoning = "\n".join(_text(one, f"{where}.reasoning") for one in thoughts)
            plain |= dict.fromkeys(_REASONING_FIELDS, reasoning)
        parts = [part for part in parts if _thought(part) is None]
        if refusal := plain.pop("refusal", None):
            parts = [*filter(None, parts), refusal]
    elif role in ("tool", "function"):
        plain |= {"role": "tool", "tool_call_id": str(plain.get("tool_call_id", ""))}
    return plain | {"content": _text(parts, f"{where}.content")}


def _lacks_content(message: Mapping[str, Any]) -> bool:
    """Clients send null, or nothing, for an empty reply, result or system prompt."""
    if message["role"] == "user":
        return message.get("content") is None
    if message["role"] == "assistant" or "content" in message:
        return False
    return bool(message.keys() - {"role", "name", "tool_call_id"})  # Its text may be in one.


def _thought(part: Any) -> Any:
    """The reasoning in a part of an assistant's content, or None for a part of another kind."""
    match part:
        case {"type": "thinking" | "reasoning" | "reasoning_text" | "redacted_thinking"}:
            return part.get("thinking") or part.get("reasoning") or part.get("text") or ""
    return None


def _call(call: Any, where: str) -> Message:
    """Templates take arguments as an object. Agents resend even calls that were cut short."""
    match call:
        case {"function": {"name": str(name), **rest}}:
            arguments = rest.get("arguments") or {}
        case {"custom": {"name": str(name), **rest}}:
            arguments = {"input": rest.get("input", "")}
        case _:
            raise RequestError(f"{where}.tool_calls must list functions with names", "messages")
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        value = None
    arguments = value if isinstance(value, dict) else {"input": arguments}
    function = {"name": name, "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _text(content: Any, where: str) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise RequestError(
                    f"{where} has a part of the unknown type {kind[:40]!r}", "messages"
                )
            case _:
                raise RequestError(f"{where} must be a string or a list of text parts", "messages")
    runs = itertools.groupby(texts, lambda text: text in STAND_INS.values())
    return "".join(("" if is_media else "\n").join(run) for is_media, run in runs)
