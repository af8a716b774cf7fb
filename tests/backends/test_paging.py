"""Weights that do not fit in memory stay on disk."""

import json
import mmap
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from support import ids, run, save_tiny
from typer.testing import CliRunner

from tokenmill import LLM, SetupError, host
from tokenmill.backends.native import _kernels
from tokenmill.backends.native.machine import open_machine
from tokenmill.cli.main import app
from tokenmill.estimate import cpu_probe, forecast
from tokenmill.estimate.limit import Rates
from tokenmill.options import Options
from tokenmill.startup import placement
from tokenmill.startup.loader import find_model, plan_model
from tokenmill.weights.coding import BF16

MB = 10**6
SIZES = {"hidden_size": 256, "vocab_size": 16_384, "num_hidden_layers": 4, "num_attention_heads": 4}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """68 MB, of which 50 are experts and 8 the embedding."""
    experts = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    return save_tiny(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **SIZES, **experts)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_PROCESS_BYTES", 0)
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "weights"


def place(model, **options):
    return plan_model(options := Options(str(model), **options), find_model(options)).place


def resident(folder):
    return sum(one.rss for one in psutil.Process().memory_maps() if str(folder) in one.path)


def reply(llm):
    output = run(llm, ids(90), max_tokens=12, seed=0, logprobs=3, prompt_logprobs=1)
    return output.outputs, output.prompt_logprobs, output.system_fingerprint


@pytest.mark.parametrize(("quantization", "memory"), [("none", "45MB"), ("int8", "26MB")])
def test_the_output_does_not_change(mixture, quantization, memory, caplog):
    whole = reply(LLM(mixture, quantization=quantization))
    assert "read from disk" not in caplog.text
    assert reply(LLM(mixture, quantization=quantization, memory=memory)) == whole
    assert "read from disk" in caplog.text


@on_linux
def test_what_is_resident_stays_within_the_budget(mixture, cache):
    plan, llm = place(mixture, memory="45MB"), LLM(mixture, memory="45MB")
    pageable, [file] = plan.factory.pageable, cache.iterdir()
    assert pageable.fixed + pageable.resident + plan.cache.bytes(plan.blocks) <= 45 * MB
    dense = plan.factory.weight_bytes - pageable.experts - pageable.tables
    assert abs(resident(cache) - dense) < MB
    # Packing left huge pages, of which a fault maps more than it needs, and an eviction drops more.
    run(llm, ids(200), max_tokens=8, seed=0)
    assert resident(cache) < dense + pageable.resident + MB
    with file.open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    run(llm, ids(900, seed=1), max_tokens=8, seed=0)  # Long enough to use each resident again.
    assert abs(resident(cache) - dense - pageable.resident) < MB


