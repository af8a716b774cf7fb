"""What the rest of the code asks of a JSON schema that a request brings."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from tokenmill.errors import RequestError

Schema = dict[str, Any]
Branch = list[Schema]  # One kind of value: it fits each of these parts, with no choice left open.

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 50_000
MAX_KEYS = 2048  # Of one object.
ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_MOST_BRANCHES = 8192  # Of one value.
_MOST_COMBINATIONS = 256  # Of the branches of several unions that one value must all fit.
# The work that expanding one schema may take: a base, and more for each of its subschemas.
_BASE_STEPS, _STEPS_EACH = 5000, 50
_NULL: Schema = {"type": "null"}
# Keywords that only describe a value, or that lead to other schemas of it.
INERT = {
    *("title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"),
    *("$defs", "definitions", "$ref", "allOf", "anyOf", "oneOf", "nullable"),
}
_TYPE_OF = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


def bounded_copy(value: Any, field: str) -> Any:
    """A copy as plain JSON, if it is within the limits."""
    level, count = [value], 0
    for _ in range(MAX_DEPTH):
        nests = [v.values() if isinstance(v, Mapping) else v for v in level if _is_nest(v)]
        if (count := count + sum(map(len, nests))) > MAX_VALUES:
            raise RequestError(f"{field} holds more than {MAX_VALUES:,} values", field)
        if any(isinstance(v, Mapping) and len(v) > MAX_KEYS for v in level):
            raise RequestError(f"{field} has an object of more than {MAX_KEYS:,} keys", field)
        level = [inner for nest in nests for inner in nest]
    if level:
        raise RequestError(f"{field} is nested more than {MAX_DEPTH} deep", field)
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise RequestError(f"{field} is not JSON: {error}", field) from None
    if len(text) > MAX_BYTES:
        raise RequestError(f"{field} is larger than {MAX_BYTES:,} bytes", field)
    return json.loads(text)


def _is_nest(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def subschemas(schema: Any) -> Iterator[Schema]:
    """The schema, and all within it that describe a value or an alternative."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for name in "items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf":
            yield from subschemas(schema.get(name))
        for name in "properties", "patternProperties", "$defs", "definitions":
            yield from subschemas(list(named(schema, name).values()))


def listed(schema: Schema, keyword: str) -> list[Any]:
    """A keyword's list. Here and below, a keyword of the wrong type counts as absent."""
    return value if isinstance(value := schema.get(keyword), list) else []


def named(schema: Schema, keyword: str) -> dict[str, Any]:
    """A keyword's object."""
    return value if isinstance(value := schema.get(keyword), dict) else {}


def constrains(part: Schema) -> bool:
    """Whether a part of a branch says anything of its own about the value."""
    return not part.keys() <= INERT


class Expander:
    """Follows the references of one schema, and multiplies its unions out into branches.

    What it cannot follow allows any value, and is named to `on_loss`. `oneOf` is read as `anyOf`.
    """

    def __init__(self, root: Schema, on_loss: Callable[[str], object] = str) -> None:
        self._root, self._on_loss = root, on_loss
        self._steps_left = _BASE_STEPS + _STEPS_EACH * sum(1 for _ in subschemas(root))

    @property
    def exhausted(self) -> bool:
        """References can make a small schema vast. From here on, any value is allowed."""
        return self._steps_left < 0

    def expand(self, each: Sequence[Any], within: tuple[int, ...] = ()) -> list[Branch]:
        """The kinds of value that fit all of these schemas. `within` has the ids of outer ones."""
        found: list[Branch] = [[]]
        for schema in each:
            found = self._both(found, self._expand_one(schema, within))
        return found

    def may_overlap(self, union: Schema) -> bool:
        """Whether a value may fit two options of `oneOf`, to judge by types and listed values."""
        if math.comb(len(listed(union, "oneOf")), 2) > self._steps_left:
            return True  # There are too many pairs to compare.
        shared = {keyword: value for keyword, value in union.items() if keyword != "oneOf"}
        options = [self.expand([shared, option]) for option in listed(union, "oneOf")]
        pairs = itertools.combinations(options, 2)
        return not all(self._exclude(left, right, by_keys=True) for left, right in pairs)

    def _exclude(self, left: list[Branch], right: list[Branch], *, by_keys: bool) -> bool:
        """Whether it is certain that no value fits both."""
        for one, other in itertools.product(left, right):
            self._steps_left -= 1
            if self.exhausted:
                return False
            both = one + other
            if not types(both) or listed_values(both) == []:
                continue
            names = required_keys(both) if by_keys and types(both) == {"object"} else []
            values = ([self.expand(of_key(side, name)) for side in (one, other)] for name in names)
            if "patternProperties" in keywords(both) or not any(
                self._exclude(*pair, by_keys=False) for pair in values
            ):
                return False
        return True

    def _expand_one(self, schema: Any, within: tuple[int, ...]) -> list[Branch]:
        self._steps_left -= 1
        if not isinstance(schema, dict):
            return [] if schema is False else [[]]
        if schema.get("not") in ({}, True) or id(schema) in within:  # zod writes "absent" so.
            return []
        if self.exhausted or len(within) > MAX_DEPTH:
            self._on_loss("references that are so many or so deep")
            return [[]]
        within += (id(schema),)
        joined = [self._target(schema["$ref"])] if "$ref" in schema else []
        found = self._both([[schema]], self.expand(joined + listed(schema, "allOf"), within))
        for keyword in "anyOf", "oneOf":
            if union := listed(schema, keyword):
                each = (self._expand_one(option, within) for option in union)
                found = self._both(found, [branch for some in each for branch in some])
        return [*found, [_NULL]] if schema.get("nullable") is True else found

    def _both(self, left: list[Branch], right: list[Branch]) -> list[Branch]:
        most = _MOST_COMBINATIONS if min(len(left), len(right)) > 1 else _MOST_BRANCHES
        if len(left) * len(right) > most or self.exhausted:
            self._on_loss("unions with so many branches")
            return left
        found = [list({id(part): part for part in a + b}.values()) for a in left for b in right]
        self._steps_left -= sum(map(len, found)) // 4
        return found

    def _target(self, reference: Any) -> Any:
        start, *steps = unquote(str(reference)).replace("#/", "/", 1).split("/")
        target = self._root if start in ("", "#") else self._anchors.get(start)
        for step in steps:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            name = step.replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
        if target is None:
            self._on_loss(f"the reference to {str(reference)[:80]}")
        return target

    @functools.cached_property
    def _anchors(self) -> dict[str, Schema]:
        """The schemas that have a name of their own."""
        parts = list(subschemas(self._root))
        by_id = {str(part["$id"]): part for part in parts if "$id" in part}
        return by_id | {f"#{part['$anchor']}": part for part in parts if "$anchor" in part}


