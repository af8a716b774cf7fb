"""The Lark grammar of a request's tool calls.

llguidance's lexer never backs up. So where two pieces of framing start alike, each is one terminal.
"""

import json
import re
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from tokenmill import schemas
from tokenmill.errors import RequestError
from tokenmill.sampling.grammar import JSON_STYLE, literal, on_deep_stack, tightened
from tokenmill.schemas import Schema
from tokenmill.text.formats import WILDCARD, CallFormat
from tokenmill.text.tools import Tool, Toolbox

_MOST_TRACKED = 64  # A parametric rule's bits: one for each argument that has been given.
_MOST_BYTES = 8 * schemas.MAX_BYTES
# Keywords by which arguments depend on each other.
_JOINT = {
    *(
        "anyOf",
        "oneOf",
        "allOf",
        "not",
        "if",
        "enum",
        "const",
        "patternProperties",
        "propertyNames",
    ),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
}
_STRING_LIMITS = {"enum", "const", "pattern", "format"}
_PLAIN = {"type", "title", "description", "default", "examples"}
_LENGTHS = {"minLength", "maxLength"}
_PYTHON_WORDS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
_ANY = "/(?s:.*)/"
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrtbf])*'/"""


def call_source(format: CallFormat, toolbox: Toolbox, *, careful: bool) -> str:
    """If `careful`, an argument whose schema does not compile is held to its type alone."""
    writer = _Writer(format, careful)
    calls = " | ".join(map(writer.call, toolbox.callable))
    heads = _spellings(format.head)
    marker = literal(format.marker) + ("" if format.needs_marker else "?")
    return "\n".join(
        [
            f"start: FIRST call {'(NEXT call)*' * toolbox.parallel} {_text(format.close)}",
            f"FIRST: {marker if format.marker else ''} {_text(format.open)} {heads}",
            f"NEXT: {literal(format.between)} {heads}",
            f"call: {calls}",
            *writer.rules,
        ]
    )


def _text(text: str) -> str:
    return literal(text) if text else ""


def _spellings(spellings: tuple[str, ...]) -> str:
    each = (" /[a-zA-Z0-9]/ ".join(map(_text, one.split(WILDCARD))) for one in spellings)
    return f"({' | '.join(each)})" if any(spellings) else ""


