"""The scheduler and the block pool, with no model.

A made-up backend writes into each slot a fingerprint of all the tokens up to it. So a wrong cache
hit, a missed copy or a block with two writers shows as a wrong fingerprint.
"""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import QueueOrder, Sequence
from tokenmill.kv_cache.keys import root_key
from tokenmill.kv_cache.leases import Leases
from tokenmill.kv_cache.sizes import CacheSizes
from tokenmill.kv_cache.sliding import Retention


class World:
    def __init__(self, blocks=64, budget=64, max_running=8, sliding=(), longest_run=0):
        self.budget = rows = budget + longest_run
        sizes = CacheSizes([0] + [1] * len(sliding), [Retention(*one, rows) for one in sliding])
        self.cache = sizes.manager(blocks)
        self.scheduler = Scheduler(self.cache, budget, max_running, longest_run)
        self.slots = {}
        self.goals = {}  # The open sequences, with the length at which each ends.
        self.forks = {}
        self.arrivals = itertools.count()
        self.leases = Leases(self.cache)
        self.clock = 0
        self.draft_tokens = 0  # For each sequence that draws. They are all wrong.

    def add(self, tokens, output=1, priority=0, n=1, salt=None, tenant="", runs=()):
        room = self.cache.full.size * BLOCK_SIZE
        order = QueueOrder(priority, next(self.arrivals))
        sequence = Sequence(order, list(tokens)[: room - 1], root_key("model", salt), tenant=tenant)
        sequence.prompt_length = len(sequence.tokens)
        sequence.both_ways = tuple(run for run in runs if run[1] <= sequence.prompt_length)
        self.goals[sequence] = min(len(sequence.tokens) + output, room)
        self.forks[sequence] = sequence.slots = n
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.goals[sequence]

    def take_back(self, sequence):
        if len(sequence.tokens) > sequence.prompt_length:
            twin = self.scheduler.truncate(
                sequence, (sequence.prompt_length + len(sequence.tokens)) // 2
            )
            self.goals[twin] = self.goals.pop(sequence)

    def end_leases(self):
        for lease in self.leases.open.values():
            lease.released = True
        self.leases.sweep()

    def draft(self, sequence):
        end = len(sequence.tokens)
        if sequence.reserve(self.draft_tokens, self.cache):
            for index, slot in (
                divmod(at, BLOCK_SIZE) for at in range(end, end + self.draft_tokens)
            ):
                for group, table in enumerate(tables(sequence)):
                    if index in table:
                        self.slots[group, table[index], slot] = None

    def step(self):
        scheduled = self.scheduler.schedule()
        assert sum(scheduled.counts.values()) <= self.budget and (
            scheduled.counts or self.leases.open
        )
        for group, source, target in scheduled.copies:
            for slot in range(BLOCK_SIZE):
                self.slots[group, target, slot] = self.slots.get((group, source, slot))
        for sequence, count in scheduled.counts.items():
            assert 0 < count <= sequence.uncomputed
            assert not any(a < sequence.computed + count < b for a, b in sequence.both_ways)
            self.slots.update(fingerprints(sequence, count, sequence.computed))
            if count == sequence.uncomputed:
                self.draft(sequence)
        for sequence, count in scheduled.counts.items():
            assert all(self.slots[slot] == mark for slot, mark in fingerprints(sequence, count))
            sequence.trim(self.cache)
            for pool, table in zip(self.cache.sliding, sequence.sliding, strict=True):
                start, kept = sequence.computed, pool.retention
                assert {*kept.read(start), *kept.written(start, start + count)} <= {*table}
                assert len(table) <= kept.max_held
            sequence.advance(count, self.cache)
            if not sequence.uncomputed:
                self.sample(sequence)
        self.audit()
        milliseconds = 10 + sum(
            scheduled.counts.values()
        )  # Reading the weights costs about ten rows.
        self.scheduler.charge(scheduled, milliseconds / 1000)
        self.clock += milliseconds
        return scheduled

    def sample(self, parent):
        goal = self.goals[parent]
        twins = [self.scheduler.fork(parent, c) for c in range(1, self.forks.pop(parent, 1))]
        for sequence in parent, *twins:
            self.goals[sequence] = goal
            sequence.tokens.append(sequence.order.choice % 2)  # So that some twins stay alike.
            if len(sequence.tokens) >= goal:
                self.end(sequence)

    def audit(self):
        scheduler = self.scheduler
        assert {*scheduler.running, *scheduler.waiting} == self.goals.keys()
        assert not any(sequence.blocks for sequence in scheduler.waiting)
        holders = [*scheduler.running, *self.leases.open.values()]
        for group, pool in enumerate([self.cache.full, *self.cache.sliding]):
            held = [block for one in holders for block in tables(one)[group].values()]
            assert all(pool.holders(block) == held.count(block) for block in range(pool.size))
            assert pool.free == pool.size - len(set(held))

    def finish(self):
        self.end_leases()
        for _ in range(10_000):
            if not self.goals:
                return
            self.step()
        raise AssertionError("a sequence starved")


