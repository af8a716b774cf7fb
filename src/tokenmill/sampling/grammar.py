"""Grammars, compiled by llguidance, and the tokens that they allow."""

import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tokenmill import schemas
from tokenmill.errors import RequestError
from tokenmill.params import StructuredOutputsParams
from tokenmill.sampling.json_grammar import SPACED, JsonWriter
from tokenmill.sampling.lark import Rules, literal, one_of, regex
from tokenmill.sampling.scalars import Caution, Policy, Unenforceable
from tokenmill.text.profile import Profile

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

_CACHED = 64
# The work that one mask may take. A look-ahead beside a length, as in zod's `email().max(254)`,
# needs several times llguidance's default.
_LEXER_FUEL = 2_000_000
_STACK_BYTES = 1 << 30  # Enough for the largest input. Only what is touched takes memory.
_STACK_SETTING = threading.Lock()


def on_deep_stack(function: Callable[[], T]) -> T:
    """llguidance recurses along references, and a long chain of them would end the process."""
    with ThreadPoolExecutor(1, "tokenmill-grammar") as thread:
        with _STACK_SETTING:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(function)
            finally:
                threading.stack_size(usual)
        return result.result()


class Compiler:
    """Only its caller waits for it: llguidance lets go of the GIL."""

    def __init__(self, profile: Profile, vocabulary: int, end_tokens: frozenset[int]) -> None:
        self._profile, self._size, self._ends = profile, vocabulary, sorted(end_tokens)
        self._first_use = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._cached = functools.lru_cache(_CACHED)(
            lambda source: on_deep_stack(lambda: self._compile(source))
        )

    def compile(self, source: str, field: str) -> "LLMatcher":
        """`source` is Lark, or llguidance's JSON. The result is shared, so use a copy."""
        if not self._ends or not self._profile.tokenizer.size:
            raise RequestError(f"{field} needs a model with a tokenizer and an end token", field)
        try:
            return self._cached(source)
        except ValueError as error:
            raise RequestError(f"{field} does not compile: {error}", field) from None

    def compile_first(self, write: Callable[[Caution], str], field: str) -> "LLMatcher":
        """The grammar that takes the least caution to compile."""
        failures: dict[str, RequestError] = {}
        for caution in Caution:
            source = on_deep_stack(functools.partial(write, caution))
            try:
                if source not in failures:
                    return self.compile(source, field)
            except RequestError as error:
                failures[source] = error
        raise failures[source]

    def _compile(self, source: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        with self._first_use:
            self._vocabulary = self._vocabulary or self._read_vocabulary()
        limits = LLParserLimits(
            max_items_in_row=8 * schemas.MAX_KEYS, step_lexer_fuel=_LEXER_FUEL, verbose_errors=False
        )
        matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only now.
        if matcher.is_error():
            raise ValueError(_cause(matcher))
        return matcher

    def _read_vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        profile, tokenizer = self._profile, self._profile.tokenizer

        class Vocabulary(SimpleNamespace):
            def __call__(self, text: bytes) -> list[int]:
                return profile.encode(text.decode())

        vocabulary = Vocabulary(
            tokens=list(map(tokenizer.token_bytes, range(self._size))),
            special_token_ids=list(tokenizer.control_ids - profile.marker_ids | set(self._ends)),
            eos_token_id=self._ends[0],
            bos_token_id=None,
        )
        return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=self._ends)


def _cause(matcher: "LLMatcher") -> str:
    return " ".join(matcher.get_error().split())[:300]


def answer_source(wanted: StructuredOutputsParams, field: str, caution: Caution) -> str:
    from llguidance import LLMatcher, grammar_from

    if wanted.regex is not None:
        return LLMatcher.grammar_from_regex(wanted.regex)
    if wanted.choice is not None:
        return f"start: CHOICE\nCHOICE: {one_of(map(literal, wanted.choice))}"
    if wanted.grammar is not None:
        try:
            return grammar_from("grammar", wanted.grammar)
        except ValueError as error:
            raise RequestError(
                f"{field} is neither Lark nor GBNF: {str(error)[:300]}", field
            ) from None
    return _json_source(wanted, field, caution)


def _json_source(wanted: StructuredOutputsParams, field: str, caution: Caution) -> str:
    schema = {"type": "object"} if wanted.json is None else wanted.json
    if unknown := schemas.unknown_type(schemas.subschemas(schema)):
        raise RequestError(f"{field} has the type {unknown}, which JSON Schema lacks", field)
    rules, style = Rules(), SPACED
    if wanted.whitespace_pattern:
        style = {"whitespace_pattern": wanted.whitespace_pattern}
        rules.add('%llguidance {"ignore_once": true}')
        rules.add(f"%ignore {regex(wanted.whitespace_pattern, ascii=False)}")
    elif wanted.disable_any_whitespace:
        style = {"whitespace_flexible": False}
    policy = Policy(
        strict=bool(wanted.strict),
        formats=wanted.strict is not False,
        closed=True,
        ordered=not wanted.any_key_order,
        caution=caution,
    )
    try:
        start = JsonWriter(rules, schema, policy, style).write()
    except Unenforceable as keyword:
        message = f"{field} is strict, but the grammar cannot enforce {keyword}"
        raise RequestError(message, field) from None
    if start is None:
        raise RequestError(f"{field} does not compile: no value fits its schema", field)
    return "\n".join([f"start: {start}", *rules.lines])


class Constraint:
    """The text must follow one of these grammars. Each drops out when a token breaks it."""

    def __init__(self, grammars: Iterable["LLMatcher"], end_token: int) -> None:
        self._matchers = [grammar.deep_copy() for grammar in grammars]
        self._end_token = end_token
        self._forced: list[int] | None = None  # Last first. None until it is asked for.
        self._mask: bytes | None = None

    def forced(self) -> int | None:
        """The next token, if there is no choice."""
        if self._forced is None and len(self._matchers) == 1:
            [matcher] = self._matchers
            done = matcher.is_stopped()
            self._forced = [self._end_token] if done else matcher.compute_ff_tokens()[::-1]
        return self._forced[-1] if self._forced else None

    def mask(self) -> bytes:
        if self._mask is None:
            masks = (np.frombuffer(one.compute_bitmask(), np.uint8) for one in self._matchers)
            self._mask = functools.reduce(np.bitwise_or, masks).tobytes()
        return self._mask

    def advance(self, token: int) -> bool:
        """Whether any grammar takes it."""
        if self._forced:
            self._forced.pop()
        self._mask, self._forced = None, self._forced or None
        takers = [matcher for matcher in self._matchers if matcher.consume_token(token)]
        self._matchers = takers or self._matchers
        return bool(takers)

    def failure(self) -> str | None:
        """A grammar that has met one of llguidance's limits allows only the end token."""
        failed = (matcher for matcher in self._matchers if matcher.is_error())
        return next((f"the grammar failed: {_cause(matcher)}" for matcher in failed), None)
