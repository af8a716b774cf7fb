"""The Lark grammar of a JSON schema.

llguidance has a converter, but it fixes the order of keys. A model that writes a later key first
then loses the optional ones before it. So objects, arrays and unions are written here, and only
single strings and numbers are left to llguidance.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tokenmill import schemas
from tokenmill.sampling.lark import LarkRules, can_count, literal, one_of, repeated
from tokenmill.sampling.scalars import PLAIN_TEXT, ScalarWriter, SchemaPolicy, spelled, text_within
from tokenmill.schemas import Branch, Expander, Schema

# With one way to space JSON, all that lies between two values is forced, and takes no steps.
SPACED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_MOST_BYTES = 8 * schemas.MAX_BYTES
_MOST_NESTED = 40  # Deeper values are put off until later, to spare Python's stack.
_MOST_PATTERNS = 32  # In a strict schema, each one's keys leave out all the others'.
_OBJECT: Schema = {"type": "object"}
_STRING: Schema = {"type": "string"}
_OTHER_KEYS = {"additionalProperties", "patternProperties", "propertyNames"}
# Keywords that no grammar here enforces, by the type that they apply to.
_CONDITIONS = {"not", "if", "$dynamicRef", "$recursiveRef"}
_UNENFORCED = {
    "object": {"dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"},
    "array": {"contains", "unevaluatedItems"},
}


class Syntax(NamedTuple):
    """How an object is written. All but `value` are, or give, pieces of Lark."""

    open: str
    comma: str
    close: str
    key: Callable[[str], str]  # From a name.
    other_key: Callable[[str], str]  # From a terminal of names, which is empty for any name.
    value: Callable[[Sequence[Any]], str | None]


class JsonWriter:
    """Adds the rules of one schema. Its methods give a rule, or None if no value fits.

    A value is described by a list of schemas, all of which it must fit.
    """

    def __init__(
        self, rules: LarkRules, root: Schema, policy: SchemaPolicy, style: dict[str, Any] = SPACED
    ) -> None:
        self._rules, self._root, self._policy = rules, root, policy
        self._scalars = ScalarWriter(rules, policy, style)
        self._expander = Expander(root, policy.cannot_enforce)
        self._written: dict[tuple[Any, ...], tuple[Branch, list[str]]] = {}
        self._put_off: list[Callable[[], object]] = []
        self._depth = 0
        colon = self._colon = literal(style.get("key_separator", ":"))

        def key(text: str) -> str:
            any_string = self._scalars.scalar([], "string")
            name = rules.define("KEY", self._scalars.quote(text)) if text else any_string
            return f"{name} {colon}"

        comma = literal(style.get("item_separator", ","))
        self._json = Syntax('"{"', comma, '"}"', lambda name: key(spelled(name)), key, self._value)
        self._nested = self._json  # How an object is written where it is a value.

    def write(self, *also: Schema) -> str | None:
        """The whole schema, for values that fit these too."""
        rule = self._value([self._root, *also])
        self._catch_up()
        return rule

    def _catch_up(self) -> None:
        while self._put_off:
            self._put_off.pop()()

    def _value(self, each: Sequence[Any]) -> str | None:
        branches = self._branches(each)
        # In a union, the first key chooses the branch, so the model must be free to choose it.
        ordered = self._policy.ordered and sum("object" in schemas.types(b) for b in branches) < 2
        options = [option for branch in branches for option in self._options(branch, ordered)]
        options = list(dict.fromkeys(options))
        if len(options) > 1:
            return self._rules.define("value", " | ".join(options))
        return options[0] if options else None

    def _branches(self, each: Sequence[Any]) -> list[Branch]:
        branches = [[]] if self._policy.shallow and self._depth > 1 else self._expander.expand(each)
        if self._policy.shallow and len(branches) > 1:
            branches = [[{"type": sorted(set[str]().union(*map(schemas.types, branches)))}]]
        if self._policy.strict:
            if unknown := schemas.unknown_type(part for branch in branches for part in branch):
                self._policy.cannot_enforce(f"the type {unknown}")
            unions = {id(part): part for b in branches for part in b if "oneOf" in part}
            if any(map(self._expander.may_overlap, unions.values())):
                self._policy.cannot_enforce("oneOf, whose branches may overlap")
        return branches

    def _affordable(self, branch: Branch) -> Branch:
        """The branch, or once the grammar has grown too large, any object or any value."""
        if self._rules.size <= _MOST_BYTES and not self._expander.exhausted:
            return branch
        self._policy.cannot_enforce("a schema of this size")
        return [_OBJECT] if schemas.types(branch) == {"object"} else []

    def _options(self, branch: Branch, ordered: bool = False) -> list[str]:
        """A rule or a terminal for each type of value that fits."""
        branch = self._affordable(branch)
        key = ordered, *map(id, filter(schemas.constrains, branch))
        if key in self._written:
            return self._written[key][1]
        types, scalars = schemas.types(branch), self._scalars
        self._check_keywords(branch, types)
        options: list[str] = []
        self._written[key] = branch, options  # It keeps the branch alive, so that its ids last.
        if (values := scalars.listed(branch)) is not None:
            options += scalars.constants(values)
            return options
        words = [word for word in (True, False, None) if schemas.type_of(word) in types]
        options += scalars.constants(words)
        for type in "string", "number" if "number" in types else "integer":
            options += filter(None, [scalars.scalar(branch, type)] if type in types else [])
        if types & {"object", "array"}:
            # It is named before it is written, since it may hold itself.
            options.append(name := self._rules.new_name("nest"))
            write = functools.partial(self._write_nest, name, branch, ordered)
            if self._depth >= _MOST_NESTED:
                self._put_off.append(write)
            elif not write():
                options.remove(name)
        return options

    def _check_keywords(self, branch: Branch, types: Iterable[str]) -> None:
        unenforced = _CONDITIONS.union(*(_UNENFORCED.get(type, ()) for type in types))
        for keyword in sorted(unenforced & schemas.keywords(branch)):
            self._policy.cannot_enforce(keyword)

    def _write_nest(self, name: str, branch: Branch, ordered: bool) -> bool:
        """Writes a branch's objects and arrays. False if there are none."""
        types, bodies = schemas.types(branch), []
        self._depth += 1
        if "object" in types:
            bodies.append(self._object(branch, self._nested, ordered))
        if "array" in types:
            bodies.append(self._array(branch))
        self._depth -= 1
        body = " | ".join(filter(None, bodies))
        self._rules.add(f"{name}: {body or literal('null')}")  # A rule may already refer to it.
        return bool(body)

    def _array(self, branch: Branch) -> str | None:
        comma, (least, most) = self._json.comma, schemas.bounds(branch, "minItems", "maxItems")
        prefix, rest = schemas.of_items(branch)
        if any(part.get("uniqueItems") is True for part in branch) and most not in (0, 1):
            if not prefix and (values := self._few_values(rest)) is not None:
                items = [one_of(self._scalars.constants([value])) for value in values]
                if least > min(len(items), len(items) if most is None else most):
                    return None
                return f'"[" {self._rules.any_order([], items, comma, least=least, most=most)} "]"'
            self._policy.cannot_enforce("uniqueItems, but for a few listed values")
        heads = []
        for each in prefix[:most]:
            if (head := self._value(each)) is None:
                break
            heads.append(head)
        item = self._value(rest) if len(heads) == len(prefix) else None
        if item is None:
            most = len(heads)
        if most is not None and least > most:
            return None
        count = len(heads)
        body = ""
        if item and most != count:
            remaining = None if most is None else most - count
            body = repeated(item, comma, max(least - count, 1), remaining)
        for index in range(count, -1, -1):  # `body` is the items from this index on.
            if index < count:
                body = f"{heads[index]} {body}"
            if body:
                body = self._rules.define("items", f"{comma if index else ''} {body}")
                body += "?" if index >= least else ""
        return f'"[" {body} "]"'

    def _few_values(self, each: Sequence[Any]) -> list[Any] | None:
        """All the values that fit, if there are few enough to keep track of."""
        values = []
        for branch in self._branches(each):
            if (listed := self._scalars.listed(branch)) is None:
                if not (types := schemas.types(branch)) <= {"boolean", "null"}:
                    return None
                listed = [word for word in (True, False, None) if schemas.type_of(word) in types]
            values += listed
        values = list({schemas.identity(value): value for value in values}.values())
        return values if can_count(len(values)) else None

    def _object(self, branch: Branch, syntax: Syntax, ordered: bool = False) -> str | None:
        required, rules = schemas.required_keys(branch), self._rules
        least, most = schemas.bounds(branch, "minProperties", "maxProperties")
        members, other = self._members(branch, syntax, closed=self._is_closed(branch, least))
        needed = [members.get(name, "") for name in required]
        optional = [members[name] for name in sorted(members.keys() - set(required))]
        fewest = max(least, len(needed))
        if not all(needed) or (most is not None and fewest > most):
            return None
        if not other and least > len(members):
            return None

        if not members:
            body = other and repeated(other, syntax.comma, least, most)
        elif ordered and not optional and not other:
            body = f" {syntax.comma} ".join(members.values())
        else:
            countable = can_count(len(members))
            if least > len(needed) and not (countable and least <= len(members)):
                self._policy.cannot_enforce("minProperties")
                least = 0
            if most is not None and (other or not countable):
                self._policy.cannot_enforce("maxProperties")
                most = None
            body = rules.any_order(
                needed,
                optional,
                syntax.comma,
                other=other,
                other_last=self._policy.closed,
                least=least if least > len(needed) else 0,
                most=most,
            )
        return f"{syntax.open} {body} {syntax.close}"

    def _is_closed(self, branch: Branch, least: int) -> bool:
        """Whether the policy keeps out other keys, of which the schema says nothing."""
        if any(part.get("unevaluatedProperties") is False for part in branch):
            return not _OTHER_KEYS & schemas.keywords(branch)
        speaks = (_OTHER_KEYS | _CONDITIONS | _UNENFORCED["object"]) & schemas.keywords(branch)
        listing = [part for part in branch if part.get("properties")]
        # Such an object may have the keys of several branches at once.
        mixes = len(listing) > 1 and any("anyOf" in part for part in listing)
        enough = len(schemas.declared_keys(branch)) >= max(least, 1)
        return self._policy.closed and enough and not speaks and not mixes

    def _members(
        self, branch: Branch, syntax: Syntax, *, closed: bool
    ) -> tuple[dict[str, str], str]:
        """The key and value of each member that has a name, and those of any other member."""
        scalars, enumerated, kinds = self._scalars, dict[str, None](), list[Branch]()
        spelling = [part["propertyNames"] for part in branch if "propertyNames" in part]
        for kind in self._branches([_STRING, *spelling]):
            if (values := scalars.listed(kind)) is None:
                kinds.append(kind)
            enumerated |= dict.fromkeys(values or ())
        names = dict.fromkeys([*schemas.declared_keys(branch), *schemas.required_keys(branch)])
        names |= enumerated
        members = {}
        for name in names:
            fits = (scalars.fits(name, scalars.limits(kind, "string")) for kind in kinds)
            each = schemas.of_key(branch, name, functools.partial(self._matches, name))
            if (name in enumerated or any(fits)) and (value := syntax.value(each)):
                members[name] = f"{syntax.key(name)} {value}"
        return members, "" if closed else self._other_members(branch, syntax, list(names), kinds)

    def _matches(self, name: str, pattern: str) -> bool:
        return self._scalars.fits(name, [("pattern", pattern)])

    def _other_members(
        self, branch: Branch, syntax: Syntax, known: list[str], kinds: list[Branch]
    ) -> str:
        """A key that is not `known` and is of one of these kinds, with its value."""
        scalars, limits = self._scalars, []
        has_patterns = "patternProperties" in schemas.keywords(branch)
        if syntax is self._json and not known and not has_patterns:
            keys = list(filter(None, (scalars.scalar(kind, "string") for kind in kinds)))
            value = keys and self._value(schemas.of_key(branch, None))
            return f"{one_of(keys)} {self._colon} {value}" if value else ""
        each = [scalars.limits(kind, "string") for kind in kinds]
        if not (texts := list(filter(None, (scalars.within(one, text_within) for one in each)))):
            return ""
        if all(each):
            limits.append(one_of(texts))
        if known:
            limits.append("~" + self._rules.define("KNOWN", one_of(map(spelled, known))))

        def member(limits: list[str], pattern: str | None) -> str:
            value = syntax.value(schemas.of_key(branch, None, lambda one: one == pattern))
            key = f"({' & '.join([PLAIN_TEXT, *limits])})" if limits else ""
            return f"{syntax.other_key(key)} {value}" if value else ""

        matching = {
            pattern: scalars.within([("pattern", pattern)], text_within) or ""
            for part in branch
            for pattern in schemas.named(part, "patternProperties")
        }
        if len(matching) > _MOST_PATTERNS:
            self._policy.cannot_enforce("so many patternProperties")
        members = [member([*limits, *(f"~{text}" for text in matching.values())], None)]
        for pattern, own in matching.items():
            rivals = (
                f"~{text}" for text in matching.values() if self._policy.strict and text != own
            )
            members.append(member([*limits, own, *rivals], pattern))
        body = " | ".join(filter(None, members))
        return self._rules.define("other", body) if body else ""
