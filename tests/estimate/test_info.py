"""`tokenmill info` agrees with what then loads, and fetches no weights."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import transformers
from support import COMMAND, edit_json, save_tiny
from support.gguf_files import WIDE, save_gguf
from support.hubs import hub_with
from support.poolers import save_encoder
from typer.testing import CliRunner

from tokenmill import SetupError, host
from tokenmill.cli.main import app
from tokenmill.estimate import cpu_probe
from tokenmill.estimate.limit import Rates
from tokenmill.options import Options
from tokenmill.startup.loader import load


class SteadyProbe:
    name = kind = "steady"

    def __init__(self, threads):
        pass

    def measure(self):
        return Rates(1e9, 1e12, 2e12, 4e12)


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    monkeypatch.setattr(cpu_probe, "CpuProbe", SteadyProbe)


def info(*arguments):
    return CliRunner().invoke(app, ["info", *map(str, arguments)])


def described(*arguments):
    model = json.loads(info(*arguments, "--json").stdout)["model"]
    return model, {fit["quantization"]: fit for fit in model["fits"]}


def from_a_hub(folder, model, home):
    with hub_with(folder) as (url, sent):
        environment = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(home)}
        output = subprocess.check_output([*COMMAND, "info", model, "--json"], env=environment)
    return json.loads(output), sent


def test_the_machine_alone():
    text = info("--threads=3", "--memory=1MB").stdout
    assert host.processor() in text
    assert "steady on 3 threads" in text
    assert "1.0 MB for weights" in text


@pytest.mark.parametrize("case", ["llama, tied, no GQA", "qwen3_moe", "qwen3_5"])
def test_sizes_are_those_that_load(case, family):
    model, fits = described(folder := family(case), "--memory=8MB")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert model["parameters"] == theirs.num_parameters()
    assert list(fits) == ["none", "int8", "int4"]
    for name in "none", "int8":
        engine = load(Options(str(folder), quantization=name, memory="8MB")).engine
        assert fits[name]["cache_tokens"] == 16 * engine.stats().blocks


def test_one_stream_is_estimated_from_the_bytes_that_a_token_reads(tiny):
    model, fits = described(tiny)
    weights, cache = 2 * (model["parameters"] - 301 * 72), 2 * 2 * 2 * 24 * 2 * 96
    speed = fits["none"]["estimated_tokens_per_second"]["decode"]
    assert speed == pytest.approx(0.7 * 1e9 / (weights + cache), rel=0.01)
    assert "Speeds are estimates" in info(tiny).stdout


def test_the_formats(scripted_folder):
    assert "reasoning format: think; tool-call format: hermes" in info(scripted_folder).stdout


def test_what_does_not_fit_says_why(tmp_path):
    folder = save_tiny(tmp_path, **WIDE)
    _, fits = described(folder, "--memory=2MB")
    assert "raise --memory" in fits["none"]["problem"]
    assert not fits["int8"]["problem"]
    assert "auto takes int8" in info(folder, "--memory=2MB", "--max-model-len=256").stdout

    result = info(folder, "--memory=100kB")
    assert result.stdout.count("too little memory") == 3
    assert "tool-call format" in result.stdout
    assert "auto takes" not in result.stdout
    assert "fits at no precision" in str(result.exception)


def test_what_is_not_supported_says_why(tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "model") / "config.json", model_type="rwkv")
    error = info(tmp_path / "model").exception
    assert isinstance(error, SetupError)
    assert "'rwkv' is not supported" in str(error)


@pytest.mark.parametrize(
    ("head", "task"), [("", "embed"), ("ForSequenceClassification", "classify")]
)
def test_an_encoder(head, task, tmp_path):
    model, fits = described(save_encoder(tmp_path, head=head))
    assert (model["task"], list(fits)) == (task, ["none", "int8"])
    assert list(fits["none"]["estimated_tokens_per_second"]) == ["prefill"]
    assert "a prompt" in info(tmp_path).stdout
    assert "too little memory" in info(tmp_path, "--memory=10kB").stdout


@pytest.mark.slow
def test_no_safetensors_are_fetched(tiny, tmp_path):
    report, sent = from_a_hub(tiny, "some/model", tmp_path)
    assert report["model"]["parameters"] == described(tiny)[0]["parameters"]
    assert sent["config.json"]
    assert not sent["model.safetensors"]


def test_a_gguf_file_stays_on_the_hub(tmp_path):
    folder = save_tiny(tmp_path / "model", **WIDE | {"intermediate_size": 8192})
    file, divisors = folder / "model-Q8_0.gguf", {"rope_freqs.weight": np.ones(32, np.float32)}
    save_gguf(folder, file, "Q8_0", extra=divisors)  # The config needs that tensor.
    report, sent = from_a_hub(folder, "some/model:Q8_0", tmp_path / "home")
    assert 0 < sent[file.name] < 1_200_000 < file.stat().st_size / 10
    assert report["machine"]["rates"]["bytes"] > 0

    here, fits = described(file)
    assert (here["stored_bits"], list(fits)) == (8, ["none", "int4"])
    assert [fit["bytes"] for fit in report["model"]["fits"]] == [f["bytes"] for f in fits.values()]
    assert report["model"]["formats"] == here["formats"]
