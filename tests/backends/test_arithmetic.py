"""The corners of the one arithmetic, and the check of it at start-up."""

import numpy as np
import pytest
import torch
from conftest import INSTRUCTION_SETS
from support import ids, run

from tokenmill import LLM
from tokenmill.backends.interface import Span
from tokenmill.backends.native import _kernels, machine
from tokenmill.bench.runner import read_precision
from tokenmill.options import Options


def test_every_set_passes_the_check_on_results_that_could_fail_it(isa):
    results = np.frombuffer(_kernels.self_check(isa), np.float32)
    assert np.isfinite(results).all() and len(set(results)) > 10_000
    assert machine.instruction_set() == isa


@pytest.mark.skipif(len(INSTRUCTION_SETS) < 2, reason="there is nothing to fall back from")
def test_a_set_with_other_bits_is_passed_over(monkeypatch, caplog):
    *_, second, best = INSTRUCTION_SETS
    monkeypatch.delenv("TOKENMILL_ISA", raising=False)
    monkeypatch.setattr(_kernels, "self_check", lambda name: name == best)
    monkeypatch.setattr(machine, "_has_the_same_bits", machine._has_the_same_bits.__wrapped__)
    assert machine.instruction_set() == second
    assert f"the {best} kernels give other bits" in caplog.text


def multiply_and_add(isa, a, b, c):
    """a * b + c, as a convolution of two taps whose older one meets `c`."""
    program, width = _kernels.Program(_kernels.Machine(isa, _kernels.Pool(1)), 2), len(a)
    out, states = np.zeros((2, width), np.float32), np.zeros((1, 1, 16 * width), np.float32)
    taps = np.stack([np.ones_like(b), b])
    program.convolution({"x": (np.stack([c, a]), 0)}, width, taps, None, False, states, 0, 0, out)
    program.run(2, [], [Span(0, 2, [0])])
    return out[1].tolist()


def test_a_fused_multiply_add_rounds_once(isa):
    """Each sum is just short of halfway between two floats, and in double it is halfway."""
    up, down = 1 + 2**-23, 1 - 2**-23
    cases = [(up * 2**-24, down, up), (up * 2**-75, down * 2**-75, 2**-127 + 2**-149)] * 8
    a, b, c = np.array(cases, np.float32).T.copy()
    assert (a.astype(float) * b + c).astype(np.float32).tolist() != c.tolist()
    assert multiply_and_add(isa, a, b, c) == c.tolist()


def test_a_library_that_flushes_subnormals_changes_nothing():
    tiny, zeros = np.full(16, 2**-70, np.float32), np.zeros(16, np.float32)
    program = _kernels.Program(machine.open_machine(1), 1)
    out, states = zeros[None].copy(), np.zeros((1, 1, 256), np.float32)
    program.convolution({"x": (tiny[None], 0)}, 16, tiny[None], None, False, states, 0, 0, out)
    assert torch.set_flush_denormal(True)
    try:
        program.run(1, [], [Span(0, 1, [0])])
    finally:
        torch.set_flush_denormal(False)
    assert out.tolist() == [[2**-140] * 16]


def test_tiny_weights_count_as_zero():
    values = np.array([[2**-56, 2**-57, -(2**-130), -1]], np.float32)
    in_bf16 = np.ascontiguousarray(values.view(np.uint16)[:, 1::2])
    for dtype, source in ("F32", values), ("BF16", in_bf16):
        packed, kind = np.zeros((1, 2, 16), np.uint32), _kernels.Dtype[dtype]
        machine.open_machine(1).pack(source.view(np.uint8), kind, np.array([0]), packed)
        assert packed[0, :, 0].tolist() == [0x2380, 0xBF80_8000]


@pytest.mark.parametrize(("weights", "cache"), [("none", "bfloat16"), ("int8", "int8")])
def test_the_cache_follows_the_weights(tiny, weights, cache):
    def logprob(kv_cache_dtype):
        llm = LLM(tiny, quantization=weights, kv_cache_dtype=kv_cache_dtype)
        return run(llm, ids(20), max_tokens=4, logprobs=0, seed=1).outputs[0].cumulative_logprob

    other = "int8" if cache == "bfloat16" else "bfloat16"
    assert logprob("auto") == logprob(cache) != logprob(other)


@pytest.mark.parametrize(
    ("where", "bits"), [({}, 8), ({"backend": "torch"}, 16), ({"device": "cuda"}, 16)]
)
def test_the_limit_counts_the_cache_that_the_backend_has(where, bits):
    assert read_precision(Options("", quantization="int8", **where), None).cache == bits
