"""Harmony, the format of gpt-oss. A reply is a run of messages, and a header says what each is."""

import json
from typing import Any

from tokenmill.text.formats import AnswerFormat, CallFormat, ReasoningFormat
from tokenmill.text.history import Message
from tokenmill.text.splitter import Phase, Splitter
from tokenmill.text.stream_buffer import Parsing
from tokenmill.text.tokenizer import SHIELD

BODY, END, CALL, RETURN = "<|message|>", "<|end|>", "<|call|>", "<|return|>"
TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", BODY, END, CALL, RETURN)
ROLE = "<|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (f"<|channel|>{name}" for name in ("analysis", "commentary", "final"))
ANSWER, PREAMBLE = FINAL + BODY, COMMENTARY + BODY  # Headers of the text that the user sees.

REASONING = ReasoningFormat(ANALYSIS + BODY, END, after_close=ROLE)
ANSWERS = AnswerFormat(ANSWER, PREAMBLE)
# The recipient may stand on either side of the channel. That is never `analysis`, or a model
# that wants to think when it may not would be led into a call.
CALLS = CallFormat(
    needs_marker=False,
    head=(f"{COMMENTARY} to=functions.", " to=functions."),
    middle=tuple(
        channel + type + BODY
        for channel in ("", COMMENTARY)
        for type in (" <|constrain|>json", " <|constrain|> json", "<|constrain|>json", " json", "")
    ),
)

_IS_PREAMBLE = f"{SHIELD}{SHIELD}5"  # The renderer has 0 and 1, and media have 2 to 4.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class ChannelSplitter(Splitter):
    """The `Splitter` of a reply in Harmony.

    Headers are read in `Phase.START`. Only a marker's own token ends a message.
    """

    def _read(self) -> Parsing[None]:
        buffer, phase, gap = self._buffer, self.phase, ""
        while True:
            if phase is Phase.START:
                yield from buffer.take(ROLE)
                if self.calls and (yield from self.calls.read(spelled=True)):
                    return
                if (header := (yield from buffer.until(BODY))) is None:
                    return
                self._enter(phase := Phase.THINKING if ANALYSIS in header else Phase.ANSWER)
            lead, whole = gap, phase is Phase.ANSWER and self._reply.constrained
            while (yield from buffer.peek()) and (whole or buffer.at not in buffer.marks):
                text = yield from self._pass(buffer.at)
                self._undecided = buffer.at
                if phase is Phase.THINKING:
                    self.reasoning += text
                else:
                    self._answer += lead + text
                    lead, gap = "", "\n\n"
            if not (yield from buffer.peek()):
                return
            yield from buffer.take(END)
            self._enter(phase := Phase.START)


def for_template(
    messages: list[Message], tools: list[Message], variables: dict[str, Any]
) -> list[Message]:
    """Puts a request's own copies in the terms that the published template takes.

    It shows a preamble to a call as reasoning, so it drops that once the turn has its answer. An
    earlier preamble therefore goes in as a reply, whose header `with_preambles` mends.
    """
    answers = (
        i for i, m in enumerate(messages) if m["role"] == "assistant" and "tool_calls" not in m
    )
    last_answer, result = max(answers, default=0), []
    for index, message in enumerate(messages):
        if message["role"] == "developer":  # One role to the template, which shows only the first.
            message["role"] = "system"
        if "tool_calls" in message and (preamble := message["content"]):
            if index < last_answer:
                result.append({"role": "assistant", "content": _IS_PREAMBLE + preamble})
                message["content"] = ""
            elif thought := message.pop("thinking", None):
                message["content"] = f"{thought}\n\n{preamble}"
        result.append(message)
    for tool in tools:
        for schema in tool["function"]["parameters"].get("properties", {}).values():
            listed = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
            if listed and not isinstance(schema.get("default", ""), str):
                schema["default"] = json.dumps(schema["default"])  # It adds this one to a string.
    if variables.get("enable_thinking") is False:
        variables.setdefault("reasoning_effort", "none")
    if isinstance(effort := variables.get("reasoning_effort"), str):
        variables["reasoning_effort"] = _NEAREST_EFFORT.get(effort, effort)
    return result


def with_preambles(prompt: str) -> str:
    """Gives earlier preambles their own header, where the template wrote an answer's."""
    return prompt.replace(ANSWER + _IS_PREAMBLE, PREAMBLE).replace(_IS_PREAMBLE, "")
