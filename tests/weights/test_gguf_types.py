"""Each GGUF type, from the file's blocks to the kernels, against the `gguf` package."""

import gguf
import numpy as np
import pytest
import torch
from conftest import INSTRUCTION_SETS
from support.gguf_files import random_blocks
from support.panels import held_by_the_kernels, multiply, packed

from tokenmill.backends.layers import Matrix
from tokenmill.backends.native import _kernels
from tokenmill.backends.native.layout import Layout
from tokenmill.errors import SetupError
from tokenmill.weights.gguf import tensor as gguf_tensor
from tokenmill.weights.gguf.blocks import QUANTISED
from tokenmill.weights.gguf.tensor import GgufTensor
from tokenmill.weights.tensor import all_floats

OUTPUTS, ROWS = 80, 29


def small_integers(bits, weights, levels):
    """Blocks of a float16 scale and 16 bytes of codes, each from its lowest bits up."""
    generator = np.random.default_rng(0)
    scales = generator.normal(size=(weights * bits // 128, 1)).astype(np.float16)
    codes = generator.integers(0, 2**bits, (len(scales), 128 // bits), np.uint8)
    packed = np.packbits(codes[..., None] >> np.arange(bits) & 1, bitorder="little")
    blocks = np.hstack([scales.view(np.uint8), packed.reshape(-1, 16)])
    return blocks, scales * np.float32(levels)[codes]


def random_matrix(kind, shape):
    """Its blocks and its weights. Older releases of the package lack three of the types."""
    count = shape[0] * shape[1]
    if kind == "F8_E4M3":
        values = (torch.randn(count, generator=torch.manual_seed(0)) * 4).to(torch.float8_e4m3fn)
        blocks, weights = values.view(torch.uint8).numpy(), values.float().numpy()
    elif kind in ("Q1_0", "Q2_0"):
        bits = int(kind[1])
        blocks, weights = small_integers(bits, count, [-1, 1] if bits == 1 else [-1, 0, 1, 2])
    else:
        blocks, weights = random_blocks(kind, shape), None
    if hasattr(gguf.quants, kind):
        weights = gguf.dequantize(blocks.reshape(shape[0], -1), gguf.GGMLQuantizationType[kind])
    return blocks, weights.reshape(shape)


@pytest.fixture(scope="module")
def machines():
    pool = _kernels.Pool(1)
    return [_kernels.Machine(name, pool) for name in INSTRUCTION_SETS]


@pytest.fixture(params=QUANTISED)
def matrix(request, tmp_path, monkeypatch):
    """It comes in several slices. Where the type allows, its last block is short."""
    monkeypatch.setattr(gguf_tensor, "_SLICE_WEIGHTS", 20_000)
    shape = OUTPUTS, 1024 + QUANTISED[request.param].weights
    blocks, weights = random_matrix(request.param, shape)
    blocks.tofile(tmp_path / "blocks")
    return GgufTensor(tmp_path / "blocks", 0, request.param, shape), weights


def test_the_kernels_hold_the_packages_weights(matrix, machines):
    tensor, expected = matrix
    assert np.array_equal(all_floats(tensor), expected)
    for machine in machines:
        assert np.array_equal(held_by_the_kernels(tensor, machine), expected)


def test_single_rows_are_gathered_from_a_file_that_has_gone(matrix):
    (tensor, expected), rows = matrix, np.arange(1, OUTPUTS, 3)
    assert np.array_equal(tensor.gather(rows[:1]), expected[rows[:1]])
    tensor.file.unlink()
    assert np.array_equal(tensor.gather(rows), expected[rows])


@pytest.mark.parametrize("runs", [None, np.array([2, 0, 3, 1])], ids=["in order", "in runs"])
def test_a_product_errs_only_by_rounding_its_inputs(matrix, machines, runs):
    """It has the same bits on every instruction set, and among any number of rows."""
    tensor, expected = matrix
    if runs is not None:
        tensor = GgufTensor(tensor.file, 0, tensor.kind, tensor.stored, runs=runs)
        expected = expected.reshape(OUTPUTS, 4, -1)[:, runs].reshape(OUTPUTS, -1)
        assert np.array_equal(all_floats(tensor), expected)
        if not tensor.coding:
            return
    weights, layout = packed(tensor, machines[0])
    x = np.random.default_rng(0).normal(size=(ROWS, tensor.shape[1])).astype(np.float32)
    x[1], x[2] = 3, -3  # These would overflow a 16-bit sum, if anything did.
    whole, exact = multiply(machines[0], weights, layout, x), x @ expected.T.astype(float)
    errors = np.linalg.norm(whole - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert errors.max() < (1e-4 if tensor.coding.e4m3 else 0.012)
    for machine in machines:
        for rows in 1, 2, 5, 6, 7, ROWS:
            assert np.array_equal(multiply(machine, weights, layout, x[-rows:]), whole[-rows:])


def test_a_float32_factor_adds_no_bias(tmp_path, machines):
    blocks, _ = random_matrix("Q1_0", shape := (OUTPUTS, 4096))
    blocks.reshape(-1, 18)[:, :2] = np.float16([1]).view(np.uint8)
    blocks.tofile(tmp_path / "blocks")
    np.float32([0.0123457]).tofile(tmp_path / "factor")
    factor = GgufTensor(tmp_path / "factor", 0, "F32", (1,))
    tensor = GgufTensor(tmp_path / "blocks", 0, "Q1_0", shape, factor=factor)
    x = np.random.default_rng(0).normal(size=(ROWS, 4096)).astype(np.float32)
    got, exact = multiply(machines[0], *packed(tensor, machines[0]), x), x @ all_floats(tensor).T
    assert np.linalg.norm(got - exact) < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize("kind", QUANTISED)
def test_a_type_keeps_its_width(kind, tmp_path):
    """IQ2_XXS is the widest, at 70 bytes for 66, since each eighth sign is written out."""
    tensor = GgufTensor(tmp_path, 0, kind, (OUTPUTS, 2048))
    layout = Layout((Matrix("m", OUTPUTS, 2048),), False, tensor.coding)
    assert 4 * layout.words / tensor.size <= (70 / 66 if kind == "IQ2_XXS" else 1.06)


@pytest.mark.parametrize(
    ("kind", "byte"), [("Q4_0", 0x7C), ("Q4_K", 0xFF), ("MXFP4", 0xFE), ("F8_E4M3", 0x7F)]
)
def test_numbers_that_are_not_finite_are_refused(kind, byte, tmp_path):
    (tmp_path / "blocks").write_bytes(bytes([byte]) * 1024)
    with pytest.raises(SetupError, match=f"not finite .* {kind} matrix at byte 0"):
        list(GgufTensor(tmp_path / "blocks", 0, kind, (2, 256)).codes())
