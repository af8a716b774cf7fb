"""Puts draft tokens into a step, and accepts those that the model then draws.

Draft tokens never join a sequence. They are rows at the end of its span, and an accepted one is a
step whose `forward` has already run. So sampling sees the same calls with drafts as without.
"""

from tokenmill.backends.interface import Backend
from tokenmill.engine.interface import Stats
from tokenmill.engine.overlap import StepInFlight
from tokenmill.engine.request_tracker import RequestTracker
from tokenmill.engine.scheduler import SchedulerOutput
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.drafter import agreeing
from tokenmill.engine.speculation.planner import DraftPlanner
from tokenmill.params import SamplingParams

Drafts = dict[Sequence, list[int]]


class Verifier:
    """Checks a step's drafts against the sampled tokens, a round at a time."""

    def __init__(self, tracker: RequestTracker, in_flight: StepInFlight, totals: Stats) -> None:
        self._tracker, self._in_flight = tracker, in_flight
        self._state_of, self._totals = tracker.state_of, totals
        self._kept_rows: dict[Sequence, range] = {}  # Of the last step, without rejected drafts.
        self._positions: dict[Sequence, int] = {}  # Of each one's first row.

    def begin(self, rows: dict[Sequence, range]) -> None:
        """Before a step's first samples. `rows` are without its draft tokens."""
        self._kept_rows = rows
        self._positions = {sequence: sequence.computed for sequence in rows}

    def computed_rows(self) -> dict[Sequence, range]:
        """The last step's rows that count as computed, for the sequences that may yet draft."""
        return {
            sequence: rows[: sequence.computed - self._positions[sequence]]
            for sequence, rows in self._kept_rows.items()
            if (state := self._state_of.get(sequence)) and _may_draft(state.request.params)
        }

    def propose(self, scheduled: SchedulerOutput, planner: DraftPlanner) -> Drafts:
        """Only for a step in which all sequences draw, and whose blocks are all in place."""
        states = {sequence: self._state_of[sequence] for sequence in scheduled.counts}
        all_draw = all(
            state.choices and scheduled.counts[sequence] == sequence.uncomputed
            for sequence, state in states.items()
        )
        ready = states and all_draw and not scheduled.copies
        drafts = planner.propose(states) if ready else {}
        if not drafts and (ready or len(states) > 1):  # A lone prompt loses nothing by waiting.
            planner.pause(len(states))
        self._totals.drafts += len(drafts)
        for sequence, tokens in drafts.items():
            states[sequence].metrics.drafted_tokens += len(tokens)
            self._totals.drafted_tokens += len(tokens)
        return drafts

    def verify(self, drafts: Drafts, backend: Backend) -> None:
        """After a step's first samples: draws on, for as long as the draft tokens come true."""
        self._in_flight.finish()
        while drafts:
            self._tracker.advance_grammars(masks=True)
            self._in_flight.start(self._accept(drafts), backend)
            self._in_flight.finish()

    def _accept(self, drafts: Drafts) -> dict[Sequence, range]:
        """The rows of the draft tokens that were just drawn. `drafts` keeps those still open."""
        rows = {}
        for sequence in list(drafts):
            draft, kept = drafts.pop(sequence), self._kept_rows.get(sequence)
            if kept is None or sequence not in self._state_of or sequence.paused:
                continue
            if right := agreeing(draft, sequence.tokens[sequence.computed :]):
                rows[sequence] = range(kept.stop, kept.stop + right)
                self._kept_rows[sequence] = range(kept.start, kept.stop + right)
                self._state_of[sequence].metrics.accepted_tokens += right
                self._totals.accepted_tokens += right
                if right == sequence.uncomputed:
                    drafts[sequence] = draft[right:]
        return dict(sorted(rows.items(), key=lambda item: item[1].start))


def _may_draft(params: SamplingParams) -> bool:
    return not params.use_beam_search and params.max_tokens not in (0, 1)
