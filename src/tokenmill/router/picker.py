"""Chooses the worker on which a request costs least. It does no I/O, and knows no dialect."""

import collections
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.cluster.wire import Resident
from tokenmill.engine.interface import Request
from tokenmill.errors import RequestError
from tokenmill.kv_cache.keys import extend_keys, long_root, shorts

# Costs are in prompt tokens that the request waits for, and whole, so that nearly idle workers tie.
# Both weights come from the simulation: with a lighter stream, a popular prefix's requests pile up
# on one worker; with a heavier, hits fall.
_MISS = 2  # An uncached token also holds up the worker's other streams.
_STREAM = 256  # What an open stream and a newcomer take from each other.
_GUESSED_BLOCKS = 32_768  # In the cache of a worker that does not report it.


class RoutingRequest(NamedTuple):
    """With no fields, a request of which nothing is known."""

    blocks: Sequence[int] = ()  # The hashes of its prompt's full blocks.
    tokens: int = 0
    choices: int = 1

    @classmethod
    def of(cls, model: str, request: Request, short_context: int = 0) -> "RoutingRequest":
        prompt, media, root = request.prompt, request.marks().media, request.root(model)
        root = long_root(root) if 0 < short_context < len(prompt) else root
        keys = extend_keys([], root, prompt, len(prompt), media)
        return cls(shorts(keys), len(prompt), request.params.n)


@dataclass(eq=False, slots=True, weakref_slot=True)
class WorkerLoad:
    """What is known of a worker. Its owner keeps the first group of fields up to date."""

    number: int
    reports: bool = False  # Its blocks. If not, they are estimated from what it was sent.
    cache_blocks: int = _GUESSED_BLOCKS
    kv_use: float = 0.0  # The share of them that running requests hold.
    places: int = sys.maxsize
    others: int = 0  # Requests that this picker did not send.

    requests: int = 0
    streams: int = 0
    backlog: int = 0  # Prompt tokens that it has yet to compute.
    last_miss: int = 0
    stored: collections.OrderedDict[int, str] = field(default_factory=collections.OrderedDict)
    promised: collections.Counter[int] = field(default_factory=collections.Counter)

    def size(self, residents: Collection[Resident]) -> None:
        self.cache_blocks = sum(one.blocks for one in residents)
        self.kv_use = max((one.used_blocks / one.blocks for one in residents), default=0)


@dataclass(eq=False, slots=True)
class Reservation:
    seat: WorkerLoad
    ask: RoutingRequest
    uncached: int
    promised: Sequence[int]  # So that requests which arrive together with one prefix stay together.


