"""The Lark grammar of one tool's arguments, in a format's own syntax."""

import re
from collections.abc import Sequence
from typing import Any

from tokenmill import schemas
from tokenmill.errors import RequestError
from tokenmill.params import MAX_GRAMMAR_LENGTH
from tokenmill.sampling.json_grammar import SPACED, JsonWriter, Syntax
from tokenmill.sampling.lark import LarkRules, literal, one_of, problem, regex
from tokenmill.sampling.quoting import as_terminal, quoted
from tokenmill.sampling.scalars import Limit, ScalarWriter, SchemaPolicy
from tokenmill.schemas import Branch, Schema
from tokenmill.text.formats import Arguments
from tokenmill.text.tools import GRAMMAR_KEYWORD, Tool

_ANY_KEY = {"xml": r'/[^<>"\n]+/', "python": r"/[\w.-]+/"}
_BARE_KEY = r"""[^\s:,{}<"'][^:,{}<"\n]*"""  # Beside raw strings. Any other key is one of those.
_ANY_TEXT = "/(?s:.*)/"
_OBJECT: Schema = {"type": "object"}
_PLAIN = {"type", "properties", "required", "title", "description", "$schema"}
_NO_ARGUMENTS: Schema = {"additionalProperties": False}
_NOT_A_STRING: Schema = {"type": sorted(schemas.ALL_TYPES - {"string"})}
_WORD: Schema = {"type": ["boolean", "null"]}


class ArgumentWriter(JsonWriter):
    """Adds the rules of one tool's arguments, in a format's own style."""

    def __init__(
        self, rules: LarkRules, tool: Tool, style: Arguments, policy: SchemaPolicy
    ) -> None:
        root = tool.parameters
        lists_none = root.get("properties") == {} and not root.get("required")
        takes_none = not root or (policy.closed and lists_none and root.keys() <= _PLAIN)
        spacing = SPACED
        if style.kind == "json":
            spacing = SPACED | {"item_separator": style.comma, "key_separator": style.colon}
        super().__init__(rules, _NO_ARGUMENTS if takes_none else root, policy, spacing)
        self._style = style
        if style.quote:
            self._scalars = _RawStringWriter(rules, policy, spacing, style.quote)
            self._nested = self._json._replace(key=self._bare_key, other_key=self._other_bare_key)

    def _bare_key(self, name: str) -> str:
        spellings = [literal(name)] if re.fullmatch(_BARE_KEY, name) else []
        key = one_of([*spellings, self._scalars.constant_string(name)])
        return self._rules.define("KEY", f"{key} {self._colon}")

    def _other_bare_key(self, limits: str) -> str:
        text = " & ".join(filter(None, [regex(_BARE_KEY), limits]))
        return self._rules.define("KEY", f"({text}) {self._colon}")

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
        before, after = style.key[0], style.key[1] + ("" if style.labels else style.pad)

        def other_key(limits: str) -> str:
            text = " & ".join(filter(None, [_ANY_KEY[style.kind], limits]))
            return self._rules.define("KEY", f"{literal(before)} ({text}) {literal(after)}")

        def key(name: str) -> str:
            return literal(before + name + after)

        value = self._bare_value if style.kind == "xml" else self._value
        value = self._labelled_value if style.labels else value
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
        if quote := literal(self._style.quote):
            inner = self._rules.define("own", _inline_grammar(grammar))
            return [self._rules.define("own", f"{quote} {inner} {quote}")]
        rules = quoted(grammar)
        whole, parts = _inline_grammar(as_terminal(rules)), _inline_grammar(rules)
        inner = self._rules.define("own", parts if problem(whole) else whole)
        return [self._rules.define("own", " ".join([literal('"'), inner, literal('"')]))]

    def _labelled_value(self, each: Sequence[Any]) -> str | None:
        """A label that tells a type, and then a value of that type."""
        options = []
        for label, types in self._style.types_by_label().items():
            if value := self._bare_value([*each, {"type": sorted(types)}]):
                options.append(f"{literal(label + self._style.pad)} {value}")
        return self._rules.define("value", " | ".join(options)) if options else None

    def _bare_value(self, each: Sequence[Any]) -> str | None:
        """A value in XML, where a string has no quotes, and all that follows the value."""
        style, rules, branches = self._style, self._rules, self._branches(each)
        end = literal(style.pad + style.end)
        strings, others = list[str](), list[str]()
        for branch in branches:
            if (grammar := _own_grammar(branch)) and "string" in schemas.types(branch):
                inner = rules.define("own", _inline_grammar(grammar))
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


class _RawStringWriter(ScalarWriter):
    """Writes strings that stand between two markers, and have no escapes."""

    def __init__(
        self, rules: LarkRules, policy: SchemaPolicy, style: dict[str, Any], quote: str
    ) -> None:
        super().__init__(rules, policy, style)
        self._quote = quote

    def quote(self, text: str) -> str:
        return f"({literal(self._quote)} {text} {literal(self._quote)})"

    def constant_string(self, value: str) -> str:
        return self.quote(literal(value))

    def _string(self, limits: list[Limit]) -> str:
        text = _text_without(self._quote)
        return self.quote(f"({self.bare_text(limits)} & {text})" if limits else text)


def _text_without(tags: str) -> str:
    """Any text without the first of the tags. `~` would say so too, but can exhaust the lexer."""
    after = ""  # What may follow the tag's `<`, up to the next one.
    for char in map(re.escape, reversed(tags.split("<")[1])):
        after = f"([^<{char}][^<]*|{char}{after})?" if after else f"([^<{char}][^<]*)?"
    return regex(f"[^<]*(<{after})*")


def _inline_grammar(grammar: str) -> str:
    return f"%lark {{\n{grammar}\n}}"


def _own_grammar(branch: Branch) -> str | None:
    grammar = next((str(part[GRAMMAR_KEYWORD]) for part in branch if GRAMMAR_KEYWORD in part), None)
    if grammar and len(grammar) > MAX_GRAMMAR_LENGTH:
        message = f"in tools, a grammar has over {MAX_GRAMMAR_LENGTH:,} characters"
        raise RequestError(message, "tools")
    return grammar
