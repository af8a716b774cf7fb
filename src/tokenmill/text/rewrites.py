"""Ways to say the same conversation in simpler terms, for a template that cannot take it as it is.

Each keeps every piece of text, and changes nothing in a conversation that lacks what it mends.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.text.formats import TOOL_RESPONSE, CallFormat, ReasoningFormat
from tokenmill.text.history import SYSTEM_ROLES, Message, joined
from tokenmill.text.tokenizer import SHIELD

_FILLER = "..."  # Stands for a turn that was never taken. It favours no language.


@dataclass(frozen=True)
class Conversation:
    """What a template is given, and the formats in which its model writes."""

    messages: list[Message]
    tools: list[Message]
    documents: list[Any]
    calls: CallFormat
    reasoning: ReasoningFormat | None = None
    continued: bool = False  # The model is to go on with the last message.


Rewrite = Callable[[Conversation], Conversation]


def _of_messages(rewrite: Callable[[list[Message]], Iterable[Message]]) -> Rewrite:
    return lambda chat: replace(chat, messages=list(rewrite(chat.messages)))


def _transcript(chat: Conversation) -> Conversation:
    """All in one user message, but for a reply that is continued."""
    chat = calls_as_text(tools_as_text(_documents_as_text(chat)))
    earlier, reply = chat.messages, []
    if chat.continued and earlier[-1]["role"] == "assistant":
        *earlier, last = earlier
        reply = [{"role": "assistant", "content": last["content"]}]
    text = "\n\n".join(f"{one['role']}: {one['content']}" for one in earlier) or _FILLER
    return replace(chat, messages=[{"role": "user", "content": text}, *reply])


def _documents_as_text(chat: Conversation) -> Conversation:
    if not chat.documents:
        return chat
    text = f"You have these documents:\n{_json_lines(chat.documents)}"
    return replace(chat, messages=with_system(chat.messages, content=text), documents=[])


def tools_as_text(chat: Conversation) -> Conversation:
    if not chat.tools:
        return chat
    text = (
        f"You have these tools:\n{_json_lines(tool['function'] for tool in chat.tools)}\n\n"
        f"To use one, write a call like this:\n{chat.calls.write([('NAME', {'KEY': 'VALUE'})])}\n"
        "Its result comes in the next message. If no tool helps, answer directly."
    )
    return replace(chat, messages=with_system(chat.messages, content=text), tools=[])


def _json_lines(values: Iterable[Any]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False, default=str) for value in values)


def with_system(messages: list[Message], **fields: str) -> list[Message]:
    """Adds to the first system message, which is made if there is none."""
    own = messages[:1] if messages[0]["role"] in SYSTEM_ROLES else []
    return [joined([*own, {"role": "system", "content": ""} | fields]), *messages[len(own) :]]


def calls_as_text(chat: Conversation) -> Conversation:
    def written(message: Message) -> Message:
        if not (calls := message.get("tool_calls")):
            return message
        text = chat.calls.write((c["function"]["name"], c["function"]["arguments"]) for c in calls)
        if chat.reasoning:
            text = with_quoted_close(text, chat.reasoning)
        text = "\n".join(filter(None, [message["content"], text]))
        # Shown its calls with no thought before them, a model muddles its next thought and answer.
        if chat.reasoning and (thought := message.get("reasoning")):
            text = chat.reasoning.write(thought) + text
        return {"role": "assistant", "content": text}

    return _stray_results_as_text(replace(chat, messages=list(map(written, chat.messages))))


def with_quoted_close(text: str, format: ReasoningFormat) -> str:
    """Hides each marker that ends reasoning from the template, which would cut all before it."""
    return text.replace(format.close, format.close[0] + SHIELD + format.close[1:])


@_of_messages
def _stray_results_as_text(messages: list[Message]) -> Iterator[Message]:
    """A result that follows no call becomes the user's text."""
    marked, unanswered = [], 0
    for message in messages:
        if message["role"] != "tool":
            unanswered = len(message.get("tool_calls", ()))
        elif (unanswered := unanswered - 1) < 0:
            # With no call before it, only its name says what it is the result of.
            needs_name = "name" in message and not message["tool_call_id"]
            name = f"{message['name']}: " if needs_name else ""
            text = f"{TOOL_RESPONSE}\n{name}{message['content']}\n</{TOOL_RESPONSE[1:]}"
            message = {"role": "stray", "content": text}
        marked.append(message)
    return _as_user_text(marked, ["stray"])


