"""Infers the markup of reasoning and answers, by comparing replies that a template writes."""

import re

from tokenmill.text import markup
from tokenmill.text.formats import (
    ROLE_OPENERS,
    AnswerFormat,
    CallFormat,
    ReasoningFormat,
    fill_slots,
)
from tokenmill.text.markup import TAG
from tokenmill.text.probe import ANSWER, CALL, NAMES, THOUGHT, Call, TemplateProbe


def infer_reasoning(probe: TemplateProbe) -> ReasoningFormat | None:
    """None if the template shows no reasoning. Some show it only before a call."""
    answered = markup.around(probe.turn(answer=ANSWER, thought=THOUGHT), THOUGHT, ANSWER)
    called = markup.around(probe.turn(CALL, thought=THOUGHT), THOUGHT, NAMES[0])
    if not (parts := answered or called):
        return None
    opener, closing = _opener(probe, parts[0]), re.match(rf"(\s*)({TAG})", parts[1])
    if not opener or not closing:
        return None
    before_close, close = closing.groups()
    _, opened, lead = markup.before(probe.turn(answer=ANSWER), ANSWER).partition(opener)
    if opened and close not in lead:  # It opens any reply, and so is the role's.
        return None

    # What follows the close is the reasoning's only if it comes before answers and calls alike.
    after = parts[1][closing.end() :]
    if not answered:
        after = markup.split_whitespace(after)[0]
    elif (header := _lead(probe, None)) and close not in header:
        after = after.removesuffix(header)
    elif called and after.strip():
        after = markup.common_prefix(after, called[1].partition(close)[2])
    return ReasoningFormat(opener, close, before_close, after)


def _opener(probe: TemplateProbe, before_thought: str) -> str:
    shared = markup.common_prefix(probe.prompt, before_thought)
    if own := before_thought.removeprefix(shared).lstrip("\n").rstrip():
        return own
    # The prompt opens the reasoning: with words that earlier turns lack, or with its last tag.
    if (words := probe.prompt.removeprefix(shared).strip()) and not markup.tags(words):
        return words
    last = re.search(rf"{TAG}(\w+{TAG})?(?=\s*\Z)", before_thought)
    return last[0] if last else ""


def without_thought(reply: str, reasoning: ReasoningFormat | None) -> str:
    """Takes off the empty reasoning with which many templates start a reply that has none."""
    if reasoning is None:
        return reply
    lead, closed, rest = reply.partition(reasoning.close + reasoning.after_close.rstrip())
    if not closed or ANSWER in lead or any(name in lead for name in NAMES):  # It ends those too.
        return reply
    return rest.removeprefix(markup.split_whitespace(reasoning.after_close)[0])


def _lead(probe: TemplateProbe, reasoning: ReasoningFormat | None, *calls: Call) -> str:
    """What the model writes before its answer, or before the text beside a call."""
    lead, found, _ = probe.reply(*calls, answer=ANSWER).partition(ANSWER)
    if not found or NAMES[0] in lead:
        return ""
    lead = without_thought(lead, reasoning).lstrip("\n")
    return lead if lead.strip() else ""


def infer_answer(
    probe: TemplateProbe, reasoning: ReasoningFormat | None, calls: CallFormat | None
) -> AnswerFormat:
    """`calls` is the format that the template writes. Without one, an answer needs no markup."""
    if calls is None:
        return AnswerFormat()
    opening = fill_slots(markup.before(calls.write([CALL]), NAMES[0]), NAMES[0])
    ends = {probe.until_stop(probe.ending)}
    if probe.stop in opening + (reasoning.close if reasoning else ""):  # It ends only the text.
        ends.add(probe.ending)
    header = _lead(probe, reasoning)
    if not _follows_prompt(probe, reasoning) or any(role in header for role in ROLE_OPENERS):
        header = ""
    preamble = header and _lead(probe, reasoning, CALL)
    if header and reasoning and reasoning.after_close.strip():  # Each part is a message.
        ends.add(reasoning.close + reasoning.after_close)
    if header and (beside := markup.around(probe.reply(CALL, answer=ANSWER), ANSWER, NAMES[0])):
        ends.add(beside[1].removesuffix(markup.common_suffix(beside[1], opening)))
    marked = {end.strip() for end in ends if markup.tags(end) or (header and end.strip())}
    longest_first = sorted(marked, key=lambda end: (-len(end), end))
    return AnswerFormat(header, "" if preamble == header else preamble, tuple(longest_first))


def _follows_prompt(probe: TemplateProbe, reasoning: ReasoningFormat | None) -> bool:
    """Whether an earlier reply starts as the prompt ends, apart from markers of reasoning."""
    rest = probe.prompt.removeprefix(markup.common_prefix(probe.prompt, probe.turn(answer=ANSWER)))
    return not rest.strip() or (reasoning is not None and reasoning.open in rest)
