"""LoRA adapters, against PEFT."""

import functools
import shutil
from pathlib import Path

import pytest
import torch
from conftest import BACKENDS
from safetensors.torch import load_file, save_file
from support import VOCABULARY, edit_json, ids, save_tiny
from support.adapter_logprobs import TOKENS, logprobs
from support.adapters import peft_logprobs, save_adapter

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
    "ends": {"target_modules": ["embed_tokens", "v_proj", "lm_head"]},
    "saved ends": {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    "saved layers": {
        "target_modules": ["q_proj", "lm_head"],
        "modules_to_save": ["input_layernorm", "norm", "up_proj"],
    },
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def loras(tiny, tmp_path_factory):
    return {
        name: LoRARequest(
            name, seed, save_adapter(tiny, tmp_path_factory.mktemp(name), seed, **own)
        )
        for seed, (name, own) in enumerate(KINDS.items(), 1)
    }


def error(got, exact):
    return (got - exact).square().mean().sqrt().item()


@functools.cache
def reference(base, folder):
    """PEFT's float32 result, and twice the error that it makes in bf16."""
    exact = peft_logprobs(base, folder, TOKENS, torch.float32)
    return exact, 2 * error(peft_logprobs(base, folder, TOKENS, torch.bfloat16), exact)


def test_adapters_match_peft_and_differ_from_the_base(engine, tiny, loras):
    llm = engine(tiny, max_logprobs=VOCABULARY)
    small = engine(tiny, max_logprobs=VOCABULARY, quantization="int8")
    base = logprobs(llm, None)
    for lora in loras.values():
        exact, allowed = reference(tiny, lora.lora_path)
        assert error(logprobs(llm, lora), exact) <= allowed
        assert error(logprobs(small, lora), exact) < 0.2 * error(base, exact)


SOME = TOKENS[:30:2]
TIED = "llama, tied, no GQA"
WHOLE = [
    (TIED, {"modules_to_save": ["lm_head", "norm"]}),
    (TIED, {"modules_to_save": ["embed_tokens"]}),
    (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    (TIED, {"target_modules": ["lm_head"], "trainable_token_indices": SOME}),
    (TIED, {"trainable_token_indices": {"embed_tokens": SOME, "lm_head": [*range(50)]}}),
    ("llama", {"trainable_token_indices": SOME}),
    ("llama, biases", {"bias": "all"}),
    ("gemma3", {"target_modules": ["embed_tokens"], "modules_to_save": ["q_norm", "lm_head"]}),
    ("gpt2", {"target_modules": ["wte", "wpe"], "modules_to_save": ["c_proj", "ln_f"]}),
    ("qwen3_5", {"modules_to_save": ["linear_attn"]}),
]


@pytest.mark.parametrize(("case", "settings"), WHOLE)
def test_whole_tensors_match_peft_on_both_backends(family, case, settings, tmp_path):
    save_adapter(family(case), tmp_path, **{"target_modules": ["o_proj"]} | settings)
    exact, allowed = reference(family(case), tmp_path)
    for backend in "native", "torch":
        llm = LLM(family(case), backend=backend, device="cpu", max_logprobs=VOCABULARY)
        assert error(logprobs(llm, LoRARequest("one", 1, tmp_path)), exact) <= allowed


def test_a_saved_copy_of_the_base_counts_only_if_it_differs(family, tmp_path):
    """PEFT loads such a copy into the base's tensor, and so into a tied head too."""
    llm = LLM(family(TIED), max_logprobs=VOCABULARY)
    save_adapter(family(TIED), tmp_path, target_modules=["lm_head"])
    same = llm._service._adapters(LoRARequest("same", 1, tmp_path))
    assert same.head is same.embedding is None
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file(
        {name: t * 1.5 if "base_layer" in name else t * 1 for name, t in tensors.items()}, file
    )
    exact, allowed = reference(family(TIED), tmp_path)
    assert error(logprobs(llm, LoRARequest("other", 2, tmp_path)), exact) <= allowed


@pytest.mark.parametrize("target", BACKENDS, indirect=True)
def test_rows_that_run_apart_keep_their_own_routes(engine, family, tmp_path):
    folder = family("qwen2_moe")
    save_adapter(folder, tmp_path, target_modules=["q_proj"], modules_to_save=["shared_expert"])
    llm, each = engine(folder, speculative="off"), [LoRARequest("one", 1, tmp_path), None]
    params = SamplingParams(max_tokens=4, seed=0, routed_experts=True, logprobs=0)
    alone = [llm.generate("Hello", params, lora_request=one)[0].outputs for one in each]
    assert [r.outputs for r in llm.generate(["Hello"] * 2, params, lora_request=each)] == alone
    assert alone[0] != alone[1]


def test_an_adapter_in_pytorchs_format(tiny_llm, loras, tmp_path):
    shutil.copy(Path((lora := loras["ends"]).lora_path, "adapter_config.json"), tmp_path)
    tensors = load_file(Path(lora.lora_path, "adapter_model.safetensors"))
    torch.save(tensors, tmp_path / "adapter_model.bin")
    assert logprobs(tiny_llm, LoRARequest("old", 9, tmp_path)).equal(logprobs(tiny_llm, lora))


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_a_batch_over_many_adapters_has_the_same_bits_as_each_alone(
    engine, tiny, loras, quantization
):
    each = [*loras.values(), None, loras["saved layers"], loras["all"]]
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
    each = None, loras["saved ends"], loras["some"], loras["saved ends"]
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
        ({"num_hidden_layers": 3}, {}, "layers.2.mlp.down_proj.lora_A.weight is for no tensor"),
        ({"vocab_size": 305}, {"modules_to_save": ["lm_head"]}, "vocabulary was resized"),
        ({"vocab_size": 305}, {"trainable_token_indices": [304]}, "among its 301 tokens"),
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
