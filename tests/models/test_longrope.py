"""LongRoPE: short factors within the original context, and long ones for all tokens beyond it."""

import functools
import importlib.util

import pytest
import torch
import transformers
from conftest import BACKENDS
from support import VOCABULARY, ids, run, save_tiny
from support.families import CASES, longrope
from support.kv_transfer import HAND_OVER, PARAMS, going_on, lent

from tokenmill import LLM, BeamSearchParams, SamplingParams
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import QueueOrder, Sequence
from tokenmill.engine.speculation.costs import StepCosts
from tokenmill.kv_cache.keys import shorts
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.pool import BlockPool
from tokenmill.text.prompt import Prompt

each_backend = pytest.mark.parametrize("target", BACKENDS, indirect=True)

SHORT = 40
CASE = CASES["phi4, longrope"] | {"original_max_position_embeddings": SHORT}
TEXT = ids(60)  # Prompts share its first blocks, on both sides of the boundary.
FORCED = {"structured_outputs": {"regex": "[a-z]{2}past the end[a-z]{2}"}}
REQUESTS = [
    (30, {"temperature": 0}),
    (SHORT + 1, {"prompt_logprobs": 1}),
    (SHORT - 1, {"n": 3}),
    (SHORT, {"n": 2, "prompt_logprobs": 1}),
    (60, {}),
    (33, FORCED if importlib.util.find_spec("llguidance") else {}),  # A GPU's machine may lack it.
    (33, {"max_tokens": 3}),
]


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("phi"), **CASE)


def table(rows):
    return torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in rows])


def error(got, exact):
    return (got - exact).square().mean().sqrt().item()


def assert_generates_as_transformers(llm, folder):
    """Each token follows from a whole pass over the tokens before it."""

    def theirs(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        short, long = (model(torch.tensor([some])).logits[0] for some in (tokens[:SHORT], tokens))
        logits = torch.cat([short, long[SHORT:-1]]).detach().float()
        return logits.log_softmax(-1)[:, :VOCABULARY]

    asked = {"logprobs": VOCABULARY, "prompt_logprobs": VOCABULARY, "ignore_eos": True}
    result = run(llm, TEXT[:30], max_tokens=20, seed=0, **asked)
    tokens = TEXT[:30] + result.outputs[0].token_ids
    got = table(result.prompt_logprobs[1:] + result.outputs[0].logprobs)
    exact = theirs(torch.float32)
    allowed = 2 * error(theirs(torch.bfloat16), exact)
    for rows in slice(29), slice(29, SHORT), slice(SHORT - 1, SHORT + 1), slice(SHORT, None):
        assert error(got[rows], exact[rows]) <= allowed


@each_backend
def test_a_sequence_has_the_factors_that_transformers_gives_it(engine, phi):
    assert_generates_as_transformers(engine(phi, max_logprobs=VOCABULARY), phi)


def test_so_does_a_gguf_file(tmp_path):
    from support.gguf_files import save_gguf  # A GPU's machine may lack what it imports.

    shape = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32}
    save_tiny(tmp_path, **CASE | shape | longrope(12, partial_rotary_factor=0.75))
    save_gguf(tmp_path, file := tmp_path / "model.gguf", "BF16")
    assert_generates_as_transformers(LLM(file, max_logprobs=VOCABULARY), tmp_path)


@each_backend
def test_an_embedder_takes_each_inputs_own_factors(engine, phi):
    inputs = [TEXT[:SHORT], TEXT[: SHORT + 1]]
    prompts = [{"prompt_token_ids": one} for one in inputs]
    results = engine(phi, runner="pooling").encode(prompts, use_tqdm=False)
    model = transformers.AutoModel.from_pretrained(phi, dtype=torch.float32)
    for one, result in zip(inputs, results, strict=True):
        exact = model(torch.tensor([one])).last_hidden_state[0, -1]
        assert torch.cosine_similarity(torch.tensor(result.outputs.data), exact, 0) > 0.999


