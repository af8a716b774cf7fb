"""Checkpoints as mlx-lm's converter writes them."""

import filecmp
import re
import shutil

import pytest
import torch
from support import edit_json
from support.logprobs import ours
from support.published import edit_weights

from tokenmill import LLM, SetupError

NORMS = "layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight"
ROLES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def stack_experts(tensors):
    for name in list(tensors):
        if first := re.fullmatch(r"(.*)\.experts\.0\.(\w+)\.weight", name):
            block, role = first.groups()
            count = sum(bool(re.fullmatch(rf"{block}\.experts\.\d+\.{role}.*", n)) for n in tensors)
            each = [tensors.pop(f"{block}.experts.{i}.{role}.weight") for i in range(count)]
            tensors[f"{block}.switch_mlp.{ROLES.get(role, role)}.weight"] = torch.stack(each)
    return tensors


def hybrid(tensors):
    """The norms' sums stay in float32, so that no bit is lost."""

    def converted(name, tensor):
        if name.endswith("conv1d.weight"):
            return tensor.transpose(1, 2)
        return tensor.float() + 1 if name.endswith(NORMS) else tensor

    return {f"language_model.{n}": converted(n, t) for n, t in stack_experts(tensors).items()}


def gpt2(tensors):
    return {
        name.replace("transformer.", "model."): t.t() if ".h." in name else t
        for name, t in tensors.items()
    }


def gpt_oss(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        block, fused, bias = re.fullmatch(r"(.*)\.(\w+)_proj(_bias)?", name).groups()
        whole = tensors.pop(name) if bias else tensors.pop(name).transpose(1, 2)
        parts = {"gate": whole[:, ::2], "up": whole[:, 1::2]} if fused != "down" else {fused: whole}
        tensors |= {f"{block}.{r}_proj.{'bias' if bias else 'weight'}": t for r, t in parts.items()}


@pytest.mark.parametrize(
    ("case", "convert"),
    [
        ("qwen3_5", hybrid),
        ("qwen3_next", hybrid),
        ("qwen3_moe", stack_experts),
        ("mixtral", stack_experts),
        ("gpt_oss", gpt_oss),
        ("gpt2", gpt2),
    ],
)
def test_an_export_gives_the_outputs_of_its_original(case, convert, family, tmp_path):
    shutil.copytree(family(case), tmp_path, dirs_exist_ok=True)
    edit_weights(tmp_path, convert)
    assert not filecmp.cmp(
        tmp_path / "model.safetensors", family(case) / "model.safetensors", False
    )
    assert ours(tmp_path).equal(ours(family(case)))


@pytest.mark.parametrize("keys", [["quantization"], ["quantization", "quantization_config"]])
def test_a_quantised_export_is_refused_by_name(tiny, tmp_path, keys):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **{key: {"group_size": 64, "bits": 4} for key in keys})
    with pytest.raises(SetupError, match="quantised for MLX"):
        LLM(tmp_path)
