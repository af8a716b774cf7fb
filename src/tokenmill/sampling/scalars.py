"""The grammar of a schema's strings, numbers and listed values."""

import enum
import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tokenmill import schemas
from tokenmill.sampling import patterns
from tokenmill.sampling.exponents import scientific
from tokenmill.sampling.lark import LarkRules, literal, one_of, problem, regex
from tokenmill.sampling.quoting import quoted_regex
from tokenmill.schemas import Branch

Limit = tuple[str, Any]  # A keyword and its value.

# Those that llguidance enforces. The standard makes any other a mere annotation.
_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname"),
    *("ipv4", "ipv6", "uuid", "uri"),
)
_MOST_RETRIED = 16  # Limits of one value that are tried one by one.
_MOST_TRIALS = 2000  # Each takes about half a millisecond.
_LENGTHS = ("minLength", "maxLength")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {"string": (*_LENGTHS, "pattern", "format"), "integer": _BOUNDS, "number": _BOUNDS}
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBERS = {"integer": f"/{_INTEGER}/", "number": rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?/"}
_HEX = "[0-9a-fA-F]"
# One character, or a pair of surrogates.
_UNICODE = rf"u([0-9a-cA-CefEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
_CHARACTER = rf"""([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|{_UNICODE}))"""
_PYTHON_CHARACTER = rf"""([^'\\\x00-\x1f]|\\(['"\\bfnrt]|{_UNICODE}))"""
# Text with one spelling for each character, so that a limit on the spelling is one on the text.
PLAIN_TEXT = r'/([^"\\\x00-\x1f]|\\["\\nrt])*/'


class Unenforceable(ValueError):
    """A strict schema has a keyword that the grammar cannot hold. The message names it."""


class Fallback(enum.Enum):
    """How far a grammar is simplified. Each is tried if the one before does not compile."""

    NONE = enum.auto()
    CAREFUL = enum.auto()  # Each value's limits are compiled alone first, which is slow.
    SHALLOW = enum.auto()  # Unless it is strict, only the outermost keys and types are enforced.
    BARE = enum.auto()  # Unless it is strict, a tool takes any arguments.


@dataclass(frozen=True, kw_only=True)
class SchemaPolicy:
    """How a schema becomes a grammar."""

    strict: bool  # What cannot be enforced is refused. Otherwise it is passed over.
    formats: bool  # Whether `format` binds.
    closed: bool  # An object that lists keys, and says nothing of others, has only those.
    ordered: bool = False  # An object with no optional key keeps the schema's order.
    python: bool = False  # Values may be spelled as in Python too.
    fallback: Fallback = Fallback.NONE

    @property
    def careful(self) -> bool:
        return self.fallback is not Fallback.NONE

    @property
    def shallow(self) -> bool:
        return self.fallback in (Fallback.SHALLOW, Fallback.BARE) and not self.strict

    def cannot_enforce(self, keyword: str) -> None:
        if self.strict:
            raise Unenforceable(keyword)


class ScalarWriter:
    """Writes the grammar of scalars. Each method gives a rule or terminal, or None if none fits."""

    def __init__(self, rules: LarkRules, policy: SchemaPolicy, style: dict[str, Any]) -> None:
        """`style` has llguidance's options for spacing."""
        self._rules, self._policy = rules, policy
        self._options = {"x-guidance": style | {"json_allow_general_unicode_escapes": True}}

    def limits(self, branch: Branch, type: str) -> list[Limit]:
        def binds(keyword: str, value: Any) -> bool:
            if keyword == "format":
                return self._policy.formats and value in _FORMATS
            return isinstance(value, str if keyword == "pattern" else int | float)

        keywords = () if self._policy.shallow else _KEYWORDS.get(type, ())
        return [
            (k, part[k]) for part in branch for k in keywords if k in part and binds(k, part[k])
        ]

    def listed(self, branch: Branch) -> list[Any] | None:
        """The values that a branch allows, if it lists them."""
        listed = schemas.listed_values if self._policy.strict else schemas.meant_values
        values = None if self._policy.shallow else listed(branch)
        types = set(map(schemas.type_of, values or ()))
        limits = {type: self.limits(branch, type) for type in types}
        return values and [v for v in values if self.fits(v, limits[schemas.type_of(v)])]

    def fits(self, value: Any, limits: list[Limit]) -> bool:
        """Whether a value is within the limits. Python's own regexes could take for ever."""
        if not limits:
            return True
        self._rules.trials += 1
        if self._rules.trials > _MOST_TRIALS:
            self._policy.cannot_enforce(f"{limits[0][0]} on so many listed values")
            return True
        return not _is_unsatisfiable(self._inline([("const", value), *limits]))

    def constants(self, values: Iterable[Any]) -> list[str]:
        """One terminal for all the plain values, and one rule for any arrays and objects."""
        spellings, nests = list[str](), []
        for value in values:
            if isinstance(value, str):
                spellings.append(self.constant_string(value))
            elif isinstance(value, list | dict):
                nests.append(value)
            else:
                words = [json.dumps(value), *([repr(value)] if self._policy.python else [])]
                words += [str(int(value))] if isinstance(value, float) and value % 1 == 0 else []
                spellings += map(literal, dict.fromkeys(words))
        found = [self._rules.define("LISTED", " | ".join(spellings))] if spellings else []
        if nests:
            found.append(self._rules.define("listed", self._inline([("enum", nests)])))
        return found

    def constant_string(self, value: str) -> str:
        return self.quote(spelled(value))

    def quote(self, text: str) -> str:
        """A string, from the terminal of what stands between its quotes."""
        single = f""" | "'" ({text} & /[^']*/) "'\"""" if self._policy.python else ""
        return rf'("\"" {text} "\""{single})'

    def scalar(self, branch: Branch, type: str) -> str | None:
        """Any string, integer or number within the branch's limits."""
        write = self._string if type == "string" else functools.partial(self._number, type)
        if (body := self.within(limits := self.limits(branch, type), write)) is None:
            return None
        if not body.startswith("%json"):
            return self._rules.define(type.upper(), body)
        name = self._rules.define(type, body)
        if type == "number" and (others := scientific(tuple(limits))):
            with_exponent = self._rules.define("NUMBER", f"/{others}/")
            return self._rules.define(type, f"{name} | {with_exponent}")
        return name

    def within(self, limits: list[Limit], write: Callable[[list[Limit]], str]) -> str | None:
        """What `write` makes of as many of the limits as can be enforced together."""

        def compiled(some: list[Limit]) -> str | None:
            try:
                body = write(some)
            except ValueError:
                return None
            if not (some and self._policy.careful):
                return body
            error = problem(body if body.startswith("%json") else f"TEXT\nTEXT: {body}")
            # Patterns that exclude each other are a generator's slip, as in zod 3's `cidr`.
            slip = sum(keyword == "pattern" for keyword, _ in some) > 1
            return None if error and (slip or not _is_unsatisfiable(body)) else body

        least, most = schemas.bounds([{key: value} for key, value in limits], *_LENGTHS)
        if most is not None and least > most:
            return None
        if (body := compiled(limits)) is None:
            kept: list[Limit] = []
            for limit in limits[:_MOST_RETRIED]:
                if compiled([*kept, limit]):
                    kept.append(limit)
            self._policy.cannot_enforce(next(one[0] for one in limits if one not in kept))
            body = write(kept)
        return None if self._policy.careful and _is_unsatisfiable(body) else body

    def bare_text(self, limits: list[Limit]) -> str:
        """A terminal of a string with no quotes. One that no text fits would be a dead end."""
        if len(limits) > 1 and _is_unsatisfiable(self._inline([("type", "string"), *limits])):
            raise ValueError("the limits exclude each other")
        return text_within(limits, bare=True)

    def _number(self, type: str, limits: list[Limit]) -> str:
        return self._inline([("type", type), *limits]) if limits else _NUMBERS[type]

    def _string(self, limits: list[Limit]) -> str:
        if all(keyword in _LENGTHS for keyword, _ in limits):
            count = _count(limits)
            single = f" | /'{_PYTHON_CHARACTER}{count}'/" if self._policy.python else ""
            return f'/"{_CHARACTER}{count}"/{single}'
        if any(key == "pattern" and patterns.looks_ahead(str(value)) for key, value in limits):
            # A format cannot be joined to that. Where zod writes both, the pattern is the format.
            return self.quote(text_within([limit for limit in limits if limit[0] != "format"]))
        return self._inline([("type", "string"), *limits])

    def _inline(self, limits: list[Limit]) -> str:
        """As llguidance compiles it. A keyword may occur more than once."""
        first = dict(reversed(limits))
        rest = [{keyword: value} for keyword, value in limits if first[keyword] is not value]
        return f"%json {json.dumps(first | ({'allOf': rest} if rest else {}) | self._options)}"


def spelled(text: str) -> str:
    """What may stand between the quotes of this string."""
    spellings = (json.dumps(text, ensure_ascii=escape)[1:-1] for escape in (False, True))
    return one_of(map(literal, dict.fromkeys(spellings)))


def text_within(limits: list[Limit], *, bare: bool = False) -> str:
    """A terminal of the text between a string's quotes, or of `bare` text, which has no escapes."""
    spell = str if bare else quoted_regex
    each = [regex(spell(f"(?s:.{_count(limits)})"))]
    for keyword, value in limits:
        if keyword == "format":
            raise ValueError("llguidance knows formats only within JSON")
        if keyword == "pattern":
            each.append(patterns.terminal(str(value), spell))
    return f"({' & '.join(each)})"


def _count(limits: list[Limit]) -> str:
    least, most = schemas.bounds([{key: value} for key, value in limits], *_LENGTHS)
    return f"{{{least},{'' if most is None else most}}}" if least or most is not None else "*"


def _is_unsatisfiable(body: str) -> bool:
    return body.startswith("%json") and "Unsatisfiable schema" in problem(body)
