"""Chooses the draft tokens that a step checks: those that give the most tokens a second.

A draft is a chain. In simulation, a tree of alternatives gained no more.
"""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from tokenmill.backends.interface import Backend
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.costs import StepCosts
from tokenmill.engine.speculation.drafter import Draft, Drafter, DraftToken, agreeing
from tokenmill.kv_cache.manager import KVCacheManager

MOST_DRAFT_TOKENS = 15
_MOST_LISTED = 16_384  # Biases, penalties and allowed ids, in a draw that is worth drafting.
_HOPELESS = 0.1  # A draft ends at this chance.
_GOOD_ENOUGH = 0.7  # With this chance for its first draft token, no dearer drafter is asked.
_MARGIN = 1.06  # The gain that must be in sight, since costs are measured on a noisy machine.
_NEGLIGIBLE = 0.02  # Of a step. A drafter that is so quick is always asked.
_FIRST_HOPE = 0.8  # That a drafter is right, for a sequence that it has not yet tried.
_PAUSE = 8  # Steps that run ahead, after one that waited and found nothing to draft.
_IDLE_LOOKS = 4  # So many sequences a step are looked at, on average, while none has a draft token.


class _AcceptanceRates:
    """How often draft tokens have lately been right."""

    def __init__(self, memory: int) -> None:
        self._fade = 1 - 1 / memory
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def of(self, kind: Hashable, prior: float) -> float:
        """The prior counts for four draft tokens."""
        right, all = self._counts.get(kind, (0, 0))
        return (right + 4 * prior) / (all + 4)

    def record(self, kind: Hashable, right: bool | None) -> None:
        """None only lets the past fade."""
        rights, all = self._counts.get(kind, (0, 0))
        counted = right is not None
        self._counts[kind] = rights * self._fade + bool(right), all * self._fade + counted


class _DraftHistory:
    """A sequence's own odds, and its last drafts, from the length that it then had."""

    def __init__(self) -> None:
        self.rates, self.length = _AcceptanceRates(32), 0
        self.drafts: dict[Drafter, Draft] = {}


