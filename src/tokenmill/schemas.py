"""What the rest of the code asks of a JSON schema that a request brings."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.errors import RequestError

Schema = dict[str, Any]

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 50_000
MAX_KEYS = 2048  # Of one object. The time to compile `properties` grows with their square.
ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_MOST_BRANCHES = 256
_NOTHING: Schema = {"not": {}}  # How zod writes that a value may be absent.
_ROOT_ONLY = "$defs", "definitions", "$id", "$schema"
_REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')
# Those that llguidance enforces. The standard makes any other a mere annotation.
_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname"),
    *("ipv4", "ipv6", "uuid", "uri"),
)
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
            if isinstance(named := schema.get(name), dict):
                yield from subschemas(list(named.values()))


def _target(path: str, root: Schema) -> Schema:
    """Of a reference within `root`. One that leads nowhere allows anything."""
    target: Any = root
    for step in path.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else {}


def resolve(schema: Any, root: Schema) -> Schema:
    for _ in range(MAX_DEPTH):
        match schema:
            case {"$ref": str(path), **own} if path.startswith("#"):
                schema = _target(path, root) | own
            case {"allOf": [dict(only)], **own} if "properties" not in own:
                schema = only | own
            case dict():
                return schema
    return {}


def self_contained(schema: Any, root: Schema) -> Schema:
    """With just those parts of `root` that it refers to."""
    paths: list[str] = []

    def renamed(reference: re.Match[str]) -> str:
        if (path := json.loads(reference[1])) not in paths:
            paths.append(path)
        return f'"$ref": "#/$defs/{paths.index(path)}"'

    def moved(part: Any) -> Schema:
        own = (
            {k: v for k, v in part.items() if k not in _ROOT_ONLY} if isinstance(part, dict) else {}
        )
        return dict(json.loads(_REFERENCE.sub(renamed, json.dumps(own))))

    whole = moved(schema)
    targets = {
        str(index): moved(_target(path, root)) for index, path in enumerate(paths)
    }  # It grows.
    return whole | {"$defs": targets} if targets else whole


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The branches of a union, or else the schema alone."""
    found, waiting = list[Schema](), [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return found or [{}]
        part = resolve(waiting.pop(0), root)
        if "type" not in part and isinstance(inner := part.get("anyOf") or part.get("oneOf"), list):
            waiting += inner
        elif part != _NOTHING:
            found.append(part)
    return [{}]


def is_object(schema: Schema) -> bool:
    """Whether what it says of an object's keys is well formed."""
    required = schema.get("required") or []
    names = isinstance(required, list) and all(isinstance(name, str) for name in required)
    return names and isinstance(schema.get("properties", {}), dict) and "object" in types(schema)


def loose_object(root: Schema) -> Schema:
    """An object's schema, with the keys of all its branches, and no rule that joins them."""
    whole, options = resolve(root, root), dict[str, list[Any]]()
    lists = (whole.get(name) for name in ("allOf", "anyOf", "oneOf"))
    branches = [resolve(one, root) for each in lists if isinstance(each, list) for one in each]
    for branch in filter(is_object, branches):
        for name, value in branch.get("properties", {}).items():
            options.setdefault(name, []).append(value)
    properties = {name: {"anyOf": values} for name, values in options.items()}
    return {
        "properties": properties | whole.get("properties", {}),
        "required": whole.get("required") or [],
        "additionalProperties": "patternProperties" in whole
        or whole.get("additionalProperties", False),
    }


def tightened(schema: Any) -> Any:
    """A copy whose objects take only the keys that they list, unless they speak of others.

    What constrains nothing, and would be refused by llguidance, is left out.
    """
    schema = copy.deepcopy(schema)
    parts = list(subschemas(schema))
    merges = any(map(_merges_objects, parts))  # Those have each other's keys too.
    for part in parts:
        if part.get("format") not in _FORMATS:
            part.pop("format", None)
        if part.get("propertyNames") == {"type": "string"}:
            del part["propertyNames"]
        if isinstance(part.get("anyOf"), list):
            part["anyOf"] = [branch for branch in part["anyOf"] if branch != _NOTHING]
        if part.pop("nullable", None) is True and isinstance(part.get("type"), str):
            part["type"] = [part["type"], "null"]
        closable = is_object(part) and not merges and "patternProperties" not in part
        if (
            closable
            and (listed := part.get("properties"))
            and listed.keys() >= set(part.get("required") or ())
        ):
            part.setdefault("additionalProperties", False)
    return schema


def _merges_objects(schema: Schema) -> bool:
    def has_keys(part: Any) -> bool:
        return isinstance(part, dict) and bool({"properties", "$ref"} & part.keys())

    def count(name: str) -> int:
        return sum(map(has_keys, each)) if isinstance(each := schema.get(name), list) else 0

    own = ("properties" in schema) + ("$ref" in schema)
    return own + count("allOf") + bool(count("anyOf")) + bool(count("oneOf")) > 1


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types(schema: Schema) -> frozenset[str]:
    """Those that one alternative allows. Every integer is a number too."""
    named = schema.get("type")
    names = ALL_TYPES.intersection(map(str, named if isinstance(named, list) else [named]))
    names = frozenset(map(type_of, listed_values(schema) or ())) or names or ALL_TYPES
    names |= {"null"} if schema.get("nullable") is True else set()
    return names | {"integer"} if "number" in names else names


def type_of(value: Any) -> str:
    return _TYPE_OF[type(value)]
