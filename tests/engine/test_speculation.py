"""Drafters change how many steps a reply takes, and nothing else."""

import importlib.util
import logging
import random

import pytest
from conftest import BACKENDS
from support import SMOL, edit_json, ids, run, save_tiny
from support.speculation import (
    FEATURES,
    PROMPTS,
    RECORD,
    core,
    each_feature,
)

from tokenmill import LLM, SamplingParams, SetupError
from tokenmill.engine.speculation.costs import StepCosts
from tokenmill.engine.speculation.drafter import DraftToken

each_backend = pytest.mark.parametrize("target", BACKENDS, indirect=True)

RECORD |= {"type": "object", "required": ["fixed key", "text"]}
if not importlib.util.find_spec("llguidance"):  # A GPU's machine may lack it.
    FEATURES = {name: own for name, own in FEATURES.items() if "structured_outputs" not in own}
PROMPTS[0] = {"prompt_token_ids": ids(250)}  # Its drafts cross a segment's end.
PLAIN = {}

pytestmark = pytest.mark.usefixtures("cheap_drafts")


@pytest.fixture(params=["ngram", "self", "model"])
def drafter(request, tiny):
    """As a draft model, the target's folder is quantised and has a cache of its own."""
    return tiny if request.param == "model" else request.param


def bits(results):
    return [(result.prompt_logprobs, result.outputs) for result in results]


@pytest.fixture
def plain(engine, tiny, target):
    if target not in PLAIN:
        PLAIN[target] = each_feature(engine(tiny, speculative="off"))
    return PLAIN[target]


@each_backend
def test_same_bits_under_each_feature(engine, tiny, drafter, plain):
    llm = engine(tiny, speculative=drafter)
    assert bits(each_feature(llm)) == bits(plain)
    again = each_feature(llm)  # From the prefix cache, and with answers for ngram to find.
    assert bits(again) == bits(plain)
    assert again[0].num_cached_tokens == 240
    for name, result, unaided in zip(FEATURES, again, plain, strict=True):
        assert result.metrics.accepted_tokens > 0, name
        assert result.metrics.steps < unaided.metrics.steps, name
    assert not any(result.metrics.drafted_tokens for result in plain)


@each_backend
def test_same_bits_under_preemption_and_no_block_is_lost(engine, tiny, drafter, plain):
    llm = engine(tiny, speculative=drafter, kv_cache_tokens=336, max_num_batched_tokens=48)
    results = each_feature(llm)
    assert bits(results) == bits(plain)
    assert sum(result.metrics.preemptions for result in results) > 0
    assert sum(result.metrics.drafted_tokens for result in results) > 0
    llm.shutdown()
    [drafter] = core(llm)._planner._drafters
    for cache in core(llm)._scheduler.cache, getattr(drafter, "_cache", None):
        pool = cache and cache.full
        assert not pool or pool.free == pool.size


@each_backend
@pytest.mark.parametrize("temperature", [0, 1])
def test_same_bits_under_a_thinking_budget(engine, tiny, drafter, temperature):
    def think(llm):
        params = SamplingParams(
            temperature=temperature, seed=1, max_tokens=100, thinking_token_budget=5, logprobs=1
        )
        params.allowed_token_ids, params.ignore_eos = list(range(94)), True
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>"}]
        return llm.chat(messages, params, use_tqdm=False, continue_final_message=True)[0]

    plain = think(engine(tiny, speculative="off", reasoning_parser="think"))
    assert 5 < plain.outputs[0].reasoning_tokens < 90
    llm = engine(tiny, speculative=drafter, reasoning_parser="think")
    first, second = think(llm), think(llm)
    assert first.outputs == second.outputs == plain.outputs
    assert second.metrics.accepted_tokens > 20


def test_same_bits_when_a_loop_is_retried(tiny, drafter):
    params = {"loop_guard": "retry", "logit_bias": {32: 11}, "max_tokens": 420, "logprobs": 1}
    plain = run(LLM(tiny, speculative="off"), ids(30), seed=0, n=2, **params)
    assert plain.metrics.steps > len(plain.outputs[0].token_ids) + 70
    drafted = run(LLM(tiny, speculative=drafter), ids(30), seed=0, n=2, **params)
    assert drafted.outputs == plain.outputs
    assert drafted.metrics.accepted_tokens > 100


