"""How long a pass over a number of rows takes, as measured while the engine works.

Each model has a table, since cost rises in stairs: rows are nearly free until they fill a tile.
Entries are measured at different times, so all are kept relative to the machine's recent speed.
"""

import bisect
import collections
from collections.abc import Hashable
from dataclasses import dataclass

_LIFETIME = 512  # In steps. A size that looked too slow is then tried again.
_SURPRISE = 1.3  # One pass counts as at most so many times slower, or faster, than expected.
_SPEED_WEIGHT = 0.4  # The share of a surprise that is put down to the machine,
_ENTRY_WEIGHT = 0.06  # and the least share that is put down to the entry.


@dataclass(slots=True)
class _Entry:
    cost: float
    passes: int = 0
    last_step: int = 0


class Costs:
    """Only their ratios have a meaning. Without a `drafter`, they are the target's."""

    def __init__(self) -> None:
        self._entries = collections.OrderedDict[tuple[Hashable, int], _Entry]()  # Stalest first.
        # The first pass may compile kernels or touch fresh memory, so these have had two.
        self._known = collections.defaultdict[Hashable, list[int]](list)
        self._slowness, self._steps = 1.0, 0

    def record(self, rows: int, seconds: float, drafter: Hashable = None) -> None:
        cost = seconds / self._slowness
        entry = self._entries.setdefault((drafter, rows), _Entry(cost))
        self._entries.move_to_end((drafter, rows))
        self._steps += drafter is None
        entry.passes, entry.last_step = entry.passes + 1, self._steps
        if entry.passes == 2:
            entry.cost = min(entry.cost, cost)
            bisect.insort(self._known[drafter], rows)
        elif entry.passes > 2:
            surprise = min(max(cost / entry.cost, 1 / _SURPRISE), _SURPRISE)
            entry.cost *= surprise ** max(1 / entry.passes, _ENTRY_WEIGHT)
            if drafter is None:
                self._slowness *= surprise**_SPEED_WEIGHT

        (drafter, rows), stalest = next(iter(self._entries.items()))
        if stalest.last_step < self._steps - _LIFETIME:
            del self._entries[drafter, rows]
            if stalest.passes >= 2:
                self._known[drafter].remove(rows)

    def of(self, rows: int, drafter: Hashable = None) -> float:
        """For a size not yet measured, the least that its neighbours allow, so that it is tried."""
        known = self._known[drafter]
        at = bisect.bisect_left(known, rows)
        near = [rows] if known[at : at + 1] == [rows] else known[max(at - 1, 0) : at + 1]
        return max((self._entries[drafter, n].cost * min(rows / n, 1) for n in near), default=0)
