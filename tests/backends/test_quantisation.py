"""Quantised weights on the native backend, and their cache on disk."""

import errno
import functools
import logging
import os
import re
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from conftest import INSTRUCTION_SETS
from support import VOCABULARY, edit_json, ids, run, save_tiny
from support.gguf_files import WIDE, logprobs, save_gguf
from support.published import edit_weights

from tokenmill import LLM
from tokenmill.backends.native import _kernels, factory, weight_cache
from tokenmill.backends.native.caches import block_bytes
from tokenmill.backends.native.layout import plan_weights, weight_bytes
from tokenmill.backends.native.machine import open_machine
from tokenmill.bench.runner import SHAPES, read_graph
from tokenmill.errors import SetupError
from tokenmill.weights.edits import Edit, HeldTensor
from tokenmill.weights.source import open_source
from tokenmill.weights.tensor import all_floats


def error(got, exact):
    return np.std(got - exact) / np.std(exact)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("wide"), "qwen2", **WIDE)


@pytest.mark.parametrize(
    "settings", [{}, {"kind": "qwen3", "tie_word_embeddings": True}, {"mlp_bias": True}], ids=str
)
def test_fewer_bits_stay_near_16(isa, tmp_path, settings):
    """A product errs by 1% at 8 bits and 9% at 4, and these models magnify that five times."""
    exact = logprobs(save_tiny(tmp_path, **settings))
    for allowed, options in (
        (0.08, {"quantization": "int8"}),
        (0.6, {"quantization": "int4"}),
        (0.04, {"kv_cache_dtype": "int8"}),
    ):
        got = logprobs(
            tmp_path, lambda model, options=options, **more: LLM(model, **options | more)
        )
        assert 0 < error(got, exact) < allowed


def mixed(name):
    """Q, K and V run apart, and so do the second layer's gate and up."""
    return (
        "Q6_K"
        if "v_proj" in name or "1.mlp.up" in name
        else "F16"
        if "0.self_attn.q" in name
        else "Q4_K"
    )


@pytest.mark.parametrize("types", ["Q8_0", "Q4_0", "Q4_K", "IQ2_XS", mixed])
def test_a_files_own_integers_run_as_its_decoded_weights_do(wide, tmp_path, monkeypatch, types):
    save_gguf(wide, file := tmp_path / "model.gguf", types)
    decoded = logprobs(file, lambda model, **more: LLM(model, backend="torch", **more))
    for name in INSTRUCTION_SETS:
        monkeypatch.setenv("TOKENMILL_ISA", name)
        assert (
            error(logprobs(file, functools.partial(LLM, kv_cache_dtype="bfloat16")), decoded) < 0.04
        )


def test_experts_whose_gate_and_up_differ_keep_their_widths_and_the_same_bits(tmp_path):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    folder, file = save_tiny(tmp_path, "qwen3_moe", **WIDE | experts), tmp_path / "model.gguf"
    save_gguf(folder, file, lambda name: "IQ3_S" if "up_proj" in name else "Q4_0")
    decoded = logprobs(file, functools.partial(LLM, backend="torch"))
    got = logprobs(file)
    assert np.median(abs(got - decoded)) < 0.03 * decoded.std()  # A near tie may swap experts.
    assert np.array_equal(got, logprobs(file, functools.partial(LLM, max_num_batched_tokens=1)))
    assert held_bytes(file) <= 1.06 * file.stat().st_size


def held_bytes(file):
    graph = read_graph(str(file))
    return weight_bytes(
        plan_weights(graph, 16, open_source(str(file)).codings(graph.tensor_shapes()))
    )


