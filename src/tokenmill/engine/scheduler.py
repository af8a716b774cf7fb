"""Decides what a step computes.

There are no phases. A sequence has known tokens and computed tokens, and a step computes the
rest under one token budget: prefill, decode, cache hits and recompute are all this one rule.

Tenants share the engine's time equally. The one that has had the least *leads* a step: it is served
as if it were alone, and pays for the step. The others join in as far as that costs it little.
"""

import bisect
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from tokenmill.backends.interface import BLOCK_SIZE, BlockCopy
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.shares import FairShare
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.sliding import SlidingTable

_ORDER, _TENANT = attrgetter("tenant", "order"), attrgetter("tenant")
# A tenant's only sequence gives way to other tenants so many times within so many new tokens.
_DISPLACEMENTS, _WITHIN_TOKENS = 3, 64


@dataclass
class SchedulerOutput:
    """What one step is to do."""

    counts: dict[Sequence, int] = field(default_factory=dict)  # Tokens to compute.
    copies: list[BlockCopy] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    leader: str | None = None  # The tenant that pays for the step.
    loaded: dict[Sequence, int] = field(default_factory=dict)  # Tokens that came from disk.

    @property
    def is_decode(self) -> bool:
        """Whether it has sequences, and computes one token of each."""
        return set(self.counts.values()) == {1}


class SecondLevel(Protocol):
    """A cache behind the prefix cache, which may fill the blocks of sequences that run."""

    def admitted(self, scheduled: SchedulerOutput) -> None:
        """In each step, before the budget is shared out."""

    def released(self, sequence: Sequence, computed: int) -> None:
        """It has just given up its blocks."""


