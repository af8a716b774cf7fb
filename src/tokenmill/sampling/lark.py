"""Pieces of a Lark grammar, as llguidance reads it.

Its lexer takes the longest match and never backs up. So where two pieces of text start alike, each
must be one terminal, or both must be cut into terminals at the same places.
"""

import itertools
import json
from collections.abc import Iterable, Sequence

from tokenmill.sampling.deep_stack import on_deep_stack
from tokenmill.text.limits import stop_if_abandoned

MAX_RULES = 12_288
MAX_INLINE_SCHEMAS = 2048  # llguidance compiles each as a grammar of its own.
_BITS = 64  # Of a parametric rule's argument.
_COUNTER_BITS = 12  # Enough to count the keys of the largest object.


def literal(text: str) -> str:
    """Empty text gives nothing, since a rule has no use for it."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def regex(pattern: str, *, ascii: bool = True) -> str:
    """With `ascii`, digits and word characters are those of JSON Schema's patterns."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw' if ascii else '')}/"


def one_of(options: Iterable[str]) -> str:
    return "(" + " | ".join(option or '""' for option in options) + ")"


def repeated(item: str, comma: str, least: int, most: int | None) -> str:
    """`least` to `most` of an item, with commas between them."""
    if most == 0:
        return ""
    more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    some = item if most == 1 else f"{item} ({comma} {item}){more}"
    return some if least else f"({some})?"


def problem(body: str) -> str:
    """Why a rule with this body does not compile. It is empty if the rule does."""
    from llguidance import LLMatcher

    stop_if_abandoned()
    validate = LLMatcher.validate_grammar_with_warnings
    failed, messages = on_deep_stack(lambda: validate(f"start: {body}"), body)
    return messages[0] if failed else ""


class TooLarge(Exception):
    """A grammar has outgrown a limit, which the message names."""


class LarkRules:
    """The named rules and terminals of one grammar."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.size = self._inline_schemas = 0
        self.trials = 0  # How often llguidance has been asked whether a value fits.
        self._names: dict[str, str] = {}
        self._numbers = itertools.count()

    def new_name(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"

    def add(self, line: str) -> None:
        self.lines.append(line)
        self.size += len(line)
        self._inline_schemas += ": %json " in line
        stop_if_abandoned()
        if len(self.lines) > MAX_RULES:
            raise TooLarge(f"{MAX_RULES:,} rules")
        if self._inline_schemas > MAX_INLINE_SCHEMAS:
            raise TooLarge(f"{MAX_INLINE_SCHEMAS:,} different patterns, formats and ranges")

    def define(self, kind: str, body: str, options: str = "") -> str:
        """Names a rule, or if `kind` is in capitals a terminal."""
        if (key := kind + body) not in self._names:
            self._names[key] = self.new_name(kind)
            self.add(f"{self._names[key]}{options}: {body}")
        return self._names[key]

    def any_order(
        self,
        required: Sequence[str],
        optional: Sequence[str],
        comma: str,
        *,
        other: str = "",
        other_last: bool = False,
        least: int = 0,
        most: int | None = None,
    ) -> str:
        """Each item at most once and in any order, and any number of `other` among them.

        With `other_last`, those wait until every required item has come. `least` and `most` count
        the listed items, and need `can_count`.

        A bit of the rule's argument says that an item has come. Past the last bit, optional items
        may repeat, and required ones keep their order and are counted in the top bits.
        """
        items = [*required, *optional]
        if most == 0 or not (items or other):
            return ""
        bits = min(len(items), _BITS if len(required) <= _BITS else _BITS - _COUNTER_BITS)
        counter, counted = f"[{bits}:{_BITS}]", max(len(required) - bits, 0)
        first, more = self.new_name("item"), self.new_name("more")

        complete = [f"is_ones([0:{len(required) - counted}])"] if required else []
        complete += [f"eq({counter}, {counted})"] if counted else []
        room = []
        if most is not None and optional:
            room = [f"bit_count_lt([{len(required)}:{bits}], {most - len(required)})"]
        options = [f"{other} {more}::_{_if(complete if other_last else [])}"] if other else []
        for index, item in enumerate(items):
            if index < bits:
                free = [f"bit_clear({index})", *(room if index >= len(required) else [])]
                options.append(f"{item} {more}::set_bit({index}){_if(free)}")
            elif index < len(required):
                options.append(f"{item} {more}::incr({counter}) %if eq({counter}, {index - bits})")
            else:
                options.append(f"{item} {more}::_")
        self.add(f"{first}::_ : " + "\n | ".join(options))

        # A comma is allowed only where an item can follow it.
        if other or (optional and len(items) > bits):
            unfinished = []
        elif counted:
            unfinished = [f"not({_all(complete)})"]
        else:
            unfinished = [f"bit_count_lt(_, {min(bits, most or bits)})"]
        done = [*complete, f"bit_count_ge(_, {least})"] if least else complete
        self.add(f'{more}::_ : ""{_if(done)}\n | {comma} {first}::_{_if(unfinished)}')
        return f"{first}::0x0" if done else f"({first}::0x0)?"


def can_count(items: int) -> bool:
    """Whether `LarkRules.any_order` tells so many items apart."""
    return items <= _BITS


def _all(conditions: list[str]) -> str:
    first, *rest = conditions
    return f"and({first}, {_all(rest)})" if rest else first


def _if(conditions: list[str]) -> str:
    return f" %if {_all(conditions)}" if conditions else ""
