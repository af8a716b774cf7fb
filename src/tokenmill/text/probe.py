"""Renders made-up chats, to see how a template writes a call and ends a turn."""

import os
import re
from dataclasses import dataclass

from tokenmill.text.formats import CALL_FORMATS, ROLE_OPENERS, CallFormat
from tokenmill.text.history import Message, read_message
from tokenmill.text.splitter import ReplyFormat, Splitter
from tokenmill.text.template import QUESTION, ChatTemplate
from tokenmill.text.tools import Tool

_TOOL = Tool("probe_tool", "Probes.", {"type": "object", "properties": {"key": {"type": "string"}}})
_VALUE = "probe_value"
_ID = "a" * 9  # Mistral's templates take no other length.


@dataclass(frozen=True)
class ToolSupport:
    """What a template does with tools. With none of these, we write tools and calls as text."""

    tools: bool = False
    system_tools: bool = False  # It takes them as text, in a field of the system message.
    calls: bool = False

    @property
    def shows_tools(self) -> bool:
        return self.tools or self.system_tools


def probe_tools(template: ChatTemplate, known: str) -> tuple[ToolSupport, CallFormat | None]:
    """Where it writes no calls, a marker that occurs in `known` tells the format."""
    tools = [_TOOL.declaration()]
    function = {"name": _TOOL.name, "arguments": {"key": _VALUE}}
    call = {"id": _ID, "type": "function", "function": function}
    caller: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "Hi", "tool_call_id": _ID, "name": _TOOL.name}
    system = {"role": "system", "content": "Hi", "tools": _VALUE}

    asked = template.probe([QUESTION], tools=tools)
    called = template.probe([QUESTION, caller, result], tools=tools)
    support = ToolSupport(
        _TOOL.name in asked, _VALUE in template.probe([system, QUESTION]), _VALUE in called
    )

    def fits(format: CallFormat) -> bool:
        if not support.calls:
            marked = format.marker in known and format.close.strip("]\n") in known
            return support.shows_tools and format.needs_marker and marked
        if format.needs_marker:
            reply = called.partition(QUESTION["content"])[2]
            return format.marker in reply and _reads_back(format, reply)
        # With no marker, the call must be the very start of the reply.
        return _reads_back(format, called.removeprefix(_shared_start(asked, called)))

    return support, next(filter(fits, CALL_FORMATS.values()), None)


def _reads_back(format: CallFormat, reply: str) -> bool:
    turn = ReplyFormat(calls=format, tools=(_TOOL,), constrained=not format.needs_marker)
    splitter = Splitter(turn)
    splitter.feed(reply, last=True)
    pieces = splitter.calls.pieces if splitter.calls else []
    return any("".join(call.arguments.split()) == f'{{"key":"{_VALUE}"}}' for call in pieces)


def probe_reply_ends(template: ChatTemplate) -> tuple[str, str]:
    """What the template writes after a reply's reasoning, and after the reply itself."""
    reply = {"role": "assistant", "content": _VALUE, "reasoning_content": "probe_thought"}
    chat = [QUESTION, read_message(1, reply)]
    last, middle = (
        template.probe(messages, add_generation_prompt=False).partition(_VALUE)
        for messages in (chat, [*chat, QUESTION])
    )
    # Some open the next turn whether they are asked to or not.
    end = re.split("|".join(map(re.escape, ROLE_OPENERS)), _shared_start(last[2], middle[2]))[0]
    return last[0].partition(reply["reasoning_content"])[2], end


def _shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071
