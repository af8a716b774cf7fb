"""Compiles grammars with llguidance."""

import collections
import json
import re
import threading
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import TYPE_CHECKING

from tokenmill import schemas
from tokenmill.errors import RequestError
from tokenmill.params import StructuredOutputsParams
from tokenmill.sampling.deep_stack import on_deep_stack
from tokenmill.sampling.grammar_matcher import SCOUT_TOKENS, Grammar, GrammarParser, check
from tokenmill.sampling.json_grammar import SPACED, JsonWriter
from tokenmill.sampling.lark import LarkRules, TooLarge, literal, one_of, regex
from tokenmill.sampling.scalars import Fallback, SchemaPolicy, Unenforceable
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.limits import stop_if_abandoned

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_CACHED = 64
_CACHED_BYTES = 128 << 20
# A compiled grammar's size, as measured: for its source, and for the time that its lexer has grown.
_BYTES_A_CHARACTER, _BYTES_A_SECOND = 128, 64 << 20
# The work that one mask may take. A look-ahead beside a length, as in zod's `email().max(254)`,
# needs several times llguidance's default.
_LEXER_FUEL = 2_000_000
_PARSER_ITEMS = 50_000
_OF_TOKENS = re.compile(r"<\[|max_tokens(\s|\\[nrt])*=")


class Compiler:
    """Compiles and caches a model's grammars. llguidance releases the GIL meanwhile."""

    def __init__(
        self, chat_format: ChatFormat, vocabulary: int, end_tokens: frozenset[int]
    ) -> None:
        self._chat_format, self._size, self._ends = chat_format, vocabulary, sorted(end_tokens)
        self._first_use = threading.Lock()
        self._vocabularies: tuple[LLTokenizer, LLTokenizer] | None = None
        self._cache = collections.OrderedDict[Hashable, tuple[Grammar, int]]()
        self._caching = threading.Lock()

    def compile(
        self, key: Hashable, write: Callable[[Fallback], str], field: str, *, strict: bool = False
    ) -> Grammar:
        """The first grammar that compiles, among the fallbacks. It is cached under `key`.

        `write` gives its source: Lark, or llguidance's JSON. A `strict` one is never loosened.
        """
        with self._caching:
            if key in self._cache and not self._cache[key][0].failed:
                return self._use(key)
        if not self._ends or not self._chat_format.tokenizer.size:
            raise RequestError(f"{field} needs a model with a tokenizer and an end token", field)
        failures: dict[str, str] = {}
        problem, too_large = "", False
        for fallback in (Fallback.NONE, Fallback.CAREFUL) if strict else Fallback:
            if too_large and fallback is Fallback.CAREFUL:  # That one is no smaller.
                continue
            if fallback is Fallback.BARE and not too_large:  # It would hide a tool's bad grammar.
                break
            try:
                source = write(fallback)
            except TooLarge as limit:
                problem, too_large = f"is too large: its grammar may have {limit}", True
                continue
            if source not in failures:
                try:
                    return self._keep(key, self._on_own_stack(source), source)
                except (ValueError, RecursionError) as error:
                    failures[source] = str(error)
            problem = f"does not compile: {failures[source]}"
        raise RequestError(f"{field} {problem}", field)

    def _keep(self, key: Hashable, grammar: Grammar, source: str) -> Grammar:
        with self._caching:
            self._cache[key] = grammar, _BYTES_A_CHARACTER * len(source)
            return self._use(key)

    def _use(self, key: Hashable) -> Grammar:
        """Also drops the least recently used, since grammars grow while they are cached."""
        cache = self._cache
        cache.move_to_end(key)
        while len(cache) > _CACHED or (len(cache) > 1 and self._bytes() > _CACHED_BYTES):
            cache.popitem(last=False)
        return cache[key][0]

    def _bytes(self) -> float:
        entries = self._cache.values()
        return sum(size + _BYTES_A_SECOND * grammar.growing_seconds for grammar, size in entries)

    def _on_own_stack(self, source: str) -> Grammar:
        if _is_json(source):  # Escapes would hide its punctuation.
            source = json.dumps(json.loads(source))
        return on_deep_stack(lambda: self._compile(source), source)

    def _compile(self, source: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        with self._first_use:
            self._vocabularies = self._vocabularies or self._read_vocabularies()
        tokens, single_bytes = self._vocabularies

        def matcher(vocabulary: "LLTokenizer", source: str) -> LLMatcher:
            stop_if_abandoned()
            limits = LLParserLimits(
                max_items_in_row=8 * schemas.MAX_KEYS,
                step_lexer_fuel=_LEXER_FUEL,
                step_max_items=_PARSER_ITEMS,
                precompute_large_lexemes=vocabulary is tokens,
                verbose_errors=False,
            )
            return LLMatcher(vocabulary, source, log_level=0, limits=limits)

        check(own := matcher(tokens, source))
        unforced = _without_forcing(source)
        # Over bytes, a grammar that speaks of tokens means something else, or does not compile.
        scout = None if _OF_TOKENS.search(unforced) else matcher(single_bytes, unforced)
        if not scout or scout.is_error():
            own, scout = matcher(tokens, unforced), None
        return Grammar(GrammarParser(own, scout, self._chat_format.tokenizer.token_bytes))

    def _read_vocabularies(self) -> tuple["LLTokenizer", "LLTokenizer"]:
        """The model's, and the scout's."""
        chat_format, tokenizer = self._chat_format, self._chat_format.tokenizer
        tokens = list(map(tokenizer.token_bytes, range(self._size)))
        special = list(tokenizer.control_ids - chat_format.marker_ids | set(self._ends))
        end = [len(SCOUT_TOKENS) - 1]
        own = _vocabulary(
            tokens, special, self._ends, lambda text: chat_format.encode(text.decode())
        )
        return own, _vocabulary(SCOUT_TOKENS, end, end, list, slices=[])


def _vocabulary(
    tokens: list[bytes],
    special: list[int],
    ends: list[int],
    encode: Callable[[bytes], list[int]],
    slices: list[str] | None = None,
) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    class TokenList(SimpleNamespace):
        def __call__(self, text: bytes) -> list[int]:
            return encode(text)

    vocabulary = TokenList(
        tokens=tokens, special_token_ids=special, eos_token_id=ends[0], bos_token_id=None
    )
    return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends, slices=slices)


