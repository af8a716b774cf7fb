"""The Lark grammar of a request's tool calls."""

import re
from collections.abc import Iterable

from tokenmill.errors import RequestError
from tokenmill.sampling.argument_grammar import ArgumentWriter
from tokenmill.sampling.lark import LarkRules, literal, one_of, regex
from tokenmill.sampling.scalars import Fallback, SchemaPolicy, Unenforceable
from tokenmill.text import markup
from tokenmill.text.formats import RECIPIENT, SLOTS, CallFormat, split_at_slots
from tokenmill.text.tools import MAX_NAME_LENGTH, Tool, Toolbox

_ANY_NAME = rf"/[a-zA-Z0-9_.:\/-]{{1,{MAX_NAME_LENGTH}}}/"
_UNKNOWN = Tool("", parameters={"type": "object"})


def call_source(format: CallFormat, toolbox: Toolbox, fallback: Fallback) -> str:
    """It compiles parts of the grammar to try them, so it needs `on_deep_stack`."""
    rules = LarkRules()
    slots = {slot: regex(pattern.pattern) for slot, pattern in SLOTS.items()}
    slots[RECIPIENT] = _recipients(format, toolbox)

    def framing(spellings: Iterable[str]) -> str:
        each = [" ".join(slots.get(p) or literal(p) for p in split_at_slots(s)) for s in spellings]
        return one_of(each) if any(each) else ""

    def call(name: str, tool: Tool) -> str:
        heading = rules.define("NAME", f"{name} {framing(format.middle)}")
        tail = rules.define("TAIL", framing(format.tail)) if any(format.tail) else ""
        policy = SchemaPolicy(
            strict=tool.strict,
            formats=tool.strict,
            # A call that is forced is a way to ask for an answer's keys, and not the model's idea.
            closed=tool.strict or toolbox.required,
            python=format.arguments.python_values,
            fallback=fallback,
        )
        try:
            arguments = ArgumentWriter(rules, tool, format.arguments, policy).arguments()
        except Unenforceable as keyword:
            message = f"in tools, {tool.name} is strict, but the grammar cannot enforce {keyword}"
            raise RequestError(message, "tools") from None
        return call(name, _UNKNOWN) if arguments is None else f"{heading} {arguments} {tail}"

    bare = fallback is Fallback.BARE
    calls = [
        call(literal(tool.name), _UNKNOWN if bare and not tool.strict else tool)
        for tool in toolbox.callable
    ]
    if toolbox.any_name:
        declared = one_of(literal(tool.name) for tool in toolbox.declared)
        calls.append(call(f"({_ANY_NAME} & ~{declared})", _UNKNOWN))

    def lead(kind: str, spellings: Iterable[str]) -> str:
        """One terminal for all that comes before a name."""
        text = framing(one + head for one in spellings for head in format.head)
        return text and rules.define(kind, text)

    openings = [format.marker + format.open]
    if format.unique_head:
        openings.append("")
    elif not format.needs_marker:
        openings.append(format.open)
    more = f"({lead('NEXT', format.between)} call)*" if toolbox.parallel and format.between else ""
    closes = _closes(format)
    close = rules.define("CLOSE", framing(filter(None, closes))) if any(closes) else ""
    close += "?" if close and not all(closes) else ""
    start = f"start: {lead('FIRST', dict.fromkeys(openings))} call {more} {close}"
    return "\n".join([start, f"call: {' | '.join(calls)}", *rules.lines])


def _closes(format: CallFormat) -> list[str]:
    """The spellings of what follows the last call. Whitespace at its end is optional."""
    closes = [format.close, format.close.rstrip()]
    following = "".join([*format.between[:1], format.head[0]])
    shared = markup.common_prefix(format.close, following)
    rest, other = format.close.removeprefix(shared), following.removeprefix(shared)
    # Of two tags that start alike, llguidance would force that start as ordinary text, and the
    # model could write neither's own token. A space that may come first leaves nothing to force.
    if format.between and re.match(markup.TAG, rest) and rest[:2] == other[:2]:
        closes.append(f"{shared} {rest}")
    return list(dict.fromkeys(closes))


def _recipients(format: CallFormat, toolbox: Toolbox) -> str:
    """The names that a call may give before its own. A wish to think must not lead into a call."""
    names = [literal(tool.name) for tool in toolbox.callable]
    if toolbox.any_name:
        reserved = f" & ~({literal(format.reserved)} /.*/)" if format.reserved else ""
        names.append(f"({_ANY_NAME}{reserved})")
    return one_of(names)
