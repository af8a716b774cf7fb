"""Quantised weights on the torch backend, which keep their width and the file's numbers."""

from dataclasses import replace

import pytest
import torch
from support.codes import CODINGS, random_codes, random_part

from tokenmill.backends.interface import Batch, Span
from tokenmill.backends.layers import Experts
from tokenmill.backends.torch import reference
from tokenmill.backends.torch.packing import packing_of
from tokenmill.backends.torch.step import StepWriter
from tokenmill.backends.torch.weights import ExpertsWeights, Part, Weight, empty_rows
from tokenmill.weights.gguf.blocks import QUANTISED

kernels = pytest.importorskip("tokenmill.backends.torch.kernels")
DTYPES = {"cpu": torch.float16, "cuda": torch.bfloat16}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def inputs_of(rows, width, device):
    return empty_rows(rows, width, DTYPES[device], device).normal_()


def assert_near(got, want, most=1e-5):
    assert (got.float() - want.float()).norm() < most * want.float().norm()


@pytest.mark.parametrize("name", CODINGS)
def test_every_coding_decodes_exactly(device, name):
    """The rows end within a step of each kernel, and within a span."""
    coding, shape = CODINGS[name], (19, 1120)
    want = torch.tensor(random_codes(coding, *shape).floats(coding), device=device)
    part, ids = random_part(name, *shape, device), torch.tensor([18, 0], device=device)
    assert reference.decoded(part).equal(want)
    for ops in kernels, reference:
        assert ops.look_up(part, ids, torch.float32).equal(want[ids])
    x = inputs_of(2, shape[1], device)
    got = kernels.matmul(x, Weight((part,)), torch.float32)
    assert_near(got, x.double() @ want.to(x.dtype).double().T)


@pytest.mark.parametrize("name", QUANTISED)
def test_a_gguf_type_is_near_its_size_in_the_file(name):
    kind = QUANTISED[name]
    stored, held = 8 * sum(kind.fields) / kind.weights, packing_of(kind.coding, 4096).words / 128
    assert stored <= held <= stored + (1.7 if kind.coding.grid else 0.15)


def in_parts(sizes, inputs, device, experts=1):
    """Parts in several codings, the last in act-order; and what they are, in 16 bits."""
    parts = [
        random_part(name, experts * size, inputs, device, size)
        for name, size in zip(["Q8_0", "Q4_1", "GPTQ"][-len(sizes) :], sizes, strict=True)
    ]
    orders = torch.rand(experts, inputs, device=device).argsort(1)
    parts[-1] = parts[-1]._replace(order=orders.int())
    plain = [reference.decoded(part).to(DTYPES[device]) for part in parts]
    plain[-1] = plain[-1].gather(1, orders.argsort(1).repeat_interleave(sizes[-1], 0))
    return tuple(parts), plain


@pytest.mark.parametrize(("sizes", "gate"), [((32, 21, 10), None), ((37, 37), "swiglu")])
def test_a_weight_in_parts(device, sizes, gate):
    parts, plain = in_parts(sizes, 96, device)
    joined = torch.stack(plain, 1).flatten(0, 1) if gate else torch.cat(plain)
    bias, *change = torch.randn(4, sum(sizes), device=device)
    weight, x = Weight(parts, bias, gate), inputs_of(3, 96, device)
    arguments = torch.float32, torch.stack(change)
    want = reference.matmul(x, replace(weight, parts=(Part(joined),)), *arguments)
    for ops in kernels, reference:
        assert_near(ops.matmul(x, weight, *arguments), want)


def test_experts_in_parts(device):
    (ups, plain), (downs, [lower]) = (
        in_parts((64, 64), 96, device, 3),
        in_parts([96], 64, device, 3),
    )
    up, shape = (
        Weight(ups, torch.randn(3 * 128, device=device), "swiglu"),
        Experts((0,) * 3, 2, "all"),
    )
    joined = replace(up, parts=(Part(torch.stack(plain, 1).flatten(0, 1)),))
    batch = Batch([0] * 5, [Span(0, 5, [0])], [])
    step = StepWriter([], [], 1, torch.device(device)).write(batch, 5, [1, 99], torch.empty(0))
    x, scores = inputs_of(5, 96, device), torch.randn(5, 3, device=device)
    layer = ExpertsWeights(shape, joined, Weight((Part(lower),)))
    want = reference.experts(x, scores, layer, step, None)
    for ops in kernels, reference:
        got = ops.experts(x, scores, ExpertsWeights(shape, up, Weight(downs)), step, None)
        assert_near(got, want, torch.finfo(x.dtype).eps)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("name", ["GPTQ", "FP8", "Q6_K", "MXFP4"])
def test_rows_columns_and_decoding_beforehand_change_no_bit(device, name):
    outputs = 8192 if device == "cuda" else 192  # Rehearsed.
    part, x = random_part(name, outputs, 512, device), inputs_of(300, 512, device)
    plain = Part(reference.decoded(part).to(x.dtype))
    whole = kernels.matmul(x, Weight((plain,)), torch.float32)
    for rows, columns in (1, outputs), (1, 48), (40, 48), (40, outputs), (300, outputs):
        shard = Weight((part._replace(values=part.values[-columns:]),))
        assert kernels.matmul(x[-rows:], shard, torch.float32).equal(whole[-rows:, -columns:])
