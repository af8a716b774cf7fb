"""Writes a schema's `pattern` as a Lark terminal, look-aheads included.

llguidance's regexes have no look-ahead, but its terminals have `&` and `~`. So `(?=A)B` is written
as `A.* & B`, and `(?!A)B` as `~(A.*) & B`.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from tokenmill.params import MAX_GRAMMAR_LENGTH, MAX_REGEX_LENGTH
from tokenmill.sampling.lark import one_of, regex

_MOST_NESTED = 32
_LOOK_AHEADS = ("(?=", "(?!")
_OPENER = r"\((?:\?(?:[:=!]|P?<\w+>))?"
_CLASS = r"\[\^?(?:[^\]\\]|\\.)*\]|\\[pPxu]\{\w*\}|\\x..|\\u....|\\."
_PIECE = re.compile(rf"(?s)(?:({_OPENER})|({_CLASS}|.)((?:[*+?]|\{{\d+,?\d*\}})?)\??)")


class _Item(NamedTuple):
    text: str  # All of it, with its quantifier.
    asserts: bool  # It is, or holds, an anchor or a look-ahead.
    opener: str = ""  # If it is a group.
    options: "list[list[_Item]]" = []  # noqa: RUF012 (never edited)
    quantifier: str = ""


def looks_ahead(pattern: str) -> bool:
    return any(opener in pattern for opener in _LOOK_AHEADS)


def terminal(pattern: str, spell: Callable[[str], str] = str) -> str:
    """The texts in which the pattern finds a match. ValueError if no terminal can say which.

    `spell` rewrites a regex of plain text into one of that text as the model writes it.
    """
    anything = regex(spell("(?s:.*)"))

    def sequence(items: list[_Item], then: str, at_start: bool) -> str:
        """The items, and then the terminal `then`."""
        plain = ""
        for index, item in reversed(list(enumerate(items))):
            if not item.asserts:
                plain = item.text + plain
                continue
            then, plain = f"{regex(spell(plain))} {then}" if plain else then, ""
            first = at_start and all(
                one.text == "^" or one.opener in _LOOK_AHEADS for one in items[:index]
            )
            if item.text == "$":
                then = '""' if then == anything else f'("" & ({then}))'
            elif item.opener in _LOOK_AHEADS and not item.quantifier:
                ahead = one_of(sequence(option, anything, first) for option in item.options)
                then = f"(({then}) & {'~' if item.opener == '(?!' else ''}{ahead})"
            elif item.opener and item.quantifier in ("", "?"):
                options = item.options + ([[]] if item.quantifier else [])
                then = one_of(sequence(option, then, first) for option in options)
            elif not (item.text == "^" and first):
                raise ValueError("an assertion is repeated, or ^ is not at the start")
            if len(then) > MAX_GRAMMAR_LENGTH:
                raise ValueError("the pattern is too complex")
        return f"{regex(spell(plain))} {then}" if plain else then

    return one_of(
        sequence(option, anything, True)
        if _is_anchored(option)
        else f"{anything} {sequence(option, anything, False)}"
        for option in _parse(pattern)
    )


def _is_anchored(items: list[_Item]) -> bool:
    for item in items:
        if item.opener not in _LOOK_AHEADS:
            is_group = bool(item.opener) and not item.quantifier
            return item.text == "^" or (is_group and all(map(_is_anchored, item.options)))
    return False


def _parse(pattern: str) -> list[list[_Item]]:
    """Its alternatives. Syntax that is unknown here is left for llguidance to judge."""
    if len(pattern) > MAX_REGEX_LENGTH:
        raise ValueError("the pattern is too long")
    options: list[list[_Item]] = [[]]
    outer: list[tuple[re.Match[str], list[list[_Item]]]] = []
    for piece in _PIECE.finditer(pattern):
        opener, atom, quantifier = piece.groups()
        if opener and len(outer) < _MOST_NESTED:
            outer.append((piece, options))
            options = [[]]
        elif atom == ")" and outer:
            inner, (start, options) = options, outer.pop()
            asserts = start[0] in _LOOK_AHEADS or any(one.asserts for o in inner for one in o)
            text = pattern[start.start() : piece.end()]
            options[-1].append(_Item(text, asserts, start[0], inner, quantifier))
        elif opener or atom == ")":
            raise ValueError("the groups are too deep, or not balanced")
        elif atom == "|":
            options.append([])
        else:
            options[-1].append(_Item(piece[0], atom in ("^", "$")))
    if outer:
        raise ValueError("a group is not closed")
    return options
