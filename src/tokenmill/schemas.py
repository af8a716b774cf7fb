"""What the rest of the code asks of a JSON schema that a request brings."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.errors import RequestError

Schema = dict[str, Any]

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 50_000
MAX_KEYS = 2048  # Of one object. The time to compile `properties` grows with their square.
ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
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


def resolve(schema: Any, root: Schema) -> Schema:
    """Follows references within `root`. One that leads nowhere allows anything."""
    for _ in range(MAX_DEPTH):
        match schema:
            case {"$ref": str(path), **own} if path.startswith("#"):
                target: Any = root
                for step in path.split("/")[1:]:
                    name = step.replace("~1", "/").replace("~0", "~")
                    target = target.get(name) if isinstance(target, dict) else None
                schema = (target if isinstance(target, dict) else {}) | own
            case {"allOf": [dict(only)], **own}:
                schema = only | own
            case dict():
                return schema
    return {}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The branches of a union, or else the schema alone."""
    schema = resolve(schema, root)
    branches = schema.get("anyOf") or schema.get("oneOf")
    if "type" in schema or not isinstance(branches, list):
        return [schema]
    return [resolve(branch, root) for branch in branches]


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types(schema: Schema) -> frozenset[str]:
    """Those that one alternative allows. Every integer is a number too."""
    named = schema.get("type")
    names = ALL_TYPES.intersection(map(str, named if isinstance(named, list) else [named]))
    names = frozenset(map(type_of, listed_values(schema) or ())) or names or ALL_TYPES
    return names | {"integer"} if "number" in names else names


def type_of(value: Any) -> str:
    return _TYPE_OF[type(value)]
