"""Any number of tensor shards and pipeline stages gives the bits of one rank."""

import functools

import pytest
from conftest import BACKENDS, INSTRUCTION_SETS
from support import ids, save_tiny
from support.adapters import save_adapter
from support.families import CASES
from support.same_bits import bits
from support.threaded_ranks import use_threaded_ranks

from tokenmill import LoRARequest, SamplingParams

pytestmark = pytest.mark.parametrize("target", BACKENDS, indirect=True)
on_native = pytest.mark.parametrize("target", INSTRUCTION_SETS[-1:], indirect=True)

KINDS = "qwen3", "qwen3_moe", "deepseek_v3", "qwen3_next"  # Dense, expert, latent and hybrid.
PROMPTS = [{"prompt_token_ids": ids(length, length)} for length in (3, 45)]
PARAMS = SamplingParams(n=2, max_tokens=4, logprobs=3, prompt_logprobs=1, seed=1, ignore_eos=True)


@pytest.fixture
def agree(engine, monkeypatch):
    """Checks each layout, as (shards, stages), against one rank. Gives that one's results."""

    def check(model, layouts, ask=None, **options):
        # Threads cannot capture each other's gathers in graphs.
        options = {"threads": 1, "max_num_batched_tokens": 32, "enforce_eager": True} | options
        start = functools.partial(engine, model, kv_cache_tokens=1024, **options)
        ask = ask or (lambda llm: llm.generate(PROMPTS, PARAMS, use_tqdm=False))
        want = bits(ask(start()))
        for shards, stages in layouts:
            with monkeypatch.context() as patch:
                ranks = use_threaded_ranks(patch, shards, stages)
                assert bits(ask(start())) == want, (shards, stages)
                assert len(ranks) == shards * stages
        return want

    return check


@pytest.mark.parametrize("case", KINDS)
def test_each_kind_of_model_in_each_layout(agree, family, case):
    agree(family(case), [(2, 1), (3, 1), (4, 1), (1, 2), (2, 2)])


@pytest.mark.slow
@pytest.mark.parametrize("case", [*CASES, "mixed"])
def test_every_family(agree, family, case):
    stages = 1 if "shared" in case else 2
    agree(family(case), [(3, 1), (4, stages)])
