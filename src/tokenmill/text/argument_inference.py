"""Infers the syntax of a call's arguments from calls that a template writes."""

import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from tokenmill import schemas
from tokenmill.text import markup
from tokenmill.text.formats import JSON_ARGUMENTS, PYTHON_ARGUMENTS, Arguments
from tokenmill.text.probe import KEYS, NAMES, VALUES, TemplateProbe

_OF_EACH_TYPE: list[Any] = [VALUES[0], 12, 1.5, True, None, [True], {"a": True}]


class Surroundings(NamedTuple):
    """What a template writes around a call's two string arguments."""

    before: str  # From the tool's name to the first key.
    colon: str  # From a key to its value.
    comma: str  # From a value to the next key.
    after: str  # From the last value on.


class Found(NamedTuple):
    """A syntax, with the text at both ends that belongs to it and not to the call's framing."""

    arguments: Arguments
    start: str
    end: str


def infer_arguments(probe: TemplateProbe, seen: Surroundings) -> Found | None:
    return _json(seen) or _raw_strings(seen) or _python(seen) or _xml(probe, seen)


def _json(seen: Surroundings) -> Found | None:
    start, end = re.search(r'\{\s*"\Z', seen.before), re.match(r'"\s*\}', seen.after)
    if not (start and end and re.fullmatch(r'":\s*"', seen.colon)):
        return None
    compact = replace(JSON_ARGUMENTS, key=('"', '":'), comma=",")
    return Found(compact if seen.comma == '","' else JSON_ARGUMENTS, start[0], end[0])


def _raw_strings(seen: Surroundings) -> Found | None:
    """As `{key:<q>value<q>}`."""
    found = re.fullmatch(rf"(: ?)(?=<)({markup.TAG})", seen.colon)
    if not (found and seen.before.endswith("{") and seen.after.startswith(found[2] + "}")):
        return None
    colon, quote = found.groups()
    comma = seen.comma.removeprefix(quote)
    arguments = Arguments("json", ("", colon), "{", comma, "}", python_values=True, quote=quote)
    return Found(arguments, "{", quote + "}")


def _python(seen: Surroundings) -> Found | None:
    if not (seen.before.endswith("(") and seen.colon in ('="', "='")):
        return None
    return Found(PYTHON_ARGUMENTS, "", seen.colon[1])


def _xml(probe: TemplateProbe, seen: Surroundings) -> Found | None:
    closing = markup.common_prefix(seen.comma, seen.after)
    pad, end, after = markup.split_whitespace(closing)
    opening = markup.common_suffix(seen.before, seen.comma.removeprefix(closing))
    if not (end.startswith("<") and opening.strip() and seen.colon.removesuffix(pad)):
        return None
    comma = seen.comma.removeprefix(closing).removesuffix(opening)
    key = opening, seen.colon.removesuffix(pad)
    arguments = Arguments("xml", key, comma=comma, end=end, pad=pad, after=after)
    return Found(_with_types(probe, _with_cdata(probe, arguments)), opening, closing)


def _written(probe: TemplateProbe, style: Arguments, value: Any) -> str:
    """What stands between an argument's key and the end of its value."""
    turn = probe.turn((NAMES[0], {KEYS[0]: value}))
    return markup.before(turn.partition(KEYS[0])[2], style.pad + style.end)


def _with_cdata(probe: TemplateProbe, style: Arguments) -> Arguments:
    value = f"<{VALUES[0]}>"
    text = _written(probe, style, value).removeprefix(style.key[1] + style.pad)
    left, _, right = text.partition(value)
    return replace(style, cdata=(left, right)) if left and right.startswith("]") else style


def _with_types(probe: TemplateProbe, style: Arguments) -> Arguments:
    """Finds how other values are spelled, and whether a label tells their type."""
    labels, python_values = {}, False
    for value in _OF_EACH_TYPE:
        text = _written(probe, style, value)
        spellings = json.dumps(value), json.dumps(value, separators=(",", ":")), str(value)
        if spelling := next(filter(text.endswith, spellings), None):
            labels[schemas.type_of(value)] = text.removesuffix(style.pad + spelling)
            python_values |= isinstance(value, list | dict) and spelling == str(value)
    style = replace(style, python_values=python_values)
    if not labels.keys() >= {"string", "integer"} or labels["string"] == labels["integer"]:
        return style
    stem = markup.common_prefix(labels["string"], labels["integer"])
    own = tuple((type, label.removeprefix(stem)) for type, label in labels.items())
    return replace(style, key=(style.key[0], stem), labels=own)
