"""LoRA adapters, against PEFT."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from adapters import save_adapter
from conftest import BACKENDS
from safetensors.torch import load_file, save_file
from support import VOCABULARY, edit_json, ids, save_tiny

from tokenmill import LLM, LoRARequest, RequestError, SamplingParams

KINDS = {
    "all": {},
    "some": {"target_modules": ["q_proj", "v_proj", "up_proj"], "r": 5, "lora_alpha": 10},
    "ranks": {"r": 40, "use_rslora": True, "lora_alpha": 2, "rank_pattern": {"k_proj": 3}},
    "last": {
        "layers_to_transform": 1,
        "alpha_pattern": {"down_proj": 20},
        "target_modules": ["o_proj", "down_proj"],
    },
}
TOKENS = ids(70)


@pytest.fixture(scope="module")
def loras(tiny, tmp_path_factory):
    return {
        name: LoRARequest(
            name, seed, save_adapter(tiny, tmp_path_factory.mktemp(name), seed, **own)
        )
        for seed, (name, own) in enumerate(KINDS.items(), 1)
    }


def logprobs(llm, lora):
    params = SamplingParams(max_tokens=0, prompt_logprobs=VOCABULARY)
    [result] = llm.generate({"prompt_token_ids": TOKENS}, params, lora_request=lora, use_tqdm=False)
    assert result.lora_request == lora
    rows = result.prompt_logprobs[1:]
    return torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in rows])


def error(got, exact):
    return (got - exact).square().mean().sqrt().item()


def test_adapters_match_peft_and_differ_from_the_base(engine, tiny, loras):
    def theirs(lora, dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=dtype)
        model = pytest.importorskip("peft").PeftModel.from_pretrained(model, lora.lora_path)
        logits = model(torch.tensor([TOKENS])).logits[0, :-1].detach()
        return logits.float().log_softmax(-1)[:, :VOCABULARY]

    llm = engine(tiny, max_logprobs=VOCABULARY)
    small = engine(tiny, max_logprobs=VOCABULARY, quantization="int8")
    base = logprobs(llm, None)
    for lora in loras.values():
        exact = theirs(lora, torch.float32)
        assert error(logprobs(llm, lora), exact) <= 2 * error(theirs(lora, torch.bfloat16), exact)
        assert error(logprobs(small, lora), exact) < 0.2 * error(base, exact)


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_a_batch_over_four_adapters_has_the_same_bits_as_each_alone(
    engine, tiny, loras, quantization
):
    each = [*loras.values(), None] * 2
    prompts = [{"prompt_token_ids": ids(40) + ids(at, at)} for at in range(len(each))]
    params = SamplingParams(max_tokens=6, seed=3, logprobs=2, n=2, ignore_eos=True)
    plain = engine(
        tiny, quantization=quantization, enable_prefix_caching=False, speculative="off", threads=1
    )
    alone = [
        plain.generate(prompt, params, lora_request=lora, use_tqdm=False)[0].outputs
        for prompt, lora in zip(prompts, each, strict=True)
    ]
    llm = engine(tiny, quantization=quantization, kv_cache_tokens=400, threads=3)
    results = llm.generate(prompts, params, lora_request=each, use_tqdm=False)
    assert [result.outputs for result in results] == alone
    assert max(result.metrics.batch_size for result in results) > 5


@pytest.mark.parametrize("target", BACKENDS, indirect=True)
def test_only_one_adapter_shares_cached_blocks(engine, tiny, loras):
    llm, prompt = engine(tiny, speculative="self"), {"prompt_token_ids": TOKENS}
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
    each = None, loras["all"], loras["some"], loras["all"]
    results = [llm.generate(prompt, params, lora_request=one, use_tqdm=False)[0] for one in each]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 64]
    [plain] = engine(tiny, speculative="off").generate(prompt, params, lora_request=each[1])
    assert results[1].outputs == results[3].outputs == plain.outputs


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        (
            {"intermediate_size": 96},
            {},
            r"layers.0.mlp.down_proj.lora_A.weight has the shape \(8, 96\)",
        ),
        ({"num_hidden_layers": 3}, {}, "layers.2.mlp.down_proj.lora_A.weight is for no matrix"),
        ({}, {"modules_to_save": ["lm_head"]}, "lm_head.weight is for no matrix"),
        ({}, {"use_dora": True}, "use_dora=True"),
        ({}, {"r": 300}, "rank of 300"),
    ],
)
def test_an_adapter_that_does_not_fit(tiny_llm, tmp_path, shape, settings, message):
    folder = save_adapter(save_tiny(tmp_path / "base", **shape), tmp_path / "lora", **settings)
    with pytest.raises(RequestError, match=message):
        tiny_llm.generate("Hi", lora_request=LoRARequest("a", 1, folder))


def test_a_huge_adapter_leaves_its_neighbour_alone(tiny, tmp_path, loras):
    edit_json(save_adapter(tiny, tmp_path) / "adapter_config.json", lora_alpha=1e6)
    llm, params = LLM(tiny), SamplingParams(temperature=0, logprobs=0)
    each = [LoRARequest("huge", 9, tmp_path), loras["some"]]
    _, beside = llm.generate(["Hi"] * 2, params, lora_request=each)
    assert beside.outputs == llm.generate("Hi", params, lora_request=each[1])[0].outputs


def test_an_adapter_trained_on_a_multimodal_checkpoint_fits_its_text_half(
    tiny_llm, loras, tmp_path
):
    lora = loras["ranks"]
    shutil.copytree(lora.lora_path, tmp_path, dirs_exist_ok=True)
    tensors = load_file(Path(lora.lora_path, "adapter_model.safetensors"))
    renamed = {
        name.replace(".layers.", ".language_model.layers."): t for name, t in tensors.items()
    }
    save_file(renamed, tmp_path / "adapter_model.safetensors")
    assert logprobs(tiny_llm, LoRARequest("half", 9, str(tmp_path))).equal(logprobs(tiny_llm, lora))