def test_a_file_that_is_smaller_than_int4_starts_in_its_own_size(tmp_path):
    folder = save_tiny(tmp_path, **WIDE | {"intermediate_size": 4096})
    save_gguf(folder, file := tmp_path / "model.gguf", "IQ2_XXS")
    llm = LLM(file, memory=int(1.3 * file.stat().st_size), kv_cache_tokens=32)
    assert len(run(llm, ids(5), max_tokens=2, ignore_eos=True).outputs[0].token_ids) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_float16_keeps_what_bf16_loses(tmp_path, dtype):
    folder = save_tiny(tmp_path, dtype=dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    exact = (
        model(torch.tensor([ids(40)]))
        .logits[0, :-1]
        .log_softmax(1)
        .detach()
        .numpy()[:, :VOCABULARY]
    )
    auto, half, rounded = (
        logprobs(folder, functools.partial(LLM, dtype=name))
        for name in ("auto", "half", "bfloat16")
    )
    assert np.array_equal(auto, half)
    assert error(auto, exact) < 0.75 * error(rounded, exact)  # Attention is in bf16 in both.
    assert np.array_equal(auto, logprobs(folder, functools.partial(LLM, max_num_batched_tokens=1)))


def test_float32_rounds_to_float16_as_numpy_does():
    sizes = np.exp2(np.linspace(-27, 15.99, 2040), dtype=np.float32)
    ties = np.float32([0, 2**-25, 3 * 2**-25, 2**-14 - 2**-25, 2049, 2051, 65504, 65519.9])
    rows = np.r_[sizes, ties] * np.float32([[1], [-1]])
    panels, kinds = np.zeros((1, 1024, 16), np.uint32), (_kernels.Dtype.F32, _kernels.Dtype.F16)
    assert open_machine(1).pack(rows.view(np.uint8), kinds[0], np.arange(2), panels, kinds[1])
    held = panels.view(np.uint16).reshape(-1, 16)[:, :2].T
    assert np.array_equal(held, rows.astype(np.float16).view(np.uint16))


def test_an_adapters_row_leaves_the_rest_of_a_float16_matrix_alone():
    values = np.random.default_rng(0).normal(size=(4, 32)).astype(np.float16)
    edit = Edit(rows=([0], np.ones((1, 32), np.float32)))
    edited = all_floats(edit.apply(HeldTensor(values.view(np.uint16), "F16")))
    assert np.array_equal(edited, [np.ones(32), *values[1:]])


def test_a_weight_beyond_float16_is_named(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    folder = save_tiny(tmp_path, dtype=torch.float32)
    edit_weights(folder, lambda stored: stored | {name: stored[name] + 7e4})
    with pytest.raises(SetupError, match=f"{name} .* too large for float16; pass --dtype bfloat16"):
        LLM(tmp_path)
    LLM(tmp_path, dtype="bfloat16")


@pytest.mark.parametrize("types", ["Q4_0", "IQ2_XXS", mixed])
def test_a_model_takes_the_memory_of_its_file(wide, tmp_path, types):
    save_gguf(wide, file := tmp_path / "model.gguf", types)
    assert held_bytes(file) <= 1.06 * file.stat().st_size


def test_int4_takes_under_5_bits_a_weight():
    graph = read_graph(str(SHAPES["llama-3.2-1b"]))
    inner = dict(list(plan_weights(graph, 4).items())[1:-1])
    assert 8 * weight_bytes(inner) / sum(m.inputs * m.outputs for m in graph.products[:-1]) < 4.6


def test_an_int8_cache_holds_nearly_twice_the_tokens():
    graph = read_graph(str(SHAPES["llama-3.1-8b"]))
    assert block_bytes(graph.cache_layout(), 16)[0] / block_bytes(graph.cache_layout(), 8)[0] > 1.9


def test_start_up_says_what_int8_would_gain(tiny, caplog):
    with caplog.at_level(logging.INFO):
        LLM(tiny, quantization="int8")
        assert "--quantization int8 would" not in caplog.text
        LLM(tiny)
    assert "--quantization int8 would" in caplog.text


@pytest.fixture
def start(tiny, tmp_path, monkeypatch, caplog):
    """Starts a copy of the model. Gives whether it was packed, its digest, and some output."""
    model = shutil.copytree(tiny, tmp_path / "model")
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO)

    def start(**options):
        caplog.clear()
        start.llm = LLM(model, **{"quantization": "int4"} | options)
        outputs = run(start.llm, ids(20), seed=0, logprobs=1).outputs
        return "packing" in caplog.text, re.search(r"digest (\w{32})", caplog.text)[1], outputs

    start.model, start.folder = model, tmp_path / "cache" / "weights"
    return start


def test_the_second_start_maps_the_cached_weights(start, monkeypatch):
    packed, *first = start()
    [file] = start.folder.iterdir()
    monkeypatch.setattr(factory, "quantise", None)
    assert packed
    assert start() == (False, *first)
    if hasattr(process := psutil.Process(), "memory_maps"):
        assert str(file) in [mapping.path for mapping in process.memory_maps()]


def test_the_weights_are_the_same_on_every_run(start):
    first = start(threads=1)
    shutil.rmtree(start.folder)
    assert start(threads=3, max_model_len=64, max_num_batched_tokens=7) == first
    assert start(quantization="int8")[1] != first[1]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: bytes(len(data)),
    ],
)
def test_a_damaged_file_is_rebuilt(start, spoil):
    first = start()
    [file] = start.folder.iterdir()
    file.write_bytes(spoil(whole := file.read_bytes()))
    assert start() == first
    assert file.read_bytes()[:-8] == whole[:-8]  # All but the time.


def test_a_stale_file_is_replaced(start, monkeypatch):
    digests = {start()[1]}
    before = (file := start.model / "model.safetensors").stat()
    file.write_bytes(file.read_bytes()[:-2] + b"\x00\x40")  # The last norm's last weight.
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    packed, digest, _ = start()
    assert packed
    digests.add(digest)
    save_tiny(start.model, dtype=torch.float16)
    digests.add(start()[1])
    edit_json(start.model / "config.json", rms_norm_eps=0.5)
    digests.add(start()[1])
    assert len(digests) == 4
    monkeypatch.setattr(weight_cache, "VERSION", 0)
    assert start()[0]
    assert len(list(start.folder.iterdir())) == 1


def test_a_killed_writers_draft_is_swept_away(start):
    start.folder.mkdir(parents=True)
    for name in "old.draft", "new.draft":
        (start.folder / name).touch()
    os.utime(start.folder / "old.draft", (0, 0))
    start()
    assert [file.name for file in start.folder.glob("*.draft")] == ["new.draft"]


def test_a_full_or_unusable_folder_costs_only_time(start, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full)
        first = start()
    assert "No space left" in caplog.text
    assert not list(start.folder.iterdir())
    assert start() == first
    monkeypatch.setenv("TOKENMILL_CACHE", str(start.model / "config.json"))
    assert start() == first
    assert "cannot write" in caplog.text
