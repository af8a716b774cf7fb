"""Holds one choice to its grammars, its thinking budget and its loop guard."""

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.sampling.finish import Finish
from tokenmill.sampling.grammar_matcher import Grammar, GrammarMatcher
from tokenmill.sampling.loops import Loop, LoopFinder
from tokenmill.sampling.thinking import Thinking, at_sentence_end, completes
from tokenmill.text import harmony
from tokenmill.text.chat_format import ChatFormat, TokenKind
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.splitter import Phase, ReplyFormat

HELD_TOKENS = 256
MOST_RETRIES = 8


@dataclass(frozen=True)
class ConstraintSpec:
    """The constraints that a request's choices share, compiled before the engine sees it."""

    chat_format: ChatFormat
    reply: ReplyFormat
    end_tokens: frozenset[int]  # With the hard stops, in chat.
    end_token: int | None  # The one that follows a completed grammar.
    answers: tuple[Grammar, ...] = ()  # If there are any, the answer follows one of them.
    opener: Grammar | None = None  # The reasoning's marker, which may come before those.
    calls: Grammar | None = None
    no_calls: bool = False
    thinking_budget: int | None = None
    loop_guard: str = "off"
    headers: Grammar | None = None  # Those that an answer may have, if one is due.

    def turn_ends(self, ignore_eos: bool) -> frozenset[int]:
        """A grammar cannot go on past its end."""
        return self.end_tokens if self.answers or self.calls or not ignore_eos else frozenset()


class Rollback(NamedTuple):
    """An instruction to take back a choice's latest tokens."""

    length: int  # The tokens that stay.


@dataclass
class Retries:
    """What a choice's rollbacks changed. With its tokens, this rebuilds its state."""

    bans: dict[int, list[int]] = field(default_factory=dict)  # Banned tokens, by position.
    scripts: dict[int, list[int]] = field(default_factory=dict)  # Forced ones, likewise.
    count: int = 0
    longest: int = 0  # The most tokens that there have been.

    def roll_back(self, length: int) -> Rollback:
        self.bans = {at: ids for at, ids in self.bans.items() if at <= length}
        self.scripts = {at: ids for at, ids in self.scripts.items() if at < length}
        return Rollback(length)


