"""Adapters, pooling and quantisation on the architectures that are least like Llama."""

import functools

import numpy as np
import pytest
import torch
import transformers
from conftest import BACKENDS
from support import VOCABULARY, ids, run, save_tiny
from support.adapter_logprobs import TOKENS, logprobs
from support.adapters import peft_logprobs, save_adapter
from support.families import CASES
from support.pooled import arrays
from support.published import edit_weights

from tokenmill import LLM, LoRARequest, RequestError
from tokenmill.backends.native import rounding

Scorer = functools.partial(LLM, max_logprobs=VOCABULARY, speculative="off")


def typical(got, exact):
    """The median token's error, since a few may have gone to other experts."""
    return (got - exact).square().mean(1).median().sqrt().item()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("case", "modules"),
    [
        ("gemma2", "all-linear"),
        ("granite", "all-linear"),
        ("gpt2", "all-linear"),
        ("phi3, window", "all-linear"),
        ("qwen3_5", "all-linear"),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "o_proj"]),
        ("gemma4, shared KV", "all-linear"),
        ("qwen4", "all-linear"),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("nemotron_h", ["in_proj", "q_proj", "v_proj"]),
        ("lfm3", "all-linear"),
    ],
)
def test_adapters_match_peft(family, case, modules, tmp_path):
    theirs = functools.partial(peft_logprobs, family(case), tmp_path, TOKENS)
    lora = LoRARequest("one", 1, save_adapter(family(case), tmp_path, target_modules=modules))
    llm, exact = Scorer(family(case)), theirs(torch.float32)
    allowed = 2 * typical(theirs(torch.bfloat16), exact)
    assert typical(logprobs(llm, lora), exact) <= allowed < typical(logprobs(llm, None), exact)


@pytest.mark.parametrize(
    ("case", "settings", "tensor"),
    [
        ("deepseek_v3", {"target_modules": ["kv_b_proj"]}, "kv_b_proj"),
        ("deepseek_v4", {"target_modules": ["q_a_proj"]}, "q_a_proj"),
        ("gemma4, shared KV", {"modules_to_save": ["embed_tokens_per_layer"]}, "tokens_per_layer"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(family, case, settings, tensor, tmp_path):
    lora = LoRARequest("one", 1, save_adapter(family(case), tmp_path, **settings))
    with pytest.raises(RequestError, match=f"{tensor}.* is for no tensor that an adapter can"):
        logprobs(Scorer(family(case)), lora)


@pytest.mark.parametrize("target", BACKENDS[:2], indirect=True)
@pytest.mark.parametrize("case", ["gemma3", "gpt2", "gpt_oss", "qwen3_next", "phi4, longrope"])
def test_a_decoder_pools(engine, family, case):
    def theirs(dtype):
        model = transformers.AutoModel.from_pretrained(
            family(case), dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
        return model(torch.tensor([TOKENS])).last_hidden_state[0].detach().float()

    llm, asked = engine(family(case), runner="pooling", max_model_len=256), {"task": "token_embed"}
    [alone] = arrays(llm, [TOKENS], normalize=False, **asked)
    assert np.array_equal(arrays(llm, [ids(21, 1), TOKENS], normalize=False, **asked)[1], alone)
    exact = theirs(torch.float32)
    assert typical(torch.tensor(alone), exact) <= 2 * typical(theirs(torch.bfloat16), exact)


@pytest.mark.parametrize(
    "case", ["gemma2", "gpt2", "gpt_oss", "granite", "phi3, window", "qwen2_moe", "qwen3_next"]
)
def test_fewer_bits_stay_near_16(family, case):
    exact = logprobs(Scorer(family(case)), None)
    magnified = 2.5 if case == "qwen3_next" else 1  # As is the error of transformers in bf16.
    for allowed, options in (
        (0.08, {"quantization": "int8"}),
        (0.6, {"quantization": "int4"}),
        (0.04, {"kv_cache_dtype": "int8"}),
    ):
        got = logprobs(Scorer(family(case), **options), None)
        assert 0 < typical(got, exact) / exact.std() < allowed * magnified


def test_calibration_helps_experts_even_if_it_misses_them(tmp_path, monkeypatch):
    """A few of the experts' inputs are large, as in trained models."""

    def skew(tensors):
        for name, tensor in tensors.items():
            if "post_attention_layernorm" in name:
                tensor[::16] *= 16
            elif "o_proj" in name:  # Leaves all of the error to the experts.
                tensor.zero_()
            elif ".mlp." in name and tensor.shape[-1] == 72:
                tensor[..., ::16] /= 16

    def int4_error(tokens, cache):
        monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / cache))
        monkeypatch.setattr("tokenmill.backends.native.quantising._TOY_TOKENS", tokens)
        return typical(logprobs(Scorer(folder, quantization="int4"), None), exact)

    folder = save_tiny(tmp_path / "model", **CASES["qwen3_moe"] | {"num_experts": 40})
    edit_weights(folder, skew)
    exact = logprobs(Scorer(folder), None)
    whole, missed = int4_error(1024, "whole"), int4_error(8, "missed")  # 16 of 40, at most.
    monkeypatch.setattr(rounding, "_input_scales", lambda one, _: np.ones(len(one), np.float32))
    plain = int4_error(8, "plain")
    assert max(whole, missed) < 0.5 * plain


def test_calibration_stays_within_learned_positions(tmp_path):
    llm = LLM(save_tiny(tmp_path, "gpt2", max_position_embeddings=64), quantization="int4")
    assert run(llm, ids(20), max_tokens=1).outputs[0].finish_reason == "length"