class Oracle:
    """A drafter that knows the answer, and lies now and then."""

    def __init__(self, tokens, pool):
        self.tokens, self.pool, self.rng = tokens, pool, random.Random(0)
        self.observed, self.spare_blocks = [], []

    def observe(self, computed):
        for sequence, rows in computed.items():
            self.observed += range(sequence.computed - len(rows), sequence.computed)

    def propose(self, drafts):
        [draft] = drafts
        if draft.proposed:
            return [[]]
        sequence = draft.sequence
        self.spare_blocks.append(self.pool.size - self.pool.free - len(sequence.tokens) // 16 - 1)
        coming = self.tokens[len(sequence.tokens) :]
        return [[DraftToken(token ^ (self.rng.random() < 0.2), 0, 1.0) for token in coming]]

    def forget(self, sequence):
        pass


@each_backend
def test_a_drafter_sees_each_kept_row_and_its_mistakes_hold_no_blocks(engine, tiny):
    params = {"seed": 3, "max_tokens": 90, "ignore_eos": True, "logprobs": 1}
    plain = run(engine(tiny, speculative="off"), ids(9), **params)
    tokens, llm = ids(9) + plain.outputs[0].token_ids, engine(tiny, speculative="ngram")
    oracle = core(llm)._planner._drafters[0] = Oracle(tokens, core(llm)._scheduler.cache.full)
    result = run(llm, ids(9), **params)
    assert result.outputs == plain.outputs
    assert 40 < result.metrics.accepted_tokens < result.metrics.drafted_tokens
    assert result.metrics.steps + result.metrics.accepted_tokens == 90
    assert set(oracle.spare_blocks) == {0}
    assert oracle.observed == list(range(len(oracle.observed)))
    assert len(oracle.observed) > 80


def test_a_drafter_shares_the_noise(tiny):
    """With all 258 tokens about equally likely, noise of its own would almost never agree."""
    llm = LLM(tiny, speculative="self")
    metrics = run(llm, ids(9), temperature=50, seed=0, max_tokens=100, ignore_eos=True).metrics
    assert metrics.accepted_tokens > 70


def test_outputs_are_not_shared_across_salts(tiny):
    def accepted(salt):
        prompt = {"prompt_token_ids": ids(9), "cache_salt": salt}
        return run(llm, prompt, seed=0, max_tokens=60, ignore_eos=True).metrics.accepted_tokens

    llm = LLM(tiny, speculative="ngram")
    assert max(accepted("a"), accepted("b"), accepted(None)) < 5
    assert min(accepted("a"), accepted("b"), accepted(None)) > 40


def test_a_prediction_feeds_ngram(tiny):
    params = {"seed": 0, "max_tokens": 60, "allowed_token_ids": list(range(90))}
    plain = run(LLM(tiny, speculative="ngram"), ids(9), **params)
    text = plain.outputs[0].text
    predicted = run(LLM(tiny), ids(9), prediction=f"{text[:30]}?{text[31:]}", **params)
    assert predicted.outputs == plain.outputs
    assert plain.metrics.accepted_tokens < 5 < 40 < predicted.metrics.accepted_tokens


def test_nothing_is_drafted_where_rows_are_dear(tiny, drafter, monkeypatch):
    monkeypatch.setattr(
        StepCosts, "of", lambda self, rows, drafter=None: rows / (9 if drafter else 1)
    )
    llm = LLM(tiny, speculative=drafter)
    assert not any(r.metrics.drafted_tokens for _ in range(2) for r in each_feature(llm))


def test_a_poor_drafter_is_asked_less(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(StepCosts, "of", lambda self, rows, drafter=None: 0.2 if drafter else 1.0)
    stranger = save_tiny(tmp_path, num_hidden_layers=1, hidden_size=48)
    good, poor = (
        run(LLM(tiny, speculative=name), ids(9), temperature=0, repetition_penalty=2, max_tokens=99)
        for name in (tiny, stranger)
    )
    assert good.outputs == poor.outputs
    drafts_a_step = [one.metrics.drafted_tokens / one.metrics.steps for one in (good, poor)]
    assert drafts_a_step[0] > 1 > 0.4 > drafts_a_step[1]


def test_costs_follow_the_sizes_and_not_the_machine(monkeypatch):
    monkeypatch.undo()
    costs = StepCosts()
    assert costs.of(1) == 0
    for seconds in 9, 1, 1, *[2] * 30:  # A cold start, and then a busy neighbour.
        costs.record(1, seconds)
    presumed = costs.of(8) / costs.of(1)
    assert 1 < presumed < 2
    for _ in range(40):
        costs.record(8, 2.2)
        costs.record(1, 2)
        costs.record(1, 0.5, "drafter")
    assert costs.of(8) / costs.of(1) == pytest.approx(1.1, rel=0.05)
    assert costs.of(1, "drafter") / costs.of(1) == pytest.approx(0.25, rel=0.05)
    for _ in range(600):
        costs.record(1, 2)
    assert (costs.of(8) / costs.of(1), costs.of(1, "drafter")) == (pytest.approx(presumed), 0)


def test_auto_takes_the_copy_once_it_is_on_disk_and_fits(tmp_path, caplog):
    def start(**arguments):
        caplog.clear()
        return [type(one).__name__ for one in core(LLM(model, **arguments))._planner._drafters]

    caplog.set_level(logging.INFO, "tokenmill")
    model = save_tiny(tmp_path)
    assert start() == ["NgramDrafter"]
    assert "--speculative self" in caplog.text
    assert start(speculative="self") == ["SelfDrafter"]
    assert start() == ["NgramDrafter", "SelfDrafter"]
    assert "--speculative self" not in caplog.text
    assert start(memory="550KB") == start(quantization="int4") == ["NgramDrafter"]


def test_a_draft_model_with_another_vocabulary_is_refused(tiny, tmp_path):
    with pytest.raises(SetupError, match=f"{SMOL}.*49,152.*vocabulary.*{tiny}.*258"):
        LLM(tiny, speculative=SMOL)
    file = save_tiny(tmp_path) / "tokenizer.json"
    file.write_text(file.read_text().replace('"a": 64', '"a": 65').replace('"b": 65', '"b": 64'))
    with pytest.raises(SetupError, match=f"{tmp_path}.*another vocabulary.*{tiny}"):
        LLM(tiny, speculative=tmp_path)


def test_a_draft_model_with_a_shorter_context_stops_drafting(tiny, tmp_path):
    edit_json(save_tiny(tmp_path) / "config.json", max_position_embeddings=40)
    params = {"seed": 0, "max_tokens": 60, "ignore_eos": True}
    result = run(LLM(tiny, speculative=tmp_path), ids(20), **params)
    assert result.outputs == run(LLM(tiny, speculative="off"), ids(20), **params).outputs
    assert 0 < result.metrics.accepted_tokens <= 20


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"speculative": "./ngarm"}, "auto, off, ngram, self or mtp"),
        ({"speculative": 3}, "speculative must be"),
        ({"speculative": "self", "quantization": "int4"}, "about that small already"),
        ({"speculative": "self", "memory": "550KB"}, "leave --speculative out"),
    ],
)
def test_a_drafter_that_cannot_start(tiny, arguments, named):
    with pytest.raises(SetupError, match=named):
        LLM(tiny, **arguments)


@pytest.mark.parametrize("target", BACKENDS[-2:], indirect=True)
def test_a_backend_that_runs_ahead_learns_what_a_step_costs(engine, tiny, monkeypatch):
    monkeypatch.setattr(
        StepCosts, "of", lambda self, rows, by=None: not by and bool(self._sizes[None])
    )
    llm = engine(tiny, speculative="ngram")
    result = run(llm, [5] * 8, temperature=0, max_tokens=40, allowed_token_ids=[5])
    assert result.metrics.accepted_tokens > 10
