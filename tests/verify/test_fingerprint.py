"""What a `system_fingerprint` follows, what it costs, and where replies carry it."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
from support import TEMPLATE, edit_json, run

from tokenmill import LLM
from tokenmill.options import Options
from tokenmill.startup.loader import GeneratorPlan, find_model
from tokenmill.weights import identity
from tokenmill.weights.identity import WeightsHash, first_difference


def fingerprint(folder, **options):
    return run(LLM(folder, **options), "Hi", max_tokens=1).system_fingerprint


@pytest.fixture
def copied(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_it_holds_nothing_of_the_machine(tiny, copied, tmp_path, monkeypatch, quantization):
    first = fingerprint(tiny, quantization=quantization)
    monkeypatch.setenv("TOKENMILL_ISA", "portable")
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    sizes = {"threads": 3, "kv_cache_tokens": 64, "max_num_batched_tokens": 7, "max_model_len": 99}
    assert fingerprint(copied, quantization=quantization, speculative="off", **sizes) == first


def test_it_follows_all_that_changes_a_reply(tiny, copied):
    first = fingerprint(tiny)
    for part, options in [
        ("arithmetic", {"backend": "torch"}),
        ("options", {"quantization": "int8"}),
        ("options", {"dtype": "float16"}),
        ("options", {"kv_cache_dtype": "int8"}),
        ("options", {"chat_template": "Be brief. " + TEMPLATE}),
        ("options", {"loop_guard": "stop"}),
        ("options", {"max_output_tokens": 9}),
    ]:
        assert first_difference(first, fingerprint(tiny, **options)) == part
    assert fingerprint(tiny, kv_cache_dtype="bfloat16") == first
    edit_json(copied / "generation_config.json", temperature=0.5)
    assert first_difference(first, fingerprint(copied)) == "options"
    edit_json(copied / "config.json", rms_norm_eps=0.1)
    assert first_difference(first, fingerprint(copied)) == "weights"


def test_it_follows_the_tokenizer_but_not_its_ends_of_lines(tiny, copied):
    file = copied / "tokenizer.json"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert fingerprint(copied) == fingerprint(tiny)
    edit_json(file, normalizer={"type": "Lowercase"})
    assert first_difference(fingerprint(tiny), fingerprint(copied)) == "weights"


def test_files_are_read_once_until_they_change(copied, monkeypatch):
    def hashed():
        return WeightsHash(tensors).result()

    options, file = Options(str(copied)), copied / "model.safetensors"
    tensors = GeneratorPlan(options, find_model(options)).tensors()
    notes = Path(os.environ["TOKENMILL_CACHE"], "digests")
    monkeypatch.setattr(identity, "_SETTLED_NS", 10**12)
    first = hashed()
    assert not notes.exists()  # The file is too fresh for its stamp to be trusted.
    monkeypatch.setattr(identity, "_SETTLED_NS", 0)
    assert hashed() == first
    with monkeypatch.context() as patch:
        patch.setattr(identity, "xxh3_128", None)
        assert hashed() == first
    [note] = notes.iterdir()
    note.write_text(note.read_text()[:-9])
    assert hashed() == first

    stat, weights = file.stat(), safetensors.torch.load(file.read_bytes())
    weights["model.layers.1.self_attn.v_proj.weight"][-1, -1] += 1
    file.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert file.stat().st_size == stat.st_size and hashed() != first

    loading, second = WeightsHash(tensors), hashed()
    file.unlink()
    assert loading.result() != second


@pytest.mark.parametrize(
    "body", [{"prompt": ["a", "b"]}, {"messages": [{"role": "user", "content": "Hi"}]}]
)
def test_every_chunk_has_it(scripted_app, body):
    path, own = f"/v1/{'chat/' * ('messages' in body)}completions", scripted_app.model.llm._service
    body = body | {"max_tokens": 3, "stream_options": {"include_usage": True}}
    lines = scripted_app.http.post(path, json=body | {"stream": True}).text.split("\n")
    replies = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    replies.append(scripted_app.http.post(path, json=body).json())
    assert {one["system_fingerprint"] for one in replies} == {own.weights.fingerprint}