class Constraints:
    """Decides which tokens are forced or banned next in one choice.

    The detokenizer must get each token before `advance` does.
    """

    def __init__(self, spec: ConstraintSpec, text: Detokenizer, retries: Retries) -> None:
        assert text.splitter
        chat_format = self._chat_format = spec.chat_format
        self._spec, self._retries = spec, retries
        self._text, self._splitter = text, text.splitter
        self._tokens: list[int] = []
        self._drawn: list[bool] = []  # For each of them: it was not forced.
        self._queued = collections.deque(retries.scripts.get(0, ()))  # Tokens that must come next.
        self._unchecked = 0  # How many of them the grammar does not cover.
        self._phase = self._splitter.phase
        self._answer_due = False  # The reasoning has closed, and only whitespace has followed.
        self._loops, self._section = LoopFinder(chat_format.kind), 0
        reasoning = spec.reply.reasoning
        self._thinking = reasoning and Thinking(chat_format, reasoning, spec.thinking_budget)
        masks_calls = spec.no_calls and not spec.headers  # Headers leave them out anyway.
        self._call_marker = (
            chat_format.encode(chat_format.calls.marker.strip()) if masks_calls else []
        )
        self.matcher: GrammarMatcher | None = None
        if self._phase is Phase.THINKING:
            self._close_if_due()
        else:
            self._begin()

    def _begin(self) -> None:
        if self._spec.answers:
            self._start_grammar(*self._spec.answers, *filter(None, [self._spec.opener]))

    @property
    def active_matcher(self) -> GrammarMatcher | None:
        """The matcher, unless queued tokens come before it."""
        return None if self._queued else self.matcher

    def forced(self) -> int | None:
        if self._queued:
            return self._queued[0]
        return self.matcher.forced() if self.matcher else None

    def banned(self) -> list[int]:
        place, bans = len(self._tokens), self._retries.bans
        banned = bans.get(place, [])
        if bans and at_sentence_end(self._chat_format, self._tokens, place):
            # Or the model would start the same loop a sentence later.
            banned = [id for at in bans if at <= place < at + HELD_TOKENS for id in bans[at]]
        if self._thinking and self._phase is Phase.THINKING:
            return [*banned, *self._spec.end_tokens, *self._thinking.banned(self._tokens)]
        if self._thinking and self._answer_due:
            return [*banned, *self._spec.end_tokens, *self._thinking.markers, *self._no_call()]
        return [*banned, *self._no_call()]

    def _no_call(self) -> list[int]:
        if self._call_marker and not self.matcher and completes(self._tokens, self._call_marker):
            return self._call_marker[-1:]
        return []

    def advance(self, token: int, *, may_retry: bool) -> Finish | Rollback | None:
        tokens, splitter = self._tokens, self._splitter
        self._drawn.append(self.forced() is None)
        may_retry = may_retry and self._drawn[-1]
        tokens.append(token)
        self._retries.longest = max(self._retries.longest, len(tokens))
        if self._queued:
            self._queued.popleft()
        if self._unchecked:
            self._unchecked -= 1
        elif self.matcher:
            self.matcher.advance(token)
        if splitter.stopped_by:
            return Finish("stop", splitter.stopped_by)

        was, self._phase = self._phase, splitter.phase
        if self._answer_due or (was is Phase.THINKING and self._phase is Phase.ANSWER):
            self._answer_due = not splitter.since_marker().strip()
        if was is not self._phase and not self._enter(was):
            if may_retry:
                return self._cut_token()
            return Finish("error", detail="a marker broke the grammar")
        loop = self._guarded() and self._loops.push(token)
        if loop and (outcome := self._break(loop, may_retry)):
            return outcome
        if self._phase is Phase.THINKING:
            self._close_if_due()
        self._queued += self._retries.scripts.get(len(tokens), ())
        return None

    def _start_grammar(self, *grammars: Grammar) -> GrammarMatcher:
        assert self._spec.end_token is not None
        self.matcher = GrammarMatcher(grammars, self._spec.end_token)
        return self.matcher

    def _enter(self, was: Phase) -> bool:
        """Starts the new phase's grammar. False if the marker's last token ran on and broke it."""
        spec, rest = self._spec, self._splitter.since_marker()
        if Phase.THINKING in (was, self._phase):
            self._new_section()
        if self._phase is Phase.CALLS and spec.calls:
            if self.matcher and spec.answers == (spec.calls,):
                return True
            matcher, text = self._start_grammar(spec.calls), self._splitter.opening + rest
        elif was is Phase.THINKING and spec.reply.reasoning:
            gap = spec.reply.reasoning.after_close
            text = "" if gap.startswith(rest) else rest.removeprefix(gap)
            if spec.answers or gap.strip():
                self._queue_gap(gap, rest)
            if not spec.answers:
                return True
            matcher = self._start_grammar(*spec.answers)
        else:
            return True
        return self._begins_with(matcher, text)

    def _queue_gap(self, gap: str, written: str) -> None:
        """Forces the rest of what follows a closing marker."""
        if gap.startswith(written):
            self._queued += self._chat_format.encode(gap[len(written) :])
            self._unchecked = len(self._queued)

    def _begins_with(self, matcher: GrammarMatcher, text: str) -> bool:
        return not self._text.undecoded and matcher.begin_with(self._chat_format.encode(text))

    def _new_section(self) -> None:
        self._loops, self._section = LoopFinder(self._chat_format.kind), len(self._tokens) - 1
        self.matcher = None

    def _cut_token(self) -> Rollback:
        """Puts just its part of the marker in place of the last token."""
        extra = len(self._splitter.since_marker().encode() + self._text.undecoded)
        piece = self._chat_format.tokenizer.token_bytes(self._tokens[-1])[:-extra]
        kept = piece.decode(errors="ignore")
        rollback = self._retries.roll_back(len(self._tokens) - 1)
        self._retries.scripts[rollback.length] = self._chat_format.encode(kept)
        return rollback

    def _close_if_due(self) -> None:
        if self._thinking and not self._queued:
            self._queued += self._thinking.closing(self._tokens, self._splitter.fenced)

    def _guarded(self) -> bool:
        guard = self._spec.loop_guard
        if guard == "reasoning":
            return self._phase is Phase.THINKING
        return guard != "off" and self._phase is not Phase.CALLS

    def _break(self, loop: Loop, may_retry: bool) -> Finish | Rollback | None:
        guard, retries = self._spec.loop_guard, self._retries
        if guard == "retry" and retries.count < MOST_RETRIES:
            if not may_retry:
                return None  # The loop will still be there at the next drawn token.
            place = self._retry_place(loop)
            rollback = retries.roll_back(place)
            retries.bans[place] = [*retries.bans.get(place, ()), self._tokens[place]]
            retries.count += 1
            return rollback
        if guard != "stop" and self._thinking and self._phase is Phase.THINKING:
            self._thinking.cut_short(self._tokens)
            return None
        return Finish("stop", detail="loop")

    def _retry_place(self, loop: Loop) -> int:
        """The first word of a sentence, as early in the repeats as the held tokens reach."""
        tokens, chat_format = self._tokens, self._chat_format
        first = max(self._section + loop.second_copy, self._retries.longest - HELD_TOKENS)
        first, fresh = min(first, len(tokens) - 1), False
        for place in range(first, min(first + loop.period + 1, len(tokens))):
            fresh = fresh or at_sentence_end(chat_format, tokens, place)
            is_word = chat_format.kind(tokens[place]) & TokenKind.WORD.value
            if fresh and is_word and self._drawn[place]:
                return place
        return self._drawn.index(True, first)


class HeaderConstraints(Constraints):
    """`Constraints` for a format with headers, which may open only the parts allowed next."""

    def _begin(self) -> None:
        self._enter(self._phase)

    def _enter(self, was: Phase) -> bool:
        spec, tokens, rest = self._spec, self._tokens, self._splitter.since_marker()
        if self._phase is Phase.CALLS:  # In the place of a header, its grammar has already begun.
            return (was is Phase.START and bool(self.matcher)) or super()._enter(was)
        if tokens:
            self._new_section()
        if self._phase is Phase.ANSWER:
            if answers := [grammar for grammar in spec.answers if grammar is not spec.calls]:
                return self._begins_with(self._start_grammar(*answers), rest)
        elif self._phase is Phase.START and (spec.headers or spec.calls):
            gap = spec.reply.reasoning.after_close if tokens and spec.reply.reasoning else ""
            self._queue_gap(gap, rest)
            headers = spec.headers, spec.calls, None if tokens else spec.opener
            self.matcher = GrammarMatcher(filter(None, headers), self._call_end())
            return gap.startswith(rest)
        return True

    def _call_end(self) -> int:
        """Of the grammars in the place of a header, only a call's lasts until its end token."""
        assert self._spec.end_token is not None
        return self._spec.end_token


class HarmonyConstraints(HeaderConstraints):
    """`Constraints` for Harmony: a message holds no marker but its end, and no answer is empty."""

    def banned(self) -> list[int]:
        if self._phase is Phase.START:
            return super().banned()
        may_end = () if self.matcher else self._chat_format.encode(harmony.END)
        return [*super().banned(), *self._chat_format.marker_ids.difference(may_end)]

    def _enter(self, was: Phase) -> bool:
        self._answer_due = self._phase is Phase.ANSWER and bool(self._tokens)
        return super()._enter(was)

    def _call_end(self) -> int:
        return self._chat_format.tokenizer.added_ids[harmony.CALL]


def open_constraints(spec: ConstraintSpec, text: Detokenizer, retries: Retries) -> Constraints:
    """Those of the reply's format."""
    if spec.reply.reasoning is harmony.REASONING:
        return HarmonyConstraints(spec, text, retries)
    return (HeaderConstraints if spec.reply.answer.header else Constraints)(spec, text, retries)
