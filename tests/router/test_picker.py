"""The policy alone, and its view of a real pool through its KV events."""

import random

import pytest

from tokenmill import RequestError, SamplingParams
from tokenmill.bench.simulation import POLICIES, Simulation
from tokenmill.cluster.wire import Blocks
from tokenmill.engine.interface import MediaItem, Request
from tokenmill.engine.sequence import QueueOrder, Sequence
from tokenmill.kv_cache.events import KVEventLog
from tokenmill.kv_cache.keys import short
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.pool import BlockPool
from tokenmill.router.picker import Picker, RoutingRequest
from tokenmill.weights.adapter import LoRAAdapter

PROMPT = list(range(640))


def routing_request(prompt=PROMPT, model="m", **fields):
    return RoutingRequest.of(model, Request("", prompt, SamplingParams(), **fields))


def with_loads(count, reports=True):
    picker = Picker()
    loads = [picker.new_load() for _ in range(count)]
    for load in loads:
        load.reports = reports
    return picker, loads


def served(picker, request, loads):
    reservation = picker.pick(request, loads)
    uncached = reservation.uncached
    reservation.release()
    return loads.index(reservation.load), uncached


def test_a_number_is_used_again_once_no_reservation_has_its_load():
    picker, [load] = with_loads(1)
    reservation = picker.pick(routing_request(), [load])
    del load
    assert (second := picker.new_load()).number == 1
    reservation.release()
    del reservation
    assert (third := picker.new_load()).number == 0
    assert served(picker, routing_request(), [second, third]) == (0, 640)


def test_the_longest_prefix_wins_and_a_hole_ends_one():
    picker, loads = with_loads(70)
    blocks = routing_request().blocks
    for number, count in (3, 10), (68, 30), (5, 20):
        picker.stored(loads[number], "m", blocks[:count])
    assert served(picker, routing_request(), loads) == (68, 160)
    picker.removed(loads[68], blocks[15:16])
    assert served(picker, routing_request(), loads) == (5, 320)
    picker.cleared(loads[5], "another")
    assert served(picker, routing_request(), loads) == (5, 320)
    picker.cleared(loads[5], "m")
    assert served(picker, routing_request(), loads) == (68, 400)


def image(digest):
    return (MediaItem(None, digest, range(40, 60), []),)


@pytest.mark.parametrize(
    ("other", "uncached"),
    [
        ({}, 0),
        ({"model": "n"}, 640),
        ({"cache_salt": "b"}, 640),
        ({"tenant": "b"}, 640),
        ({"adapter": LoRAAdapter({}, "b")}, 640),
        ({"media": image("b")}, 608),
    ],
)
def test_what_keeps_equal_tokens_apart(other, uncached):
    picker, loads = with_loads(1)
    own = {"cache_salt": "a", "tenant": "a", "adapter": LoRAAdapter({}, "a"), "media": image("a")}
    picker.stored(loads[0], "m", routing_request(**own).blocks)
    assert served(picker, routing_request(**own | other), loads) == (0, uncached)


def test_a_long_queue_or_a_full_worker_outweighs_the_cache():
    picker, loads = with_loads(2)
    picker.stored(loads[1], "m", routing_request().blocks)
    for field, mild, severe in ("others", 3, 30), ("capacity", 1, 0):
        setattr(loads[1], field, mild)
        assert served(picker, routing_request(), loads)[0] == 1
        setattr(loads[1], field, severe)
        assert served(picker, routing_request(), loads)[0] == 0
        setattr(loads[1], field, mild)


def test_new_prompts_go_round_and_keep_off_a_crowded_cache():
    picker, loads = with_loads(3)
    loads[1].kv_use = 0.001  # Its last heartbeat fell within a request.
    assert [served(picker, routing_request([n] * 64), loads)[0] for n in range(6)] == [
        0,
        1,
        2,
        0,
        1,
        2,
    ]
    loads[0].kv_use = 0.9
    assert [served(picker, routing_request([n] * 64), loads)[0] for n in range(4)] == [1, 2, 1, 2]


def test_requests_that_arrive_together_stay_together_and_leave_nothing_behind():
    picker, loads = with_loads(4)
    reservations = [picker.pick(routing_request([*PROMPT, n]), loads) for n in range(3)]
    assert {reservation.load for reservation in reservations} == {loads[0]}
    assert picker.pick(RoutingRequest(), loads).load is not loads[0]
    for reservation in reservations:
        reservation.release()
    assert (loads[0].requests, loads[0].streams, loads[0].backlog, picker._holders) == (0, 0, 0, {})


def test_a_cache_that_is_not_reported_is_estimated_and_bounded():
    picker, loads = with_loads(1, reports=False)
    loads[0].cache_blocks = 60
    order = PROMPT, PROMPT, [1] * 640, PROMPT
    assert [served(picker, routing_request(one), loads)[1] for one in order] == [640, 0, 640, 320]
    assert len(picker._holders) == 60


def test_admission():
    picker, loads = with_loads(2)
    loads[0].capacity, loads[1].capacity = 2, 1
    picker.pick(RoutingRequest(), loads)
    picker.admit(loads, lambda _: False, coming=1)
    for some, code in (loads, "queue_full"), ([], "unavailable"):
        with pytest.raises(RequestError) as refusal:
            picker.admit(some, lambda _: False, coming=2)
        assert refusal.value.code == code


@pytest.mark.parametrize("seed", range(5))
def test_the_view_equals_the_pool_through_gaps_and_restarts(seed):
    rng, event_log = random.Random(seed), KVEventLog("m")
    pool, (picker, [load]) = BlockPool(24, event_log), with_loads(1)

    def follower(model, change):
        picker.apply(load, Blocks.of(model, change))

    for _ in range(300):
        if (luck := rng.random()) < 0.02:
            pool = BlockPool(24, event_log)
        elif luck < 0.05:
            event_log.unfollow(follower)
        elif luck < 0.4 and not event_log.followers:
            picker.cleared(load)
            picker.stored(load, "m", list(map(short, event_log.follow(follower))))
        prompt = [token for _ in range(rng.randint(1, 6)) for token in [rng.randrange(3)] * 16]
        request = Request("", prompt, SamplingParams())
        sequence = Sequence(QueueOrder(0, 0), prompt, request.root("m"))
        if event_log.followers:
            assert served(picker, routing_request(prompt), [load])[1] == len(prompt) - 16 * len(
                pool.lookup(sequence.keys())
            )
        sequence.reserve(0, KVCacheManager(pool))
        sequence.advance(len(prompt), KVCacheManager(pool))
        pool.release(sequence.blocks)


def test_in_a_simulated_fleet_it_nearly_equals_one_pooled_cache():
    costs = {1: 0.03, 16: 0.12, 256: 1.3}
    picker, turns, pooled = (Simulation(8, policy, costs).run() for policy in POLICIES)
    assert picker.hit_rate > 0.9 * pooled.hit_rate > 1.5 * turns.hit_rate
    assert picker.tokens_per_second > 0.85 * pooled.tokens_per_second
