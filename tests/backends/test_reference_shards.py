"""On torch's reference ops, some columns or heads alone have the bits that they have among all."""

from dataclasses import replace

import pytest
import torch

from tokenmill.backends.cache_groups import CacheLayout
from tokenmill.backends.interface import BLOCK_SIZE, Batch, SampleRequest, Span
from tokenmill.backends.layers import Attention, Convolution, DeltaRule
from tokenmill.backends.torch import reference
from tokenmill.backends.torch.caches import TorchCache
from tokenmill.backends.torch.reference_math import each, product
from tokenmill.backends.torch.step import StepWriter
from tokenmill.backends.torch.weights import (
    AttentionWeights,
    ConvolutionWeights,
    Part,
    RecurrenceWeights,
    Weight,
)

ROWS = 20


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_shards_match(compute, count):
    """`compute` takes a slice of `count` units, and gives [rows, the columns of those units]."""
    whole = compute(slice(0, count)).unflatten(1, (count, -1))
    torch.set_num_threads(3)
    for some in slice(0, count), slice(0, 1), slice(1, count - 2), slice(count - 2, count):
        assert compute(some).equal(whole[:, some].flatten(1))


def step_and_cache(op):
    """One prompt. The cache is float32, so that no rounding hides a difference."""
    layout, blocks = CacheLayout({0: op.cache}, {}), list(range(ROWS // BLOCK_SIZE + 1))
    span, counts = Span(0, ROWS, blocks, [dict(enumerate(blocks))]), [len(blocks)] * 2
    writer = StepWriter([op], layout.groups, 1, torch.device("cpu"))
    step = writer.write(Batch([0] * ROWS, [span], []), ROWS, counts, torch.empty(0))
    return TorchCache(layout, counts, torch.float32, torch.device("cpu")).tensors[op.cache][0], step


@pytest.mark.parametrize(
    "function",
    [{}, {"cap": 2.0}, {"function": "gelu"}, {"function": "swiglu"}, {"function": "geglu"}],
    ids=str,
)
def test_columns_of_a_matmul(function):
    x, values = torch.randn(ROWS, 3000).bfloat16(), (torch.randn(101, 2, 3000) / 50).bfloat16()

    def compute(some):
        weight = Weight((Part(values[some].flatten(0, 1)),), **function)
        return reference.matmul(x, weight, torch.float32)

    assert_shards_match(compute, 101)


def test_heads_of_attention():
    query, gate = torch.randn(2, ROWS, 7, 3 * 24)
    (key, value), sinks = torch.randn(2, ROWS, 7, 24), torch.randn(7, 3)

    def compute(some):
        count = some.stop - some.start
        op = Attention(3 * count, count, 24, None, cap=2.0, sinks="sinks")
        arguments = AttentionWeights(op, None, None, None, sinks[some]), *step_and_cache(op)
        *parts, own_gate = (part[:, some].flatten(1) for part in (query, key, value, gate))
        return reference.attend(
            *arguments, reference.rotate_and_store(*arguments, *parts), own_gate
        )

    assert_shards_match(compute, 7)


def test_heads_of_a_delta_rule():
    widths = {"query": 20, "key": 20, "value": 3 * 6, "beta": 3, "decay": 3}
    inputs = {name: torch.randn(ROWS, 13, width) for name, width in widths.items()}
    rates, biases = torch.rand(2, 13, 3)

    def compute(some):
        count = some.stop - some.start
        op = DeltaRule(count, 3 * count, 20, 6, name="")
        layer = RecurrenceWeights(op, rates[some].flatten(), biases[some].flatten())
        parts = {name: part[:, some].flatten(1) for name, part in inputs.items()}
        return reference.recurrence(layer, *step_and_cache(op), **parts)

    assert_shards_match(compute, 13)


def test_channels_of_a_convolution():
    x, taps, whole = torch.randn(ROWS, 101), torch.randn(4, 101), Convolution("", 101, 4, silu=True)

    def compute(some):
        op = replace(whole, channels=some.stop - some.start)
        layer = ConvolutionWeights(op, taps[:, some])
        return reference.convolution(layer, *step_and_cache(op), x[:, some])

    assert_shards_match(compute, 101)


def test_every_function_of_a_row_pass():
    x = torch.rand(ROWS, 2001) * 9
    for function in reference._UNARY.values():
        assert_shards_match(lambda some, function=function: each(function, x[:, some]), 2001)


def test_threads_do_not_change_a_sample():
    arguments = torch.randn(8, 150_000), 150_000, range(8), [SampleRequest(0, 5, 0)] * 8
    alone = reference.sample(*arguments)
    torch.set_num_threads(3)
    assert reference.sample(*arguments).equal(alone)


def test_a_product_is_exact_in_any_order_and_close_to_the_true_one():
    left, right = (torch.randn(2, 9, 4096) * torch.randn(2, 9, 4096).exp()).bfloat16()
    order, true = torch.randperm(4096), left.double() @ right.double().T
    assert product(left[:, order], right[:, order]).equal(product(left, right))
    assert (product(left, right) - true).norm() < 2**-15 * true.norm()
