"""The same bits for experts, windows and states, under everything that moves a cache."""

import functools

import numpy as np
import pytest
import torch
import transformers
from conftest import BACKENDS, INSTRUCTION_SETS, NATIVE
from support import VOCABULARY, ids, mixed_model, run, save_tiny
from support.families import CASES
from support.kv_transfer import HAND_OVER, PARAMS, PROMPT, go_on, lent, stats
from support.logprobs import TOKENS, error, ours
from support.same_bits import bits, one_by_one, scoring_equals_generating, together
from support.speculation import core, each_feature

from tokenmill import LLM, BeamSearchParams, RequestError, SamplingParams, SetupError
from tokenmill.backends.cache_groups import CacheGroup
from tokenmill.bench.runner import read_graph
from tokenmill.kv_cache.sizes import CHECKPOINT_BLOCKS
from tokenmill.models import ARCHITECTURES

# Between them, these have each kind of layer and cache.
KINDS = ["mistral, window", "gpt_oss", "qwen4_moe, n-grams", "mixed"]
KINDS += [
    pytest.param(case, marks=pytest.mark.slow)
    for case in ("deepseek_v4", "glm5_next", "gemma4, shared KV", "nemotron_h", "llama4")
]
each_kind = pytest.mark.parametrize("case", KINDS)
native = pytest.mark.parametrize("target", INSTRUCTION_SETS[-1:], indirect=True)
ALONE = {}
pytestmark = pytest.mark.usefixtures("cheap_drafts")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def mixed_architecture(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "mixed", mixed_model.mixed)


def assert_nothing_is_held(llm):
    llm.shutdown()
    drafters = core(llm)._planner._drafters if core(llm)._planner else []
    for cache in core(llm)._scheduler.cache, *(d._cache for d in drafters if hasattr(d, "_cache")):
        assert all(pool.free == pool.size for pool in (cache.full, *cache.sliding))


@pytest.mark.parametrize("target", BACKENDS, indirect=True)
def test_a_mix_of_every_kind_of_cache_agrees_with_transformers(engine, family, tmp_path):
    def theirs(dtype):
        with torch.no_grad():
            logits = mixed_model.in_transformers(original, dtype)(torch.tensor([TOKENS])).logits
        return logits[0, :-1].float().log_softmax(-1)[:, :VOCABULARY]

    original = mixed_model.save_original(tmp_path)
    exact = theirs(torch.float32)
    assert error(ours(family("mixed"), engine), exact) < 2 * error(theirs(torch.bfloat16), exact)
    layout = read_graph(str(family("mixed"))).cache_layout()
    assert layout.groups == [
        CacheGroup(),
        CacheGroup(37),
        CacheGroup(is_state=True),
        CacheGroup(20),
    ]
    assert [layout.layers[spec] for spec in layout.specs(0)] == [1]


@pytest.fixture
def alone(case, family, engine, target):
    if (case, target) not in ALONE:
        ALONE[case, target] = one_by_one(engine, family(case))
    return ALONE[case, target]


def check_crowds(engine, alone):
    llm = engine(threads=3)
    assert bits(together(llm)) == alone
    again = together(llm)
    assert bits(again) == alone
    assert any(result.num_cached_tokens for result in again)
    llm = engine(max_num_batched_tokens=21, kv_cache_tokens=576)
    cramped = together(llm, priority=[0, 1, 0, -1, 0, 1, 0, 0, 0])
    assert bits(cramped) == alone
    assert sum(result.metrics.preemptions for result in cramped) > 0
    assert_nothing_is_held(llm)


@native
@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("llama,")])
def test_in_a_crowd_from_the_cache_and_under_preemption(engine, family, case, alone):
    check_crowds(functools.partial(engine, family(case)), alone)


@pytest.mark.parametrize("target", [*NATIVE[:-1], slow("torch"), BACKENDS[-1]], indirect=True)
@each_kind
def test_the_same_on_the_other_targets(engine, family, case, alone):
    check_crowds(functools.partial(engine, family(case)), alone)


@native
@each_kind
@pytest.mark.parametrize(("weights", "cache"), [("int8", "int8"), ("int4", "auto")])
def test_in_lower_precisions(engine, family, case, weights, cache):
    if cache == "int8" and read_graph(str(family(case))).entry_readers:
        with pytest.raises(SetupError, match="16 bits; leave --kv-cache-dtype out"):
            engine(family(case), kv_cache_dtype=cache)
        cache = "auto"
    engine = functools.partial(engine, quantization=weights, kv_cache_dtype=cache)
    check_crowds(functools.partial(engine, family(case)), one_by_one(engine, family(case)))


@pytest.mark.parametrize("target", BACKENDS, indirect=True)
@each_kind
def test_between_generating_and_scoring(engine, family, case):
    scoring_equals_generating(engine(family(case)), ids(240), 60)


@pytest.mark.parametrize("target", [BACKENDS[0], slow("torch"), BACKENDS[-1]], indirect=True)
@each_kind
@pytest.mark.parametrize("drafter", ["ngram", "self", "model"])
def test_with_drafts_that_are_accepted_and_rejected(engine, family, case, drafter):
    folder = family(case)
    plain = bits(each_feature(engine(folder, speculative="off")))
    speculative = folder if drafter == "model" else drafter
    llm = engine(folder, speculative=speculative, kv_cache_tokens=480, max_num_batched_tokens=48)
    first, second = each_feature(llm), each_feature(llm)
    assert bits(first) == bits(second) == plain
    assert 0 < stats(llm).accepted_tokens < stats(llm).drafted_tokens
    assert_nothing_is_held(llm)