@pytest.mark.parametrize(
    ("target", "window"),
    [(BACKENDS[0], 21), ("torch", None), pytest.param("cuda", None, marks=pytest.mark.gpu)],
    indirect=["target"],
)
def test_same_bits_across_the_boundary(engine, window, tmp_path, monkeypatch):
    def generate(llm, requests=REQUESTS):
        usual = {"max_tokens": 16, "logprobs": 2, "seed": 1, "ignore_eos": True}
        prompts = [{"prompt_token_ids": TEXT[:length]} for length, _ in requests]
        params = [SamplingParams(**usual | own) for _, own in requests]
        results = llm.generate(prompts, params, use_tqdm=False)
        metrics[:] = (result.metrics for result in results)
        return [(result.prompt_logprobs, result.outputs) for result in results]

    monkeypatch.setattr(StepCosts, "of", lambda self, rows, drafter=None: 0.001 if drafter else 1.0)
    monkeypatch.setattr("tokenmill.engine.speculation.planner._PAUSE", 0)
    metrics, folder = [], save_tiny(tmp_path, **CASE, sliding_window=window)
    start = functools.partial(engine, folder, speculative="off")
    plain = start(enable_prefix_caching=False, jump_forward=False)
    alone = [generate(plain, [request])[0] for request in REQUESTS]

    llm = start()
    assert generate(llm) == generate(llm) == alone  # The second time, from the prefix cache.
    assert generate(start(max_num_batched_tokens=7, kv_cache_tokens=160)) == alone
    assert sum(one.preemptions for one in metrics) > 0
    for drafter in "self", folder:
        llm = start(speculative=drafter)
        for at in 0, 5:
            assert generate(llm, [REQUESTS[at]]) == [alone[at]]
            assert metrics[0].drafted_tokens > 0


def test_short_and_long_sequences_share_no_blocks(phi):
    llm = LLM(phi)
    cached = [run(llm, TEXT[:n], max_tokens=1).num_cached_tokens for n in (35, 50, SHORT, 60)]
    assert cached == [0, 0, 32, 48]


def test_a_rollback_into_the_short_context_gives_up_the_long_blocks():
    scheduler = Scheduler(cache := KVCacheManager(BlockPool(16), short_context=SHORT), 64, 1)
    scheduler.add(sequence := Sequence(QueueOrder(0, 0), TEXT.copy(), b"root"))
    sequence.advance(scheduler.schedule().counts[sequence], cache)
    assert sequence.span(0, 1).is_long
    shorter = scheduler.truncate(sequence, SHORT)
    assert scheduler.schedule().counts == {shorter: SHORT}
    assert not shorter.span(0, 1).is_long


def test_beams_cross_the_boundary(phi):
    llm, prompt = LLM(phi, max_logprobs=VOCABULARY), TEXT[: SHORT - 2]
    params = BeamSearchParams(beam_width=3, max_tokens=5, ignore_eos=True)
    [result] = llm.beam_search([{"prompt_token_ids": prompt}], params)
    for beam in result.sequences:
        total = 0
        for at in range(len(prompt), len(beam.tokens)):
            [choice] = run(llm, beam.tokens[:at], max_tokens=1, logprobs=VOCABULARY).outputs
            total += choice.logprobs[0][beam.tokens[at]].logprob
        assert beam.cum_logprob == total


@pytest.mark.parametrize(("length", "pulled"), [(SHORT - 3, 32), (SHORT, 0), (60, 48)])
def test_another_engine_goes_on_with_the_same_bits(phi, length, pulled):
    """With the first engine's blocks, as in a split, and without them, as in a failover."""
    first, prompt = LLM(phi), TEXT[:length]
    expected = run(LLM(phi), prompt, **PARAMS).outputs[0].logprobs[1:]
    prefilled = run(first, prompt, **PARAMS, **HAND_OVER)
    with lent(first, prefilled) as source:
        for own, cached in (source, pulled), (None, 0):
            second = LLM(phi)
            [(_, rest)] = second._service.stream([going_on(second, prefilled, own, prompt)])
            assert (rest.outputs[0].logprobs, rest.num_cached_tokens) == (expected, cached)


@pytest.mark.parametrize("length", [SHORT, SHORT + 1])
def test_a_router_has_the_engines_keys(phi, length):
    from tokenmill.router.picker import (
        RoutingRequest,  # It needs msgspec, which a GPU's machine may lack.
    )

    service = (llm := LLM(phi))._service
    run(llm, TEXT[:length], max_tokens=1)
    event_log = service.engine._core._scheduler.cache.full.event_log
    request = service.prepare(Prompt(TEXT[:length]), SamplingParams()).request
    ask = RoutingRequest.of(event_log.model, request, service.engine.limits.short_context)
    assert ask.blocks == shorts(event_log.follow(lambda *_: None))
