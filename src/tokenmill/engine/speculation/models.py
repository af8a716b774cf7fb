"""Drafters that run a cheaper model. They draw with the target's noise, and so often its tokens."""

import math

from tokenmill.backends.interface import Backend, Batch, SampleRequest, Span
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.drafter import Draft, DraftToken, agreeing
from tokenmill.kv_cache.pool import BlockPool

_GRADES = 5  # Of a token's probability, as the drafter has it.


class SelfDrafter:
    """The target's own quantised copy, on the target's cache.

    It writes only past the computed tokens, where the target writes again before it reads.
    """

    def __init__(self, backend: Backend, max_rows: int) -> None:
        self._backend, self._max_rows = backend, max_rows

    def guess(self, drafts: list[Draft]) -> list[list[DraftToken]]:
        batch, rows = Batch([], [], []), dict[Draft, int]()
        for draft in drafts:
            room = self._max_rows - len(batch.tokens)
            if not (span := room and self._span(draft, room)):
                continue
            guessed, end = draft.tokens, span.position + span.length
            batch.spans.append(span)
            batch.tokens += guessed[-1:] or draft.sequence.tokens[span.position : end]
            if end >= len(draft.sequence.tokens):
                rows[draft] = len(batch.tokens) - 1
        if not batch.spans:
            return [[] for _ in drafts]
        self._backend.forward(batch)
        # Only now, since masks are made in the meantime.
        picks = [
            SampleRequest(row, draft.sampling.draw_after(draft.tokens), 0)
            for draft, row in rows.items()
        ]
        drawn = dict(zip(rows, self._backend.sample(picks)(), strict=True))

        def guesses(draft: Draft) -> list[DraftToken]:
            if not (sampled := drawn.get(draft)):
                return []
            grade = min(int(math.exp(sampled.logprob) * _GRADES), _GRADES - 1)
            greedy = not draft.request.params.temperature
            return [DraftToken(sampled.token, (greedy, grade), 0.55 + 0.1 * grade)]

        return list(map(guesses, drafts))

    def forget(self, sequence: Sequence) -> None:
        pass

    def _span(self, draft: Draft, room: int) -> Span | None:
        return _unread(draft.sequence, draft) if draft.sequence.uncomputed <= room else None


class ModelDrafter(SelfDrafter):
    """A smaller model, with a cache and a prefix index of its own.

    It reads a prompt only once it is asked for a guess, and a step's worth at a time.
    """

    def __init__(self, backend: Backend, max_rows: int, pool: BlockPool, context: int) -> None:
        super().__init__(backend, max_rows)
        self._pool, self._context = pool, context
        self._twins: dict[Sequence, Sequence] = {}  # Each shares its original's list of tokens.
        self._read: dict[Sequence, list[int]] = {}  # Tokens whose KV follows the computed ones.

    def forget(self, sequence: Sequence) -> None:
        if twin := self._twins.pop(sequence, None):
            self._keep(twin)
            twin.release(self._pool)
            del self._read[twin]

    def _span(self, draft: Draft, room: int) -> Span | None:
        sequence, guessed = draft.sequence, draft.tokens
        if len(sequence.tokens) + len(guessed) > self._context:
            return None
        if sequence in self._twins and self._twins[sequence].has_stale_factors(self._pool):
            self.forget(sequence)
        if not (twin := self._twins.get(sequence)):
            twin = self._twins[sequence] = Sequence(sequence.rank, sequence.tokens, sequence.root)
            twin.prompt, self._read[twin] = sequence.prompt, []
            twin.choose_factors(self._pool)
            twin.resume(*self._pool.find(twin.reusable_keys()), self._pool)
        if not guessed:
            self._keep(twin)
        span = _unread(twin, draft)
        span = span._replace(length=min(span.length, room))
        end = span.position + span.length
        if not (
            twin.reserve(len(guessed), self._pool) and twin.cover(span.position, end, self._pool)
        ):
            return None
        self._read[twin] += guessed[-1:] or twin.tokens[twin.computed : twin.computed + span.length]
        return span

    def _keep(self, twin: Sequence) -> None:
        """What it has read counts as computed, as far as it came true."""
        twin.advance(agreeing(self._read[twin], twin.tokens[twin.computed : -1]), self._pool)
        self._read[twin] = []


def _unread(sequence: Sequence, draft: Draft) -> Span:
    if draft.guesses:
        return sequence.span(len(sequence.tokens) + len(draft.guesses) - 1, 1)
    return sequence.span(sequence.computed, sequence.uncomputed)
