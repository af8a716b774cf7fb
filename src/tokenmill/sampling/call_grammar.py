"""The Lark grammar of a request's tool calls."""

import re
from collections.abc import Sequence
from typing import Any

from tokenmill import schemas
from tokenmill.errors import RequestError
from tokenmill.params import MAX_GRAMMAR_LENGTH
from tokenmill.sampling.json_grammar import JsonWriter, Syntax
from tokenmill.sampling.lark import LarkRules, literal, one_of, problem, regex
from tokenmill.sampling.quoting import as_terminal, quoted
from tokenmill.sampling.scalars import Fallback, SchemaPolicy, Unenforceable
from tokenmill.schemas import Branch, Schema
from tokenmill.text.formats import WILDCARD, Arguments, CallFormat
from tokenmill.text.tools import GRAMMAR_KEYWORD, MAX_NAME_LENGTH, Tool, Toolbox

_ANY_NAME = rf"/[a-zA-Z0-9_.:\/-]{{1,{MAX_NAME_LENGTH}}}/"
_ANY_KEY = {"xml": r'/[^<>"\n]+/', "python": r"/[\w.-]+/"}
_ANY_TEXT = "/(?s:.*)/"
_OBJECT: Schema = {"type": "object"}
_UNKNOWN = Tool("", parameters=_OBJECT)
_PLAIN = {"type", "properties", "required", "title", "description", "$schema"}
_NO_ARGUMENTS: Schema = {"additionalProperties": False}
_NOT_A_STRING: Schema = {"type": sorted(schemas.ALL_TYPES - {"string"})}
_WORD: Schema = {"type": ["boolean", "null"]}


def call_source(format: CallFormat, toolbox: Toolbox, fallback: Fallback) -> str:
    """It compiles parts of the grammar to try them, so it needs `on_deep_stack`."""
    rules, heads = LarkRules(), _spellings(format.head)

    def call(name: str, tool: Tool) -> str:
        heading = rules.define("NAME", f"{name} {_spellings(format.middle)}")
        tail = rules.define("TAIL", _spellings(format.tail)) if any(format.tail) else ""
        policy = SchemaPolicy(
            strict=tool.strict,
            formats=tool.strict,
            # A call that is forced is a way to ask for an answer's keys, and not the model's idea.
            closed=tool.strict or toolbox.required,
            python=format.arguments.kind == "python",
            fallback=fallback,
        )
        try:
            arguments = _ToolWriter(rules, tool, format.arguments, policy).arguments()
        except Unenforceable as keyword:
            message = f"in tools, {tool.name} is strict, but the grammar cannot enforce {keyword}"
            raise RequestError(message, "tools") from None
        return call(name, _UNKNOWN) if arguments is None else f"{heading} {arguments} {tail}"

    bare = fallback is Fallback.BARE
    calls = [
        call(literal(tool.name), _UNKNOWN if bare and not tool.strict else tool)
        for tool in toolbox.callable
    ]
    if toolbox.any_name:
        declared = one_of(literal(tool.name) for tool in toolbox.declared)
        calls.append(call(f"({_ANY_NAME} & ~{declared})", _UNKNOWN))
    marker = literal(format.marker) + ("?" if format.marker and not format.needs_marker else "")
    opening = f"{marker} {literal(format.open)}"
    more = "(NEXT call)*" if toolbox.parallel and format.between else ""
    return "\n".join(
        [
            f"start: FIRST call {more} {literal(format.close)}",
            f"FIRST: {f'({opening})?' if format.unique_head else opening} {heads}",
            f"NEXT: {_spellings((format.between, *format.other_betweens))} {heads}",
            f"call: {' | '.join(calls)}",
            *rules.lines,
        ]
    )


def _spellings(spellings: tuple[str, ...]) -> str:
    each = (" /[a-zA-Z0-9]/ ".join(map(literal, one.split(WILDCARD))) for one in spellings)
    return one_of(each) if any(spellings) else ""