@on_linux
def test_the_most_used_experts_stay(tmp_path):
    (file := tmp_path / "experts").write_bytes(bytes(4 * (size := 3 * 256 * 256 * 2)))
    with file.open("rb") as stream:
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    experts = np.frombuffer(memory, np.uint32).reshape(4, 48, 128, 16)
    extents = [(at * size, (at + 1) * size) for at in range(4)]
    x, scores, routes = np.ones((1, 256), "f"), np.zeros((1, 16), "f"), np.zeros((1, 1), "i")
    program = _kernels.Program(open_machine(1), 1)
    each = [[(None, None, part, BF16, None) for part in np.split(one, [32])] for one in experts]
    program.experts(x, scores, _kernels.Weighting.all, _kernels.Epilogue.swiglu, each, routes, x)
    program.page(_kernels.Pager(experts.reshape(-1), extents, [], 2 * size))

    def kept_after(*uses):
        for expert in uses:
            scores[0] = np.arange(16) == expert
            program.run(1, [], [])
        with open("/proc/self/pagemap", "rb", buffering=0) as pages:  # noqa: PTH123
            middles = [(one.ctypes.data + size // 2) // mmap.PAGESIZE for one in experts]
            return [at for at in range(4) if pages.seek(8 * middles[at]) and pages.read(8)[7] >> 7]

    assert kept_after(0, 0, 0, 1, 1, 2, 3) == [0, 1]
    assert kept_after(3, 3) == [0, 3]
    assert kept_after(*[0, 3] * 500, *[1, 2] * 250) == [1, 2]  # Old uses fade.


def test_experts_give_way_to_a_useful_cache(mixture):
    weights = place(mixture).factory.weight_bytes
    less, more = (place(mixture, memory=weights + extra) for extra in (0, MB))
    assert more.disk_bytes
    assert more.blocks >= less.blocks
    assert not place(mixture, memory=weights + MB, kv_cache_tokens=256).disk_bytes


def test_no_flag_is_needed(mixture, monkeypatch):
    assert not place(mixture).disk_bytes
    monkeypatch.setattr(host, "free_memory", lambda: placement._HOST_RESERVE + 45 * MB)
    assert place(mixture).disk_bytes == place(mixture, memory="45MB").disk_bytes > 0


def test_what_every_token_reads_must_fit(mixture, tmp_path):
    with pytest.raises(SetupError, match=r"need 6\d\.\d MB \(\d+\.\d MB with some left on disk\)"):
        place(mixture, memory="25MB")
    dense = save_tiny(tmp_path / "dense", **SIZES)
    assert place(dense, memory="17MB").disk_bytes == 2 * 16_384 * 256
    with pytest.raises(SetupError, match="too little memory"):
        place(dense, memory="10MB")
    tied = save_tiny(tmp_path / "tied", **SIZES, tie_word_embeddings=True)
    assert not place(tied).factory.pageable


def test_no_expert_is_put_on_disk_for_a_drafter(mixture, caplog):
    LLM(mixture, speculative="self", max_model_len=64)
    caplog.clear()
    LLM(mixture, memory="85MB", max_model_len=64)
    assert "read from disk" not in caplog.text


def test_paging_needs_a_folder(mixture, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(mixture / "config.json"))
    with pytest.raises(SetupError, match=r"do not fit in memory, and cannot write .*config\.json"):
        LLM(mixture, memory="45MB")


def test_info_says_what_is_read_from_disk(mixture, monkeypatch):
    def info(*flags):
        return CliRunner().invoke(app, ["info", str(mixture), "--memory=45MB", *flags]).stdout

    monkeypatch.setattr(cpu_probe.CpuProbe, "measure", lambda _: Rates(1e18, 1e18, 1e18, 1e18))
    assert "of experts and 8.4 MB of embeddings stay on disk" in info()
    monkeypatch.setattr(forecast, "read_rate", lambda: 1e8)
    paged, whole, _ = json.loads(info("--json"))["model"]["fits"]
    assert not whole["on_disk"]
    assert paged["bytes"] < 45 * MB
    assert paged["on_disk"]["per_token"] == pytest.approx(paged["on_disk"]["experts"] * 2 / 32)
    speed = paged["estimated_tokens_per_second"]["decode"]
    assert speed == pytest.approx(0.7 * 1e8 / paged["on_disk"]["per_token"])


CUT_SHORT = """
import os, pathlib, sys
from tokenmill import LLM
llm = LLM(sys.argv[1], quantization="int8")
[file] = pathlib.Path(sys.argv[2]).iterdir()
os.truncate(file, 4096)
llm.generate("hello", use_tqdm=False)
"""


def test_a_file_that_is_cut_short_in_use_is_named(tiny, cache):
    done = subprocess.run([sys.executable, "-c", CUT_SHORT, tiny, cache], capture_output=True)
    [file], [line] = cache.iterdir(), done.stderr.decode().splitlines()
    assert done.returncode == 70
    assert line.startswith(f"error: {file} was cut short")


def test_another_bus_error_is_left_alone():
    code = """
import signal
from tokenmill.backends.native._kernels import report_bus_errors
report_bus_errors()
signal.raise_signal(signal.SIGBUS)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGBUS
