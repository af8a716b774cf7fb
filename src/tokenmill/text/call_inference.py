"""Infers a model's format of tool calls, by comparing calls that its template writes.

One call shows the syntax of arguments. Two calls show which of the framing is written for each
call, and which only once. A format counts only if its parser then reads back a different call.
"""

import json
import re
from collections.abc import Collection
from dataclasses import replace

from tokenmill.text import markup
from tokenmill.text.argument_inference import Found, Surroundings, infer_arguments
from tokenmill.text.formats import (
    CALL_FORMATS,
    ID,
    INDEX,
    RECIPIENT,
    SLOTS,
    CallFormat,
    ReasoningFormat,
    split_at_slots,
)
from tokenmill.text.markup import TAG
from tokenmill.text.probe import (
    ANSWER,
    CALL,
    IDS,
    KEYS,
    NAMES,
    THOUGHT,
    TOOLS,
    VALUES,
    Call,
    TemplateProbe,
)
from tokenmill.text.reply_inference import without_thought
from tokenmill.text.splitter import ReplyFormat, Splitter

_SECOND: Call = NAMES[1], CALL[1]
_CHECK: Call = NAMES[1], {KEYS[1]: "Some text."}
# An id after the name. A server makes these up, so models may leave them out.
_LABELLED_ID = re.compile(rf', "\w+": "{ID}"|{TAG}{ID}')


def infer_calls(
    probe: TemplateProbe, reasoning: ReasoningFormat | None, controls: Collection[str]
) -> CallFormat | None:
    """The format that the template writes. `controls` are the control tokens' texts.

    A named format with the same spelling comes first, since it knows what else its models write.
    """
    if not probe.support.calls:
        return None
    candidates = list(CALL_FORMATS.values())
    if inferred := _inferred(probe, reasoning):
        same = [known for known in candidates if _spells_alike(known, inferred)]
        candidates = [*same, _lenient(inferred, reasoning, controls), *candidates]
    reply = without_thought(probe.reply(_CHECK), reasoning)
    return next((format for format in candidates if _reads_back(format, reply)), None)


def _spells_alike(known: CallFormat, inferred: CallFormat) -> bool:
    # With no marker, a template that has nothing between its calls was not written for several.
    several = inferred.between and (inferred.marker or inferred.between[0])
    calls = [CALL, _SECOND] if several else [CALL]
    return known.write(calls).lstrip() == inferred.write(calls).lstrip()


def _reads_back(format: CallFormat, reply: str) -> bool:
    splitter = Splitter(ReplyFormat(calls=format, tools=TOOLS))
    text = splitter.feed(reply, last=True)
    assert splitter.calls
    if not splitter.calls.completed or re.sub(TAG, "", text).strip():
        return False
    call = splitter.calls.pieces[0]
    read, wanted = ("".join(one.split()) for one in (call.arguments, json.dumps(_CHECK[1])))
    return call.name == _CHECK[0] and read == wanted


def _inferred(probe: TemplateProbe, reasoning: ReasoningFormat | None) -> CallFormat | None:
    reply = without_thought(probe.reply(CALL), reasoning)
    if not (parts := markup.around(reply, KEYS[0], VALUES[0], KEYS[1], VALUES[1])):
        return None
    heading, colon, comma, _, after = parts
    opening, named, before = heading.rpartition(NAMES[0])
    found = infer_arguments(probe, Surroundings(before, colon, comma, after))
    if not named or not found:
        return None
    opening = _own_opening(probe, reasoning, _slotted(opening))
    marker = _marker(probe, opening)
    middle = _slotted(before.removesuffix(found.start))
    format = CallFormat(
        marker=marker,
        needs_marker=bool(marker),
        head=(opening.removeprefix(marker),),
        middle=(middle,),
        arguments=found.arguments,
    )
    format = _with_repeats(probe, format, found, after)
    # Around no arguments at all, some leave a blank line.
    empty = _slotted(probe.turn((NAMES[0], {})).rpartition(NAMES[0])[2]).removeprefix(middle)
    spaced = markup.split_whitespace(empty)[0] + format.tail[0].lstrip()
    if found.arguments.kind == "xml" and spaced != format.tail[0]:
        return replace(format, tail=(*format.tail, spaced))
    return format


