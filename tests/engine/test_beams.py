"""Beam search, against transformers."""

import pytest
import torch
import transformers
from conftest import BACKENDS
from support import SMOL, ids, run

from tokenmill import LLM, BeamSearchParams, RequestError, SamplingParams

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
SEARCH = {"use_beam_search": True, "n": 4, "max_tokens": 24, "logprobs": 2}


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.mark.parametrize(
    ("prompt", "width", "penalty"),
    [
        ("def fibonacci(n):", 3, 1.0),
        (CHAT.format("What is 2 + 2?"), 4, 1.0),  # These end at different lengths.
        (CHAT.format("What is the capital of Japan?"), 3, 0.0),
        (CHAT.format("Say hello."), 2, 2.0),
    ],
)
def test_the_beams_are_those_of_transformers(smol, reference, prompt, width, penalty):
    """Rounding can turn a near-tie. So all beams are compared on our probabilities."""

    def theirs(*processors):
        tokens = smol._service.tokenizer.encode(prompt)
        made = reference.generate(
            torch.tensor([tokens]),
            num_beams=width,
            num_return_sequences=width,
            length_penalty=penalty,
            max_new_tokens=12,
            output_scores=True,
            return_dict_in_generate=True,
            logits_processor=list(processors),
        )
        lengths = (made.beam_indices >= 0).sum(1).tolist()
        beams = zip(made.sequences.tolist(), made.sequences_scores.tolist(), lengths, strict=True)
        return [(row[: len(tokens) + n], score * n**penalty) for row, score, n in beams]

    def our_probabilities(beams, scores):
        scores = torch.full_like(scores, -1e9)
        for row, tokens in zip(scores, beams.tolist(), strict=True):
            [top] = run(smol, tokens, max_tokens=1, temperature=0, logprobs=20).outputs[0].logprobs
            row[list(top)] = torch.tensor([one.logprob for one in top.values()])
        return scores

    [result] = smol.beam_search(prompt, BeamSearchParams(width, 12, length_penalty=penalty))
    ours = [(beam.tokens, beam.cum_logprob) for beam in result.sequences]
    assert ours == [
        (t, pytest.approx(logprob, abs=1e-4)) for t, logprob in theirs(our_probabilities)
    ]
    best, logprob = theirs()[0]
    assert ours[0] == (best, pytest.approx(logprob, abs=0.3))
    for beam in result.sequences:
        assert beam.text.startswith(prompt)
        assert beam.finish_reason == ("stop" if beam.tokens[-1] == 2 else "length")


@pytest.mark.parametrize("target", BACKENDS, indirect=True)
def test_same_bits_among_other_traffic_and_under_preemption(engine, tiny):
    prompts = [{"prompt_token_ids": ids(count, count)} for count in (40, 16, 5, 31)]
    sampled = SamplingParams(seed=1, max_tokens=40, n=2, logprobs=1, ignore_eos=True)
    params = [SamplingParams(**SEARCH), sampled, SamplingParams(**SEARCH | {"n": 7}), sampled]
    plain = engine(tiny, speculative="off", enable_prefix_caching=False)
    alone = [plain.generate(*each, use_tqdm=False)[0] for each in zip(prompts, params, strict=True)]
    crowd = engine(tiny, speculative="self").generate(prompts, params, use_tqdm=False)
    small = engine(tiny, kv_cache_tokens=112, max_num_batched_tokens=9)
    cramped = small.generate(prompts, params, use_tqdm=False)
    assert crowd[0].metrics.batch_size == 4 + 2 + 7 + 2
    assert cramped[0].metrics.preemptions + cramped[2].metrics.preemptions > 0
    for results in crowd, cramped:
        assert [result.outputs for result in results] == [result.outputs for result in alone]
    small.shutdown()
    assert small._service.engine._core.stats().used_blocks == 0

    for beam in alone[0].outputs:
        scored = run(plain, ids(40, 40) + beam.token_ids, max_tokens=0, prompt_logprobs=2)
        assert scored.prompt_logprobs[40:] == beam.logprobs


def test_one_beam_is_greedy(tiny_llm):
    beam = run(tiny_llm, ids(9), **SEARCH | {"n": 1, "ignore_eos": True})
    greedy = run(tiny_llm, ids(9), temperature=0, max_tokens=24, logprobs=2, ignore_eos=True)
    assert beam.outputs == greedy.outputs


def test_stop_tokens_end_beams_but_not_before_min_tokens(tiny_llm):
    stops = list(range(0, 256, 2))
    search = SEARCH | {"stop_token_ids": stops, "length_penalty": 0, "ignore_eos": True}
    for least in 0, 6:
        beams = run(tiny_llm, ids(9), min_tokens=least, **search).outputs
        assert len(beams) == 4
        for beam in beams:
            assert beam.stop_reason == beam.token_ids[-1]
            assert least < len(beam.token_ids) <= least + 2
            assert not set(beam.token_ids[:-1]) & set(stops)


def test_beams_stop_at_the_context(tiny):
    beams = run(LLM(tiny, max_model_len=32), ids(28), **SEARCH | {"max_tokens": None}).outputs
    assert [(len(beam.token_ids), beam.finish_detail) for beam in beams] == [(4, "context")] * 4


@pytest.mark.parametrize(
    ("field", "value"),
    [("n", 65), ("stop", "."), ("repetition_penalty", 1.2), ("length_penalty", float("nan"))],
)
def test_what_a_search_cannot_heed_is_refused(field, value):
    with pytest.raises(RequestError) as refused:
        SamplingParams(**SEARCH | {field: value})
    assert refused.value.param == field


def test_a_width_past_the_limit_is_refused(tiny_llm):
    with pytest.raises(RequestError, match=r"beam_width.*64"):
        tiny_llm.beam_search("a", BeamSearchParams(65, 4))
