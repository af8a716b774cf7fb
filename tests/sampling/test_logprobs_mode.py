"""`logprobs_mode`, against transformers' logits processors."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import VOCABULARY, ids, run
from transformers import generation

from tokenmill import LLM, RequestError
from tokenmill.backends.interface import Draw, SampleRequest
from tokenmill.options import LOGPROBS_MODES

SIZE, USABLE, SEEN = 61, 53, list(range(0, 53, 2))
LOGITS = torch.tensor(np.random.default_rng(0).normal(0, 1.5, (1, SIZE)).astype(np.float32))
PLAIN = Draw(None, {}, 1.0, {}, 1.0, 0.0, 0, 1.0, 7)
DRAWS = [
    PLAIN,
    replace(PLAIN, temperature=0.02),
    replace(PLAIN, temperature=0, top_k=2, bias={3: 2.5}),
    replace(PLAIN, top_p=0.6),
    replace(PLAIN, temperature=1.5, top_k=20, top_p=0.8, min_p=0.02),
    replace(PLAIN, repetition_penalty=1.7, seen=dict.fromkeys(SEEN, 0.0), min_p=0.1),
    replace(PLAIN, allowed=[1, 5, 6, 30, 52], top_k=4),
]


def processed(logits, draw):
    """As in vLLM, a greedy draw has no temperature and no cuts."""
    banned = [id for id in range(logits.shape[1]) if draw.allowed and id not in draw.allowed]
    processors = [
        generation.SuppressTokensLogitsProcessor(banned),
        generation.RepetitionPenaltyLogitsProcessor(draw.repetition_penalty),
    ]
    if draw.bias:
        processors.insert(0, generation.SequenceBiasLogitsProcessor({(3,): draw.bias[3]}))
    if draw.temperature:
        processors += [
            generation.TemperatureLogitsWarper(draw.temperature),
            generation.MinPLogitsWarper(draw.min_p),
            generation.TopKLogitsWarper(draw.top_k or 10**6),
            generation.TopPLogitsWarper(draw.top_p),
        ]
    return generation.LogitsProcessorList(processors)(torch.tensor([SEEN]), logits.clone())[0]


def expected(request):
    logits = LOGITS[0]
    if request.processed and isinstance(request.token, Draw):
        logits = processed(LOGITS[:, :USABLE], request.token)
    elif request.processed:
        logits = logits.where(torch.arange(SIZE) == request.token, -math.inf)
    return (logits if request.logits else logits.log_softmax(0))[:USABLE]


def answers(sampler, device, requests):
    rows = [0] * len(requests)
    if sampler == "native":
        from tokenmill.backends.native.machine import open_machine

        return open_machine(2).sample(LOGITS.numpy(), SIZE, USABLE, rows, requests)
    from tokenmill.backends.torch import kernels, reference
    from tokenmill.backends.torch.sampling import Sampler

    class Head:
        def logits(self, rows):
            return LOGITS.to(device)

    functions = kernels if sampler == "triton" else reference
    results = Sampler(Head(), functions, USABLE, torch.empty(0, device=device)).sample(requests)
    if device == "cuda":
        torch.cuda.synchronize()
    return [one[:4] for one in results()]


@pytest.mark.parametrize(
    ("sampler", "device"),
    [
        *((sampler, "cpu") for sampler in ("native", "reference", "triton")),
        pytest.param("triton", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_each_mode_scores_as_transformers_does(sampler, device):
    requests = [SampleRequest(0, draw, 12, processed=True) for draw in [*DRAWS, 9]]
    requests += [replace(one, logits=True) for one in (*requests[2:5:2], requests[-1])]
    requests += [SampleRequest(0, DRAWS[4], 12, logits=logits) for logits in (True, False)]
    results = answers(sampler, device, requests)
    for request, (token, score, rank, top) in zip(requests, results, strict=True):
        scores = expected(request)
        values, likeliest = scores.topk(min(12, int(scores.isfinite().sum())))
        assert [id for id, _ in top] == likeliest.tolist()
        assert [value for _, value in top] == pytest.approx(values.tolist(), rel=1e-5, abs=1e-5)
        assert score == pytest.approx(scores[token].item(), abs=1e-5)
        assert rank == 1 + (scores > scores[token]).sum()
    assert results[4][0] == results[-1][0]


@pytest.fixture(scope="module")
def llms(tiny):
    return {
        mode: LLM(tiny, logprobs_mode=mode, max_logprobs=1000, speculative="off")
        for mode in LOGPROBS_MODES
    }


def test_a_mode_changes_the_scores_and_the_fingerprint_but_no_token(llms):
    draw = {"temperature": 0.7, "top_k": 30, "top_p": 0.9}
    params = {"max_tokens": 6, "seed": 1, "logprobs": VOCABULARY, "prompt_logprobs": 2, **draw}
    replies = {mode: run(llm, ids(20), **params) for mode, llm in llms.items()}
    assert len({tuple(one.outputs[0].token_ids) for one in replies.values()}) == 1
    assert len({one.system_fingerprint for one in replies.values()}) == 4
    for kind in "logprobs", "logits":
        raw, other = replies[f"raw_{kind}"], replies[f"processed_{kind}"]
        assert raw.prompt_logprobs == other.prompt_logprobs
    assert replies["raw_logits"].prompt_logprobs != replies["raw_logprobs"].prompt_logprobs

    def row(mode):
        listed = replies[mode].outputs[0].logprobs[-1]
        return torch.tensor(
            [listed[id].logprob if id in listed else -math.inf for id in range(VOCABULARY)]
        )

    logits = processed(row("raw_logits")[None], replace(PLAIN, **draw))
    torch.testing.assert_close(row("processed_logits"), logits)
    torch.testing.assert_close(row("processed_logprobs"), logits.log_softmax(0))


@pytest.mark.parametrize("mode", ["processed_logprobs", "processed_logits"])
@pytest.mark.usefixtures("cheap_drafts")
def test_drafts_and_jumps_keep_the_scores(tiny, llms, mode):
    other = LLM(tiny, logprobs_mode=mode, speculative="ngram", jump_forward=False)
    common = {"logprobs": 3, "seed": 2, "temperature": 0.8, "repetition_penalty": 1.1}
    forced = common | {"structured_outputs": {"regex": "[a-z]{2} and then [a-z]{2}"}}
    [choice] = run(llms[mode], ids(9), **forced).outputs
    assert [choice] == run(other, ids(9), **forced).outputs
    [only] = choice.logprobs[5].values()
    assert only.rank == 1
    assert (only.logprob == 0) == (mode == "processed_logprobs")

    repetitive = common | {"allowed_token_ids": [70, 71], "max_tokens": 40}
    drafted = run(other, [70, 71] * 9, **repetitive)
    assert drafted.metrics.accepted_tokens
    assert drafted.outputs == run(llms[mode], [70, 71] * 9, **repetitive).outputs


def test_beams_need_log_probabilities(llms):
    search = {"use_beam_search": True, "n": 2, "max_tokens": 4, "logprobs": 1}
    raw, other = (run(llms[mode], ids(9), **search).outputs for mode in LOGPROBS_MODES[:2])
    assert raw == other
    with pytest.raises(RequestError, match="--logprobs-mode gives logits"):
        run(llms["raw_logits"], ids(9), **search)
