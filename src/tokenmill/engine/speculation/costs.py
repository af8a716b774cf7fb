"""How long a pass over a number of rows takes, as measured while the engine works.

Each model has a table, since cost rises in stairs: rows are nearly free until they fill a tile.
Entries are measured at different times, so all are kept relative to the machine's recent speed.
A new entry starts from its neighbour's, or else the planner would chase each lucky measurement.
"""

import bisect
import collections
from collections.abc import Hashable
from dataclasses import dataclass

_LIFETIME = 512  # In steps. A size that looked too slow is then tried again.
_FIXED = 12  # Reading the weights is presumed to take as long as computing so many rows.
_DOUBT = 4  # That counts for one pass where it changes a cost by a quarter, and more if less.
_SURPRISE = 1.3  # One pass counts as at most so many times slower, or faster, than expected.
_ENTRY_WEIGHT = 0.06  # The least share of a surprise that is put down to the entry,
_SPEED_WEIGHT = 0.25  # and the share of the rest that is put down to the machine.


@dataclass(slots=True)
class _Entry:
    cost: float
    passes: float
    last_step: int = 0


class StepCosts:
    """A table of measured costs for each model. Only their ratios have a meaning."""

    def __init__(self) -> None:
        self._entries = collections.OrderedDict[tuple[Hashable, int], _Entry]()  # Stalest first.
        self._sizes = collections.defaultdict[Hashable, list[int]](list)
        self._warm: set[Hashable] = set()
        self._slowness, self._steps = 1.0, 0

    def record(self, rows: int, seconds: float, drafter: Hashable = None) -> None:
        if drafter not in self._warm:  # A first pass may compile kernels, or catch up on a text.
            return self._warm.add(drafter)
        cost, sizes = seconds / self._slowness, self._sizes[drafter]
        if not (entry := self._entries.pop((drafter, rows), None)):
            entry = _Entry(cost, 0)
            if near := _neighbour(sizes, rows):
                entry = _Entry(self.of(rows, drafter), (_FIXED + near) / abs(rows - near) / _DOUBT)
            bisect.insort(sizes, rows)
        self._entries[drafter, rows] = entry
        self._steps += drafter is None
        entry.passes, entry.last_step = entry.passes + 1, self._steps
        surprise = min(max(cost / entry.cost, 1 / _SURPRISE), _SURPRISE)
        entry.cost *= surprise ** (weight := max(1 / entry.passes, _ENTRY_WEIGHT))
        if drafter is None:
            self._slowness *= surprise ** (_SPEED_WEIGHT * (1 - weight))
        self._expire()

    def of(self, rows: int, drafter: Hashable = None) -> float:
        """0 while nothing is known of the model."""
        if not (near := _neighbour(self._sizes[drafter], rows)):
            return 0
        return self._entries[drafter, near].cost * (_FIXED + rows) / (_FIXED + near)

    def _expire(self) -> None:
        (drafter, rows), stalest = next(iter(self._entries.items()))
        if stalest.last_step < self._steps - _LIFETIME:
            del self._entries[drafter, rows]
            self._sizes[drafter].remove(rows)
            if not self._sizes[drafter]:
                self._warm.remove(drafter)


def _neighbour(sizes: list[int], rows: int) -> int | None:
    """The largest that is no larger, or else the smallest."""
    return sizes[max(bisect.bisect(sizes, rows) - 1, 0)] if sizes else None
