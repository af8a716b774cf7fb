"""Decides what a step computes.

There are no phases. A sequence has known tokens and computed tokens, and a step closes that gap
under one token budget: prefill, decode, cache hits and recompute are all this one rule.
"""

import bisect
from dataclasses import dataclass, field
from operator import attrgetter

from tokenmill.backends.contract import BLOCK_SIZE
from tokenmill.cache.pool import BlockPool
from tokenmill.cache.recent import Entries
from tokenmill.engine.sequence import Sequence

_RANK = attrgetter("rank")


@dataclass
class Plan:
    counts: dict[Sequence, int] = field(default_factory=dict)  # Tokens to compute.
    copies: list[tuple[int, int]] = field(default_factory=list)
    recent_copies: list[tuple[int, int]] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    """A running sequence holds blocks for all of its known tokens; a waiting one holds none.

    Recent entries are taken a step at a time, so enough stay free for all that run to grow into.
    Any one sequence must fit the pool. Then the lowest rank always advances, and none starves.
    """

    def __init__(self, pool: BlockPool, token_budget: int, max_running: int) -> None:
        self.pool = pool
        self._budget, self._max_running = token_budget, max_running
        self.running: list[Sequence] = []  # Both in order of rank.
        self.waiting: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_RANK)

    def fork(self, parent: Sequence, choice: int) -> Sequence:
        """A twin of a sequence. They share blocks until one of them writes."""
        child = parent.fork(choice)
        self.pool.hold_all(child.blocks, child.recent)
        bisect.insort(self.running if child.blocks else self.waiting, child, key=_RANK)
        return child

    def truncate(self, sequence: Sequence, length: int) -> Sequence:
        """Puts a shorter twin in its place. The twin computes its last block again, as its own."""
        twin = sequence.fork(sequence.rank.choice)
        twin.truncate(length)
        self.pool.hold(twin.blocks)
        self.remove(sequence)
        bisect.insort(self.running if twin.blocks else self.waiting, twin, key=_RANK)
        return twin

    def remove(self, sequence: Sequence) -> None:
        queue = self.running if sequence.blocks else self.waiting
        del queue[bisect.bisect_left(queue, sequence.rank, key=_RANK)]
        sequence.release(self.pool)

    def schedule(self) -> Plan:
        plan = Plan()
        if self.pool.short_context:
            self._switch_factors()
        while self._spare_entries() < 0:
            self._preempt(plan)
        for sequence in self.running:  # Preemption only shortens the list from its end.
            self._grow(sequence, plan)
        self._admit(plan)
        plan.counts = self._share_budget()
        for sequence, count in plan.counts.items() if self.pool.recent else ():
            self._cover(sequence, count, plan)
        return plan

    def _switch_factors(self) -> None:
        """A sequence that has crossed the end of LongRoPE's short context starts over."""
        for sequence in self.running + self.waiting[: self._max_running]:
            if sequence.has_stale_factors(self.pool):
                self.remove(sequence)
                sequence.choose_factors(self.pool)
                self.add(sequence)

    def _preempt(self, plan: Plan) -> Sequence:
        victim = self.running[-1]
        self.remove(victim)
        self.add(victim)
        plan.preempted.append(victim)
        return victim

    def _grow(self, sequence: Sequence, plan: Plan) -> None:
        """Gives the sequence blocks of its own to write its gap into."""
        pool, blocks = self.pool, sequence.blocks
        next_index = sequence.computed // BLOCK_SIZE

        def shared() -> bool:
            return next_index < len(blocks) and pool.holders(blocks[next_index]) > 1

        while pool.free < sequence.blocks_needed - len(blocks) + shared():
            if self._preempt(plan) is sequence:
                return
        if shared():
            original, blocks[next_index] = blocks[next_index], pool.allocate()
            plan.copies.append((original, blocks[next_index]))
            pool.release([original])
        sequence.reserve(0, pool)

    def _admit(self, plan: Plan) -> None:
        for sequence in self.waiting[: self._max_running]:
            hits, recent = self.pool.find(sequence.reusable_keys())
            if self._crowded_out(sequence, hits) or self._prefix_is_coming(sequence, hits):
                continue
            while not self._has_room(sequence, hits) or not self._has_entries(
                sequence, hits, recent
            ):
                if not self.running or self.running[-1].rank.priority <= sequence.rank.priority:
                    return
                self._preempt(plan)
            self.remove(sequence)
            sequence.resume(hits, recent, self.pool)
            bisect.insort(self.running, sequence, key=_RANK)
            self._grow(sequence, plan)
            plan.admitted.append(sequence)

    def _crowded_out(self, sequence: Sequence, hits: list[int]) -> bool:
        """Whether others would take the whole budget first, by rank and by gap alike."""
        need = sequence.rank.priority, len(sequence.tokens) - len(hits) * BLOCK_SIZE
        ahead = (s.gap for s in self.running if s.rank < sequence.rank and _need(s) <= need)
        return sum(ahead) >= self._budget

    def _prefix_is_coming(self, sequence: Sequence, hits: list[int]) -> bool:
        """Whether another, no less urgent, is about to compute the block that it needs next."""
        keys = sequence.reusable_keys()
        index = len(self.pool.lookup(keys) if self.pool.recent else hits)
        wanted = keys[index : index + 1]
        return bool(wanted) and any(
            other.computed // BLOCK_SIZE == index
            and other.keys()[index : index + 1] == wanted
            and other.rank.priority <= sequence.rank.priority
            for other in self.running
        )

    def _has_room(self, sequence: Sequence, hits: list[int]) -> bool:
        in_use = sum(self.pool.holders(block) > 0 for block in hits)
        return (
            len(self.running) < self._max_running
            and sequence.blocks_needed - in_use <= self.pool.free
        )

    def _has_entries(self, sequence: Sequence, hits: list[int], recent: Entries) -> bool:
        if not (pool := self.pool.recent):
            return True
        idle = sum(not pool.holders(entry) for entry in recent.values())
        growth = pool.growth(recent, len(hits) * BLOCK_SIZE, len(sequence.tokens))
        return idle + growth <= self._spare_entries()

    def _spare_entries(self) -> int:
        if not (pool := self.pool.recent):
            return 0
        return pool.free - sum(
            pool.growth(s.recent, s.computed, len(s.tokens)) for s in self.running
        )

    def _cover(self, sequence: Sequence, count: int, plan: Plan) -> None:
        """Gives the sequence recent entries of its own to write a step's tokens into."""
        pool, index = self.pool.recent, sequence.computed // BLOCK_SIZE
        if pool and pool.holders(original := sequence.recent.get(index, -1)) > 1:
            sequence.recent[index] = pool.allocate()
            plan.recent_copies.append((original, sequence.recent[index]))
            pool.release([original])
        sequence.cover(sequence.computed, sequence.computed + count, self.pool)

    def _share_budget(self) -> dict[Sequence, int]:
        """One token each. Then half of the rest goes by the smallest gap, and half by rank."""
        behind = [sequence for sequence in self.running if sequence.gap]  # A beam may be waiting.
        counts = dict.fromkeys(behind[: self._budget], 1)
        left = self._budget - len(counts)
        if any(sequence.gap == 1 for sequence in counts):
            left = min(left, self._budget // 4)  # Someone is streaming, so keep the step short.
        for order, kept in (sorted(counts, key=_need), left // 2), (list(counts), 0):
            for sequence in order:
                more = min(sequence.gap - counts[sequence], left - kept)
                counts[sequence] += more
                left -= more
        return counts


def _need(sequence: Sequence) -> tuple[int, int]:
    return sequence.rank.priority, sequence.gap
