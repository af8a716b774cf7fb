"""Safetensors checkpoints in the layouts that people publish."""

import numpy as np
import pytest
import torch
from support.packers import mxfp4
from support.published import (
    TEXT,
    assert_serves,
    edit_weights,
    one_by_one,
    random_model,
    shapes_of,
)
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tokenmill.errors import SetupError
from tokenmill.weights import safetensors
from tokenmill.weights.coding import MXFP4
from tokenmill.weights.quantised import tensor as quantised
from tokenmill.weights.source import open_source

EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 32}
QWEN_EXPERTS = EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "shared_expert_intermediate_size": 32,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
EXPERT = "model.layers.1.mlp.experts"


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(safetensors, "_SLICE_BYTES", 3000)
    monkeypatch.setattr(quantised, "_SLICE_WEIGHTS", 1600)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_experts_come_one_by_one(tmp_path, kind, original):
    own = QWEN_EXPERTS if kind == "qwen3_moe" else EXPERTS | {"num_local_experts": 3}
    model = random_model(AutoModelForCausalLM, kind, **TEXT | own)
    model.save_pretrained(tmp_path, save_original_format=original, max_shard_size="50kB")
    expected = one_by_one(model.state_dict(), kind == "gpt_oss")
    if kind == "mixtral":
        names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
        expected = {".".join(names.get(p, p) for p in n.split(".")): w for n, w in expected.items()}
    assert_serves(tmp_path, expected)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("gemma3", {"intermediate_size": 32}, {"num_hidden_layers": 1, "image_size": 32}),
        ("mistral3", {"intermediate_size": 32}, {"num_hidden_layers": 1, "head_dim": 8}),
        ("qwen3_5_moe", QWEN_EXPERTS | HYBRID, {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    ],
)
def test_the_text_half(tmp_path, kind, text, vision, original):
    parts = {"text_config": TEXT | text, "vision_config": TOWER | vision}
    model = random_model(AutoModelForImageTextToText, kind, **parts, tie_word_embeddings=False)
    model.save_pretrained(tmp_path, save_original_format=original)
    edit_weights(tmp_path, lambda stored: stored | {"mtp.fc.weight": torch.ones(2, 2)})
    weights = model.model.language_model.state_dict(prefix="model.")
    expected = one_by_one(weights | {"lm_head.weight": model.lm_head.weight.data})
    assert_serves(tmp_path, expected)

    del expected["model.layers.1.input_layernorm.weight"]
    with pytest.raises(SetupError, match=r"no use for the tensor .*layers\.1\.input_layernorm"):
        assert_serves(tmp_path, expected)


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_gpt2_is_transposed_and_its_masks_are_spare(tmp_path, prefix):
    sizes = {"n_embd": 48, "n_layer": 1, "n_head": 2, "n_positions": 20, "vocab_size": 40}
    model = random_model(AutoModelForCausalLM, "gpt2", **sizes)
    (model if prefix else model.transformer).save_pretrained(tmp_path)
    masks = {"bias": torch.ones(1, 1, 20, 20, dtype=torch.bool), "masked_bias": torch.tensor(-1e4)}
    edit_weights(tmp_path, lambda s: s | {f"{prefix}h.0.attn.{n}": m for n, m in masks.items()})
    weights = model.transformer.state_dict(prefix="transformer.")
    assert_serves(tmp_path, {n: w.t() if ".c_" in n else w for n, w in weights.items()})


def save_mxfp4(folder, exponents=(104, 140)):
    """Gives the weights as transformers decodes them."""
    model = random_model(AutoModelForCausalLM, "gpt_oss", **TEXT | EXPERTS, num_local_experts=3)
    model.save_pretrained(folder)
    return one_by_one(model.state_dict() | mxfp4(folder, exponents), oss=True)


def test_mxfp4_is_exact(tmp_path):
    tensors = assert_serves(tmp_path, expected := save_mxfp4(tmp_path))
    codings = open_source(str(tmp_path)).codings(shapes_of(expected))
    assert codings == {name: t.coding for name, t in tensors.items() if t.coding}
    assert list(codings.values()) == [MXFP4] * 18
    for name in codings:
        for first, codes in tensors[name].codes():
            got = codes.floats(MXFP4)
            assert np.array_equal(got, expected[name][first : first + len(got)].float())


def test_scales_far_too_large_are_refused(tmp_path):
    tensors = assert_serves(tmp_path, save_mxfp4(tmp_path, (130, 150)))
    with pytest.raises(SetupError, match=r"experts\.2\.up_proj\.weight .* too large"):
        list(tensors[f"{EXPERT}.2.up_proj.weight"].codes())


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("down_proj", (2, 64, 32), "lack the tensor .*experts.2.down_proj"),
        ("down_proj", (4, 64, 32), "no use for the tensor .*experts.3.down_proj"),
        ("gate_up_proj", (3, 65, 64), "experts.0.up_proj.weight has the shape"),
        ("gate_up_proj", (3,), "lack the tensor .*experts.0.gate_proj"),
        ("0.down_proj.weight", (64, 32), "experts.0.down_proj.weight twice"),
    ],
)
def test_a_wrong_fused_tensor_is_named(tmp_path, name, shape, message):
    model = random_model(AutoModelForCausalLM, "qwen3_moe", **TEXT | QWEN_EXPERTS)
    model.save_pretrained(tmp_path, save_original_format=False)
    edit_weights(tmp_path, lambda stored: stored | {f"{EXPERT}.{name}": torch.ones(shape)})
    with pytest.raises(SetupError, match=message):
        assert_serves(tmp_path, one_by_one(model.state_dict()))
