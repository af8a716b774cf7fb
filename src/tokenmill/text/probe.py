"""Renders made-up chats, to see what a template lets through and how it writes a call."""

import os

from tokenmill.text.formats import CALL_FORMATS, CallFormat
from tokenmill.text.history import Message, Shown
from tokenmill.text.splitter import Splitter, Turn
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tools import Tool

_TOOL = Tool("probe_tool", "Probes.", {"type": "object", "properties": {"key": {"type": "string"}}})
_VALUE = "probe_value"
_SHORT_ID = "a" * 9


def _says(role: str, text: str = "Hi") -> Message:
    return {"role": role, "content": text}


def probe(template: ChatTemplate, known: str) -> tuple[Shown, CallFormat | None]:
    """Where it writes no calls, a marker that occurs in `known` tells the format."""
    tools, user = [_TOOL.declaration()], _says("user", "probe_question")
    first, later = _says("system", "probe_first"), _says("system", "probe_later")

    def shows(*chat: Message) -> bool:
        text = template.probe(list(chat)) or template.probe(list(chat), tools)
        return all(message["content"] in text for message in chat)

    def with_calls(*ids: str, lead: tuple[Message, ...] = ()) -> str:
        function = {"name": _TOOL.name, "arguments": {"key": _VALUE}}
        calls = [{"id": id, "type": "function", "function": function} for id in ids]
        results = (_says("tool") | {"tool_call_id": id} for id in ids)
        caller = _says("assistant", "") | {"tool_calls": calls}
        return template.probe([*lead, user, caller, *results], tools)

    asked, called = template.probe([user], tools), with_calls(_SHORT_ID)
    calls = _VALUE in called
    shown = Shown(
        system=shows(first, user)
        and (not calls or first["content"] in with_calls(_SHORT_ID, lead=(first,))),
        later_systems=shows(first, later, user) and shows(user, _says("assistant"), later, user),
        repeated_roles=shows(user, user),
        tools=_TOOL.name in asked,
        system_tools=_VALUE in template.probe([first | {"tools": _VALUE}, user]),
        calls=calls,
        parallel_calls=not calls or with_calls(_SHORT_ID, "b" * 9).count(_VALUE) > 1,
        long_ids=not calls or _VALUE in with_calls(_SHORT_ID * 4),
    )

    def fits(format: CallFormat) -> bool:
        if not calls:
            marked = format.marker in known and format.close.strip("]\n") in known
            return (shown.tools or shown.system_tools) and format.needs_marker and marked
        if format.needs_marker:
            return _reads_back(format, called.partition(user["content"])[2])
        # With no marker, the call must be the very start of the reply.
        return _reads_back(format, called.removeprefix(os.path.commonprefix([asked, called])))  # noqa: RUF071

    return shown, next(filter(fits, CALL_FORMATS.values()), None)


def _reads_back(format: CallFormat, reply: str) -> bool:
    splitter = Splitter(Turn(calls=format, tools=(_TOOL,), constrained=not format.needs_marker))
    splitter.feed(reply, last=True)
    pieces = splitter.calls.pieces if splitter.calls else []
    return any("".join(call.arguments.split()) == f'{{"key":"{_VALUE}"}}' for call in pieces)
