"""Drafters that run a cheaper model. They draw with the target's noise, and so often its tokens."""

import math

from tokenmill.backends.interface import Backend, Batch, SampleRequest, Span
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.drafter import Draft, DraftToken, agreeing
from tokenmill.kv_cache.manager import KVCacheManager

_GRADES = 5  # Of a token's probability, as the drafter has it.


class SelfDrafter:
    """The target's own quantised copy, on the target's cache.

    It writes only past the computed tokens, where the target writes again before it reads.
    """

    def __init__(self, backend: Backend, max_rows: int) -> None:
        self._backend, self._max_rows = backend, max_rows

    def observe(self, computed: dict[Sequence, range]) -> None:
        pass

    def propose(self, drafts: list[Draft]) -> list[list[DraftToken]]:
        batch, rows = Batch([], [], []), dict[Draft, int]()
        for draft in drafts:
            room = self._max_rows - len(batch.tokens)
            if not (span := room and self._span(draft, room)):
                continue
            drafted, end = draft.tokens, span.position + span.length
            batch.spans.append(span)
            batch.tokens += drafted[-1:] or draft.sequence.tokens[span.position : end]
            if end >= len(draft.sequence.tokens):
                rows[draft] = len(batch.tokens) - 1
        if not batch.spans:
            return [[] for _ in drafts]
        self._backend.forward(batch)
        drawn = draw_tokens(self._backend, rows)  # Only now, since masks are made in the meantime.
        return [drawn.get(draft, []) for draft in drafts]

    def forget(self, sequence: Sequence) -> None:
        pass

    def _span(self, draft: Draft, room: int) -> Span | None:
        return _unread(draft.sequence, draft) if draft.sequence.uncomputed <= room else None


class ModelDrafter(SelfDrafter):
    """A smaller model, with a cache and a prefix index of its own.

    It reads a prompt only once it is asked for a draft token, and a step's worth at a time.
    """

    def __init__(
        self, backend: Backend, max_rows: int, cache: KVCacheManager, context: int
    ) -> None:
        super().__init__(backend, max_rows)
        self._cache, self._context = cache, context
        self._shadows: dict[Sequence, Sequence] = {}  # Each shares its original's list of tokens.
        self._read: dict[Sequence, list[int]] = {}  # Tokens whose KV follows the computed ones.

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._keep(shadow)
            shadow.release(self._cache)
            del self._read[shadow]

    def _span(self, draft: Draft, room: int) -> Span | None:
        sequence, drafted = draft.sequence, draft.tokens
        if len(sequence.tokens) + len(drafted) > self._context:
            return None
        if sequence in self._shadows and self._shadows[sequence].has_stale_factors(self._cache):
            self.forget(sequence)
        if not (shadow := self._shadows.get(sequence)):
            shadow = Sequence(
                sequence.order, sequence.tokens, sequence.root, prompt_length=sequence.prompt_length
            )
            self._shadows[sequence], self._read[shadow] = shadow, []
            shadow.choose_factors(self._cache)
            shadow.resume(*self._cache.find(shadow.reusable_keys()), self._cache)
        if not drafted:
            self._keep(shadow)
        span = _unread(shadow, draft)
        span = span._replace(length=min(span.length, room))
        end = span.position + span.length
        if not (
            shadow.reserve(len(drafted), self._cache)
            and shadow.reserve_sliding(span.position, end, self._cache)
        ):
            return None
        self._read[shadow] += drafted[-1:] or shadow.tokens[span.position : end]
        return span

    def _keep(self, shadow: Sequence) -> None:
        """What it has read counts as computed, as far as it came true."""
        came_true = agreeing(self._read[shadow], shadow.tokens[shadow.computed : -1])
        shadow.advance(came_true, self._cache)
        self._read[shadow] = []


def draw_tokens(backend: Backend, rows: dict[Draft, int]) -> dict[Draft, list[DraftToken]]:
    """One more token for each draft, from its row of the drafter's last `forward`."""
    requests = [
        SampleRequest(row, draft.sampling.draw_after(draft.tokens), 0)
        for draft, row in rows.items()
    ]
    drawn = {}
    for draft, sampled in zip(rows, backend.sample(requests)(), strict=True):
        if sampled:
            grade = min(int(math.exp(sampled.logprob) * _GRADES), _GRADES - 1)
            greedy = not draft.request.params.temperature
            drawn[draft] = [DraftToken(sampled.token, (greedy, grade), 0.55 + 0.1 * grade)]
    return drawn


def _unread(sequence: Sequence, draft: Draft) -> Span:
    if draft.proposed:
        return sequence.span(len(sequence.tokens) + len(draft.proposed) - 1, 1, draft.tokens[:-1])
    return sequence.span(sequence.computed, sequence.uncomputed)
