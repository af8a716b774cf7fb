"""GGUF tensors against the `gguf` package, and GGUF models against their safetensors."""

import tracemalloc

import httpx2
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from support import BOS, EOS, run, save_tiny, serving
from support.families import CASES, ORIGINAL, rope
from support.gguf_files import HALVES, IN_BF16, WIDE, logprobs, save_gguf, weights_of
from support.published import assert_held_on_torch

from tokenmill import LLM, SamplingParams, SetupError
from tokenmill.bench.runner import read_graph
from tokenmill.weights.gguf.tensor import GgufTensor


def test_a_tensor_is_read_in_slices_in_any_order(tmp_path):
    shape, head = (96 * 170, 1024), 96
    blocks = np.random.default_rng(0).integers(0, 64, (shape[0], 32 * 18), np.uint8)
    blocks.tofile(tmp_path / "blocks")
    scales = blocks[:, :2].copy().view(np.float16).reshape(-1, head)
    order = np.arange(shape[0]).reshape(-1, head)[:, ::-1].ravel()
    tensor = GgufTensor(tmp_path / "blocks", 0, "Q4_0", shape).take(order)
    tracemalloc.start()
    got = np.concatenate([codes.scales[:, 0].copy() for _, codes in tensor.codes()])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(got, scales[:, ::-1].ravel())
    assert peak < blocks.nbytes * 0.75


SAME = ["llama, biases", "llama, tied, no GQA", "llama, linear", "llama, yarn"]
MODELS = {name: CASES[name] for name in (*SAME, "mistral", "qwen2", "qwen3", "smollm3")}
MODELS["llama, tuned yarn"] = rope("yarn", beta_fast=8.0, attention_factor=1.5, **ORIGINAL)


@pytest.mark.parametrize("case", MODELS)
def test_a_model_gives_the_bits_of_its_safetensors(case, tmp_path):
    save_gguf(save_tiny(tmp_path, **MODELS[case]), tmp_path / "model.gguf", "BF16")
    assert np.array_equal(logprobs(tmp_path / "model.gguf"), logprobs(tmp_path))


def test_layers_without_rotary_follow_the_file(tmp_path):
    folder = save_tiny(tmp_path, "smollm3", no_rope_layers=[0, 1])
    values = {"smollm3.attention.rope_pattern": [False, True]}
    save_gguf(folder, tmp_path / "model.gguf", values=values)
    assert np.array_equal(logprobs(tmp_path / "model.gguf", IN_BF16), logprobs(folder))


