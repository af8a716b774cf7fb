"""Drafters that run a draft head on the target's hidden states."""

from typing import NamedTuple

import numpy as np

from tokenmill.backends.interface import BLOCK_SIZE, Backend, Batch, Rows, Span
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.drafter import Draft, DraftToken
from tokenmill.engine.speculation.models import draw_tokens
from tokenmill.kv_cache.manager import KVCacheManager

_PROMPT_ROWS = 2048  # A head reads only the end of a longer prompt.
_MOST_UNREAD = 16  # Rows of a sequence. They cost next to nothing in the pass that drafts.
_PATIENCE = 64  # After so many decode steps without a draft, a head stops keeping up.


class _States(NamedTuple):
    """Hidden states, from a position on."""

    position: int
    rows: Rows

    @property
    def end(self) -> int:
        return self.position + len(self.rows)


class _Input(NamedTuple):
    """One sequence's share of a pass."""

    span: Span
    tokens: list[int]
    features: Rows


class AssistantDrafter:
    """A head that attends to the target's cache, and so needs only the last hidden state.

    A row of its features has `width` columns.
    """

    def __init__(self, head: Backend, target: Backend, max_rows: int, width: int) -> None:
        self._head, self._target, self._max_rows, self._width = head, target, max_rows, width
        self._unread: dict[Sequence, _States] = {}  # The target's.
        self._own: dict[Draft, Rows] = {}  # The head's, from which each draft's last token came.

    def observe(self, computed: dict[Sequence, range]) -> None:
        last = {sequence: rows[-1:] for sequence, rows in computed.items()}
        self._unread = self._hidden({s: rows for s, rows in last.items() if s.uncomputed == 1})

    def propose(self, drafts: list[Draft]) -> list[list[DraftToken]]:
        inputs, rows, count = list[_Input](), dict[Draft, int](), 0
        for draft in drafts:
            if one := self._input(draft, self._max_rows - count):
                inputs.append(one)
                count += len(one.tokens)
                rows[draft] = count - 1
        if not inputs:
            return [[] for _ in drafts]
        self._forward(inputs)
        drawn = draw_tokens(self._head, rows)
        self._own = dict(zip(rows, self._head.hidden(list(rows.values()))[:, None], strict=True))
        return [drawn.get(draft, []) for draft in drafts]

    def forget(self, sequence: Sequence) -> None:
        self._unread.pop(sequence, None)

    def _hidden(self, computed: dict[Sequence, range]) -> dict[Sequence, _States]:
        """The target's, for rows that end with each sequence's last computed token."""
        if not (all_rows := [row for rows in computed.values() for row in rows]):
            return {}
        ends = np.cumsum([len(rows) for rows in computed.values()])
        each = zip(computed, np.split(self._target.hidden(all_rows), ends[:-1]), strict=True)
        return {s: _States(s.computed - len(rows), rows) for s, rows in each if len(rows)}

    def _input(self, draft: Draft, room: int) -> _Input | None:
        sequence, unread = draft.sequence, self._unread.get(draft.sequence)
        if draft.proposed:
            if not (span := room and self._span_after(draft)):
                return None
            own = self._own[draft]
            return _Input(span, draft.tokens[-1:], self._features(own, self._width - own.shape[1]))
        if not unread or unread.end != len(sequence.tokens) - 1 or len(unread.rows) > room:
            return None
        return self._read(sequence, unread)

    def _read(self, sequence: Sequence, states: _States) -> _Input | None:
        """The target's states, each with the token that follows it."""
        return _Input(_last_cached(sequence), sequence.tokens[-1:], self._features(states.rows))

    def _span_after(self, draft: Draft) -> Span | None:
        """For its last draft token."""
        return _last_cached(draft.sequence)

    def _features(self, states: Rows, column: int = 0) -> Rows:
        features = np.zeros((len(states), self._width), np.float32)
        features[:, column : column + states.shape[1]] = states
        return features

    def _forward(self, inputs: list[_Input]) -> None:
        tokens = [token for one in inputs for token in one.tokens]
        features = np.concatenate([one.features for one in inputs])
        self._head.forward(Batch(tokens, [one.span for one in inputs], [], features=features))


