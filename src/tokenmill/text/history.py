"""A chat's messages, checked, and rewritten where a template would drop or refuse them."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.text.formats import TOOL_RESPONSE, CallFormat, ReasoningFormat
from tokenmill.text.parts import IMAGE

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Shown:
    """What a template puts in the prompt."""

    system: bool = True
    later_systems: bool = True
    repeated_roles: bool = True
    tools: bool = True
    system_tools: bool = False  # It takes them as text, in a field of the system message.
    calls: bool = True
    parallel_calls: bool = True
    long_ids: bool = True


def read_message(index: int, message: Any) -> Message:
    where = f"messages[{index}]"
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}", "messages")
    if message.get("function_call"):
        raise RequestError(f"{where}.function_call is not supported; use tool_calls", "messages")
    plain = {name: value for name, value in message.items() if value is not None}
    if (calls := plain.pop("tool_calls", None)) and plain["role"] == "assistant":
        plain["tool_calls"] = (
            [_call(call, where) for call in calls]
            if isinstance(calls, list)
            else _call(None, where)
        )
    if reasoning := plain.get("reasoning") or plain.get("reasoning_content"):
        plain["reasoning"] = plain["reasoning_content"] = _text(reasoning, f"{where}.reasoning")
    return plain | {"content": _text(plain.get("content", ""), f"{where}.content")}


def _call(call: Any, where: str) -> Message:
    """Templates take arguments as an object. Agents resend even calls that were cut short."""
    match call:
        case {"function": {"name": str(name), **rest}}:
            arguments = rest.get("arguments") or {}
        case _:
            raise RequestError(f"{where}.tool_calls must list functions with names", "messages")
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        value = None
    function = {
        "name": name,
        "arguments": value if isinstance(value, dict) else {"input": arguments},
    }
    return {"id": str(call.get("id", "")), "type": "function", "function": function}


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
    runs = itertools.groupby(texts, IMAGE.__eq__)
    return "".join(("" if images else "\n").join(run) for images, run in runs)


def adapt(
    messages: list[Message],
    tools: Sequence[Message],
    shown: Shown,
    format: CallFormat,
    reasoning: ReasoningFormat | None,
) -> list[Message]:
    if tools and not shown.tools:
        first = {"role": "system", "content": ""}
        if messages[0]["role"] in ("system", "developer"):
            first, *messages = messages
        if shown.system_tools:
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            first = first | {"tools": listed}
        else:
            text = f"{first['content']}\n\n{_instructions(tools, format)}".lstrip()
            first = first | {"content": text}
        messages = [first, *messages]
    if not shown.calls:
        messages = _as_user_text(
            [_calls_as_text(one, format, reasoning) for one in messages], "tool"
        )
    if not shown.parallel_calls:
        messages = list(_one_call_at_a_time(messages))
    if not shown.long_ids:
        messages = list(map(_short_ids, messages))
    if not (shown.system and shown.later_systems):
        leading = list(itertools.takewhile(lambda one: one["role"] == "system", messages))
        leading = leading if shown.system else []
        rest = _as_user_text(messages[len(leading) :], "system")
        messages = [_joined(leading), *rest] if leading else rest
    return messages if shown.repeated_roles else _alternating(messages)


def _instructions(tools: Sequence[Message], format: CallFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You have these tools:\n{listed}\n\n"
        f"To use one, write a call like this:\n{format.write([('NAME', {'KEY': 'VALUE'})])}\n"
        "Its result comes in the next message. If no tool helps, answer directly."
    )


def _calls_as_text(
    message: Message, format: CallFormat, reasoning: ReasoningFormat | None
) -> Message:
    if message["role"] == "tool":
        result = f"{TOOL_RESPONSE}\n{message['content']}\n</{TOOL_RESPONSE[1:]}"
        return {"role": "tool", "content": result}
    if not (calls := message.get("tool_calls")):
        return message
    text = format.write((call["function"]["name"], call["function"]["arguments"]) for call in calls)
    text = "\n".join(filter(None, [message["content"], text]))
    # Shown its own calls with no thought before them, a model muddles its next thought and answer.
    if reasoning and (thought := message.get("reasoning")):
        text = reasoning.write(thought) + text
    return {"role": "assistant", "content": text}


def _as_user_text(messages: list[Message], role: str) -> list[Message]:
    """Messages of this role join the user's beside them, since roles may have to alternate."""
    result: list[Message] = []
    for beside_user, group in itertools.groupby(messages, lambda m: m["role"] in (role, "user")):
        run = list(group)
        affected = beside_user and any(one["role"] == role for one in run)
        result += [_joined(run) | {"role": "user"}] if affected else run
    return result


def _joined(messages: list[Message]) -> Message:
    return messages[0] | {"content": "\n\n".join(one["content"] for one in messages)}


def _alternating(messages: list[Message]) -> list[Message]:
    """The user and the assistant take turns. Calls and their results are nobody's turn."""
    result = messages[:1]
    for message in messages[1:]:
        last, role = result[-1], message["role"]
        if last["role"] == role in ("user", "assistant") and "tool_calls" not in last | message:
            message = _joined([result.pop(), message])
        elif (last["role"], role) == ("tool", "user"):
            result.append({"role": "assistant", "content": ""})
        result.append(message)
    return result


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its result, if it has one."""
    waiting: list[Message] = []
    rest: Message = {}  # Of the message that had them, such as its reasoning.

    def caller(call: Message) -> Message:
        nonlocal rest
        own, rest = rest, {}
        return own | {"role": "assistant", "content": "", "tool_calls": [call]}

    for message in messages:
        if message["role"] == "tool":
            ids = [call["id"] for call in waiting]
            if waiting:
                own = ids.index(id) if (id := message.get("tool_call_id")) in ids else 0
                yield caller(waiting.pop(own))
            yield message
            continue
        yield from map(caller, waiting)
        calls = message.get("tool_calls", [])
        waiting = list(calls) if len(calls) > 1 else []
        if not waiting:
            yield message
        elif message["content"]:
            yield {"role": "assistant", "content": message["content"]}
        else:
            rest = message
    yield from map(caller, waiting)


def _short_ids(message: Message) -> Message:
    def short(id: Any) -> str:
        return hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