@each_kind
@pytest.mark.parametrize("caching", [True, False])
def test_when_a_loop_is_taken_back(family, case, caching):
    llm = LLM(family(case), speculative="off", enable_prefix_caching=caching)
    params = {"loop_guard": "retry", "logit_bias": {33: 14}, "max_tokens": 200, "logprobs": 1}
    made = run(llm, ids(30), seed=0, **params)
    [choice] = made.outputs
    assert made.metrics.steps > len(choice.token_ids) + 70
    scored = run(llm, ids(30) + choice.token_ids, max_tokens=0, prompt_logprobs=1)
    assert scored.prompt_logprobs[30:] == choice.logprobs


@each_kind
def test_more_beams_than_the_cache_holds(family, case):
    llm = LLM(family(case), kv_cache_tokens=160)
    [found] = llm.beam_search([{"prompt_token_ids": ids(60)}], BeamSearchParams(12, 24, True))
    for beam in found.sequences:
        scored = run(llm, beam.tokens, max_tokens=0, prompt_logprobs=0).prompt_logprobs[60:]
        assert beam.cum_logprob == sum(next(iter(one.values())).logprob for one in scored)
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("target", BACKENDS, indirect=True)
@each_kind
@pytest.mark.parametrize("damaged", [False, True])
def test_in_a_transfer(engine, family, case, damaged):
    def spoil(frames):
        *most, last = frames
        return [*most, last[:-1] + bytes([last[-1] ^ damaged])]

    first, second = engine(family(case)), engine(family(case))
    prefilled = run(first, PROMPT, **PARAMS, **HAND_OVER)
    run(second, PROMPT[:85], max_tokens=1)
    with lent(first, prefilled, spoil) as source:
        logprobs, cached = go_on(second, prefilled, source)
    assert logprobs == run(first, PROMPT, **PARAMS).outputs[0].logprobs
    assert cached == (80 if damaged else 288)
    assert_nothing_is_held(first), assert_nothing_is_held(second)


def test_a_second_turn_on_a_hybrid_starts_from_a_checkpoint(family):
    llm, history = LLM(family("qwen3_5"), kv_cache_tokens=65_536), ids(700)
    reply = run(llm, history, max_tokens=100, ignore_eos=True).outputs[0].token_ids
    cold = LLM(family("qwen3_5"), enable_prefix_caching=False)
    # The template may keep the reply, drop its reasoning, or rewrite an earlier turn.
    for shared, recomputed in (800, 16), (740, 52), (698, 10), (600, 88), (511, 255):
        prompt = (history + reply)[:shared] + ids(20, seed=shared)
        turn = run(llm, prompt, seed=0, logprobs=1)
        assert shared - turn.num_cached_tokens == recomputed < 16 * CHECKPOINT_BLOCKS
        assert turn.outputs == run(cold, prompt, seed=0, logprobs=1).outputs


def test_a_model_with_no_attention_runs_many_sequences_at_once(tmp_path):
    llm = LLM(save_tiny(tmp_path, "lfm2", full_attn_idxs=[]), memory="100MB")
    prompts = [{"prompt_token_ids": ids(20, seed)} for seed in range(40)]
    results = llm.generate(prompts, SamplingParams(max_tokens=30, ignore_eos=True), use_tqdm=False)
    assert max(result.metrics.batch_size for result in results) == 40


def test_a_sequence_may_be_longer_than_the_cache_of_its_windows(family):
    llm = LLM(family("mistral, window"), kv_cache_tokens=1024, max_num_batched_tokens=16)
    assert core(llm)._scheduler.cache.sliding[0].size * 16 < 500
    long = run(llm, ids(1000), seed=0, logprobs=1)
    assert long.metrics.preemptions == 0
    assert (
        long.outputs == run(LLM(family("mistral, window")), ids(1000), seed=0, logprobs=1).outputs
    )


@pytest.mark.parametrize("target", BACKENDS, indirect=True)
def test_routed_experts_are_those_of_transformers(engine, family):
    llm = engine(folder := family("qwen2_moe"), max_num_batched_tokens=32)
    params = {"seed": 0, "n": 2, "max_tokens": 20, "ignore_eos": True, "logprobs": 1}
    plain, asked = run(llm, ids(70), **params), run(llm, ids(70), routed_experts=True, **params)
    assert asked.outputs == plain.outputs
    assert plain.outputs[0].routed_experts is asked.prompt_logprobs is None
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    for choice in asked.outputs:
        tokens = ids(70) + choice.token_ids[:-1]
        scores = torch.stack(
            model(torch.tensor([tokens]), output_router_logits=True).router_logits, 1
        )
        clear = (scores.topk(3).values.diff().abs() > 0.1).all(-1).numpy()
        assert choice.routed_experts.shape == (89, 2, 2) and clear.mean() > 0.6
        assert np.array_equal(choice.routed_experts[clear], scores.topk(2).indices.numpy()[clear])
        [whole] = run(llm, tokens, max_tokens=1, routed_experts=True).outputs
        assert np.array_equal(whole.routed_experts, choice.routed_experts)


def test_routed_experts_are_refused_where_there_are_none(tiny_llm):
    with pytest.raises(RequestError, match="routed_experts needs"):
        run(tiny_llm, "Hi", routed_experts=True)
    with pytest.raises(RequestError, match="routed_experts cannot"):
        SamplingParams(routed_experts=True, use_beam_search=True)
