"""Each architecture against transformers, on a tiny random checkpoint."""

import functools
import json
import shutil

import pytest
import torch
from conftest import CUDA
from safetensors.torch import load_file, save_file
from support import edit_json, ids, run, save_tiny
from support.families import CASES, GEMMA3_ROPES, ORIGINAL, ministral_rope, rope
from support.logprobs import error, excess, ours, reference, theirs
from support.published import edit_weights

from tokenmill import LLM

GLM5_SHARED = "glm5_next, no bound on decay, a shared indexer"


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
        ("qwen4", {"indexer_budget": 96}),
        ("qwen4", {"indexer_compress_ratio": 2}),
        ("qwen4", {"output_gate_type": "sigmoid"}),
        ("qwen4_moe, n-grams", {"seed": 1}),
        ("qwen4_moe, n-grams", {"eos_token_id": 257}),
        ("gemma4, shared KV", {"sliding_window": 38}),
        ("gemma4, experts, K as V", {"top_k_experts": 3}),
        ("deepseek_v3", {"topk_group": 3}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", rope("yarn", attention_factor=1.0, **ORIGINAL)),
        ("glm4_moe_lite", {"routed_scaling_factor": 2.0}),
        ("deepseek_v32", {"index_topk": 100}),
        ("glm_moe_dsa, a shared indexer", {"indexer_rope_interleave": False}),
        ("deepseek_v4", {"index_topk": 32}),
        ("deepseek_v4", {"sliding_window": 38}),
        ("deepseek_v4", {"hc_sinkhorn_iters": 1}),
        ("deepseek_v4", {"swiglu_limit": 2.0}),
        (GLM5_SHARED, {"index_topk": 80}),
        ("glm5_next", {"linear_lower_bound": None}),
        ("glm5_next", {"hc_sinkhorn_iters": 1}),
        ("glm5_next", {"swiglu_limit": 2.0}),
        ("nemotron_h", {"routed_scaling_factor": 2.0}),
        ("granitemoehybrid", {"position_embedding_type": "rope"}),
        ("granitemoehybrid", {"residual_multiplier": 0.65}),
        ("ministral3", ministral_rope(beta=0.25)),
        ("glm4_moe, biases", {"norm_topk_prob": False}),
        ("minimax_m2", rope("default", rope_theta=5e6, partial_rotary_factor=1.0)),
        ("lfm2_moe", {"norm_topk_prob": False}),
        ("lfm3", {"sliding_window": 38}),
        ("muse_glimmer", {"sliding_window": 38}),
        ("muse_glimmer", {"layer_rope_theta": [10_000, 10_000]}),
        ("muse_glimmer", {"final_logit_softcapping": 4.0}),
        ("llama4", {"attention_chunk_size": 41}),
        ("llama4", {"floor_scale": 100}),
        ("llama4", {"use_qk_norm": False}),
    ],
)
def test_a_wrong_setting_would_fail(case, changes, family, tmp_path):
    shutil.copytree(family(case), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    if "text_config" in config:
        changes = {"text_config": config["text_config"] | changes}
    edit_json(tmp_path / "config.json", **changes)
    if "seed" in changes:  # With the hash's numbers there, it would be refused.
        edit_weights(tmp_path, lambda all: {n: t for n, t in all.items() if "multipliers" not in n})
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
        ("qwen4", "1.self_attn.indexer.k_layernorm.weight", 1),
        ("qwen4_moe, n-grams", "2.ple.norm_conv.weight", 0),
        ("gemma4, shared KV", "3.post_per_layer_input_norm.weight", 1),
        ("gemma4, shared KV", "2.layer_scalar", 1),
        ("gemma4, experts, K as V", "3.router.per_expert_scale", 1),
        ("deepseek_v3", "1.mlp.gate.e_score_correction_bias", 0),
        ("deepseek_v32", "1.self_attn.indexer.k_norm.bias", 0),
        ("deepseek_v4", "1.attn.attn_sink", -100),
        ("deepseek_v4", "1.attn.compressor.ape", 0),
        ("deepseek_v4", "2.attn.compressor.norm.weight", 0),
        ("glm5_next", "1.self_attn.dt_bias", 0),
        (GLM5_SHARED, "1.self_attn.indexer.index_kpool_compress_ape", 0),
        ("nemotron_h", "3.mixer.conv1d.bias", 0),
        ("nemotron_h", "3.mixer.dt_bias", 0),
        ("granitemoehybrid", "0.mamba.D", 0),
        ("minimax_m2", "1.block_sparse_moe.e_score_correction_bias", 0),
        ("lfm2_moe", "2.feed_forward.expert_bias", 0),
        ("lfm3", "2.post_operator_norm.weight", 1),
    ],
)
def test_one_missed_bias_or_norm_would_fail(case, tensor, neutral, family, tmp_path):
    shutil.copytree(family(case), tmp_path, dirs_exist_ok=True)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    [name] = (name for name in tensors if name.endswith(f"layers.{tensor}"))
    tensors[name].fill_(neutral)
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


def test_lfm3s_default_rope_is_proportional(family, tmp_path):
    """As in its released config. transformers would rotate the whole of each head."""
    shutil.copytree(family("lfm3"), tmp_path, dirs_exist_ok=True)
    full = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    ropes = {"full_attention": full, "sliding_attention": {"rope_theta": 10_000}}
    edit_json(tmp_path / "config.json", rope_parameters=ropes)
    assert ours(tmp_path).equal(ours(family("lfm3")))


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
