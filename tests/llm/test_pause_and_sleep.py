"""What becomes of open requests, and of memory, when an engine pauses or sleeps."""

import asyncio
import subprocess
import sys
import weakref

import pytest
from conftest import BACKENDS
from support import ids, mixed_model, run, save_tiny, wait_for
from support.kv_transfer import PARAMS, stats
from support.same_bits import bits
from support.speculation import FEATURES, core
from support.training import trained

from tokenmill import (
    LLM,
    AsyncLLM,
    LLMEngine,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    WeightVersionSpan,
)
from tokenmill.models import ARCHITECTURES

LONG = PARAMS | {"max_tokens": 40, "output_kind": RequestOutputKind.FINAL_ONLY}
PROMPT = ids(20)
BEAMS = {"use_beam_search": True, "n": 2, "max_tokens": 12, "ignore_eos": True}


def add(engine, name, prompt=PROMPT, **params):
    engine.add_request(name, {"prompt_token_ids": prompt}, SamplingParams(**params))


def step_and_pause(engine, steps):
    """Lets an engine that is paused take just so many steps."""
    own, local = core(engine), engine._service.engine
    local.call(lambda: [add() for add in map(local._held.pop, list(local._held))])
    local.call(lambda: [own.step() for _ in range(steps)])
    engine.pause_generation(mode="keep", clear_cache=False)


def finish(engine):
    done = {}
    while engine.has_unfinished_requests():
        done |= {one.request_id: one for one in engine.step() if one.finished}
    return [done[name] for name in sorted(done)]


@pytest.mark.parametrize("case", ["llama", "mixed"])
def test_requests_that_sleep_through_keep_their_bits(
    family, case, monkeypatch, cheap_drafts, no_collections
):
    def start(engine):
        engine.pause_generation()
        for name, params in FEATURES.items():
            add(engine, name, ids(50, len(name)), **LONG | params)
        add(engine, "beams", **BEAMS)
        add(engine, "scores", ids(900), prompt_logprobs=1, **PARAMS)

    monkeypatch.setitem(ARCHITECTURES, "mixed", mixed_model.mixed)
    plain, engine = (LLMEngine(family(case), speculative=one) for one in ("off", family("llama")))
    start(plain)
    plain.resume_generation()
    start(engine)
    for steps in 3, 5, 9:
        step_and_pause(engine, steps)
        engine.sleep(mode="keep")
        assert stats(engine).used_blocks == 0 < stats(engine).waiting
        engine.wake_up(["weights"])
        assert engine.is_sleeping()
        engine._local._asleep |= {"scheduling"}  # Or it would run on at once.
        engine.wake_up(["kv_cache"])
    engine.wake_up()
    results, expected = finish(engine), finish(plain)
    assert bits(results) == bits(expected)
    assert {one.system_fingerprint for one in results} == {expected[0].system_fingerprint}


