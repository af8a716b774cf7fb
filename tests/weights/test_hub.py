"""What is fetched from the hub, and what starts from the cache without it."""

import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import edit_json, run, save_tiny
from support.gguf_files import save_gguf
from support.hubs import COMMIT
from support.poolers import save_encoder, save_recipe

from tokenmill import LLM, SetupError

MODEL = "some/model"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def put_in_cache(folder, tmp_path, without=(), absent=()):
    """As another program would, with no listing of the repository."""
    root = tmp_path / "cache/models--some--model"
    shutil.copytree(folder, root / "snapshots" / COMMIT, ignore=shutil.ignore_patterns(*without))
    for name, text in [("refs/main", COMMIT), *((f".no_exist/{COMMIT}/{n}", "") for n in absent)]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def embedding(model):
    return LLM(model).embed("mill", use_tqdm=False)[0].outputs.embedding


def output(model):
    return run(LLM(model), "Hi", seed=0, max_tokens=4).outputs


def test_an_embedder_that_was_cached_without_its_pooling_files(folder, online, tmp_path):
    save_recipe(folder, {"pooling_mode_mean_tokens": True})
    put_in_cache(folder, tmp_path, without=["1_Pooling", "modules.json", "*sentence*"])
    with online(folder) as sent:
        assert np.array_equal(embedding(MODEL), embedding(folder))
    assert not sent["model.safetensors"]
    with online(folder) as sent:
        assert np.array_equal(embedding(MODEL), embedding(folder))
    assert not sent


def test_a_generator_that_was_cached_without_its_defaults(folder, online, tmp_path):
    edit_json(folder / "generation_config.json", max_new_tokens=2)
    put_in_cache(folder, tmp_path, without=["generation_config.json"])
    with online(folder):
        [result] = LLM(MODEL).generate("Hi", use_tqdm=False)
    assert len(result.outputs[0].token_ids) <= 2


def test_offline_an_embedder_that_may_lack_files_is_refused(folder, online, tmp_path):
    save_recipe(folder, {"pooling_mode_mean_tokens": True})
    with online(folder):
        huggingface_hub.snapshot_download(MODEL, ignore_patterns=["1_Pooling/*", "modules.json"])
    with pytest.raises(SetupError, match=r"lacks modules\.json, 1_Pooling/config\.json"):
        LLM(MODEL)

    shutil.rmtree(tmp_path / "cache")
    huggingface_hub._tree_cache._IN_MEMORY_TREE_CACHE.clear()
    put_in_cache(save_encoder(tmp_path / "encoder"), tmp_path, absent=["added_tokens.json"])
    with pytest.raises(SetupError, match="lacks its pooling files, if it has any"):
        LLM(MODEL)


@pytest.mark.parametrize("fetcher", ["tokenmill", "hf download", "a copy"])
def test_offline_a_repository_without_optional_files_starts(online, tmp_path, fetcher):
    folder = save_encoder(tmp_path / "model")
    (folder / "tokenizer_config.json").unlink()
    if fetcher == "a copy":
        put_in_cache(folder, tmp_path)
    else:
        with online(folder):
            (LLM if fetcher == "tokenmill" else huggingface_hub.snapshot_download)(MODEL)
    assert np.array_equal(embedding(MODEL), embedding(folder))


def test_offline_a_text_half_needs_no_image_settings(folder, online):
    edit_json(folder / "config.json", vision_config={})
    with online(folder):
        expected = output(MODEL)
    assert output(MODEL) == expected


def test_pytorch_weights_are_fetched_only_where_there_are_no_others(folder, online, tmp_path):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "tokenizer.model").write_text("unwanted")
    with online(folder) as sent:
        expected = output(MODEL)
    assert not sent["pytorch_model.bin"] + sent["tokenizer.model"]

    shutil.rmtree(tmp_path / "cache")
    (folder / "model.safetensors").unlink()
    with online(folder):
        assert output(MODEL) == expected
    assert output(MODEL) == expected


def test_shards_with_no_index_and_an_older_tokenizer(online, tmp_path):
    folder = save_tiny(tmp_path / "model", shard="100kB")
    (folder / "model.safetensors.index.json").unlink()
    LLM(folder).get_tokenizer().backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    with online(folder):
        assert output(MODEL) == output(folder)
    assert output(MODEL) == output(folder)


@pytest.mark.parametrize("with_config", [True, False])
def test_a_gguf_repository_of_several_models_lists_its_tags(folder, online, with_config):
    for name in "m-Q8_0", "m-UD-Q4_K_XL", "other.bf16", "mmproj-F16", "mtp-m-Q4_0", "imatrix":
        (folder / f"{name}.gguf").write_text("unwanted")
    for name in ["model.safetensors", "tokenizer.json"] + ["config.json"] * (not with_config):
        (folder / name).unlink()
    message = "as in some/model:Q8_0. The tags are Q8_0, UD-Q4_K_XL, bf16$"
    with online(folder) as sent, pytest.raises(SetupError, match=message):
        LLM(MODEL)
    assert list(sent) == [""]


def test_weights_that_do_not_fit_the_config_are_refused_from_their_header(online, tmp_path):
    folder = save_tiny(tmp_path / "model", intermediate_size=2048)
    edit_json(folder / "config.json", num_hidden_layers=3)
    with (
        online(folder) as sent,
        pytest.raises(SetupError, match=r"lack the tensor model\.layers\.2"),
    ):
        LLM(MODEL)
    assert sent["model.safetensors"] < (folder / "model.safetensors").stat().st_size / 10


def test_a_gguf_file_is_refused_from_its_header(online, tmp_path):
    folder = save_tiny(tmp_path / "model", intermediate_size=4096)
    save_gguf(folder, file := folder / "m-F32.gguf", values={"tokenizer.ggml.pre": "unheard-of"})
    with online(folder) as sent, pytest.raises(SetupError, match="pre-tokenizer 'unheard-of'"):
        LLM(f"{MODEL}:F32")
    assert sent[file.name] < file.stat().st_size / 4
