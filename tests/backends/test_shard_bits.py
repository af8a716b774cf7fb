"""Any number of tensor shards and pipeline stages gives the bits of one rank."""

import functools

import pytest
from conftest import BACKENDS
from support import ids, save_tiny
from support.adapters import save_adapter
from support.families import CASES
from support.pictures import asking, file, picture, save_vlm
from support.same_bits import bits
from support.threaded_ranks import use_threaded_ranks

from tokenmill import LoRARequest, SamplingParams

pytestmark = pytest.mark.parametrize("target", BACKENDS, indirect=True)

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


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("case", ["llama, tied, no GQA", "qwen3_next"])
def test_quantised_at_the_start(agree, family, case, quantization):
    agree(family(case), [(3, 2)], quantization=quantization)


@pytest.mark.parametrize("kind", ["gguf", "gptq", "fp8"])
def test_a_quantised_checkpoint(agree, tmp_path, kind):
    from support.gguf_files import WIDE, save_gguf
    from support.packers import fp8, in_words

    model = save_tiny(tmp_path, **WIDE)
    if kind == "gguf":
        kinds = {"v_proj": "Q6_K", "o_proj": "Q8_0", "down_proj": "IQ4_XS"}
        model = tmp_path / "model.gguf"
        save_gguf(tmp_path, model, lambda name: kinds.get(name.split(".")[-2], "Q4_K"))
    else:
        fp8(model) if kind == "fp8" else in_words(model, kind, act_order=True)
    agree(model, [(3, 2)])


def test_random_weights(agree, tiny):
    agree(tiny, [(2, 1)], load_format="dummy")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters(agree, tiny, tmp_path):
    kinds = [
        {},
        {"target_modules": ["embed_tokens", "v_proj", "lm_head"]},
        {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["lm_head"], "modules_to_save": ["input_layernorm", "norm", "up_proj"]},
    ]
    loras = [
        LoRARequest(str(at), at, save_adapter(tiny, tmp_path / str(at), at, **kind))
        for at, kind in enumerate(kinds, 1)
    ]

    def ask(llm):
        return llm.generate(PROMPTS[:1] * 5, PARAMS, lora_request=[*loras, None], use_tqdm=False)

    assert len({str(one) for one in agree(tiny, [(3, 2)], ask)}) == 5


@pytest.mark.usefixtures("cheap_drafts")
def test_drafts(agree, tiny):
    def ask(llm):
        params = SamplingParams(max_tokens=24, logprobs=1, allowed_token_ids=[1, 2], seed=0)
        results = llm.generate({"prompt_token_ids": [1, 2, 2, 1, 1] * 4}, params, use_tqdm=False)
        assert results[0].metrics.accepted_tokens
        return results

    agree(tiny, [(2, 2)], ask, speculative="ngram")


def test_an_image(agree, tmp_path):
    chat = asking("What is it?", file(picture((32, 32))))
    agree(save_vlm(tmp_path), [(2, 2)], lambda llm: llm.chat(chat, PARAMS, use_tqdm=False))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_family(agree, family, case):
    is_one_stage = case in ("gemma4, shared KV", "glm_moe_dsa, a shared indexer")
    agree(family(case), [(2, 1), (3, 1 if is_one_stage else 2)])