class DraftPlanner:
    """Decides how far each sequence drafts, and by which of `drafters`, the cheapest first."""

    def __init__(
        self, drafters: list[Drafter], target: Backend, cache: KVCacheManager, max_rows: int
    ) -> None:
        self._drafters, self._target = drafters, target
        self._cache, self._max_rows = cache, max_rows
        self.costs = StepCosts()
        self._rates = _AcceptanceRates(256)
        self._histories = defaultdict[Sequence, _DraftHistory](_DraftHistory)
        self._paused = 0

    def due(self) -> bool:
        """Whether to `propose` for the next step, which must then wait for the last one."""
        self._paused -= 1
        return self._paused < 0

    def pause(self, sequences: int) -> None:
        """After a step with no drafts. Only steps that run ahead show what such steps cost."""
        least = _PAUSE if self._target.runs_ahead else 0
        self._paused = max(least, sequences // _IDLE_LOOKS)

    def observe(self, computed: dict[Sequence, range]) -> None:
        for drafter in self._drafters:
            drafter.observe(computed)

    def propose(self, states: dict[Sequence, RequestState]) -> dict[Sequence, list[int]]:
        """For a step in which these sequences draw. They get blocks for their draft tokens."""
        rows = sum(sequence.uncomputed for sequence in states)
        spent, best = 0.0, dict[Sequence, Draft]()

        def pace(chances: Iterable[list[float]], spent: float) -> tuple[float, int]:
            return self._best_pace(len(states), rows, chances, spent)

        for sequence in states:
            self._learn(sequence)
        if not (plain := self.costs.of(rows)):
            return {}
        for drafter in self._drafters:
            going = [
                self._begin(drafter, sequence, state)
                for sequence, state in states.items()
                if sequence not in best or best[sequence].chances[0] < _GOOD_ENOUGH
            ]
            while going := [draft for draft in going if self._may_grow(draft)]:
                if (cost := self.costs.of(len(going), drafter)) > _NEGLIGIBLE * plain:
                    now = {sequence: draft.chances for sequence, draft in best.items()}
                    hoped = now | {draft.sequence: self._hope(drafter, draft) for draft in going}
                    if pace(hoped.values(), spent + cost)[0] <= pace(now.values(), spent)[0]:
                        break
                spent += cost
                going = self._ask(drafter, going)
                best |= {draft.sequence: draft for draft in going}

        _, count = pace((draft.chances for draft in best.values()), spent)
        likeliest = sorted(
            ((chance, sequence) for sequence, draft in best.items() for chance in draft.chances),
            key=lambda pair: -pair[0],
        )
        lengths = Counter(sequence for _, sequence in likeliest[:count])
        return {s: best[s].tokens[:n] for s, n in lengths.items() if s.reserve(n, self._cache)}

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)
        for drafter in self._drafters:
            drafter.forget(sequence)

    def _best_pace(
        self, sequences: int, rows: int, chances: Iterable[list[float]], spent: float
    ) -> tuple[float, int]:
        """The most tokens a second that are in sight, and how many draft tokens give that."""
        room = max(self._max_rows - rows, 0)  # A run that attends both ways may exceed the budget.
        likeliest = sorted(itertools.chain(*chances), reverse=True)[:room]
        # A token saves a share of an ordinary step, however many known tokens this one has.
        usual, plain = spent + self.costs.of(sequences), self.costs.of(rows)
        best = _MARGIN * sequences / usual, 0
        for count, gained in enumerate(itertools.accumulate(likeliest), 1):
            pace = (sequences + gained) / (usual + max(self.costs.of(rows + count) - plain, 0))
            if pace > best[0]:
                best = pace, count
            elif pace < 0.7 * best[0]:
                break
        return best

    def _begin(self, drafter: Drafter, sequence: Sequence, state: RequestState) -> Draft:
        choice, history = state.choices[sequence.order.choice], self._histories[sequence]
        sampling = choice.sampling
        # Its sampling state may be in use on another thread, or too costly for each draft token.
        barred = choice.end or not sampling.knows_forced or sampling.listed > _MOST_LISTED
        room = 0 if barred else min(MOST_DRAFT_TOKENS, sampling.tokens_left - 1)
        room = min(room, sequence.room(self._cache))
        draft = history.drafts[drafter] = Draft(sequence, state.request, sampling, room)
        return draft

    def _may_grow(self, draft: Draft) -> bool:
        length = len(draft.proposed)
        wanted = length < draft.room and draft.chance > _HOPELESS
        return wanted and draft.sequence.reserve(length + 1, self._cache)

    def _hope(self, drafter: Drafter, draft: Draft) -> list[float]:
        """Its chances after one more draft token."""
        usual = self._histories[draft.sequence].rates.of(drafter, _FIRST_HOPE)
        return [*draft.chances, draft.chance * usual]

    def _ask(self, drafter: Drafter, drafts: list[Draft]) -> list[Draft]:
        """Those that have grown."""
        started = time.perf_counter()
        answers = drafter.propose(drafts)
        if any(answers):  # Or else it may have been reading a prompt.
            self.costs.record(len(drafts), time.perf_counter() - started, drafter)
        for draft, proposed in zip(drafts, answers, strict=True):
            self._extend(drafter, draft, proposed)
        return list(itertools.compress(drafts, answers))

    def _extend(self, drafter: Drafter, draft: Draft, proposed: list[DraftToken]) -> None:
        own = self._histories[draft.sequence].rates
        for one in proposed[: draft.room - len(draft.proposed)]:
            if draft.chance <= _HOPELESS:
                break
            kind = drafter, one.grade
            draft.chances.append(draft.chance * own.of(kind, self._rates.of(kind, one.prior)))
            draft.proposed.append(one)

    def _learn(self, sequence: Sequence) -> None:
        """From the tokens that have come since. A draft that was not checked teaches as much."""
        history = self._histories[sequence]
        came = sequence.tokens[history.length :] if history.drafts else []
        for drafter, draft in history.drafts.items():
            right = agreeing(draft.tokens, came)
            for at, one in enumerate(draft.proposed[: min(right + 1, len(came))]):
                self._rates.record((drafter, one.grade), at < right)
                history.rates.record((drafter, one.grade), at < right)
                history.rates.record(drafter, at < right)
            if not draft.proposed:
                history.rates.record(drafter, None)
        history.length, history.drafts = len(sequence.tokens), {}