class Scheduler:
    """The queues of running and waiting sequences, and the policy that moves them.

    In cache group 0, a running sequence holds blocks for all of its known tokens. In sliding groups
    it takes them a step at a time, so enough stay free to grow into. A waiting one holds none.
    Any one sequence must fit the pool. Then the first in order always advances, and none starves.

    A step may exceed its budget by `longest_run` tokens, to finish runs that attend both ways.
    """

    def __init__(
        self, cache: KVCacheManager, token_budget: int, max_running: int, longest_run: int = 0
    ) -> None:
        self.cache, self._longest_run = cache, longest_run
        self._budget, self._max_running = token_budget, max_running
        self.running: list[Sequence] = []  # Both by tenant, and then by `order`.
        self.waiting: list[Sequence] = []
        self._shares = FairShare()
        self.second_level: SecondLevel | None = None
        # With towers: how many of these positions come before any media that are not encoded yet.
        self.encoded: Callable[[Sequence, range], int] | None = None

    def add(self, sequence: Sequence) -> None:
        self._shares.join(sequence.tenant, self._tenants())
        bisect.insort(self.waiting, sequence, key=_ORDER)

    def fork(self, parent: Sequence, choice: int) -> Sequence:
        """A twin of a sequence. They share blocks until one of them writes."""
        child, parent.slots = parent.fork(choice), 1
        self.cache.hold(child.blocks, child.sliding)
        child.share_source(parent, self.cache)
        bisect.insort(self.running if child.blocks else self.waiting, child, key=_ORDER)
        return child

    def truncate(self, sequence: Sequence, length: int) -> Sequence:
        """Puts a shorter twin in its place. The twin computes its last block again, as its own."""
        twin = sequence.fork(sequence.order.choice)
        twin.truncate(length)
        self.cache.full.hold(twin.blocks)
        twin.share_source(sequence, self.cache)
        self.remove(sequence)
        bisect.insort(self.running if twin.blocks else self.waiting, twin, key=_ORDER)
        return twin

    def remove(self, sequence: Sequence) -> None:
        queue = self.running if sequence.blocks else self.waiting
        del queue[bisect.bisect_left(queue, _ORDER(sequence), key=_ORDER)]
        computed = sequence.computed
        sequence.release(self.cache)
        if self.second_level:
            self.second_level.released(sequence, computed)

    def schedule(self) -> SchedulerOutput:
        scheduled = SchedulerOutput()
        if self.cache.short_context:
            self._restart_for_long_rope()
        while min(self.spare_sliding(), default=0) < 0:
            self._preempt(self._most_held()[-1], scheduled)
        for sequence in self._cramped():
            if sequence.blocks:  # Or it has just been preempted.
                self._grow(sequence, scheduled)
        if self.waiting:
            self._admit_waiting(scheduled)
        if self.second_level:
            self.second_level.admitted(scheduled)
        self._share_budget(scheduled)
        if self.encoded:
            _stop_before_unencoded(self.encoded, scheduled.counts)
        if self.cache.sliding:
            for sequence, count in scheduled.counts.items():
                self._grow_sliding(sequence, count, scheduled)
        return scheduled

    def preempt_all(self) -> list[Sequence]:
        return [self._preempt(sequence, SchedulerOutput()) for sequence in self.running.copy()]

    def charge(self, scheduled: SchedulerOutput, seconds: float) -> None:
        """Records how long a step took."""
        if scheduled.leader is not None:
            self._shares.charge(scheduled.leader, seconds, _by_tenant(self.running, 0))

    def unencoded(self) -> list[Sequence]:
        """The sequences that wait for an encoder, in the order in which to serve them."""
        waiting = (sequence for sequence in self.running if sequence.awaits_encoder)
        return sorted(waiting, key=lambda one: (self._shares.of(one.tenant), one.order))

    def spare_sliding(self) -> list[int]:
        """Each sliding group's free blocks, less those that running sequences will take."""
        return [
            pool.free
            - sum(pool.growth(s.sliding[i], s.computed, len(s.tokens)) for s in self.running)
            for i, pool in enumerate(self.cache.sliding)
        ]

    def _tenants(self) -> set[str]:
        return {*_by_tenant(self.running, 0), *_by_tenant(self.waiting, 0)}

    def _restart_for_long_rope(self) -> None:
        """A sequence that has crossed the end of LongRoPE's short context starts over."""
        waiting = _by_tenant(self.waiting, self._max_running).values()
        for sequence in [*self.running, *itertools.chain(*waiting)]:
            if sequence.has_stale_factors(self.cache):
                self.remove(sequence)
                sequence.choose_factors(self.cache)
                self.add(sequence)

    def _most_held(self) -> list[Sequence]:
        """The running sequences of the tenant that holds the most blocks."""
        return max(_by_tenant(self.running).values(), key=_blocks, default=[])

    def _preempt(self, victim: Sequence, scheduled: SchedulerOutput) -> Sequence:
        scheduled.copies = [copy for copy in scheduled.copies if copy.target not in victim.blocks]
        self.remove(victim)
        bisect.insort(self.waiting, victim, key=_ORDER)
        scheduled.preempted.append(victim)
        return victim

    def _cramped(self) -> list[Sequence]:
        """The running sequences that lack a block, or share the one that they write next."""
        holders = self.cache.full.holders
        return [
            s
            for s in self.running
            if (room := len(s.blocks) * BLOCK_SIZE) < len(s.tokens)
            or (s.computed < room and holders(s.blocks[s.computed // BLOCK_SIZE]) > 1)
        ]

    def _grow(self, sequence: Sequence, scheduled: SchedulerOutput) -> None:
        """Gives the sequence blocks of its own to write its uncomputed tokens into."""
        pool, blocks = self.cache.full, sequence.blocks
        next_index = sequence.computed // BLOCK_SIZE

        def shared() -> bool:
            return next_index < len(blocks) and pool.holders(blocks[next_index]) > 1

        while pool.free < sequence.blocks_needed - len(blocks) + shared():
            if self._preempt(self._most_held()[-1], scheduled) is sequence:
                return
        if shared():
            original, blocks[next_index] = blocks[next_index], pool.allocate()
            scheduled.copies.append(BlockCopy(0, original, blocks[next_index]))
            pool.release([original])
        sequence.reserve(0, self.cache)

    def _admit_waiting(self, scheduled: SchedulerOutput) -> None:
        """A tenant at a time, from the one that has had the least time."""
        waiting = _by_tenant(self.waiting, self._max_running)
        most = None
        for tenant in sorted(waiting, key=self._shares.of):
            if (stuck := self._admit(waiting[tenant], scheduled, most)) and most is None:
                # The others may take only what would leave it room, once their sequences end.
                most = (self.cache.full.size - stuck.blocks_needed) // len(self._tenants())
                if not self._source_fits(stuck):  # Or their shorter sources could starve it.
                    most = 0

    def _admit(
        self, waiting: list[Sequence], scheduled: SchedulerOutput, most: int | None
    ) -> Sequence | None:
        """Of one tenant, which may then hold `most` blocks. Returns one that lacks blocks."""
        for sequence in waiting:
            hits, tables = self.cache.find(sequence.reusable_keys())
            own = _by_tenant(self.running).get(sequence.tenant, [])
            if self._crowded_out(sequence, hits, own):
                continue
            if self._prefix_is_coming(sequence, hits, own):
                continue
            if most is not None and _blocks(own) + sequence.blocks_needed > most:
                return None
            while not ((has_slot := self._has_slot(own)) and self._fits(sequence, hits, tables)):
                if own and own[-1].order.priority > sequence.order.priority:
                    self._preempt(own.pop(), scheduled)
                elif has_slot and (victim := self._of_a_greedier_tenant(sequence, own)):
                    self._preempt(victim, scheduled)
                    victim.displaced_at += (len(victim.tokens),)
                else:
                    return sequence if has_slot else None
            self.remove(sequence)
            sequence.resume(hits, tables, self.cache)
            if self.cache.sources and sequence.source_key:
                sequence.source = self.cache.sources.take(sequence.source_key)
            bisect.insort(self.running, sequence, key=_ORDER)
            self._grow(sequence, scheduled)
            scheduled.admitted.append(sequence)
        return None

    def _has_slot(self, own: list[Sequence]) -> bool:
        """A tenant may always run its share of the sequences, however many the others run."""
        share = self._max_running / len(self._tenants())
        return _slots(self.running) < self._max_running or _slots(own) < share

    def _of_a_greedier_tenant(self, sequence: Sequence, own: list[Sequence]) -> Sequence | None:
        """The last of a tenant that has had more time, and holds more than this one would."""
        theirs, had = self._most_held(), self._shares.of
        if _blocks(theirs) <= _blocks(own) + sequence.blocks_needed:
            return None
        lately = sum(len(theirs[0].tokens) < at + _WITHIN_TOKENS for at in theirs[0].displaced_at)
        if len(theirs) == 1 and lately >= _DISPLACEMENTS:  # Or it might recompute for ever.
            return None
        return theirs[-1] if had(theirs[-1].tenant) >= had(sequence.tenant) else None

    def _crowded_out(self, sequence: Sequence, hits: list[int], own: list[Sequence]) -> bool:
        """Whether others would take the whole budget first, by order and by length alike."""
        need = sequence.order.priority, len(sequence.tokens) - len(hits) * BLOCK_SIZE
        ahead = (s.uncomputed for s in own if s.order < sequence.order and _need(s) <= need)
        return sum(ahead) >= self._budget

    def _prefix_is_coming(self, sequence: Sequence, hits: list[int], own: list[Sequence]) -> bool:
        """Whether another, no less urgent, is about to compute the block that it needs next."""
        keys = sequence.reusable_keys()
        index = len(self.cache.full.lookup(keys) if self.cache.sliding else hits)
        wanted = keys[index : index + 1]
        return bool(wanted) and any(
            other.computed // BLOCK_SIZE == index
            and other.keys()[index : index + 1] == wanted
            and other.order.priority <= sequence.order.priority
            for other in own
        )

    def _fits(self, sequence: Sequence, hits: list[int], tables: list[SlidingTable]) -> bool:
        in_use = sum(self.cache.full.holders(block) > 0 for block in hits)
        if sequence.blocks_needed - in_use > self.cache.full.free:
            return False
        spares = self.spare_sliding()
        for pool, table, spare in zip(self.cache.sliding, tables, spares, strict=True):
            idle = sum(not pool.holders(block) for block in table.values())
            if idle + pool.growth(table, len(hits) * BLOCK_SIZE, len(sequence.tokens)) > spare:
                return False
        return self._source_fits(sequence)

    def _source_fits(self, sequence: Sequence) -> bool:
        pool, key = self.cache.sources, sequence.source_key
        return not (pool and key) or pool.fits(key)

    def _grow_sliding(self, sequence: Sequence, count: int, scheduled: SchedulerOutput) -> None:
        """Gives the sequence blocks of its own in each sliding group, for one step's tokens."""
        index = sequence.computed // BLOCK_SIZE
        groups = zip(self.cache.sliding, sequence.sliding, strict=True)
        for group, (pool, table) in enumerate(groups, 1):
            if pool.holders(original := table.get(index, -1)) > 1:
                table[index] = pool.allocate()
                scheduled.copies.append(BlockCopy(group, original, table[index]))
                pool.release([original])
        sequence.reserve_sliding(sequence.computed, sequence.computed + count, self.cache)

    def _share_budget(self, scheduled: SchedulerOutput) -> None:
        """One token each, and then the rest to prompts: the leader's first."""
        # A beam may be waiting for the others, and so have nothing to compute.
        ready = _by_tenant([sequence for sequence in self.running if sequence.is_ready])
        if not ready:
            return
        scheduled.leader, *others = sorted(ready, key=self._shares.of)
        own, cheap = ready[scheduled.leader][: self._budget], self._budget // 128
        guests = [s for tenant in others for s in ready[tenant][: max(len(own), cheap)]]
        guests = guests[: self._budget - len(own)]
        scheduled.counts = counts = dict.fromkeys(own + guests, 1)
        left = self._budget - len(counts)
        if self._shares.contended or any(sequence.uncomputed == 1 for sequence in counts):
            left = min(left, self._budget // 4)  # A stream, or another tenant, waits for the step.
        left -= _spread(left, own, counts)
        _spread(min(left, max(len(counts), cheap)), guests, counts)
        if self._longest_run:
            _keep_runs_whole(self._longest_run, own, counts)
            _keep_runs_whole(0, guests, counts)


def _spread(tokens: int, sequences: list[Sequence], counts: dict[Sequence, int]) -> int:
    """Gives out half of the tokens to the shortest, and half in order. Returns how many went."""
    left, sequences = tokens, [s for s in sequences if len(s.tokens) > s.computed + 1]
    for order, kept in (sorted(sequences, key=_need), left // 2), (sequences, 0):
        for sequence in order:
            more = min(sequence.uncomputed - counts[sequence], left - kept)
            counts[sequence] += more
            left -= more
    return tokens - left


def _keep_runs_whole(spare: int, sequences: list[Sequence], counts: dict[Sequence, int]) -> None:
    """A share that ends within a run grows to its end, in order, or else stops before it.

    It may start within one, since a cached block was computed with the whole run in view.
    """
    for sequence in sequences:
        end = sequence.computed + counts[sequence]
        if not (run := sequence.run_cut_at(end)):
            continue
        start, stop = run
        if stop - end <= spare:
            counts[sequence], spare = stop - sequence.computed, spare - (stop - end)
        elif start > sequence.computed:
            counts[sequence] = start - sequence.computed
        else:
            del counts[sequence]


def _stop_before_unencoded(
    encoded: Callable[[Sequence, range], int], counts: dict[Sequence, int]
) -> None:
    """A share ends before media that are not encoded. If nothing is left, its sequence waits."""
    for sequence, count in list(counts.items()):
        span = range(sequence.computed, sequence.computed + count)
        counts[sequence] = encoded(sequence, span)
        if not counts[sequence]:
            sequence.awaited_media = span
            del counts[sequence]


def _by_tenant(queue: list[Sequence], most: int = sys.maxsize) -> dict[str, list[Sequence]]:
    """Each tenant's first sequences in a queue."""
    found, start = {}, 0
    while start < len(queue):
        end = bisect.bisect_right(queue, queue[start].tenant, start, key=_TENANT)
        found[queue[start].tenant] = queue[start : min(end, start + most)]
        start = end
    return found


def _slots(sequences: list[Sequence]) -> int:
    return sum(sequence.slots for sequence in sequences)


def _blocks(sequences: list[Sequence]) -> int:
    return sum(len(sequence.blocks) for sequence in sequences)


def _need(sequence: Sequence) -> tuple[int, int]:
    return sequence.order.priority, sequence.uncomputed
