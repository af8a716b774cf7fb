"""`pull`, `list` and `rm`, over a cache of their own and a hub on loopback."""

import json
import os
import shutil
from concurrent.futures import CancelledError
from contextvars import copy_context
from pathlib import Path

import huggingface_hub
import pytest
from support import edit_json, run
from support.gguf_files import save_gguf
from support.hubs import put_repository

from tokenmill import LLM, SetupError
from tokenmill.cli.main import app
from tokenmill.weights import hub


@pytest.fixture
def cache(online, tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def command(cache, capsys):
    def call(*arguments):
        app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    return call


@pytest.fixture
def listed(command):
    return lambda: {row["name"]: row for row in json.loads(command("list", "--json"))}


@pytest.fixture(scope="module")
def ggufs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    save_gguf(tiny, folder / "m-F16.gguf")
    shutil.copy(folder / "m-F16.gguf", folder / "m-Q8_0.gguf")  # So they share one blob.
    return folder


def text(model, **options):
    return run(LLM(model, **options), "Hi", seed=0, max_tokens=4).outputs[0].token_ids


def test_pull_fetches_just_what_an_offline_start_needs(tiny, online, command, listed, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    for name in "model.onnx", "pytorch_model.bin", "README.md":
        (folder / name).write_text("unused")
    with online(folder) as sent:
        assert command("pull", "some/model").startswith("some/model is downloaded")
    assert set(sent) - {""} == {file.name for file in tiny.iterdir()}
    assert text("some/model") == text(tiny)
    [repository] = huggingface_hub.scan_cache_dir(tmp_path / "cache").repos
    assert listed()["some/model"]["size"] == repository.size_on_disk


def test_pull_of_a_tag(ggufs, online, cache, command, listed, tmp_path):
    (tmp_path / "disk").mkdir()
    cache.symlink_to(tmp_path / "disk")
    with online(ggufs) as sent:
        assert command("pull", "some/model:f16").startswith("some/model:F16 is downloaded")
    assert not sent["m-Q8_0.gguf"]
    assert list(listed()) == ["some/model:F16"]
    assert text("some/model:F16") == text(ggufs / "m-F16.gguf")


def test_a_pull_that_is_refused_or_stopped(tiny, online, command, listed, tmp_path):
    def stop_at_the_weights(file, done, total):
        if file == "model.safetensors":
            raise CancelledError

    (context := copy_context()).run(hub.watcher.set, stop_at_the_weights)
    with online(tiny), pytest.raises(CancelledError):
        context.run(command, "pull", "some/model")
    assert "some/model: it is incomplete" in command("list")
    command("rm", "some/model")

    edit_json(shutil.copytree(tiny, tmp_path / "odd") / "config.json", model_type="odd")
    with online(tmp_path / "odd") as sent, pytest.raises(SetupError, match="odd"):
        command("pull", "some/model")
    assert not sent["model.safetensors"]
    with pytest.raises(SetupError, match="is a path"):
        command("pull", tiny)


def test_rm_takes_packed_copies_and_nothing_that_was_not_named(tiny, cache, command, listed):
    ours = Path(os.environ["TOKENMILL_CACHE"])
    (kv := ours / "kv" / "block").parent.mkdir()
    kv.touch()
    for name in "a/model", "a/model-2":  # They have one commit, as a renamed repository does.
        put_repository(cache, name, tiny)
        text(name, quantization="int8")
    put_repository(cache, "a/model", tiny, "d" * 40)
    packed = sorted(file.stat().st_size for file in (ours / "weights").iterdir())
    assert [row["packed_size"] for row in listed().values()] == packed

    for names in ["a/mod"], ["a/*"], ["a/model", "a/none"], ["a/model:F16"], ["../cache"], [""]:
        with pytest.raises(SetupError, match="is not downloaded"):
            command("rm", *names)
    kept = listed()["a/model-2"]
    command("rm", "a/model")
    assert listed() == {"a/model-2": kept}
    assert [file.name for file in cache.iterdir()] == ["models--a--model-2"]
    assert len(list((ours / "weights").iterdir())) == 1
    assert kv.exists()


def test_rm_of_a_tag_leaves_other_tags_and_the_users_own_files(
    ggufs, cache, command, tmp_path, caplog
):
    snapshot = put_repository(cache, "a/b", ggufs)
    own = Path(shutil.copy(ggufs / "m-F16.gguf", tmp_path))
    (snapshot / "m-Q4_0.gguf").symlink_to(own)
    with pytest.raises(SetupError, match="name a/b:F16 or a/b:Q4_0 or a/b:Q8_0"):
        command("rm", "a/b")
    command("rm", "a/b:F16", "a/b:Q4_0")
    assert [file.name for file in snapshot.iterdir()] == ["m-Q8_0.gguf"]
    assert text("a/b:Q8_0") == text(own)
    command("rm", "a/b:Q8_0")
    assert not any(cache.iterdir())
    assert "delete" not in caplog.text


def test_rm_says_when_the_bytes_stay(tiny, cache, command, monkeypatch):
    def refuse(path, *_, **__):
        raise PermissionError(13, "Permission denied", path)

    put_repository(cache, "a/b", tiny)
    with monkeypatch.context() as patch:  # The hub's client only logs these.
        patch.setattr(os, "remove", refuse)
        patch.setattr(shutil, "rmtree", refuse)
        with pytest.raises(SetupError, match=r"cannot remove .*blobs.*check who owns it"):
            command("rm", "a/b")
    command("rm", "a/b")
    assert not any(cache.iterdir())


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("llama3.2:3b", "type bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M in"),
        ("qwen3", "type unsloth/Qwen3-8B-GGUF:Q4_K_M in"),
        ("qwen3:30b-a3b-q8_0", "type unsloth/Qwen3-30B-A3B-GGUF:Q4_K_M in"),
        ("qwen2.5-coder:1.5b-base", "models?search=qwen2.5-coder and"),
        ("hf.co/owner/repo:Q4_K_M", "type owner/repo:Q4_K_M in"),
        ("unheard:7b", "models?search=unheard and type its OWNER/NAME"),
    ],
)
def test_an_ollama_name_is_told_what_to_type(command, name, advice):
    for arguments in ("pull", name), ("rm", name), ("generate", name, "Hi"):
        with pytest.raises(SetupError) as refusal:
            command(*arguments)
        assert advice in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--lora=a=b"], "--lora needs a MODEL"),
        (["--revision=a"], "--revision is for one MODEL"),
        (["--alias=a"], "each --alias must be NAME=MODEL"),
        (["--keep-alive=soon"], "--keep-alive must be seconds"),
        (["a/b", "--allow-model-management"], "name no MODEL"),
        (["a/b", "--replicas=2", "--keep-alive=0"], "--replicas takes no --keep-alive"),
    ],
)
def test_flags_of_serve_that_do_not_go_together(command, arguments, message):
    with pytest.raises(SetupError, match=message):
        command("serve", *arguments)
