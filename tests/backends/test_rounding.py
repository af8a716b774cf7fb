"""Rounding to 4 bits with error feedback, and resuming it."""

import logging
import signal
import subprocess
import sys

import numpy as np
import pytest
from conftest import INSTRUCTION_SETS
from support import save_tiny
from support.gguf_files import logprobs
from support.published import edit_weights

from tokenmill import LLM
from tokenmill.backends.native import _kernels, quantising, rounding
from tokenmill.backends.native._kernels import PANEL
from tokenmill.backends.native.layout import rotated_coding
from tokenmill.backends.native.machine import open_machine

DEPTH, COLUMNS = 208, 80  # Neither is a whole number of squares.
MIXTURE = {"kind": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2}
MODELS = {"dense": {}, "mixture": MIXTURE | {"moe_intermediate_size": 40}}


def weights():
    values = np.random.default_rng(0).standard_normal((COLUMNS, DEPTH), np.float32)
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def inputs(seed, rows, shared=1.0):
    """Noise, and a part that lies in the same 12 directions whatever the seed."""
    directions, rng = np.random.default_rng(1).normal(size=(12, DEPTH)), np.random.default_rng(seed)
    values = shared * rng.normal(size=(rows, 12)) @ directions + rng.normal(size=(rows, DEPTH))
    return values.astype(np.float32)


def rounded(values, rows, feedback=True, threads=1):
    """The weights that the kernels read back."""
    machine, panels = open_machine(threads), COLUMNS // PANEL
    source = np.zeros((panels, DEPTH // 2, PANEL), np.uint32)
    machine.pack(values.view(np.uint8), _kernels.Dtype.F32, np.arange(COLUMNS), source)
    packed = np.zeros((panels, 4 * 9, PANEL), np.uint32)
    seen = rounding.observe(machine, rows)
    scales = rounding.round_matrix(machine, seen, source, packed, feedback)
    program, output = _kernels.Program(machine, COLUMNS), np.zeros_like(values)
    program.embed(packed, rotated_coding(4), DEPTH, output)
    program.run(COLUMNS, list(range(COLUMNS)), [])
    return output * scales


def error_ratio(rows, other):
    """Of the squared error on `other` rows, with feedback and without."""
    errors = [other @ (rounded(weights(), rows, on) - weights()).T for on in (True, False)]
    return np.square(errors[0]).sum() / np.square(errors[1]).sum()


@pytest.mark.parametrize(("block", "allowed"), [(4096, 0.25), (128, 0.35)])
def test_feedback_lessens_the_error_on_other_rows(monkeypatch, block, allowed):
    monkeypatch.setattr(rounding, "_MOST_BLOCK", block)
    assert error_ratio(inputs(2, 1500), inputs(3, 500)) < allowed


@pytest.mark.parametrize("rows", [70, 1500])
def test_chance_correlations_do_little_harm(rows):
    assert error_ratio(inputs(2, rows, shared=0), inputs(3, 500, shared=0)) < 1.1


def test_one_huge_row_does_not_hide_the_others():
    rows = inputs(2, 1500)
    rows[0] *= 3000
    assert error_ratio(rows, inputs(3, 500)) < 0.25


def test_every_instruction_set_and_thread_count_gives_the_same_bits(monkeypatch):
    rows = inputs(2, 300)
    expected = rounded(weights(), rows).tobytes()
    for name in INSTRUCTION_SETS:
        monkeypatch.setenv("TOKENMILL_ISA", name)
        assert rounded(weights(), rows, threads=3).tobytes() == expected


@pytest.mark.parametrize("value", [0, np.inf, np.nan])
def test_unusable_activations_round_without_feedback(value):
    rows = np.full((100, DEPTH), value, np.float32)
    assert np.std(rounded(weights(), rows) - weights()) < 0.1


def test_columns_of_zeros_stay_so_and_a_nan_spoils_only_its_own():
    values = weights()
    values[3], values[5, 7] = 0, np.nan
    got = rounded(values, inputs(2, 300))
    assert not got[3].any()
    assert np.flatnonzero(np.isnan(got).any(1)).tolist() == [5]


def int4(model, **options):
    return LLM(model, quantization="int4", threads=1, **options)


@pytest.mark.parametrize("name", MODELS)
def test_feedback_brings_a_model_nearer(tmp_path, monkeypatch, name):
    def correlate(tensors):
        """Embeddings lie in a few directions, as a trained model's activations mostly do."""
        table = tensors["model.embed_tokens.weight"]
        table[:] = table[:, :6] @ table[:6] * 32

    edit_weights(model := save_tiny(tmp_path / "model", **MODELS[name]), correlate)
    exact, errors = logprobs(model), []
    for width in 0, 256:
        monkeypatch.setattr(quantising, "_TOY_WIDTH", width)
        monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / str(width)))
        errors.append(np.std(logprobs(model, int4) - exact))
    assert errors[0] < 0.7 * errors[1]


def test_random_weights_get_no_feedback(tiny, monkeypatch):
    monkeypatch.setattr(quantising, "_TOY_WIDTH", 0)
    monkeypatch.delattr(rounding, "_round_with_feedback")
    int4(tiny, load_format="dummy")


# It saves four matrices, finishes a fifth, and dies with a sixth's panels half written.
KILLED = """
import os, signal, sys
from tokenmill import LLM
from tokenmill.backends.native import quantising, resuming

def round_matrix(machine, seen, source, packed, feedback, real=quantising.round_matrix, calls=[]):
    calls.append(None)
    resuming._SAVE_SECONDS = 0 if len(calls) <= 4 else 1e9
    if len(calls) == 6:
        packed[::2] = 0x12345678
        os.kill(os.getpid(), signal.SIGKILL)
    return real(machine, seen, source, packed, feedback)

quantising._TOY_WIDTH, quantising.round_matrix = 0, round_matrix
LLM(sys.argv[1], quantization="int4", threads=2)
"""


@pytest.mark.parametrize("name", MODELS)
def test_a_killed_start_resumes_to_the_same_weights(tmp_path, monkeypatch, caplog, name):
    def start(cache):
        calls.clear()
        int4(model)
        [file] = (tmp_path / cache / "weights").iterdir()
        return file.read_bytes()[:-8], len(calls)  # It ends with its time.

    model, calls = save_tiny(tmp_path / "model", **MODELS[name]), []
    monkeypatch.setattr(quantising, "_TOY_WIDTH", 0)
    monkeypatch.setattr(
        quantising, "round_matrix", lambda *args: calls.append(0) or rounding.round_matrix(*args)
    )
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "whole"))
    whole, matrices = start("whole")

    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "killed"))
    killed = subprocess.run([sys.executable, "-c", KILLED, model], capture_output=True, check=False)
    assert killed.returncode == -signal.SIGKILL
    monkeypatch.setattr("tokenmill.backends.native.resuming._SAVE_SECONDS", 0)
    with caplog.at_level(logging.INFO):
        assert start("killed") == (whole, matrices - 4)
    assert "quantising: resuming from" in caplog.text
    assert "quantising: 100%" in caplog.text
