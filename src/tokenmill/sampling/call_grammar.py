"""The Lark grammar of a request's tool calls.

llguidance's lexer never backs up. So where two pieces of framing start alike, each is one terminal.
"""

import itertools
import json
import re
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from tokenmill import schemas
from tokenmill.errors import RequestError
from tokenmill.params import MAX_GRAMMAR_LENGTH
from tokenmill.sampling.grammar import JSON_STYLE, literal, on_deep_stack
from tokenmill.sampling.quoting import as_terminal, quoted
from tokenmill.schemas import Schema
from tokenmill.text.formats import JSON_ARGUMENTS, WILDCARD, Arguments, CallFormat
from tokenmill.text.tools import GRAMMAR_KEYWORD, Tool, Toolbox

_MOST_TRACKED = 64  # A parametric rule's bits: one for each key that has been given.
_MOST_BYTES = 8 * schemas.MAX_BYTES
_ANY_ORDER_DEPTH = 4  # Objects that lie deeper keep their schema's order.
# Keywords by which an object's keys depend on each other.
_JOINT = {
    *("anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "patternProperties"),
    *("propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    "dependencies",
}
_NOTES = {"type", "title", "description", "default", "examples"}
_STRING_LIMITS = {"enum", "const", "pattern", "format"}
_LENGTHS = {"minLength", "maxLength"}
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9b]")
_PYTHON_WORDS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
_OTHER_KEYS = {"json": r'/[^"\\\x00-\x1f]+/', "xml": r'/[^<>"\n]+/', "python": r"/[\w.-]+/"}
_ANY = "/(?s:.*)/"
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrtbf])*'/"""


def call_source(format: CallFormat, toolbox: Toolbox, *, careful: bool) -> str:
    """If `careful`, a value whose schema does not compile is held to its type alone."""
    rules, heads = _Rules(), _spellings(format.head)

    def call(tool: Tool) -> str:
        name = rules.define("NAME", f"{literal(tool.name)} {_spellings(format.middle)}")
        tail = rules.define("TAIL", _spellings(format.tail)) if any(format.tail) else ""
        return f"{name} {_ToolWriter(tool, rules, careful).arguments(format.arguments)} {tail}"

    marker = _text(format.marker) + ("?" if format.marker and not format.needs_marker else "")
    more = "(NEXT call)*" if toolbox.parallel and format.between else ""
    return "\n".join(
        [
            f"start: FIRST call {more} {_text(format.close)}",
            f"FIRST: {marker} {_text(format.open)} {heads}",
            f"NEXT: {_text(format.between)} {heads}",
            f"call: {' | '.join(map(call, toolbox.callable))}",
            *rules.lines,
        ]
    )


def _text(text: str) -> str:
    return literal(text) if text else ""


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _spellings(spellings: tuple[str, ...]) -> str:
    each = (" /[a-zA-Z0-9]/ ".join(map(_text, one.split(WILDCARD))) for one in spellings)
    return f"({' | '.join(each)})" if any(spellings) else ""