def _slotted(framing: str) -> str:
    """With slots for all that differs from call to call."""
    framing = re.sub("|".join(NAMES), RECIPIENT, re.sub("|".join(IDS), ID, framing))
    return re.sub(rf"({TAG})|\b\d\b", lambda found: found[1] or INDEX, framing)


def _own_opening(probe: TemplateProbe, reasoning: ReasoningFormat | None, opening: str) -> str:
    """Of the text before a first call's name, the part that is there after an answer too."""
    if not (beside := markup.around(probe.reply(CALL, answer=ANSWER), ANSWER, KEYS[0])):
        return opening
    lead = without_thought(beside[0], reasoning)
    between = _slotted(beside[1].rpartition(NAMES[0])[0])
    if lead.strip() and opening == lead + between and len(markup.tags(lead + between)) > 1:
        return re.sub(rf"\A{TAG}", "", between)  # An empty answer, with a tag at each end.
    shared = markup.common_suffix(opening, between)
    return shared if shared.strip() else opening


def _marker(probe: TemplateProbe, opening: str) -> str:
    """The shortest start of the opening that ends in a tag, and that no other reply holds.

    There is none if calls open with what prose may hold too, such as a word or a bracket.
    """
    others = probe.reply(answer=ANSWER) + probe.reply(answer=ANSWER, thought=THOUGHT)
    for tag in re.finditer(TAG, opening):
        pieces = split_at_slots(opening[: tag.end()].lstrip())
        pattern = "".join(SLOTS[p].pattern if p in SLOTS else re.escape(p) for p in pieces)
        if not re.search(pattern, others):
            return opening[: tag.end()]
    return opening if opening.lstrip().startswith("<") else ""


def _with_repeats(probe: TemplateProbe, format: CallFormat, found: Found, after: str) -> CallFormat:
    """Divides the framing into what each call has, and what stands around and between them."""
    [opening], between = format.head, None
    if pair := markup.around(probe.turn(CALL, _SECOND), VALUES[1], KEYS[0], VALUES[1]):
        between = _slotted(pair[1].rpartition(NAMES[1])[0].removeprefix(found.end))
        after = pair[3]
    tail = ending = _slotted(probe.until_stop(after.removeprefix(found.end)))
    head = opening.lstrip()
    if between is not None:
        head = markup.common_suffix(opening, between).lstrip()
        between = between.removesuffix(head)
        tail = markup.common_prefix(between, ending)
    # A call is whole at the tag that ends its arguments, or before one if they end themselves.
    if tag := re.search(TAG, tail):
        tail = tail[: tag.end() if format.arguments.kind == "xml" else tag.start()].rstrip()
    return replace(
        format,
        open=opening.removesuffix(head),
        head=(head,),
        tail=(tail,),
        between=() if between is None else (between.removeprefix(tail),),
        close=ending.removeprefix(tail),
    )


def _lenient(
    format: CallFormat, reasoning: ReasoningFormat | None, controls: Collection[str]
) -> CallFormat:
    """Also takes what models write that their templates do not."""

    def without_id(spellings: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys([_LABELLED_ID.sub("", spellings[0]), *spellings]))

    format = replace(format, middle=without_id(format.middle), tail=without_id(format.tail))
    if reasoning and RECIPIENT in format.marker:
        left = markup.before(format.marker, RECIPIENT)
        reserved = re.match(rf"{re.escape(left)}(\w+)", reasoning.open)
        return replace(format, reserved=reserved[1] if reserved else "")
    # A model may draft a call in plain JSON while it thinks. In these it means the call.
    is_control = any(control in format.marker for control in controls)
    is_xml = format.arguments.kind == "xml"
    ends_thinking = is_control or is_xml or bool(format.arguments.quote)
    role_follows = reasoning and reasoning.after_close.strip()  # A call cannot skip that.
    format = replace(
        format, ends_thinking=bool(format.marker and ends_thinking and not role_follows)
    )
    head_follows = format.marker and not format.open.strip() and format.head[0].startswith("<")
    if is_xml and head_follows and not is_control:  # Models often leave out such a marker.
        unmarked = [one.replace(format.marker + format.open, "") for one in format.between]
        between = tuple(dict.fromkeys([*format.between, *unmarked, "\n"])) if unmarked else ()
        return replace(format, unique_head=True, between=between)
    return format