def _is_json(source: str) -> bool:
    return source.lstrip().startswith("{")


def _without_forcing(source: str) -> str:
    """A source that compiles, with the option that keeps llguidance from following forced text."""
    option = '\n%llguidance {"no_forcing": true}\n'  # The last such line wins.
    if not _is_json(source):
        return source + option
    whole = json.loads(source)
    first = whole["grammars"][0]
    if (schema := first.pop("json_schema", None)) is not None:
        first["lark_grammar"] = f"start: %json {json.dumps(schema)}"
    first["lark_grammar"] += option
    return json.dumps(whole)


def answer_source(wanted: StructuredOutputsParams, field: str, fallback: Fallback) -> str:
    from llguidance import LLMatcher, grammar_from

    if wanted.regex is not None:
        return LLMatcher.grammar_from_regex(wanted.regex)
    if wanted.choice is not None:
        return f"start: CHOICE\nCHOICE: {one_of(map(literal, wanted.choice))}"
    if wanted.grammar is not None:
        try:
            return grammar_from("grammar", wanted.grammar)
        except ValueError as error:
            message = f"{field} is neither Lark nor GBNF: {str(error)[:300]}"
            raise RequestError(message, field) from None
    return _json_source(wanted, field, fallback)


def _json_source(wanted: StructuredOutputsParams, field: str, fallback: Fallback) -> str:
    schema = {"type": "object"} if wanted.json is None else wanted.json
    if unknown := schemas.unknown_type(schemas.subschemas(schema)):
        raise RequestError(f"{field} has the type {unknown}, which JSON Schema lacks", field)
    rules, style = LarkRules(), SPACED
    if wanted.whitespace_pattern:
        style = {"whitespace_pattern": wanted.whitespace_pattern}
        rules.add('%llguidance {"ignore_once": true}')
        rules.add(f"%ignore {regex(wanted.whitespace_pattern, ascii=False)}")
    elif wanted.disable_any_whitespace:
        style = {"whitespace_flexible": False}
    policy = SchemaPolicy(
        strict=bool(wanted.strict),
        formats=wanted.strict is not False,
        closed=True,
        ordered=not wanted.any_key_order,
        fallback=fallback,
    )
    try:
        start = JsonWriter(rules, schema, policy, style).write()
    except Unenforceable as keyword:
        message = f"{field} is strict, but the grammar cannot enforce {keyword}"
        raise RequestError(message, field) from None
    if start is None:
        raise RequestError(f"{field} does not compile: no value fits its schema", field)
    return "\n".join([f"start: {start}", *rules.lines])
