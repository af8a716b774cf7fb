"""Each architecture against transformers, on a tiny random checkpoint."""

import functools

import pytest
import torch
import transformers
from conftest import CUDA
from safetensors.torch import load_file, save_file
from support import VOCABULARY, edit_json, ids, run, save_tiny

from tokenmill import LLM

TOKENS = ids(300)  # More than one segment of attention.


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0} | settings}


ORIGINAL = {"original_max_position_embeddings": 256}
CASES = {
    "llama": {},
    "llama, biases": {"attention_bias": True, "mlp_bias": True},
    "llama, tied, no GQA": {"tie_word_embeddings": True, "num_key_value_heads": 6},
    "llama, one KV head of 128": {"num_key_value_heads": 1, "head_dim": 128},
    "llama, float16, shards": {"dtype": torch.float16, "shard": "60KB"},
    "llama, float32": {"dtype": torch.float32},
    "llama, linear": rope("linear"),
    "llama, llama3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "llama, yarn": rope("yarn", **ORIGINAL),
    "llama, tuned yarn": rope(
        "yarn", beta_fast=8.0, mscale=2.0, mscale_all_dim=0.5, truncate=False, **ORIGINAL
    ),
    "mistral": {"kind": "mistral"},
    "qwen2": {"kind": "qwen2"},
    "qwen3": {"kind": "qwen3"},
    "smollm3": {"kind": "smollm3", "num_hidden_layers": 4},
}


def theirs(folder, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0, :-1].float().log_softmax(-1)[:, :VOCABULARY]


def ours(folder, engine=LLM):
    llm = engine(folder, max_logprobs=VOCABULARY)
    rows = run(llm, TOKENS, max_tokens=0, prompt_logprobs=VOCABULARY).prompt_logprobs[1:]
    return torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in rows])


def reference(folder):
    """The float32 result, and twice the error that transformers makes in bf16."""
    exact = theirs(folder, torch.float32)
    return exact, 2 * error(theirs(folder, torch.bfloat16), exact)


def error(got, exact):
    return (got - exact).square().mean().sqrt().item()


@pytest.mark.parametrize("case", CASES)
def test_errs_at_most_twice_what_transformers_does_in_bf16(case, engine, tmp_path):
    exact, allowed = reference(save_tiny(tmp_path, **CASES[case]))
    assert error(ours(tmp_path, engine), exact) <= allowed


@pytest.mark.parametrize("target", ["torch", CUDA], indirect=True)
def test_quantised_weights_err_as_their_bits_allow(engine, tmp_path):
    """Even steps over a range of 4.7 deviations: an error of 0.005 at 8 bits, and 0.09 at 4."""
    exact, _ = reference(save_tiny(tmp_path, **CASES["llama, biases"]))
    for quantization, noise in ("int8", 0.005), ("int4", 0.09):
        got = ours(tmp_path, functools.partial(engine, quantization=quantization))
        assert noise < error(got, exact) < 5 * noise


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", rope("default", rope_theta=20_000.0)),
        ("llama, linear", rope("linear", factor=3.5)),
        ("llama, llama3", rope("linear")),
        ("llama, yarn", rope("yarn", attention_factor=1.0, **ORIGINAL)),
        ("smollm3", {"no_rope_layers": [1, 1, 1, 1]}),
    ],
)
def test_a_wrong_rope_would_fail(case, changes, tmp_path):
    exact, allowed = reference(save_tiny(tmp_path, **CASES[case]))
    edit_json(tmp_path / "config.json", **changes)
    assert error(ours(tmp_path), exact) > allowed


@pytest.mark.parametrize(
    ("case", "tensor", "neutral"),
    [
        ("qwen2", "1.self_attn.k_proj.bias", 0),
        ("llama, biases", "1.mlp.up_proj.bias", 0),
        ("qwen3", "1.self_attn.q_norm.weight", 1),
        ("mistral", "1.post_attention_layernorm.weight", 1),
    ],
)
def test_one_missed_bias_or_norm_would_fail(case, tensor, neutral, tmp_path):
    exact, allowed = reference(save_tiny(tmp_path, **CASES[case]))
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    tensors[f"model.layers.{tensor}"].fill_(neutral)
    save_file(tensors, tmp_path / "model.safetensors")
    assert error(ours(tmp_path), exact) > allowed


def test_the_older_spelling_of_rope_scaling_means_the_same(tmp_path):
    expected = ours(save_tiny(tmp_path, **CASES["llama, yarn"]))
    scaling = {"type": "yarn", "factor": 4.0, **ORIGINAL}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=5000, rope_scaling=scaling)
    assert ours(tmp_path).equal(expected)
