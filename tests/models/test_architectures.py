"""Each architecture against transformers, on a tiny random checkpoint."""

import functools
import shutil

import pytest
import torch
from conftest import CUDA
from safetensors.torch import load_file, save_file
from support import edit_json, ids, run, save_tiny
from support.families import CASES, GEMMA3_ROPES, ORIGINAL, rope
from support.logprobs import error, excess, ours, reference, theirs

from tokenmill import LLM


@pytest.mark.parametrize("case", CASES)
def test_errs_at_most_twice_what_transformers_does_in_bf16(case, engine, family):
    assert excess(case, family(case), family(case), engine) <= 1


@pytest.mark.parametrize("target", ["torch", CUDA], indirect=True)
def test_quantised_weights_err_as_their_bits_allow(engine, family):
    """Even steps over a range of 4.7 deviations: an error of 0.005 at 8 bits, and 0.09 at 4."""
    exact, _ = reference(folder := family("llama, biases"), error)
    for quantization, noise in ("int8", 0.005), ("int4", 0.09):
        got = ours(folder, functools.partial(engine, quantization=quantization))
        assert noise < error(got, exact) < 5 * noise


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", rope("default", rope_theta=20_000.0)),
        ("llama, linear", rope("linear", factor=3.5)),
        ("llama, llama3", rope("linear")),
        ("llama, yarn", rope("yarn", attention_factor=1.0, **ORIGINAL)),
        ("smollm3", {"no_rope_layers": [1, 1, 1, 1]}),
        ("phi4, longrope", {"max_position_embeddings": 512}),
        (
            "gemma3",
            {"rope_parameters": dict.fromkeys(GEMMA3_ROPES, GEMMA3_ROPES["full_attention"])},
        ),
        ("mistral, window", {"sliding_window": 38}),
        ("gemma3", {"sliding_window": 36}),
        ("gpt_oss", {"sliding_window": 38}),
        ("gemma2", {"attn_logit_softcapping": 2.5}),
        ("gemma2", {"final_logit_softcapping": 5.0}),
        ("gemma3", {"query_pre_attn_scalar": 24}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_next", {"num_experts_per_tok": 3}),
        ("granite", {"attention_multiplier": 0.2}),
    ],
)
def test_a_wrong_setting_would_fail(case, changes, family, tmp_path):
    shutil.copytree(family(case), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    assert excess(case, family(case), tmp_path) > 1


@pytest.mark.parametrize(
    ("case", "tensor", "neutral"),
    [
        ("qwen2", "1.self_attn.k_proj.bias", 0),
        ("llama, biases", "1.mlp.up_proj.bias", 0),
        ("qwen3", "1.self_attn.q_norm.weight", 1),
        ("mistral", "1.post_attention_layernorm.weight", 1),
        ("gemma2", "1.post_feedforward_layernorm.weight", 1),
        ("gpt_oss", "0.self_attn.sinks", -100),
        ("qwen3_5", "2.linear_attn.norm.weight", 1),
        ("qwen3_5", "0.linear_attn.dt_bias", 0),
    ],
)
def test_one_missed_bias_or_norm_would_fail(case, tensor, neutral, family, tmp_path):
    shutil.copytree(family(case), tmp_path, dirs_exist_ok=True)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    tensors[f"model.layers.{tensor}"].fill_(neutral)
    save_file(tensors, tmp_path / "model.safetensors")
    assert excess(case, family(case), tmp_path) > 1


def test_attn_factor_multiplies_yarns_scale(family, tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B has this value, which cancels the scale. vLLM reads it so."""
    from support.gguf_files import save_gguf  # A GPU's machine may lack what it imports.

    shutil.copytree(family("qwen3"), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **rope("yarn", attention_factor=1.0, **ORIGINAL))
    exact, allowed = reference(tmp_path, error)
    edit_json(tmp_path / "config.json", **rope("yarn", attn_factor=0.8782488562869419, **ORIGINAL))
    assert error(ours(tmp_path), exact) <= allowed < error(theirs(tmp_path, torch.float32), exact)
    values = {"qwen3.rope.scaling.yarn_attn_factor": 0.8782488562869419}
    save_gguf(tmp_path, file := tmp_path / "model.gguf", "BF16", values=values)
    assert error(ours(file), exact) <= allowed


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", rope("dynamic")),
        ("llama", rope("yarn", finetuned=True, extrapolation_factor=1, **ORIGINAL)),
        ("llama", rope("yarn", original_max_position_embeddings=64) | ORIGINAL),
        ("llama", {"sliding_window": 37}),
        ("llama", {"hidden_act": "swish", "logits_scaling": 1.0, "residual_multiplier": 1.0}),
        ("llama", {"hidden_act": "gelu_new", "architectures": ["MistralForCausalLM"]}),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 512, "local_size": 64}}),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("qwen3_5_moe", {"norm_topk_prob": False}),
    ],
)
def test_a_setting_that_transformers_takes_means_the_same(case, changes, family, tmp_path):
    shutil.copytree(family(case), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    assert excess(case, tmp_path, tmp_path) <= 1


def test_dual_chunk_attention_ends_the_context_with_its_first_chunk(family, tmp_path):
    shutil.copytree(family("qwen2"), tmp_path, dirs_exist_ok=True)
    chunks = {"chunk_size": 48, "local_size": 8}
    edit_json(tmp_path / "config.json", dual_chunk_attention_config=chunks)
    [choice] = run(LLM(tmp_path), ids(30), max_tokens=None, ignore_eos=True).outputs
    assert len(choice.token_ids) == 10


def test_the_older_spelling_of_rope_scaling_means_the_same(tmp_path):
    expected = ours(save_tiny(tmp_path, **CASES["llama, yarn"]))
    scaling = {"type": "yarn", "factor": 4.0, **ORIGINAL}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=5000, rope_scaling=scaling)
    assert ours(tmp_path).equal(expected)
