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
from tokenmill.cluster.wire import Blocks, ModelStatus
from tokenmill.engine.interface import Request
from tokenmill.errors import RequestError
from tokenmill.kv_cache.keys import extend_keys, long_root, shorts

# Costs are in prompt tokens that the request waits for, and whole, so that nearly idle workers tie.
# Both weights come from the simulation: with a lighter stream, a popular prefix's requests pile up
# on one worker; with a heavier, hits fall.
_MISS = 2  # An uncached token also holds up the worker's other streams.
_STREAM = 256  # What an open stream and a newcomer take from each other.
_ASSUMED_BLOCKS = 32_768  # In the cache of a worker that does not report it.


class RoutingRequest(NamedTuple):
    """What the picker knows of a request. With no fields, that is nothing."""

    blocks: Sequence[int] = ()  # The hashes of its prompt's full blocks.
    tokens: int = 0
    choices: int = 1

    @classmethod
    def of(cls, model: str, request: Request, short_context: int = 0) -> "RoutingRequest":
        prompt, media, root = request.prompt, request.extra_keys().media, request.root(model)
        root = long_root(root) if 0 < short_context < len(prompt) else root
        keys = extend_keys([], root, prompt, len(prompt), media)
        return cls(shorts(keys), len(prompt), request.params.n)


@dataclass(eq=False, slots=True, weakref_slot=True)
class WorkerLoad:
    """What is known of a worker. Its owner keeps the first group of fields up to date."""

    number: int
    reports: bool = False  # Whether it reports its blocks. If not, they are estimated.
    cache_blocks: int = _ASSUMED_BLOCKS
    kv_use: float = 0.0  # The share of them that running requests hold.
    capacity: int = sys.maxsize
    others: int = 0  # Requests that this picker did not send.

    requests: int = 0
    streams: int = 0
    backlog: int = 0  # Prompt tokens that it has yet to compute.
    last_miss: int = 0
    stored: collections.OrderedDict[int, str] = field(default_factory=collections.OrderedDict)
    promised: collections.Counter[int] = field(default_factory=collections.Counter)

    def set_cache(self, models: Collection[ModelStatus]) -> None:
        self.cache_blocks = sum(one.blocks for one in models)
        self.kv_use = max((one.used_blocks / one.blocks for one in models), default=0)


@dataclass(eq=False, slots=True)
class Reservation:
    """A request's share of a worker's load, from its pick until it is released."""

    picker: "Picker"
    load: WorkerLoad
    request: RoutingRequest
    uncached: int
    promised: Sequence[int]  # So that requests which arrive together with one prefix stay together.

    def prefilled(self) -> None:
        """Its prompt is computed, so the worker has reported whatever blocks it kept."""
        load = self.load
        for block in self.promised:
            if left := load.promised.pop(block) - 1:
                load.promised[block] = left
        self.picker.unmark(load, self.promised)
        load.backlog -= self.uncached
        self.uncached, self.promised = 0, ()

    def release(self) -> None:
        self.prefilled()
        self.load.requests -= 1
        self.load.streams -= self.request.choices


class ReservationHolder:
    """What a front end keeps for a request: its one reservation, once it has been picked for."""

    reservation: Reservation | None = None

    def prefilled(self) -> None:
        if self.reservation:
            self.reservation.prefilled()

    def release(self) -> None:
        if self.reservation:
            self.reservation.release()
        self.reservation = None