class _Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._numbers, self._size = itertools.count(), 0

    def new_name(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"

    def add(self, line: str) -> None:
        self.lines.append(line)
        self._size += len(line)
        if self._size > _MOST_BYTES:
            raise RequestError("tools are too large once their references are followed", "tools")

    def define(self, kind: str, body: str, options: str = "") -> str:
        """Names a rule, or if `kind` is in capitals a terminal."""
        if (key := kind + body) not in self._names:
            self._names[key] = self.new_name(kind)
            self.add(f"{self._names[key]}{options}: {body}")
        return self._names[key]


class _ToolWriter:
    def __init__(self, tool: Tool, rules: _Rules, careful: bool) -> None:
        self._tool, self._rules, self._careful = tool, rules, careful
        self._root = schemas.tightened(tool.parameters)
        self._written: dict[str, str] = {}
        for part in schemas.subschemas(self._root):
            if not tool.strict and _NOT_REGULAR.search(str(part.get("pattern"))):
                del part["pattern"]

    def arguments(self, style: Arguments) -> str:
        schema = schemas.resolve(self._root, self._root)
        if not (self._tool.strict and (joint := _JOINT & schema.keys())):
            return self._object(schemas.loose_object(self._root), style, 0)
        if style.kind != "json":
            raise self._cannot(min(joint))
        return self._inline(self._root | {"type": "object"})

    def _object(self, schema: Schema, style: Arguments, depth: int) -> str:
        """Each key at most once and in any order, with all that are required."""
        rules, required = self._rules, list(dict.fromkeys(schema.get("required") or ()))
        values = dict.fromkeys(required, True) | schema.get("properties", {})
        if self._tool.strict and len(values) > _MOST_TRACKED:
            if style.kind != "json":
                raise self._cannot(f"more than {_MOST_TRACKED} properties")
            return self._inline(schema | {"type": "object"})
        first, more = rules.new_name("first"), rules.new_name("more")

        def option(key: str, schema: Any, bit: int) -> str:
            then = f"set_bit({bit}) %if bit_clear({bit})" if bit < _MOST_TRACKED else "_"
            return f"{key} {self._value(schema, style, depth)} {more}::{then}"

        options = [
            option(literal(_key(name, style)), value, bit)
            for bit, (name, value) in enumerate(values.items())
            if value is not False
        ]
        if (others := schema.get("additionalProperties", False)) is not False:
            known = f" & ~({' | '.join(map(literal, values))})" if values else ""
            before, after = _text(style.key[0]), literal(style.key[1] + style.pad)
            key = f"{before} ({_OTHER_KEYS[style.kind]}{known}) {after}"
            options.append(option(rules.define("KEY", key), others, _MOST_TRACKED))
        if not options:
            return _text(style.open + style.close)
        done = f'"" %if is_ones([0:{min(len(required), _MOST_TRACKED)}])' if required else '""'
        later = (f"{_text(style.comma)} {option}" for option in options)
        rules.add(f"{first}::_ : " + "\n | ".join([done, *options]))
        rules.add(f"{more}::_ : " + "\n | ".join([done, *later]))
        return rules.define("object", f"{_text(style.open)} {first}::0x0 {_text(style.close)}")

    def _value(self, schema: Any, style: Arguments, depth: int) -> str:
        if isinstance(schema, dict) and GRAMMAR_KEYWORD in schema:
            return self._own_grammar(str(schema[GRAMMAR_KEYWORD]), style)
        if style.kind == "json":
            return self._json(schema, depth)
        strict, branches = self._tool.strict, schemas.alternatives(schema, self._root)
        bare, written, free = list[str](), [], False
        for branch in branches:
            types = schemas.types(branch)
            if schemas.listed_values(branch) is None:
                written += [word for type in sorted(types) for word in _PYTHON_WORDS.get(type, ())]
            if "string" in types and style.kind == "xml":
                if limited := self._bare_string(branch, style):
                    bare.append(limited)
                free = free or not limited
                if rest := sorted(types - {"string"}):
                    written.append(self._inline(branch | {"type": rest}))
                continue
            limits = _STRING_LIMITS | _LENGTHS if strict else _STRING_LIMITS
            if "string" in types and not limits & branch.keys():
                written.append(_SINGLE_QUOTED)
            written.append(
                self._json(branch, depth) if len(branches) == 1 else self._inline(branch)
            )
        if free:  # Such text spells every other value too, and the parser tells them apart.
            others = (branch for branch in branches if schemas.types(branch) != {"string"})
            if strict and (lost := set[str]().union(*others) - _NOTES):
                raise self._cannot(f"{min(lost)} beside a string")
            bare, written = (
                [self._rules.define("text", f"{_ANY} {literal(style.end)}", "[lazy]")],
                [],
            )
        ended = [f"{option} {_text(style.pad + style.end)}" for option in written]
        return self._rules.define("value", f"({' | '.join(bare + ended)}) {_text(style.after)}")

    def _own_grammar(self, grammar: str, style: Arguments) -> str:
        if len(grammar) > MAX_GRAMMAR_LENGTH:
            raise RequestError(
                f"in tools, a grammar has over {MAX_GRAMMAR_LENGTH:,} characters", "tools"
            )
        if style.kind == "xml":
            inner = self._rules.define("own", f"%lark {{\n{grammar}\n}}")
            return f"{inner} {literal(style.pad + style.end + style.after)}"
        rules = quoted(grammar)
        whole, parts = (f"%lark {{\n{one}\n}}" for one in (as_terminal(rules), rules))
        inner = self._rules.define("own", parts if on_deep_stack(lambda: _fails(whole)) else whole)
        return " ".join([literal('"'), inner, literal('"')])

    def _bare_string(self, schema: Schema, style: Arguments) -> str | None:
        """With its end. None if it may be any text."""
        strict, end, limits = self._tool.strict, literal(style.pad + style.end), []
        if values := [v for v in schemas.listed_values(schema) or () if isinstance(v, str)]:
            return self._rules.define("LISTED", f"({' | '.join(map(literal, values))}) {end}")
        if strict and "format" in schema:
            raise self._cannot("format")
        if strict and _LENGTHS & schema.keys():
            least, most = schema.get("minLength", 0), schema.get("maxLength", "")
            limits.append(_regex(f"(?s:.{{{least},{most}}})"))
        if strict and (pattern := str(schema.get("pattern", ""))):
            starts, inner, ends = re.split(r"(?s)^(\^?)(.*?)((?<!\\)\$)?\Z", pattern)[1:4]
            before, after = ("" if anchor else "(?s:.*)" for anchor in (starts, ends))
            limits.append(_regex(f"{before}(?:{inner}){after}"))
        if not limits:
            return None
        limits.append(f"~({_ANY} {literal(style.end)} {_ANY})")
        return self._rules.define("LIMITED", f"({' & '.join(limits)}) {end}")

    def _json(self, schema: Any, depth: int) -> str:
        if (key := json.dumps([schema, depth])) not in self._written:
            self._written[key] = self._any_order(schema, depth + 1) or self._inline(schema)
        return self._written[key]

    def _any_order(self, schema: Any, depth: int) -> str | None:
        """For a plain object or a plain list of them, either of which may be optional."""
        branches = schemas.alternatives(schema, self._root)
        present = [branch for branch in branches if branch.get("type") != "null"]
        whole = schemas.resolve(schema, self._root)
        more_than_a_union = len(branches) > 1 and whole.keys() - _NOTES - {"anyOf"}
        if depth >= _ANY_ORDER_DEPTH or len(present) != 1 or more_than_a_union:
            return None
        match own := present[0]:
            case {"type": "object", "properties": dict()} if (
                schemas.is_object(own) and not _JOINT & own.keys()
            ):
                body = self._object(own, JSON_ARGUMENTS, depth)
            case {"type": "array", "items": items, **rest} if rest.keys() <= _NOTES and (
                item := self._any_order(items, depth)
            ):
                body = f'"[" ({item} (", " {item})*)? "]"'
            case _:
                return None
        return self._rules.define("nest", body + ' | "null"' * (len(branches) > 1))

    def _inline(self, schema: Any) -> str:
        style = {"x-guidance": JSON_STYLE | {"lenient": not self._tool.strict}}
        body = f"%json {json.dumps(schemas.self_contained(schema, self._root) | style)}"
        if self._careful and not self._tool.strict and _fails(body):
            types = set[str]().union(*map(schemas.types, schemas.alternatives(schema, self._root)))
            body = f"%json {json.dumps({'type': sorted(types)} | style)}"
        return self._rules.define("json", body)

    def _cannot(self, keyword: str) -> RequestError:
        problem = f"is strict, but this model's format cannot enforce {keyword}"
        return RequestError(f"in tools, {self._tool.name} {problem}", "tools")


def _key(name: str, style: Arguments) -> str:
    spelling = json.dumps(name, ensure_ascii=False)[1:-1] if style.kind == "json" else name
    return spelling.join(style.key) + style.pad


def _fails(rule: str) -> bool:
    return LLMatcher.validate_grammar_with_warnings(f"start: {rule}")[0]
