"""Weights load from each set of files that they come in."""

import json
import os
import random
import shutil
import zipfile

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model
from support import run, save_tiny
from support.poolers import save_encoder

from tokenmill import LLM, SetupError
from tokenmill.weights.source import open_source

FORMS = {
    "zip": {},
    "legacy": {"_use_new_zipfile_serialization": False},
    "protocol 4": {"pickle_protocol": 4},
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture
def folder(tiny, tmp_path):
    """With no weights."""
    return shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def weights(tiny):
    return load_file(tiny / "model.safetensors")


def output(model):
    llm = model if isinstance(model, LLM) else LLM(model)
    return run(llm, "Hi", seed=0, max_tokens=4, logprobs=3).outputs


def save_shards(folder, weights, names, index=None):
    places = {key: names[number % len(names)] for number, key in enumerate(weights)}
    for name in names:
        save = torch.save if name.endswith(".bin") else save_file
        save({key: weights[key] for key in weights if places[key] == name}, folder / name)
    if index:
        (folder / index).write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(
    ("names", "index"),
    [
        ([f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)], None),
        ([f"model-0000{n}-of-00002.safetensors" for n in (0, 1, 2)], None),
        ([f"model.safetensors-0000{n}-of-00002.safetensors" for n in (1, 2)], None),
        (["gptq_model-4bit-128g.safetensors"], None),
        ([f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)], None),
        (["pytorch_model-a.bin", "pytorch_model-b.bin"], "pytorch_model.bin.index.json"),
    ],
)
def test_shards_load_with_or_without_an_index(folder, weights, tiny_llm, names, index):
    save_shards(folder, weights, names, index)
    for other in "adapter_model.safetensors", "consolidated.safetensors", "training_args.bin":
        (folder / other).write_text("not the model")
    assert output(folder) == output(tiny_llm)


@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00001.safetensors"])
def test_an_index_of_files_that_are_all_gone_is_passed_over(folder, weights, tiny_llm, name):
    index = {"weight_map": dict.fromkeys(weights, "model-00001-of-00007.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(weights, folder / name)
    assert output(folder) == output(tiny_llm)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["model-00001-of-00002.safetensors"], "lacks the shard model-00002-of-00002"),
        (["model-1-of-1.safetensors", "model-1-of-2.safetensors"], "several sets of weights"),
        (["model.onnx", "tf_model.h5"], "only ONNX and TensorFlow weights"),
        (["m-Q4_0.gguf", "mmproj-F16.gguf"], "GGUF files; give the path of one of m-Q4_0.gguf$"),
        (["model.safetensors"], "Git LFS pointer"),
        (["pytorch_model.bin"], "Git LFS pointer"),
    ],
)
def test_a_folder_without_usable_weights_says_what_it_has(folder, names, message):
    for name in names:
        (folder / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SetupError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adapter_config.json", "is a LoRA adapter.* --lora NAME="),
        ("params.json", "Mistral's or Meta's own format"),
        ("checkpoint-500/config.json", "the folder that holds checkpoint-500/config.json"),
    ],
)
def test_a_folder_without_a_config_says_what_it_has(tmp_path, name, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(SetupError, match=message):
        LLM(tmp_path)


@every_form
def test_a_pytorch_file_gives_the_same_bits(folder, weights, tiny_llm, form):
    """Its tensors are of each kind that torch.save keeps as it is."""
    query, key = (f"model.layers.0.self_attn.{x}_proj.weight" for x in "qk")
    weights[query], weights[key] = torch.cat([weights[query], weights[key]]).split([144, 48])
    weights["lm_head.weight"] = weights["lm_head.weight"].float().T.contiguous().T
    weights["model.norm.weight"] = torch.nn.Parameter(weights["model.norm.weight"])
    weights["model.position_ids"] = torch.arange(9).expand(2, -1)
    torch.save(weights, folder / "pytorch_model.bin", **form)
    assert output(LLM(folder, dtype="bfloat16")) == output(tiny_llm)


def test_a_head_beside_a_pytorch_file_is_not_the_model(folder, weights, tiny_llm):
    torch.save(weights, folder / "pytorch_model.bin")
    save_file({"weight": torch.ones(2, 2)}, folder / "model_head.safetensors")
    assert output(folder) == output(tiny_llm)


def test_an_encoder_from_a_pytorch_file(tmp_path):
    expected = LLM(save_encoder(tmp_path, "xlm-roberta")).embed("mill", use_tqdm=False)
    state = transformers.AutoModel.from_pretrained(tmp_path).state_dict()
    torch.save(state, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    [found] = LLM(tmp_path).embed("mill", use_tqdm=False)
    assert np.array_equal(found.outputs.embedding, expected[0].outputs.embedding)


def test_tied_weights_under_either_name(tmp_path):
    expected = output(save_tiny(tmp_path, tie_word_embeddings=True))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert output(tmp_path) == expected
    save_model(model, tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight" not in load_file(tmp_path / "model.safetensors")
    assert output(tmp_path) == expected


@every_form
def test_a_pytorch_file_can_run_nothing(folder, weights, tmp_path, form):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(weights | {"extra": Call()}, folder / "pytorch_model.bin", **form)
    with pytest.raises(SetupError, match="more than tensors: a use of 'posix mkdir'"):
        LLM(folder)
    assert not (tmp_path / "ran").exists()


def test_a_tensor_cannot_reach_past_its_storage(folder, weights):
    torch.save(weights, whole := folder / "whole")
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(folder / "pytorch_model.bin", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: -2 if name.endswith("data/3") else None])
    with pytest.raises(SetupError, match="disagrees with its size"):
        LLM(folder)


@every_form
def test_a_damaged_pytorch_file_is_refused_or_read_within_its_bounds(folder, form):
    tensors, file = {"a": torch.ones(3, 4), "b": torch.ones(5).half()}, folder / "pytorch_model.bin"
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    torch.save(tensors, file, **form)
    whole, rng, source = file.read_bytes(), random.Random(0), open_source(str(folder))
    assert source.tensors(shapes)["b"].floats().tolist() == [1] * 5
    for size in range(0, len(whole) - 1, 31):
        file.write_bytes(whole[:size])
        with pytest.raises(SetupError, match="cut off or damaged"):
            source.tensors(shapes)
    for _ in range(150):
        changed = bytearray(whole)
        changed[rng.randrange(len(whole))] = rng.randrange(256)
        file.write_bytes(changed)
        try:
            found = source.tensors(shapes)
        except SetupError:
            continue
        assert {name: tensor.read().shape for name, tensor in found.items()} == shapes