class _ToolWriter(JsonWriter):
    """Adds the rules of one tool's arguments, in a format's own style."""

    def __init__(
        self, rules: LarkRules, tool: Tool, style: Arguments, policy: SchemaPolicy
    ) -> None:
        root = tool.parameters
        lists_none = root.get("properties") == {} and not root.get("required")
        takes_none = not root or (policy.closed and lists_none and root.keys() <= _PLAIN)
        super().__init__(rules, _NO_ARGUMENTS if takes_none else root, policy)
        self._style = style

    def arguments(self) -> str | None:
        """None if no arguments fit the schema of a tool that is not strict."""
        rule = self.write(_OBJECT) if self._style.kind == "json" else self._keyword_arguments()
        if rule is None:
            self._policy.cannot_enforce("a schema that no arguments fit")
        return rule

    def _keyword_arguments(self) -> str | None:
        style, branches = self._style, self._branches([self._root, _OBJECT])
        branches = [branch for branch in branches if "object" in schemas.types(branch)]
        if style.kind == "xml" and len(branches) > 1:  # A bare value's key must tell its type.
            self._policy.cannot_enforce("a union of objects in this model's format")
            branches = [schemas.one_object(branches)]
        before, after = literal(style.key[0]), literal(style.key[1] + style.pad)

        def other_key(limits: str) -> str:
            text = " & ".join(filter(None, [_ANY_KEY[style.kind], limits]))
            return self._rules.define("KEY", f"{before} ({text}) {after}")

        def key(name: str) -> str:
            return literal(name.join(style.key) + style.pad)

        value = self._bare_value if style.kind == "xml" else self._value
        syntax = Syntax("", literal(style.comma), "", key, other_key, value)
        self._depth = 1
        bodies = []
        for branch in map(self._affordable, branches):
            self._check_keywords(branch, {"object"})
            if schemas.listed_values(branch) is not None:
                self._policy.cannot_enforce("enum or const on all the arguments")
            if (body := self._object(branch, syntax)) is not None:
                bodies.append(body.strip())
        self._catch_up()
        return one_of(bodies) if bodies else None

    def _options(self, branch: Branch, ordered: bool = False) -> list[str]:
        if (grammar := _own_grammar(branch)) is None:
            return super()._options(branch, ordered)
        rules = quoted(grammar)
        whole, parts = (f"%lark {{\n{one}\n}}" for one in (as_terminal(rules), rules))
        inner = self._rules.define("own", parts if problem(whole) else whole)
        return [self._rules.define("own", " ".join([literal('"'), inner, literal('"')]))]

    def _bare_value(self, each: Sequence[Any]) -> str | None:
        """A value in XML, where a string has no quotes, and all that follows the value."""
        style, rules, branches = self._style, self._rules, self._branches(each)
        end = literal(style.pad + style.end)
        strings, others = list[str](), list[str]()
        for branch in branches:
            if (grammar := _own_grammar(branch)) is not None:
                inner = rules.define("own", f"%lark {{\n{grammar}\n}}")
                return f"{inner} {literal(style.pad + style.end + style.after)}"
            if "string" in schemas.types(branch):
                strings += self._bare_strings(branch)
            others += self._options([*branch, _NOT_A_STRING])
            words = self._few_values([*branch, _WORD]) or ()
            others += (rules.define("WORD", literal(repr(word))) for word in words)
        # Text that may spell another value would lead the lexer past that value's end.
        has_limits = any(text.startswith("(") for text in strings)
        overlap = has_limits and not all(map(str.isupper, others))
        if overlap or _ANY_TEXT in strings:  # The parser then tells the types apart.
            if overlap or any(self._is_limited(branch) for branch in branches):
                self._policy.cannot_enforce("limits beside a string in this model's format")
            options = [rules.define("text", f"{_ANY_TEXT} {literal(style.end)}", "[lazy]")]
        else:
            terminals = [*strings, *filter(str.isupper, others)]
            options = [rules.define("BARE", f"{one_of(terminals)} {end}")] if terminals else []
            options += (f"{rule} {end}" for rule in others if not rule.isupper())
        if not options:
            return None
        return rules.define("value", f"{one_of(options)} {literal(style.after)}")

    def _bare_strings(self, branch: Branch) -> list[str]:
        """Terminals. One with limits is in brackets."""
        if (values := self._scalars.listed(branch)) is not None:
            return [literal(value) for value in values if isinstance(value, str)]
        self._check_keywords(branch, {"string"})
        if not (limits := self._scalars.limits(branch, "string")):
            return [_ANY_TEXT]
        text = self._scalars.within(limits, self._scalars.bare_text)
        return [f"({text} & {_text_without(self._style.end)})"] if text else []

    def _is_limited(self, branch: Branch) -> bool:
        """Whether it says more than the type of a value that is not a string."""
        said = schemas.keywords(branch) - schemas.INERT - {"type"}
        return schemas.types(branch) != {"string"} and bool(said)


def _text_without(tag: str) -> str:
    """Any text in which a tag does not occur. `~` would say so too, but can exhaust the lexer."""
    after = ""  # What may follow the tag's `<`, up to the next one.
    for char in map(re.escape, reversed(tag[1:])):
        after = f"([^<{char}][^<]*|{char}{after})?" if after else f"([^<{char}][^<]*)?"
    return regex(f"[^<]*(<{after})*")


def _own_grammar(branch: Branch) -> str | None:
    grammar = next((str(part[GRAMMAR_KEYWORD]) for part in branch if GRAMMAR_KEYWORD in part), None)
    if grammar and len(grammar) > MAX_GRAMMAR_LENGTH:
        message = f"in tools, a grammar has over {MAX_GRAMMAR_LENGTH:,} characters"
        raise RequestError(message, "tools")
    return grammar