def tables(holder):
    return [dict(enumerate(holder.blocks)), *holder.sliding]


def fingerprints(sequence, count, start=0):
    """Of its slots in each cache group."""
    tokens = sequence.tokens[: sequence.computed + count]
    marks = itertools.accumulate(tokens, lambda *pair: hash(pair), initial=hash(sequence.root))
    own = list(enumerate(tables(sequence)))
    return [
        ((group, table[at // BLOCK_SIZE], at % BLOCK_SIZE), mark)
        for at, mark in enumerate(list(marks)[1 + start :], start)
        for group, table in own
        if at // BLOCK_SIZE in table
    ]


ARRIVAL = st.fixed_dictionaries(
    {
        "tokens": st.builds(
            lambda shared, own, token: [0] * shared + [token] * own,
            st.sampled_from([0, 15, 16, 48]),
            st.integers(1, 40),
            st.integers(0, 2),
        ),
        "output": st.integers(1, 40),
        "priority": st.integers(-1, 1),
        "n": st.integers(1, 4),
        "tenant": st.sampled_from(["", "", "a", "b"]),
        "salt": st.sampled_from([None, "a"]),
        "runs": st.sampled_from([(), (), ((0, 30),), ((3, 20), (20, 22), (25, 55))]),
    }
)
EVENTS = ["step", "step", "step", "abort", "draft", "take back", "lease", "release"]
ACTION = st.one_of(ARRIVAL, st.tuples(st.sampled_from(EVENTS), st.integers(1, 20)))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.integers(1, 12),
    st.integers(1, 80),
    st.integers(1, 8),
    st.lists(st.sampled_from([(0, 1), (20, 1), (32, 1), (16, 3)]), max_size=3),
    st.lists(ACTION, min_size=4, max_size=25),
)
def test_no_block_leaks_and_no_request_starves(blocks, budget, max_running, sliding, actions):
    world = World(blocks, budget, max_running, sliding, longest_run=30)
    for action in actions:
        sequences = list(world.goals)
        match action:
            case ("step", times):
                for _ in range(times):
                    if world.goals:
                        world.step()
            case ("draft", count):
                world.draft_tokens = count % BLOCK_SIZE
            case ("release", _):
                world.end_leases()
            case ("abort", which) if sequences:
                world.end(sequences[which % len(sequences)])
            case ("take back", which) if sequences:
                world.take_back(sequences[which % len(sequences)])
            case ("lease", which) if sequences:
                world.leases.grant(sequences[which % len(sequences)].keys(), 0)
            case dict():
                world.add(**action)
    world.finish()
    pool = world.cache.full
    assert sorted(pool.allocate() for _ in range(blocks)) == list(range(blocks))


def test_a_large_request_gets_through_a_steady_flow_of_small_ones():
    world = World(blocks=8)
    world.add([1] * 8, output=20)
    world.step()
    large = world.add([2] * 120)
    for turn in range(40):
        world.add([3 + turn] * 8, output=20)
        world.step()
    assert large not in world.goals


def test_preemption_takes_the_newest_of_the_lowest_priority():
    world = World(blocks=4)
    priorities = [1, 1, 0, 0]
    sequences = [world.add([i] * 16, output=8, priority=p) for i, p in enumerate(priorities)]
    world.step()
    assert world.step().preempted == [sequences[1], sequences[0]]


def test_an_urgent_request_displaces_a_running_one():
    world = World(max_running=1)
    patient = world.add([1] * 8, output=50, priority=5)
    world.step()
    urgent = world.add([2] * 8)
    scheduled = world.step()
    assert (scheduled.preempted, list(scheduled.counts)) == ([patient], [urgent])


def test_a_long_prompt_stalls_neither_a_stream_nor_a_new_request():
    world = World(blocks=256)
    stream = world.add([1] * 4, output=50)
    world.step()
    long = world.add([2] * 800)
    assert world.step().counts == {stream: 1, long: 17}
    for token in range(3, 6):
        world.add([token] * 800)
    short = world.add([6] * 6)
    assert world.step().counts[short] == 6


def test_runs_that_attend_both_ways_go_whole_by_rank_and_stall_no_stream():
    world = World(budget=8, longest_run=40)
    streams = dict.fromkeys((world.add([token], output=50) for token in range(6)), 1)
    world.step()
    first, second = (world.add([length] * length, runs=[(0, 40)]) for length in (42, 41))
    assert world.step().counts == streams | {first: 40}
    assert world.step().counts == streams | {first: 1, second: 40}


def test_an_urgent_request_does_not_wait_for_a_patient_twin():
    world = World()
    world.add([1] * 320, priority=9)
    world.step()
    urgent = world.add([1] * 320)
    assert world.step().counts[urgent] == 63


def test_requests_that_arrive_together_compute_their_prefix_once():
    world = World()
    for own in range(1, 6):
        world.add([0] * 320 + [own] * 5)
    computed = 0
    while world.goals:
        computed += sum(world.step().counts.values())
    assert computed == 320 + 5 * 5


def test_eviction_takes_the_least_recently_used_and_its_end_first():
    world = World(blocks=6)
    for token in 1, 2, 1:
        world.add([token] * 33)
        world.finish()
    world.add([3] * 33)
    world.finish()
    hits = [world.cache.full.lookup(world.add([token] * 33).keys()) for token in (1, 2)]
    assert list(map(len, hits)) == [2, 1]


FLOODS = {
    "choices": lambda world: world.add([1] * 8, output=300, n=128, tenant="a"),
    "urgent prompts": lambda world: [
        world.add([i] * 40, output=300, priority=-1, tenant="a") for i in range(128)
    ],
    "long prompts": lambda world: [world.add([i] * 900, tenant="a") for i in range(40)],
}


def clocked(world, until):
    """How long it takes."""
    world.audit, start = lambda: None, world.clock
    while not until():
        world.step()
    return world.clock - start


@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.parametrize("blocks", [150, 3000])
def test_a_flood_leaves_another_tenant_its_share(flood, blocks):
    def times(world):
        clocked(world, lambda: world.clock > 1000)
        own = world.add([999] * 100, output=60, tenant="b")
        first = clocked(world, lambda: len(own.tokens) > 100)
        return first, clocked(world, lambda: own not in world.goals)

    calm, flooded = (World(blocks, budget=256, max_running=128) for _ in range(2))
    calm.add([1], output=999, tenant="a")
    FLOODS[flood](flooded)
    (first, rest), (late_first, late_rest) = times(calm), times(flooded)
    assert late_first <= 3 * first and late_rest <= 3 * rest


def test_a_tenant_alone_gets_everything_and_half_beside_another():
    def flood_time(with_stream):
        world = World(3000, budget=256, max_running=128)
        flood = FLOODS["long prompts"](world)[:10]
        if with_stream:
            world.add([99], output=9999, tenant="b")
        else:
            assert sum(world.step().counts.values()) == 256
        return clocked(world, lambda: not world.goals.keys() & flood)

    assert flood_time(True) <= 2.3 * flood_time(False)


def test_steps_stay_short_for_a_while_after_another_tenant_has_left():
    world = World(9000, budget=256, max_running=128)
    for first in range(99):
        world.add([first] * 900, tenant="a")
    world.step()
    visitor = world.add([99], tenant="b")
    clocked(world, lambda: visitor not in world.goals)
    assert sum(world.step().counts.values()) < 80
    clocked(world, lambda: world.clock > 31_000)
    assert sum(world.step().counts.values()) == 256


def test_many_tenants_streams_share_a_step():
    world = World(budget=256, max_running=32)
    streams = [world.add([i], output=9, tenant=str(i)) for i in range(20)]
    prompt = world.add([99] * 200, tenant="z")
    counts = world.step().counts
    assert counts.keys() == {*streams, prompt} and counts[prompt] > 20


def test_choices_take_their_slots_before_they_fork():
    world = World(blocks=999, max_running=8)
    for first in range(20):
        world.add([first], output=3, n=5)
    while world.goals:
        assert len(world.step().counts) <= 10


def test_a_paused_sequence_sits_steps_out():
    world = World()
    paused, other = world.add([1], output=9), world.add([2], output=9)
    world.step()
    paused.paused = True
    assert list(world.step().counts) == [other] and paused.blocks


def test_a_long_prompt_gets_through_another_tenants_requests_that_do_not_fit_beside_it():
    world = World(blocks=32)
    long = world.add([1] * 480, output=10, tenant="a")
    long.root = None  # With no prefix cache, it loses all that it has computed.
    for turn in range(20):
        world.step()
        short = world.add([2 + turn] * 200, tenant="b")
        while short in world.goals:
            world.step()
        if long not in world.goals:
            break
    assert long not in world.goals


def test_a_prompt_that_waits_for_blocks_holds_up_no_small_request_of_another_tenant():
    world = World(blocks=64)
    stream = world.add([1] * 300, output=100, tenant="a")
    clocked(world, lambda: len(stream.tokens) > 300)
    large = world.add([2] * 800, tenant="b")
    for turn in range(300):
        small = world.add([3 + turn] * 8, tenant="c")
        clocked(world, lambda small=small: small not in world.goals)
        assert turn > 20 or stream in world.goals
    assert large not in world.goals