class HeadDrafter(AssistantDrafter):
    """A head with a cache and a prefix index of its own, as MTP and EAGLE have.

    States that it never gets, as when only the target has a prefix cached, are left out of its
    text. What follows such a gap stays out of the index. At the end of its context it starts anew.
    """

    def __init__(
        self,
        head: Backend,
        target: Backend,
        max_rows: int,
        width: int,
        cache: KVCacheManager,
        context: int,
    ) -> None:
        super().__init__(head, target, min(max_rows, context), width)
        self._cache, self._context = cache, context
        self._shadows: dict[Sequence, Sequence] = {}  # Each has the tokens that the head has read.
        self._reading: list[Sequence] = []  # The shadows in the coming pass.
        self._idle_steps = 0

    def observe(self, computed: dict[Sequence, range]) -> None:
        self._idle_steps += any(sequence.uncomputed == 1 for sequence in computed)
        if self._idle_steps > _PATIENCE:
            super().observe(computed)
            return
        most = min(_PROMPT_ROWS, self._context // 2) + 1
        ends = {s: rows[max(len(rows) + s.uncomputed - most, 0) :] for s, rows in computed.items()}
        for sequence, states in self._hidden(ends).items():
            if (earlier := self._unread.get(sequence)) and earlier.end == states.position:
                states = _States(earlier.position, np.concatenate([earlier.rows, states.rows]))
            if len(states.rows) > min(_MOST_UNREAD, self._max_rows):
                states = self._catch_up(sequence, states)
            self._unread[sequence] = _States(states.position, states.rows.copy())

    def propose(self, drafts: list[Draft]) -> list[list[DraftToken]]:
        self._idle_steps = 0
        return super().propose(drafts)

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        if shadow := self._shadows.pop(sequence, None):
            shadow.release(self._cache)

    def _catch_up(self, sequence: Sequence, states: _States) -> _States:
        """Reads all but the last, which it gives back: a draft may start from that."""
        for at in range(0, len(states.rows) - 1, self._max_rows):
            some = _States(states.position + at, states.rows[:-1][at : at + self._max_rows])
            if one := self._read(sequence, some):
                self._forward([one])
        return _States(states.end - 1, states.rows[-1:])

    def _read(self, sequence: Sequence, states: _States) -> _Input | None:
        tokens = sequence.tokens[states.position + 1 : states.end + 1]
        shadow = self._shadows.get(sequence) or self._resume(sequence, states.position)
        self._unread.pop(sequence, None)
        if shadow.computed + len(tokens) > self._context:
            shadow.release(self._cache)
            shadow = self._resume(sequence, 0)
        if shadow.computed != states.position:
            shadow.root = None
        shadow.tokens += tokens
        start, end = shadow.computed, len(shadow.tokens)
        if not (shadow.reserve(0, self._cache) and shadow.reserve_sliding(start, end, self._cache)):
            self.forget(sequence)
            return None
        self._reading.append(shadow)
        span = sequence.with_coordinates(shadow.span(start, len(tokens)), states.position)
        return _Input(span, tokens, self._features(states.rows))

    def _resume(self, sequence: Sequence, position: int) -> Sequence:
        """A shadow with as much as is cached before that position. It lacks the first token."""
        root = None if sequence.extra_keys.media else sequence.root
        root = root and root + sequence.tokens[0].to_bytes(4)
        whole = Sequence(sequence.order, sequence.tokens[1 : position + 2], root)
        blocks, sliding = self._cache.find(whole.reusable_keys())
        tokens = whole.tokens[: len(blocks) * BLOCK_SIZE]
        shadow = Sequence(sequence.order, tokens, root, prompt_length=sequence.prompt_length)
        shadow.resume(blocks, sliding, self._cache)
        self._shadows[sequence] = shadow
        return shadow

    def _span_after(self, draft: Draft) -> Span | None:
        """Past what the head has read, where it writes again before it reads."""
        shadow, count = self._shadows[draft.sequence], len(draft.proposed)
        if shadow.computed + count > self._context or not shadow.reserve(count, self._cache):
            return None
        span = shadow.span(shadow.computed + count - 1, 1)
        return draft.sequence.with_coordinates(span, len(draft.sequence.tokens) + count - 2)

    def _forward(self, inputs: list[_Input]) -> None:
        shadows, self._reading = self._reading, []
        super()._forward(inputs)
        for shadow in shadows:
            shadow.advance(shadow.uncomputed, self._cache)


def _last_cached(sequence: Sequence) -> Span:
    """A window has moved on by a token since. If that freed a block, the next stands in for it."""
    span = sequence.span(sequence.computed - 1, 1)
    tables = [{max(min(t) - 1, 0): t[min(t)]} | t for t in sequence.sliding]
    return span._replace(sliding=tables)
