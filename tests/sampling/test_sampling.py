"""The sampler, against transformers' logits processors."""

import numpy as np
import pytest
import torch
from support import EOS, VOCABULARY, ids, run
from transformers import generation

from tokenmill import RequestError, SamplingParams
from tokenmill.backends.interface import SampleRequest
from tokenmill.backends.torch import reference
from tokenmill.sampling.finish import Limits
from tokenmill.sampling.sampling_state import SamplingState

SIZE, DRAWS = 53, 20_000
LOGITS = np.random.default_rng(0).normal(0, 1.5, (1, SIZE)).astype(np.float32)
PROMPT = list(range(0, SIZE, 2))
LIMITS = Limits(10**6, None, SIZE, 20, frozenset())


def chances(params):
    logits = torch.tensor(LOGITS)
    for token, bias in (params.logit_bias or {}).items():
        logits[0, token] += bias
    if params.allowed_token_ids:
        logits[0, [t for t in range(SIZE) if t not in params.allowed_token_ids]] = -torch.inf
    for processor in (
        generation.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        generation.TemperatureLogitsWarper(params.temperature),
        generation.MinPLogitsWarper(params.min_p),
        generation.TopKLogitsWarper(params.top_k if params.top_k > 0 else SIZE),
        generation.TopPLogitsWarper(params.top_p),
    ):
        logits = processor(torch.tensor([PROMPT]), logits)
    return logits[0].double().softmax(-1).numpy()


def drawn(target, draws):
    requests, rows = [SampleRequest(0, draw, 0) for draw in draws], [0] * len(draws)
    if target == "torch":
        results = reference.sample(torch.tensor(LOGITS), SIZE, rows, requests).tolist()
    elif target == "cuda":
        from tokenmill.backends.torch import kernels

        results = kernels.sample(torch.tensor(LOGITS).cuda(), SIZE, rows, requests).tolist()
    else:
        from tokenmill.backends.native.machine import open_machine

        results = open_machine(2).sample(LOGITS, SIZE, SIZE, rows, requests)
    return [int(token) for token, *_ in results]


def assert_drawn_from(tokens, expected):
    counts, draws = np.bincount(tokens, minlength=SIZE), len(tokens)
    possible = expected > 0
    assert counts[~possible].sum() == 0
    chi_square = ((counts - draws * expected)[possible] ** 2 / (draws * expected[possible])).sum()
    freedom = possible.sum() - 1
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_k": -1},
        {"temperature": 3.0, "top_k": 7},
        {"top_p": 0.6},
        {"top_p": 0.97},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
        {"repetition_penalty": 1.7, "logit_bias": {3: 2.5, 4: -1.0}},
        {"allowed_token_ids": [1, 5, 6, 30, 52], "top_k": 4},
    ],
    ids=str,
)
def test_the_distribution_over_seeds(target, settings):
    params, count = SamplingParams(**settings), DRAWS // 8 if target == "torch" else DRAWS
    draws = [SamplingState(params, PROMPT, seed, LIMITS, None).draw() for seed in range(count)]
    assert_drawn_from(drawn(target, draws), chances(params))


def test_the_backends_draw_with_the_same_noise(isa):
    params = SamplingParams(top_p=0.9)
    draws = [SamplingState(params, PROMPT, seed, LIMITS, None).draw() for seed in range(200)]
    assert drawn(isa, draws) == drawn("torch", draws)


def test_the_distribution_over_positions():
    params = SamplingParams(max_tokens=None)
    state, draws = SamplingState(params, PROMPT, 0, LIMITS, None), []
    for _ in range(DRAWS):
        draws.append(state.draw())
        state.advance(0)
    assert_drawn_from(drawn("native", draws), chances(params))


def test_presence_and_frequency_penalties_follow_openais_formula(llm):
    penalties = {"presence_penalty": 0.4, "frequency_penalty": -0.15}
    [choice] = run(
        llm, ids(9), temperature=0, max_tokens=60, logprobs=VOCABULARY, **penalties
    ).outputs
    penalised = 0
    for at, scores in enumerate(choice.logprobs):
        earlier = choice.token_ids[:at]
        adjusted = {
            token: score.logprob - 0.4 * (token in earlier) + 0.15 * earlier.count(token)
            for token, score in scores.items()
        }
        assert choice.token_ids[at] == max(adjusted, key=adjusted.get)
        penalised += scores[choice.token_ids[at]].rank > 1
    assert penalised


def test_log_probabilities_are_the_models_own(llm):
    plain = run(llm, ids(9), max_tokens=1, logprobs=VOCABULARY).outputs[0].logprobs[0]
    fields = {"temperature": 0.3, "logit_bias": {5: 100}, "repetition_penalty": 2}
    [forced] = run(llm, ids(9), max_tokens=1, logprobs=0, **fields).outputs
    assert forced.logprobs == [{5: plain[5]}]
    assert forced.cumulative_logprob == plain[5].logprob


def test_ids_past_the_tokenizer_are_never_sampled(llm):
    result = run(llm, ids(4), temperature=100, n=16, max_tokens=200, ignore_eos=True, seed=0)
    assert max(max(choice.token_ids) for choice in result.outputs) == VOCABULARY - 1


def test_min_tokens_holds_off_the_end_token(llm):
    [choice] = run(llm, ids(4), logit_bias={EOS: 100}, min_tokens=5).outputs
    assert choice.token_ids.index(EOS) == 5
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)
    with pytest.raises(RequestError, match="min_tokens"):
        run(llm, ids(4), allowed_token_ids=[EOS], min_tokens=1)


def test_ignore_eos_and_skip_special_tokens(llm):
    params = {"logit_bias": {EOS: 100}, "ignore_eos": True, "max_tokens": 2}
    assert run(llm, ids(4), **params).outputs[0].text == ""
    assert run(llm, ids(4), **params, skip_special_tokens=False).outputs[0].text == "</s></s>"


@pytest.mark.parametrize(("include", "text"), [(False, ""), (True, "!")])
def test_a_stop_token(llm, include, text):
    params = {"logit_bias": {0: 100}, "stop_token_ids": [0], "include_stop_str_in_output": include}
    [choice] = run(llm, ids(4), **params).outputs
    assert (choice.token_ids, choice.text, choice.stop_reason) == ([0], text, 0)