def test_open_requests_go_on_with_the_new_weights(tiny, tmp_path, no_collections):
    engine = LLMEngine(tiny, speculative="off")
    engine.pause_generation()
    add(engine, "a stream", **LONG)
    add(engine, "beams", **BEAMS)
    add(engine, "scores", ids(900), prompt_logprobs=1, **PARAMS)
    step_and_pause(engine, 5)
    assert not engine.step()
    add(engine, "waits", **LONG)
    trained(tiny, tmp_path)
    engine.update_weights(tmp_path, "new")
    assert engine.is_paused()
    engine.resume_generation()
    stream, *others = finish(engine)

    fresh, [choice] = LLM(tmp_path), stream.outputs
    assert choice.weight_versions == [
        WeightVersionSpan("default", 0, 5),
        WeightVersionSpan("new", 5, 40),
    ]
    assert stream.system_fingerprint == "mixed"
    for llm, some in (LLM(tiny), slice(5)), (fresh, slice(5, None)):
        scored = run(llm, ids(20) + choice.token_ids, max_tokens=0, prompt_logprobs=2)
        assert scored.prompt_logprobs[20:][some] == choice.logprobs[some]
    expected = [
        run(fresh, ids(20), **BEAMS),
        run(fresh, ids(900), prompt_logprobs=1, **PARAMS),
        run(fresh, ids(20), **LONG),
    ]
    assert bits(others) == bits(expected)
    assert {one.system_fingerprint for one in others} == {expected[0].system_fingerprint}


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_or_awaits_open_requests_and_holds_new_ones(tiny, mode, reason):
    engine = LLMEngine(tiny)
    engine.pause_generation()
    add(engine, "open", **LONG)
    step_and_pause(engine, 2)
    add(engine, "held", **LONG)
    add(engine, "aborted", **LONG)
    engine.pause_generation(mode=mode)
    [first] = engine.step()
    assert (first.request_id, first.outputs[0].finish_reason) == ("open", reason)
    engine.abort_request("aborted")
    wait_for(lambda: stats(engine).waiting == 1)
    engine.resume_generation()
    aborted, held = finish(engine)
    assert aborted.outputs[0].finish_reason == "abort"
    assert len(held.outputs[0].token_ids) == 40 and held.num_cached_tokens == 0


@pytest.mark.parametrize("target", BACKENDS, indirect=True)
def test_sleep_drops_the_model_and_refuses_requests(engine, tiny):
    llm = engine(tiny, disk_cache="10MB", speculative=tiny)
    first, backend = run(llm, ids(40), max_tokens=8), weakref.ref(core(llm)._backend)
    llm.sleep(level=0)
    assert llm.is_sleeping() and backend()
    llm.sleep(level=2)
    assert not backend() and not llm._service.engine.problem()
    with pytest.raises(RequestError, match="asleep"):
        run(llm, "Hi")
    for call, name in [
        (lambda: llm.sleep(3), "level"),
        (lambda: llm.sleep(mode="drain"), "mode"),
        (lambda: llm.wake_up("weights"), "tags"),
    ]:
        with pytest.raises(RequestError, match=f"{name} must be"):
            call()
    assert llm.reset_prefix_cache()
    llm.wake_up()
    assert run(llm, ids(40), max_tokens=8).outputs != first.outputs  # Seeds do not start over.


def test_sleep_gives_the_memory_back(tmp_path):
    save_tiny(tmp_path, hidden_size=576, intermediate_size=14500, num_hidden_layers=1)  # 50 MB.
    script = f"""
import psutil, tokenmill
llm, used = tokenmill.LLM({str(tmp_path)!r}), lambda: psutil.Process().memory_info().rss
llm.generate("Hi", tokenmill.SamplingParams(max_tokens=2), use_tqdm=False)
awake = used()
for _ in range(2):
    llm.update_weights({str(tmp_path)!r})
assert used() < awake + 20e6, (awake, used())
llm.sleep()
assert used() < awake - 45e6, (awake, used())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_async_engine(tiny, tmp_path, no_collections):
    async def last(llm):
        outputs = llm.generate({"prompt_token_ids": ids(20)}, SamplingParams(**PARAMS))
        return [one async for one in outputs][-1].outputs

    async def train(llm):
        await llm.pause_generation(mode="keep")
        waiting = asyncio.create_task(last(llm))
        await llm.update_weights(trained(tiny, tmp_path))
        await llm.update_weight_version("renamed")
        assert await llm.is_paused() and not waiting.done()
        await llm.resume_generation()
        outputs = await waiting
        assert outputs[0].weight_versions == [WeightVersionSpan("renamed", 0, 12)]
        await llm.sleep()
        assert await llm.is_sleeping() and await llm.get_weight_version() == "renamed"
        await llm.wake_up()
        assert await last(llm) == outputs
        return outputs

    assert asyncio.run(train(AsyncLLM(tiny))) == run(LLM(tmp_path), ids(20), **PARAMS).outputs