class Picker:
    def __init__(self) -> None:
        self._holders: dict[int, int] = {}  # For each block, a bit for each seat.
        self._seats, self._picks = (
            weakref.WeakValueDictionary[int, WorkerLoad](),
            itertools.count(1),
        )

    def seat(self) -> WorkerLoad:
        """Numbers are used again, or each block's bits would grow as workers come and go.

        So its owner must have `cleared` a seat before dropping it.
        """
        number = next(one for one in itertools.count() if one not in self._seats)
        self._seats[number] = seat = WorkerLoad(number)
        return seat

    def admit(
        self,
        seats: Sequence[WorkerLoad],
        coming: int = 0,
        is_owed: Callable[[int], bool] | None = None,
    ) -> None:
        """`coming` requests have been admitted, and not yet picked for.

        Full seats still take a request whose key `is_owed` a share of all their places.
        """
        if not seats:
            raise RequestError("no healthy worker can take this request", code="unavailable")
        free = itertools.accumulate(max(seat.places - seat.requests, 0) for seat in seats)
        if any(places > coming for places in free):
            return
        if not (is_owed and is_owed(sum(max(seat.places, 0) for seat in seats))):
            raise RequestError("every worker is full; try again soon", code="queue_full")

    def pick(self, ask: RoutingRequest, seats: Sequence[WorkerLoad]) -> Reservation:
        """A full seat is taken only if all are. Among equals, new prompts go round."""
        depths, tokens = self._depths(ask.blocks), ask.tokens
        seat = _cheapest(
            tokens, depths, [one for one in seats if one.requests < one.places] or seats
        )
        depth = depths.get(seat.number, 0)
        uncached = tokens - depth * BLOCK_SIZE
        ticket = Reservation(seat, ask, uncached, ask.blocks[depth:] if seat.reports else ())
        if 2 * uncached >= tokens:
            seat.last_miss = next(self._picks)
        seat.requests += 1
        seat.streams += ask.choices
        seat.backlog += uncached
        seat.promised.update(ticket.promised)
        self._mark(seat, ticket.promised)
        if not seat.reports:
            self._estimate(seat, ask.blocks)
        return ticket

    def started(self, ticket: Reservation) -> None:
        """Its prompt is computed, so the worker has reported whatever blocks it kept."""
        seat = ticket.seat
        for block in ticket.promised:
            if left := seat.promised.pop(block) - 1:
                seat.promised[block] = left
        self._unmark(seat, ticket.promised)
        seat.backlog -= ticket.uncached
        ticket.uncached, ticket.promised = 0, ()

    def finished(self, ticket: Reservation) -> None:
        self.started(ticket)
        ticket.seat.requests -= 1
        ticket.seat.streams -= ticket.ask.choices

    def stored(self, seat: WorkerLoad, model: str, blocks: Sequence[int]) -> None:
        seat.stored.update(dict.fromkeys(blocks, model))
        self._mark(seat, blocks)

    def removed(self, seat: WorkerLoad, blocks: Sequence[int]) -> None:
        for block in blocks:
            seat.stored.pop(block, None)
        self._unmark(seat, blocks)

    def cleared(self, seat: WorkerLoad, model: str | None = None) -> None:
        """Without a model, all of them: after a gap in its reports, nothing is known."""
        self.removed(seat, [block for block, its in seat.stored.items() if model in (None, its)])

    def _depths(self, blocks: Sequence[int]) -> dict[int, int]:
        """How many of the first blocks each seat has, by its number."""
        depths, left = {}, self._holders.get(blocks[0], 0) if blocks else 0
        for depth, block in enumerate([*blocks, -1]):
            if not left:
                break
            out = left & ~self._holders.get(block, 0)
            left ^= out
            while out:
                number = out.bit_length() - 1
                depths[number], out = depth, out ^ (1 << number)
        return depths

    def _estimate(self, seat: WorkerLoad, blocks: Sequence[int]) -> None:
        self.stored(seat, "", blocks)
        for block in reversed(blocks):  # A prefix outlives what follows it.
            seat.stored.move_to_end(block)
        excess = max(len(seat.stored) - seat.cache_blocks, 0)
        self.removed(seat, list(itertools.islice(seat.stored, excess)))

    def _mark(self, seat: WorkerLoad, blocks: Iterable[int]) -> None:
        holders, bit = self._holders, 1 << seat.number
        for block in blocks:
            holders[block] = holders.get(block, 0) | bit

    def _unmark(self, seat: WorkerLoad, blocks: Iterable[int]) -> None:
        holders, others = self._holders, ~(1 << seat.number)
        for block in blocks:
            kept = block in seat.stored or block in seat.promised
            if not kept and (left := holders.pop(block, 0) & others):
                holders[block] = left


def _cheapest(tokens: int, depths: dict[int, int], seats: Sequence[WorkerLoad]) -> WorkerLoad:
    best, least = seats[0], math.inf
    for seat in seats:
        uncached = tokens - depths.get(seat.number, 0) * BLOCK_SIZE
        cost = _MISS * uncached + seat.backlog + _STREAM * (seat.streams + seat.others)
        if cost > least:  # Most are out before their cache's state is looked at.
            continue
        empty = (seat.cache_blocks - len(seat.stored) - len(seat.promised)) * BLOCK_SIZE
        evicted, preempted = max(uncached - max(empty, 0), 0), int(tokens * seat.kv_use**2)
        if (cost + evicted + preempted, seat.last_miss) < (least, best.last_miss):
            best, least = seat, cost + evicted + preempted
    return best
