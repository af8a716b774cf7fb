"""Renders made-up turns, to see how a template writes a reply and what it needs to show tools."""

import functools
import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.text import markup
from tokenmill.text.formats import ROLE_OPENERS
from tokenmill.text.history import Message, read_history
from tokenmill.text.template import QUESTION, ChatTemplate
from tokenmill.text.tools import Tool

Call = tuple[str, Mapping[str, Any]]

# Words that no template has of its own. The keys are in order, since some templates sort them.
ANSWER, THOUGHT, _RESULT = "probe_answer", "probe_thought", "probe_result"
NAMES = "probe_first", "probe_second"
KEYS, VALUES = ("probe_key_a", "probe_key_b"), ("probe_value_a", "probe_value_b")
IDS = "probeidaa", "probeidbb"  # Mistral's templates take no other length.
CALL: Call = NAMES[0], dict(zip(KEYS, VALUES, strict=True))
_PROPERTIES = {key: {"type": "string", "description": "Text."} for key in KEYS}
TOOLS = tuple(
    Tool(name, "Probes.", {"type": "object", "properties": _PROPERTIES}) for name in NAMES
)
_LONGEST_REPLY = 4096  # A client's template may write any amount.


@dataclass(frozen=True)
class ToolSupport:
    """What a template does with tools. With none of the first three, we write them as text."""

    tools: bool = False
    system_tools: bool = False  # It takes them as text, in a field of the system message.
    calls: bool = False
    text_arguments: bool = False  # It takes a call's arguments only as JSON text.
    null_content: bool = False  # It shows calls only in a message whose content is null.
    named_ids: bool = False  # A call's id is `functions.NAME:INDEX`, and may be all that names it.
    text_last: bool = False  # It would move the text before a call to after its result.

    @property
    def shows_tools(self) -> bool:
        return self.tools or self.system_tools

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The messages, with their calls in the form that the template takes."""
        adapted, numbers, unanswered = [], itertools.count(), list[str]()
        for message in messages:
            if "tool_calls" in message:
                calls = [self._call(call, next(numbers)) for call in message["tool_calls"]]
                message, unanswered = message | {"tool_calls": calls}, [c["id"] for c in calls]
                if self.null_content and not message["content"]:
                    message["content"] = None
            elif self.named_ids and message["role"] == "tool" and unanswered:
                message = message | {"tool_call_id": unanswered.pop(0)}
            adapted.append(message)
        return adapted

    def _call(self, call: Message, number: int) -> Message:
        function = dict(call["function"])
        if self.text_arguments:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        id = f"functions.{function['name']}:{number}" if self.named_ids else call["id"]
        return call | {"id": id, "function": function}


class TemplateProbe:
    """Shows what a model would have to write for its template to give a certain reply."""

    def __init__(self, template: ChatTemplate, eos: str = "") -> None:
        self._template, self._eos = template, eos
        self._variables: dict[str, Any] = {"enable_thinking": True, "thinking": True}
        declared = [tool.declaration() for tool in TOOLS]
        if shows_tools := NAMES[0] in template.probe([QUESTION], tools=declared):
            self._variables["tools"] = declared
        self.prompt = self._after_question([], add_generation_prompt=True)
        system = {"role": "system", "content": "Hi", "tools": VALUES[0]}
        shown = ToolSupport(shows_tools, VALUES[0] in template.probe([system, QUESTION]))
        self.support = self._with_calls(shown)

    def _with_calls(self, shown: ToolSupport) -> ToolSupport:
        """Tries each form of a call, from the most usual."""
        for null, text, named in itertools.product([False, True], repeat=3):
            support = replace(
                shown, calls=True, text_arguments=text, null_content=null, named_ids=named
            )
            turn = self._turn(support, _reply([CALL]))
            if markup.around(turn, NAMES[0], VALUES[0]):
                result = {"role": "tool", "content": _RESULT, "tool_call_id": IDS[0]}
                beside = self._turn(support, _reply([CALL], ANSWER), result)
                return replace(
                    support,
                    named_ids=f"functions.{NAMES[0]}:0" in turn,
                    text_last=bool(markup.around(beside, _RESULT, ANSWER)),
                )
        return shown

    def turn(self, *calls: Call, answer: str = "", thought: str = "") -> str:
        """All that follows the question. It is empty if the template refuses."""
        return self._turn(self.support, _reply(calls, answer, thought))

    def reply(self, *calls: Call, answer: str = "", thought: str = "") -> str:
        """As `turn`, from where that parts from the prompt."""
        turn = self.turn(*calls, answer=answer, thought=thought)
        return turn.removeprefix(markup.common_prefix(self.prompt, turn))

    def _turn(self, support: ToolSupport, *messages: Message) -> str:
        reply, *rest = support.adapt(read_history(messages))
        with_reasoning = {"reasoning_content": ""} | reply  # Some refuse a reply without it.
        return self._after_question([reply, *rest]) or self._after_question([with_reasoning, *rest])

    def _after_question(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        text = self._template.probe(
            [QUESTION, *messages], add_generation_prompt=add_generation_prompt, **self._variables
        )
        return text.partition(QUESTION["content"])[2][:_LONGEST_REPLY]

    @functools.cached_property
    def ending(self) -> str:
        """What the template writes after an answer, whether or not the chat goes on."""
        reply = _reply([], ANSWER, THOUGHT)
        last, middle = (
            self._turn(self.support, *messages).partition(ANSWER)[2]
            for messages in ([reply], [reply, QUESTION])
        )
        return _until_next_turn(markup.common_prefix(last, middle))

    @functools.cached_property
    def stop(self) -> str:
        """The marker in `ending` at which generation stops."""
        if self._eos and self._eos in self.ending:
            return self._eos
        return (markup.tags(self.ending) or [self.ending.strip()])[-1]

    def until_stop(self, text: str) -> str:
        return markup.before(markup.before(_until_next_turn(text), self.stop), self._eos)


def _reply(calls: Iterable[Call], answer: str = "", thought: str = "") -> Message:
    listed = [
        {"id": id, "function": {"name": name, "arguments": dict(arguments)}}
        for id, (name, arguments) in zip(IDS, calls, strict=False)
    ]
    return {"role": "assistant", "content": answer, "reasoning": thought, "tool_calls": listed}


def _until_next_turn(text: str) -> str:
    """Some templates open it whether they are asked to or not."""
    return functools.reduce(markup.before, ROLE_OPENERS, text)