def test_llama_3s_rope_comes_from_a_tensor(tmp_path):
    folder = save_tiny(tmp_path, **CASES["llama, llama3"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    scaled = model.model.rotary_emb.inv_freq.numpy()
    divisors = (5000.0 ** -(np.arange(12) / 12) / scaled).astype(np.float32)
    assert divisors.max() == pytest.approx(4)
    save_gguf(folder, file := tmp_path / "model.gguf", extra={"rope_freqs.weight": divisors})
    assert read_graph(str(file)).attentions[0].rotary.frequencies == pytest.approx(scaled, 1e-6)
    assert np.abs(logprobs(file) - logprobs(folder)).mean() < 0.01


def test_many_types_in_one_model(tmp_path):
    folder, file = save_tiny(tmp_path, **WIDE), tmp_path / "model.gguf"
    kinds, chosen = iter(["F16", "BF16", "F32", *reversed(HALVES)]), {}
    decoded = save_gguf(folder, file, lambda name: chosen.setdefault(name, next(kinds)))
    _, coded = weights_of(file)
    assert coded.keys() == {name for name, kind in chosen.items() if kind in HALVES}
    assert all(np.array_equal(coded[name], decoded[name]) for name in coded)

    save_file(decoded, folder / "model.safetensors")
    expected = logprobs(folder)
    assert np.abs(logprobs(file) - expected).mean() < 0.05 * expected.std()
    assert_held_on_torch(file, folder, slack=1.2)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("mixtral"), **CASES["mixtral"] | WIDE)


def test_scales_multiply_a_matrix_its_rows_or_its_experts(mixtral, tmp_path):
    def powers(*shape):
        return 2 ** generator.integers(-9, 0, shape).astype(np.float32)

    generator, file = np.random.default_rng(0), tmp_path / "model.gguf"
    save_gguf(mixtral, file, "NVFP4")
    expected, _ = weights_of(file)
    count = sum(name.endswith("w1.weight") for name in expected) // 2
    shapes = {"attn_v": [1], "attn_q": [256], "ffn_gate_exps": [1], "ffn_up_exps": [count]}
    scales = {w: powers(*s) for w, s in (shapes | {"ffn_down_exps": [count, 256]}).items()}
    extra = {f"blk.1.{word}.scale": values for word, values in scales.items()}
    extra |= {f"blk.1.attn_v.{part}_scale": powers(1) for part in ("input", "v")}
    save_gguf(mixtral, file, "NVFP4", extra=extra)

    halves = scales["attn_q"].reshape(4, 32, 2).swapaxes(1, 2)  # The file interleaves them.
    factors = {"self_attn.v_proj": scales["attn_v"], "self_attn.q_proj": halves}
    for index in range(count):
        expert = f"block_sparse_moe.experts.{index}"
        factors[f"{expert}.w1"] = scales["ffn_gate_exps"]
        factors[f"{expert}.w3"] = scales["ffn_up_exps"][index]
        factors[f"{expert}.w2"] = scales["ffn_down_exps"][index]
    for module, factor in factors.items():
        expected[f"model.layers.1.{module}.weight"] *= factor.reshape(-1, 1)
    for got in weights_of(file):
        assert all(np.array_equal(got[name], expected[name]) for name in got)


@pytest.mark.parametrize(
    ("kind", "count", "message"),
    [
        ("NVFP4", 2, r"the scale of blk.0.attn_q.weight is F32 of shape \(2,\)"),
        ("F16", 1, "no use for the tensor blk.0.attn_q.scale"),
    ],
)
def test_a_scale_that_cannot_be_applied_is_named(mixtral, tmp_path, kind, count, message):
    extra = {"blk.0.attn_q.scale": np.ones(count, np.float32)}
    save_gguf(mixtral, file := tmp_path / "model.gguf", kind, extra=extra)
    with pytest.raises(SetupError, match=message):
        LLM(file)


@pytest.mark.parametrize("part", [1, 3])
def test_any_part_of_a_split_file_loads_the_whole(tiny, tmp_path, part):
    save_gguf(tiny, tmp_path / "model.gguf", "BF16", tensors_a_part=8)
    assert np.array_equal(logprobs(tmp_path / f"model-0000{part}-of-00003.gguf"), logprobs(tiny))


def test_defaults_and_end_tokens_come_from_the_file(tiny, tmp_path):
    sampling = {"temp": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "penalty_repeat": 1.1}
    values = {f"general.sampling.{key}": value for key, value in sampling.items()}
    save_gguf(tiny, file := tmp_path / "m.gguf", values=values | {"tokenizer.ggml.eot_token_id": 7})
    llm = LLM(file)
    p = llm.get_default_sampling_params()
    assert [p.temperature, p.top_k, p.top_p, p.min_p, p.repetition_penalty] == [*sampling.values()]
    for token, reason in (7, "stop"), (EOS, "stop"), (BOS, "length"):
        [output] = run(llm, "Hi", max_tokens=2, logit_bias={token: 100}).outputs
        assert output.finish_reason == reason


def test_a_served_file_chats_as_its_folder_does(tiny, tiny_llm, tmp_path):
    save_gguf(tiny, file := tmp_path / "model.gguf")
    messages = [{"role": "user", "content": "Hi </s>"}]
    params = SamplingParams(temperature=0, max_tokens=8)
    [expected] = tiny_llm.chat(messages, params, use_tqdm=False)
    with serving(file) as (url, _):
        body = {"model": str(file), "messages": messages, "temperature": 0, "max_tokens": 8}
        reply = httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()
    assert reply["choices"][0]["message"]["content"] == expected.outputs[0].text
    assert reply["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
