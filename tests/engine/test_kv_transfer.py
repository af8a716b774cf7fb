"""Blocks that move between two engines in this process, over a mock of the lease routes."""

import json
import threading

import pytest
from support import ids, run, wait_for
from support.kv_transfer import HAND_OVER, PARAMS, PROMPT, go_on, going_on, lent, stats

from tokenmill import LLM, RequestError, SamplingParams


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr("tokenmill.engine.kv_transfer._RUN_BYTES", 20_000)


def check_a_transfer(first, second):
    prefilled = run(first, PROMPT, **PARAMS, **HAND_OVER)
    [choice] = prefilled.outputs
    assert (len(choice.token_ids), choice.finish_detail) == (1, "handed_over")
    assert stats(first).used_blocks == len(prefilled.kv_transfer_params["block_ids"]) == 18
    run(second, PROMPT[:85], max_tokens=1)
    counts = []

    def counted(frames):
        for frame in frames:
            counts.append(int.from_bytes(frame[:4], "little"))
            yield frame

    with lent(first, prefilled, counted) as source:
        assert go_on(second, prefilled, source) == (
            run(first, PROMPT, **PARAMS).outputs[0].logprobs,
            18 * 16,
        )
    assert sum(counts) == 18 - 5 and len(counts) > 1
    wait_for(lambda: len(stats(first).transfers) == 3)
    assert stats(first).transfers == {(s, ""): 1 for s in ("prefilled", "published", "released")}
    assert stats(second).transfers == {("pulled", ""): 1}
    assert stats(first).used_blocks == stats(second).used_blocks == 0


def test_pulled_blocks_give_the_same_bits(engine, tiny):
    check_a_transfer(engine(tiny), engine(tiny))


def test_an_int8_cache_moves_too(tiny):
    check_a_transfer(*(LLM(tiny, kv_cache_dtype="int8") for _ in "12"))


def flipped(frames):
    first, second, *rest = frames
    return [first, second[:-1] + bytes([second[-1] ^ 1]), *rest]


SPOILS = {
    "a flipped bit": (flipped, "damaged", 3),
    "a lost frame": (lambda frames: list(frames)[1:], "damaged", 0),
    "a huge count": (lambda frames: [b"\xff" * 20], "damaged", 0),
    "a cut": (lambda frames: [b"".join(frames)[:-1]], "lease_gone", 15),
}


@pytest.mark.parametrize("spoil", SPOILS)
def test_damaged_blocks_are_computed_again(tiny, tiny_llm, tmp_path, spoil):
    (spoil, code, good), second = SPOILS[spoil], LLM(tiny, trace=str(tmp_path / "trace"))
    prefilled = run(tiny_llm, PROMPT, **PARAMS, **HAND_OVER)
    with lent(tiny_llm, prefilled, spoil) as source:
        whole = run(tiny_llm, PROMPT, **PARAMS).outputs[0].logprobs
        assert go_on(second, prefilled, source) == (whole, good * 16)
    assert stats(second).transfers == {("pull_failed", code): 1, ("recomputed", ""): 1}
    assert stats(second).used_blocks == 0
    second._service.engine.close()
    marks = {one["name"]: one["args"] for one in json.loads((tmp_path / "trace").read_text())}
    assert marks["pull_failed"] == {"code": code, "blocks": good}
    assert marks["recomputed"] == {"tokens": (18 - good) * 16}


def test_another_prompts_blocks_are_not_used(tiny, tiny_llm):
    second, other = LLM(tiny), run(tiny_llm, ids(300, 1), **PARAMS, **HAND_OVER)
    with lent(tiny_llm, other) as source:
        assert go_on(second, other, source)[1] == 0
    assert ("pull_failed", "damaged") in stats(second).transfers


def test_steps_go_on_during_a_pull_and_an_abort_frees_its_blocks(tiny, tiny_llm):
    second, go = LLM(tiny), threading.Event()
    prefilled = run(tiny_llm, PROMPT, **PARAMS, **HAND_OVER)

    def held_up(frames):
        assert go.wait(60)
        yield from frames

    with lent(tiny_llm, prefilled, held_up) as source:
        request, events = going_on(second, prefilled, source).request, []
        second._service.engine.submit([request], events.append)
        assert run(second, "Hi", **PARAMS).outputs == run(tiny_llm, "Hi", **PARAMS).outputs
        assert (events, stats(second).used_blocks, stats(second).waiting) == ([], 18, 1)
        second._service.engine.abort([request.id])
        wait_for(lambda: events)
        go.set()
        wait_for(lambda: stats(second).transfers == {("pull_failed", "aborted"): 1})
    assert stats(second).used_blocks == 0


def test_a_request_waits_for_an_unclaimed_lease_to_expire(tiny, monkeypatch):
    monkeypatch.setattr("tokenmill.kv_cache.leases.LEASE_SECONDS", 0.3)
    llm = LLM(tiny, kv_cache_tokens=320)
    run(llm, PROMPT, **PARAMS, **HAND_OVER)
    assert len(run(llm, ids(300, 1), **PARAMS).outputs[0].token_ids) == 12
    assert stats(llm).transfers["released", "expired"] == 1
    assert stats(llm).used_blocks == 0


def test_a_lease_that_ends_gives_no_more_blocks(tiny_llm):
    transfers = tiny_llm._service.transfers
    id = run(tiny_llm, PROMPT, **PARAMS, **HAND_OVER).kv_transfer_params["lease_id"]
    runs = transfers.read(lease := transfers.leases.open[id], 0)
    assert next(runs)
    lease.released = True
    wait_for(lambda: id not in transfers.leases.open)
    assert not list(runs)


def test_a_pull_without_room_is_computed_in_its_turn(tiny, tiny_llm):
    second = LLM(tiny, kv_cache_tokens=320)
    id = run(second, ids(300, 1), **PARAMS, **HAND_OVER).kv_transfer_params["lease_id"]
    prefilled = run(tiny_llm, PROMPT, **PARAMS, **HAND_OVER)
    with lent(tiny_llm, prefilled) as source:
        events = []
        second._service.engine.submit([going_on(second, prefilled, source).request], events.append)
        wait_for(lambda: stats(second).transfers["pull_failed", "no_room"])
    second._service.transfers.leases.open[id].released = True
    wait_for(lambda: len(events) == 11)
    assert [e.sampled.token for e in events] == run(tiny_llm, PROMPT, **PARAMS).outputs[
        0
    ].token_ids[1:]


def test_a_request_that_ends_at_once_leases_nothing(tiny_llm):
    assert run(tiny_llm, PROMPT, max_tokens=1, **HAND_OVER).kv_transfer_params is None


def test_extra_args_name_no_host():
    with pytest.raises(RequestError, match="extra_args"):
        SamplingParams(extra_args={"kv_transfer_params": {"remote_host": "127.0.0.1"}})