def keywords(branch: Branch) -> set[str]:
    return set[str]().union(*branch)


def types(branch: Branch) -> frozenset[str]:
    """Those that a branch allows. Every integer is a number too, and an unknown type is any."""
    found = ALL_TYPES
    for part in branch:
        own = ALL_TYPES.intersection(map(str, listed(part, "type") or [part.get("type")]))
        found &= own | {"integer"} if "number" in own else own or ALL_TYPES
    return found


def unknown_type(parts: Iterable[Schema]) -> str | None:
    """The first name of a type that JSON Schema lacks."""
    names = (name for p in parts if "type" in p for name in listed(p, "type") or [p["type"]])
    return next((json.dumps(name)[:40] for name in names if str(name) not in ALL_TYPES), None)


def type_of(value: Any) -> str:
    return _TYPE_OF[type(value)]


def identity(value: Any) -> str:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    is_whole = type(value) is float and value % 1 == 0
    return json.dumps(int(value) if is_whole else value, sort_keys=True)


def listed_values(branch: Branch) -> list[Any] | None:
    """Those of `const` and `enum` that are of the branch's types. None if it has neither."""
    lists = [[part["const"]] for part in branch if "const" in part]
    lists += [part["enum"] for part in branch if isinstance(part.get("enum"), list)]
    if not lists:
        return None
    allowed, others = types(branch), [set(map(identity, values)) for values in lists[1:]]
    return [
        value
        for value in lists[0]
        if type_of(value) in allowed and all(identity(value) in other for other in others)
    ]


def meant_values(branch: Branch) -> list[Any] | None:
    """As `listed_values`, with null where `type` lists it: people write an optional enum so."""
    if (values := listed_values(branch)) is None or None in values or "null" not in types(branch):
        return values
    listing = (part for part in branch if part.keys() & {"enum", "const"})
    return [*values, None] if all("null" in listed(part, "type") for part in listing) else values


def bounds(branch: Branch, lower: str, upper: str) -> tuple[int, int | None]:
    """The least and the most of a count, by the keywords that bound it."""

    def counts(keyword: str) -> list[int]:
        given = (part.get(keyword) for part in branch)
        return [int(n) for n in given if isinstance(n, int | float) and 0 <= n < 2**31]

    return max(counts(lower), default=0), min(counts(upper), default=None)


def declared_keys(branch: Branch) -> list[str]:
    return list(dict.fromkeys(name for part in branch for name in named(part, "properties")))


def required_keys(branch: Branch) -> list[str]:
    """With a union's discriminator, which pydantic needs even where it has a default."""
    names = [name for part in branch for name in listed(part, "required")]
    tags = [named(part, "discriminator").get("propertyName") for part in branch]
    names += [tag for tag in tags if tag and tag in declared_keys(branch)]
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def of_key(
    branch: Branch, name: str | None, matches: Callable[[str], bool] = lambda pattern: False
) -> list[Any]:
    """The schemas of a key's value. With no name, those of a key that is not declared."""
    found = []
    for part in branch:
        declared, patterned = named(part, "properties"), named(part, "patternProperties")
        own = [declared[name]] if name is not None and name in declared else []
        own += [schema for pattern, schema in patterned.items() if matches(pattern)]
        found += own or [part.get("additionalProperties", True)]
    return found


def of_items(branch: Branch) -> tuple[list[list[Any]], list[Any]]:
    """The schemas of each of an array's first items, and those of the rest."""
    each = [
        (part["items"], part.get("additionalItems", True))  # As before draft 2020.
        if isinstance(part.get("items"), list)
        else (listed(part, "prefixItems"), part.get("items", True))
        for part in branch
    ]
    length = max((len(prefix) for prefix, _ in each), default=0)
    firsts = [[own[at] if at < len(own) else rest for own, rest in each] for at in range(length)]
    return firsts, [rest for _, rest in each]


def one_object(branches: list[Branch]) -> Branch:
    """An object with the keys of all these kinds of object, and no rule that joins them."""
    if len(branches) > _MOST_COMBINATIONS:
        return []
    options: dict[str, list[Schema]] = {}
    for branch in branches:
        for name in declared_keys(branch):
            options.setdefault(name, []).append({"allOf": of_key(branch, name)})
    required = [set(required_keys(branch)) for branch in branches]
    merged = {
        "properties": {name: {"anyOf": values} for name, values in options.items()},
        "required": sorted(set.intersection(*required)),
        "additionalProperties": {"anyOf": [{"allOf": of_key(one, None)} for one in branches]},
    }
    return [merged]