class Picker:
    """An index of which workers have which blocks, and the policy that picks among them."""

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}  # For each block, a bit for each worker.
        self._loads = weakref.WeakValueDictionary[int, WorkerLoad]()
        self._picks = itertools.count(1)

    def new_load(self) -> WorkerLoad:
        """The record for a new worker, whose owner must call `cleared` before dropping it.

        Numbers are used again, or each block's bits would grow as workers come and go.
        """
        number = next(one for one in itertools.count() if one not in self._loads)
        self._loads[number] = load = WorkerLoad(number)
        return load

    def admit(
        self, loads: Sequence[WorkerLoad], is_below_share: Callable[[int], bool], coming: int = 0
    ) -> None:
        """`coming` requests have been admitted, and not yet picked for.

        Full workers still take a request whose key has less than its share of their capacity.
        """
        if not loads:
            raise RequestError("no healthy worker can take this request", code="unavailable")
        free = itertools.accumulate(max(load.capacity - load.requests, 0) for load in loads)
        if any(capacity > coming for capacity in free):
            return
        if not is_below_share(sum(max(load.capacity, 0) for load in loads)):
            raise RequestError("every worker is full; try again soon", code="queue_full")

    def pick(self, request: RoutingRequest, loads: Sequence[WorkerLoad]) -> Reservation:
        """A full worker is taken only if all are. Among equals, new prompts go round."""
        depths, tokens = self._depths(request.blocks), request.tokens
        with_room = [one for one in loads if one.requests < one.capacity]
        load = _cheapest(tokens, depths, with_room or loads)
        depth = depths.get(load.number, 0)
        uncached = tokens - depth * BLOCK_SIZE
        promised = request.blocks[depth:] if load.reports else ()
        if 2 * uncached >= tokens:
            load.last_miss = next(self._picks)
        load.requests += 1
        load.streams += request.choices
        load.backlog += uncached
        load.promised.update(promised)
        self._mark(load, promised)
        if not load.reports:
            self._estimate(load, request.blocks)
        return Reservation(self, load, request, uncached, promised)

    def apply(self, load: WorkerLoad, report: Blocks) -> None:
        match report.change:
            case "stored":
                self.stored(load, report.model, report.hashes)
            case "removed":
                self.removed(load, report.hashes)
            case "cleared":
                self.cleared(load, report.model)

    def stored(self, load: WorkerLoad, model: str, blocks: Sequence[int]) -> None:
        load.stored.update(dict.fromkeys(blocks, model))
        self._mark(load, blocks)

    def removed(self, load: WorkerLoad, blocks: Sequence[int]) -> None:
        for block in blocks:
            load.stored.pop(block, None)
        self.unmark(load, blocks)

    def cleared(self, load: WorkerLoad, model: str | None = None) -> None:
        """Without a model, all of them: after a gap in its reports, nothing is known."""
        self.removed(load, [block for block, its in load.stored.items() if model in (None, its)])

    def _depths(self, blocks: Sequence[int]) -> dict[int, int]:
        """How many of the first blocks each worker has, by its number."""
        depths = {}
        left = self._holders.get(blocks[0], 0) if blocks else 0  # A bit for each that is still in.
        for depth, block in enumerate([*blocks, -1]):
            if not left:
                break
            out = left & ~self._holders.get(block, 0)
            left ^= out
            while out:
                number = out.bit_length() - 1
                depths[number], out = depth, out ^ (1 << number)
        return depths

    def _estimate(self, load: WorkerLoad, blocks: Sequence[int]) -> None:
        self.stored(load, "", blocks)
        for block in reversed(blocks):  # A prefix outlives what follows it.
            load.stored.move_to_end(block)
        excess = max(len(load.stored) - load.cache_blocks, 0)
        self.removed(load, list(itertools.islice(load.stored, excess)))

    def _mark(self, load: WorkerLoad, blocks: Iterable[int]) -> None:
        holders, bit = self._holders, 1 << load.number
        for block in blocks:
            holders[block] = holders.get(block, 0) | bit

    def unmark(self, load: WorkerLoad, blocks: Iterable[int]) -> None:
        """Takes out of the index those that the worker has neither stored nor been promised."""
        holders, others = self._holders, ~(1 << load.number)
        for block in blocks:
            kept = block in load.stored or block in load.promised
            if not kept and (left := holders.pop(block, 0) & others):
                holders[block] = left


def _cheapest(tokens: int, depths: dict[int, int], loads: Sequence[WorkerLoad]) -> WorkerLoad:
    best, least = loads[0], math.inf
    for load in loads:
        uncached = tokens - depths.get(load.number, 0) * BLOCK_SIZE
        cost = _MISS * uncached + load.backlog + _STREAM * (load.streams + load.others)
        if cost > least:  # Most are out before their cache's state is looked at.
            continue
        empty = (load.cache_blocks - len(load.stored) - len(load.promised)) * BLOCK_SIZE
        evicted = max(uncached - max(empty, 0), 0)
        preempted = int(tokens * load.kv_use**2)
        cost += evicted + preempted
        if (cost, load.last_miss) < (least, best.last_miss):
            best, least = load, cost
    return best
