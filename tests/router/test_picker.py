"""The policy alone, and its view of a real pool through the journal."""

import random

import pytest

from tokenmill import RequestError, SamplingParams
from tokenmill.bench.simulation import POLICIES, Simulation
from tokenmill.engine.interface import Image, Request
from tokenmill.engine.sequence import Rank, Sequence
from tokenmill.kv_cache.events import KVEventLog, Removed, Stored
from tokenmill.kv_cache.keys import short
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.pool import BlockPool
from tokenmill.router.picker import Picker, RoutingRequest
from tokenmill.weights.adapter import LoRAAdapter

PROMPT = list(range(640))


def ask(prompt=PROMPT, model="m", **fields):
    return RoutingRequest.of(model, Request("", prompt, SamplingParams(), **fields))


def seated(count, reports=True):
    picker = Picker()
    seats = [picker.seat() for _ in range(count)]
    for seat in seats:
        seat.reports = reports
    return picker, seats


def served(picker, asked, seats):
    ticket = picker.pick(asked, seats)
    uncached = ticket.uncached
    picker.finished(ticket)
    return seats.index(ticket.seat), uncached


def test_a_number_is_used_again_once_no_ticket_has_its_seat():
    picker, [seat] = seated(1)
    ticket = picker.pick(ask(), [seat])
    del seat
    assert (second := picker.seat()).number == 1
    picker.finished(ticket)
    del ticket
    assert (third := picker.seat()).number == 0
    assert served(picker, ask(), [second, third]) == (0, 640)


def test_the_longest_prefix_wins_and_a_hole_ends_one():
    picker, seats = seated(70)
    blocks = ask().blocks
    for number, count in (3, 10), (68, 30), (5, 20):
        picker.stored(seats[number], "m", blocks[:count])
    assert served(picker, ask(), seats) == (68, 160)
    picker.removed(seats[68], blocks[15:16])
    assert served(picker, ask(), seats) == (5, 320)
    picker.cleared(seats[5], "another")
    assert served(picker, ask(), seats) == (5, 320)
    picker.cleared(seats[5], "m")
    assert served(picker, ask(), seats) == (68, 400)


def image(digest):
    return (Image(digest, range(40, 60), {}, None),)


@pytest.mark.parametrize(
    ("other", "uncached"),
    [
        ({}, 0),
        ({"model": "n"}, 640),
        ({"cache_salt": "b"}, 640),
        ({"tenant": "b"}, 640),
        ({"adapter": LoRAAdapter({}, "b")}, 640),
        ({"images": image("b")}, 608),
    ],
)
def test_what_keeps_equal_tokens_apart(other, uncached):
    picker, seats = seated(1)
    own = {"cache_salt": "a", "tenant": "a", "adapter": LoRAAdapter({}, "a"), "images": image("a")}
    picker.stored(seats[0], "m", ask(**own).blocks)
    assert served(picker, ask(**own | other), seats) == (0, uncached)


def test_a_long_queue_or_a_full_worker_outweighs_the_cache():
    picker, seats = seated(2)
    picker.stored(seats[1], "m", ask().blocks)
    for field, mild, severe in ("others", 3, 30), ("places", 1, 0):
        setattr(seats[1], field, mild)
        assert served(picker, ask(), seats)[0] == 1
        setattr(seats[1], field, severe)
        assert served(picker, ask(), seats)[0] == 0
        setattr(seats[1], field, mild)


def test_new_prompts_go_round_and_keep_off_a_crowded_cache():
    picker, seats = seated(3)
    seats[1].kv_use = 0.001  # Its last heartbeat fell within a request.
    assert [served(picker, ask([n] * 64), seats)[0] for n in range(6)] == [0, 1, 2, 0, 1, 2]
    seats[0].kv_use = 0.9
    assert [served(picker, ask([n] * 64), seats)[0] for n in range(4)] == [1, 2, 1, 2]


def test_requests_that_arrive_together_stay_together_and_leave_nothing_behind():
    picker, seats = seated(4)
    tickets = [picker.pick(ask([*PROMPT, n]), seats) for n in range(3)]
    assert {ticket.seat for ticket in tickets} == {seats[0]}
    assert picker.pick(RoutingRequest(), seats).seat is not seats[0]
    for ticket in tickets:
        picker.finished(ticket)
    assert (seats[0].requests, seats[0].streams, seats[0].backlog, picker._holders) == (0, 0, 0, {})


def test_a_cache_that_is_not_reported_is_estimated_and_bounded():
    picker, seats = seated(1, reports=False)
    seats[0].cache_blocks = 60
    order = PROMPT, PROMPT, [1] * 640, PROMPT
    assert [served(picker, ask(one), seats)[1] for one in order] == [640, 0, 640, 320]
    assert len(picker._holders) == 60


def test_admission():
    picker, seats = seated(2)
    seats[0].places, seats[1].places = 2, 1
    picker.pick(RoutingRequest(), seats)
    picker.admit(seats, coming=1)
    for some, code in (seats, "queue_full"), ([], "unavailable"):
        with pytest.raises(RequestError) as refusal:
            picker.admit(some, coming=2)
        assert refusal.value.code == code


@pytest.mark.parametrize("seed", range(5))
def test_the_view_equals_the_pool_through_gaps_and_restarts(seed):
    rng, event_log = random.Random(seed), KVEventLog("m")
    pool, (picker, [seat]) = BlockPool(24, event_log), seated(1)

    def follower(model, change):
        if isinstance(change, Stored):
            picker.stored(seat, model, [short(change.key)])
        elif isinstance(change, Removed):
            picker.removed(seat, [short(change.key)])
        else:
            picker.cleared(seat, model)

    for _ in range(300):
        if (luck := rng.random()) < 0.02:
            pool = BlockPool(24, event_log)
        elif luck < 0.05:
            event_log.unfollow(follower)
        elif luck < 0.4 and not event_log.followers:
            picker.cleared(seat)
            picker.stored(seat, "m", list(map(short, event_log.follow(follower))))
        prompt = [token for _ in range(rng.randint(1, 6)) for token in [rng.randrange(3)] * 16]
        request = Request("", prompt, SamplingParams())
        sequence = Sequence(Rank(0, 0), prompt, request.root("m"))
        if event_log.followers:
            assert served(picker, ask(prompt), [seat])[1] == len(prompt) - 16 * len(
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
