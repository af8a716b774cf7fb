"""A request's tokens and log-probabilities depend on the request alone."""

import functools

import pytest
from conftest import CUDA, INSTRUCTION_SETS
from support import ids, run, save_tiny
from support.same_bits import (
    bits,
    one_by_one,
    scoring_equals_generating,
    together,
)

from tokenmill import LLM, SamplingParams
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.bench.runner import SHAPES

ALONE = {}


@pytest.fixture
def alone(tiny, engine, target):
    if target not in ALONE:
        ALONE[target] = one_by_one(engine, tiny)
    return ALONE[target]


def test_in_a_crowd(engine, tiny, alone):
    results = together(engine(tiny))
    assert max(result.metrics.batch_size for result in results) > 4
    assert bits(results) == alone


@pytest.mark.parametrize("tokens", [1, 7, 16, 61, 500])
def test_across_chunk_sizes(engine, tiny, alone, tokens):
    assert bits(together(engine(tiny, max_num_batched_tokens=tokens))) == alone


@pytest.mark.parametrize("target", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("threads", [1, 3, 16])
def test_across_thread_counts(engine, tiny, alone, threads):
    assert bits(together(engine(tiny, threads=threads))) == alone


@pytest.mark.parametrize("target", ["torch", CUDA], indirect=True)
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_with_quantised_weights(engine, tiny, alone, quantization):
    crowd = bits(together(engine(tiny, quantization=quantization)))
    assert crowd == one_by_one(engine, tiny, quantization=quantization) != alone


@pytest.mark.parametrize("target", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("weights", ["none", "int8", "int4", "gguf"])
@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_in_every_precision(engine, tiny, tmp_path, weights, cache):
    if weights == "gguf":
        from support.gguf_files import WIDE, save_gguf

        folder, tiny, weights = save_tiny(tmp_path, **WIDE), tmp_path / "model.gguf", "none"
        kinds = {"v_proj": "Q6_K", "o_proj": "Q8_0", "down_proj": "Q3_K"}
        save_gguf(folder, tiny, lambda name: kinds.get(name.split(".")[-2], "Q4_K"))
    engine = functools.partial(engine, quantization=weights, kv_cache_dtype=cache)
    alone, llm = one_by_one(engine, tiny), engine(tiny, threads=3)
    assert bits(together(llm)) == alone
    assert bits(together(llm)) == alone  # From the prefix cache.
    cramped = together(engine(tiny, max_num_batched_tokens=7, kv_cache_tokens=576))
    assert sum(result.metrics.preemptions for result in cramped) > 0
    assert bits(cramped) == alone


@pytest.mark.parametrize("target", ["torch", CUDA], indirect=True)
def test_without_running_ahead(engine, tiny, alone, monkeypatch):
    monkeypatch.setattr(TorchBackend, "runs_ahead", False)
    assert bits(together(engine(tiny))) == alone


def test_with_cache_hits(engine, tiny, alone):
    llm = engine(tiny)
    together(llm)
    again = together(llm)
    assert again[3].num_cached_tokens == 528
    assert bits(again) == alone


@pytest.mark.parametrize("caching", [True, False])
def test_under_preemption(engine, tiny, alone, caching):
    llm = engine(tiny, kv_cache_tokens=576, enable_prefix_caching=caching)
    results = together(llm, priority=[0, 1, 0, -1, 0, 1, 0, 0, 0])
    assert sum(result.metrics.preemptions for result in results) > 0
    assert bits(results) == alone


def test_when_the_choices_of_one_request_preempt_each_other(engine, tiny):
    params = {"n": 6, "seed": 1, "max_tokens": 40, "logprobs": 1, "ignore_eos": True}
    cramped = run(engine(tiny, kv_cache_tokens=96), ids(41), **params)
    assert cramped.metrics.preemptions > 0
    assert cramped.outputs == run(engine(tiny), ids(41), **params).outputs


def test_between_generating_and_scoring(engine, tiny):
    scoring_equals_generating(engine(tiny), ids(200), 400)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_at_full_size(shape):
    llm = LLM(SHAPES[shape], load_format="dummy", device="cuda", kv_cache_tokens=40_000)
    scoring_equals_generating(llm, ids(4000), 200)
    lengths = [*range(1, 200), 700, 3000]
    params = SamplingParams(seed=0, top_p=0.9, top_k=50, logprobs=2, max_tokens=40)
    prompts = [{"prompt_token_ids": ids(n, seed=n), "cache_salt": "crowd"} for n in lengths]
    crowd = llm.generate(prompts, params, use_tqdm=False)
    assert max(result.metrics.batch_size for result in crowd) >= 128
    for at in 0, 60, 198, 199, 200:
        [one] = llm.generate(prompts[at] | {"cache_salt": "alone"}, params, use_tqdm=False)
        assert one.outputs == crowd[at].outputs


def test_on_real_weights(smol):
    scoring_equals_generating(smol, "The history of the bicycle", 24)
    params = SamplingParams(temperature=0, logprobs=2, max_tokens=12)
    prompts = ["Tea is", *(f"{n} reasons to learn Latin: " * n for n in range(1, 9))]
    crowd = smol.generate(prompts, params, use_tqdm=False)
    assert crowd[0].outputs == smol.generate(prompts[0], params, use_tqdm=False)[0].outputs