class _Writer:
    def __init__(self, format: CallFormat, careful: bool) -> None:
        self._format, self._style, self._careful = format, format.arguments, careful
        self.rules: list[str] = []
        self._names: dict[str, str] = {}
        self._size = 0

    def _define(self, kind: str, body: str, options: str = "") -> str:
        """Names a rule, or if `kind` is in capitals a terminal."""
        if (key := kind + body) not in self._names:
            self._names[key] = f"{kind}_{len(self._names)}"
            self.rules.append(f"{self._names[key]}{options}: {body}")
            self._size += len(body)
            if self._size > _MOST_BYTES:
                raise RequestError(
                    "tools are too large once their references are followed", "tools"
                )
        return self._names[key]

    def call(self, tool: Tool) -> str:
        format = self._format
        name = self._define("NAME", f"{literal(tool.name)} {_spellings(format.middle)}")
        tail = any(format.tail) and self._define("TAIL", _spellings(format.tail))
        return f"{name} {self._arguments(tool)} {tail or ''}"

    def _arguments(self, tool: Tool) -> str:
        """Each at most once and in any order, with all that are required."""
        style, root = self._style, tightened(tool.parameters)
        schema = schemas.resolve(root, root)
        required = list(dict.fromkeys(schema.get("required") or ()))
        values = dict.fromkeys(required, True) | schema.get("properties", {})
        others = schema.get("additionalProperties", False)
        joint = sorted(_JOINT & schema.keys()) or ["so many properties"] * (
            len(values) > _MOST_TRACKED
        )
        if joint and style.kind == "json":
            return self._json(root | {"type": "object"}, root, tool)
        if joint and tool.strict:
            raise _cannot(tool, joint[0])
        if joint:
            others = schema.get("additionalProperties", True)

        pairs = [
            (
                literal(self._key(name)),
                value,
                *(
                    ("_", "true")
                    if bit >= _MOST_TRACKED
                    else (f"set_bit({bit})", f"bit_clear({bit})")
                ),
            )
            for bit, (name, value) in enumerate(values.items())
            if value is not False
        ]
        if others is not False:
            known = " | ".join(map(literal, values))
            name = r"/[\w.-]{1,64}/" + (f" & ~({known})" if known else "")
            key = f"{_text(style.key[0])} ({name}) {literal(style.key[1] + style.pad)}"
            pairs.append((self._define("KEY", key), others, "_", "true"))

        first, more = f"first_{len(self.rules)}", f"more_{len(self.rules)}"
        self.rules.append("")  # So that the next tool's names differ.
        count = min(len(required), _MOST_TRACKED)
        done = f'"" %if {f"is_ones([0:{count}])" if count else "true"}'
        options = [
            f"{key} {self._value(value, root, tool)} {more}::{update} %if {condition}"
            for key, value, update, condition in pairs
        ]
        if not options:
            return _text(style.open + style.close)
        self.rules.append(f"{first}::_ : " + "\n | ".join([done, *options]))
        self.rules.append(
            f"{more}::_ : " + "\n | ".join([done, *(f"{_text(style.comma)} {o}" for o in options)])
        )
        return self._define("arguments", f"{_text(style.open)} {first}::0x0 {_text(style.close)}")

    def _key(self, name: str) -> str:
        style = self._style
        spelling = json.dumps(name, ensure_ascii=False)[1:-1] if style.kind == "json" else name
        return spelling.join(style.key) + style.pad

    def _value(self, schema: Any, root: Schema, tool: Tool) -> str:
        style = self._style
        if style.kind == "json":
            return self._json(schema, root, tool)
        bare, written, others = [], [], set[str]()
        for branch in schemas.alternatives(schema, root):
            types = schemas.types(branch)
            others |= branch.keys() if types - {"string"} else set()
            if schemas.listed_values(branch) is None:
                written += [word for type in sorted(types) for word in _PYTHON_WORDS.get(type, ())]
            if "string" in types and style.kind == "xml":
                bare.append(self._bare_string(branch, tool))
                if rest := sorted(types - {"string"}):
                    written.append(self._json(branch | {"type": rest}, root, tool))
                continue
            limits = _STRING_LIMITS | _LENGTHS if tool.strict else _STRING_LIMITS
            if "string" in types and not limits & branch.keys():
                written.append(_SINGLE_QUOTED)
            written.append(self._json(branch, root, tool))
        if any(option.startswith("free") for option in bare):
            if tool.strict and (lost := others - _PLAIN):
                raise _cannot(tool, f"{min(lost)} beside a string")
            written = []  # Free text spells them all, and the parser tells them apart.
        ended = [f"{option} {_text(style.pad + style.end)}" for option in written]
        return self._define("value", f"({' | '.join(bare + ended)}) {_text(style.after)}")

    def _bare_string(self, schema: Schema, tool: Tool) -> str:
        style, limits = self._style, []
        end = literal(style.pad + style.end)
        if values := [v for v in schemas.listed_values(schema) or () if isinstance(v, str)]:
            return self._define("LISTED", f"({' | '.join(map(literal, values))}) {end}")
        if tool.strict and "format" in schema:
            raise _cannot(tool, "format")
        if tool.strict and _LENGTHS & schema.keys():
            least, most = schema.get("minLength", 0), schema.get("maxLength", "")
            limits.append(_regex(f"(?s:.{{{least},{most}}})"))
        if tool.strict and (pattern := str(schema.get("pattern", ""))):
            before, inner, after = re.split(r"(?s)^(\^?)(.*?)((?<!\\)\$)?\Z", pattern)[1:4]
            limits.append(
                _regex(f"{'' if before else '(?s:.*)'}(?:{inner}){'' if after else '(?s:.*)'}")
            )
        if not limits:
            return self._define("free", f"{_ANY} {literal(style.end)}", "[lazy]")
        limits.append(f"~({_ANY} {literal(style.end)} {_ANY})")
        return self._define("LIMITED", f"({' & '.join(limits)}) {end}")

    def _json(self, schema: Any, root: Schema, tool: Tool) -> str:
        own = schema if isinstance(schema, dict) else {}
        if '"$ref"' in json.dumps(
            own
        ):  # The tool's whole schema goes along, and references into it.
            whole = json.dumps(
                own | {"$defs": {"tool": {k: v for k, v in root.items() if k != "$id"}}}
            )
            own = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/tool'))
        style = {"x-guidance": JSON_STYLE | {"lenient": not tool.strict}}
        body = f"%json {json.dumps(own | style)}"
        if (
            self._careful
            and not tool.strict
            and on_deep_stack(LLMatcher.validate_grammar_with_warnings, f"start: {body}")[0]
        ):
            types = sorted(set().union(*map(schemas.types, schemas.alternatives(schema, root))))
            body = f"%json {json.dumps({'type': types} | style)}"
        return self._define("json", body)


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _cannot(tool: Tool, keyword: str) -> RequestError:
    message = f"the tool {tool.name} is strict, but this model's format cannot enforce {keyword}"
    return RequestError(message, "tools")