def _as_user_text(messages: list[Message], roles: Collection[str]) -> Iterator[Message]:
    """Messages of these roles join the user's beside them, since roles may have to alternate."""
    for _, group in itertools.groupby(messages, lambda one: one["role"] in ("user", *roles)):
        run = list(group)
        affected = any(one["role"] in roles for one in run)
        yield from [joined(run) | {"role": "user"}] if affected else run


@_of_messages
def _systems_as_user_text(messages: list[Message]) -> Iterator[Message]:
    return _as_user_text(messages, SYSTEM_ROLES)


@_of_messages
def _later_systems_as_user_text(messages: list[Message]) -> list[Message]:
    leading = _leading_systems(messages)
    return [*leading, *_as_user_text(messages[len(leading) :], SYSTEM_ROLES)]


@_of_messages
def _one_leading_system(messages: list[Message]) -> list[Message]:
    leading = _leading_systems(messages)
    return [joined(leading), *messages[len(leading) :]] if leading else messages


def _leading_systems(messages: list[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda one: one["role"] in SYSTEM_ROLES, messages))


@_of_messages
def developer_as_system(messages: list[Message]) -> list[Message]:
    return [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]


@_of_messages
def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each call gets a message, followed by its result. The first keeps the text and reasoning."""
    waiting: Iterator[Message] = iter(())
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if not is_result:
            yield from waiting
        elif after_result:
            yield from itertools.islice(waiting, 1)
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": calls[:1]}
            waiting = ({"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:])
        yield message
        after_result = is_result
    yield from waiting


@_of_messages
def text_apart_from_calls(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            yield {"role": "assistant", "content": message["content"]}
            message = message | {"content": ""}
        yield message


@_of_messages
def _alternating(messages: list[Message]) -> Iterator[Message]:
    """The user speaks first, and then the two take turns. A call leaves the turn open."""
    due = "user"
    runs = itertools.groupby(messages, lambda one: (one["role"], "tool_calls" in one))
    for index, ((role, calls), group) in enumerate(runs):
        if role not in ("user", "assistant"):
            yield from group
            continue
        if role != due:
            # `index` keeps fillers unequal: Mistral repeats the tools at each that equals the last.
            yield {"role": due, "content": _FILLER, "index": index}
        yield from group if calls else [joined(list(group))]
        due = "assistant" if role == "user" or calls else "user"


@_of_messages
def _nothing_empty(messages: list[Message]) -> list[Message]:
    return [
        one if one["content"].strip() or "tool_calls" in one else one | {"content": _FILLER}
        for one in messages
    ]


@_of_messages
def _short_ids(messages: list[Message]) -> Iterator[Message]:
    def short(id: str) -> str:
        return hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    for message in messages:
        if message["role"] == "tool":
            message = message | {"tool_call_id": short(message["tool_call_id"])}
        elif calls := message.get("tool_calls"):
            message = message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
        yield message


@_of_messages
def _reasoning_always(messages: list[Message]) -> list[Message]:
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]


# From the one that strays furthest from what a model was trained on. They apply in this order too.
REWRITES: tuple[Rewrite, ...] = (
    _transcript,
    _documents_as_text,
    tools_as_text,
    calls_as_text,
    _stray_results_as_text,
    _systems_as_user_text,
    _later_systems_as_user_text,
    _one_leading_system,
    developer_as_system,
    _one_call_at_a_time,
    text_apart_from_calls,
    _alternating,
    _nothing_empty,
    _short_ids,
    _reasoning_always,
)
