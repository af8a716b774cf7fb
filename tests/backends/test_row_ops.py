"""Row ops on each backend, against numpy, and how they are fused."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import EncoderBatch, Span
from tokenmill.backends.layers import Experts, Matrix, Norm
from tokenmill.backends.nodes import RowNode
from tokenmill.backends.row_ops import Value, constants, join, parameter
from tokenmill.backends.torch import backend
from tokenmill.options import Options
from tokenmill.startup.placement import EncoderPlacement
from tokenmill.weights.dummy import random_checkpoint

WIDTH = 1110  # More than one run of columns, and no multiple of a vector.
WEIGHT = random_checkpoint({"weight": (37,)})


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def means(x, group):
    return x.reshape(len(x), -1, group).mean(2).repeat(group, 1)


def normalised(x, group):
    return x / np.sqrt(means(x * x, group) + 0.1)


def balanced(x, epsilon):
    return (x / (x.sum(1, keepdims=True) + epsilon)).swapaxes(1, 2)


# Ours, and then numpy's.
EXPRESSIONS = {
    "arithmetic": (
        lambda x: (x.sigmoid() + 2) * x - x.silu() * 0.5,
        lambda x: (sigmoid(x) + 2) * x - x * sigmoid(x) * 0.5,
    ),
    "a layer norm of each head": (
        lambda x: (x - x.mean(37)).normalised(37, 0.1) * parameter("weight", 37).tile(30),
        lambda x: normalised(x - means(x, 37), 37) * np.tile(WEIGHT["weight"].floats(), 30),
    ),
    "two sizes of group": (
        lambda x: (x + 1).normalised(WIDTH, 0.1).mean(555) * x.sigmoid().mean(370),
        lambda x: means(normalised(x + 1, WIDTH), 555) * means(sigmoid(x), 370),
    ),
    "slices, joins and a broadcast": (
        lambda x: join(x.split(7, 20)[1].silu(), x.take([5, 1109, 5, 0])) * x.take([9]),
        lambda x: np.hstack([x[:, 7:27] * sigmoid(x[:, 7:27]), x[:, [5, 1109, 5, 0]]]) * x[:, 9:10],
    ),
    "an expression that two passes read": (
        lambda x: (y := x * 2 + 1).silu().take([4, 3]) * (y * 3).take([0, 1]),
        lambda x: ((y := x * 2 + 1) * sigmoid(y))[:, [4, 3]] * 3 * y[:, :2],
    ),
    "arithmetic on a parameter alone": (
        lambda x: x * (parameter("weight", 37) + 1).tile(30),
        lambda x: x * np.tile(WEIGHT["weight"].floats() + 1, 30),
    ),
    "quotients, bounds and roots": (
        lambda x: (x / (x.abs() + 1).apply("sqrt")).at_least(-0.5) + (x * 3).apply("floor"),
        lambda x: np.maximum(x / np.sqrt(abs(x) + 1), -0.5) + np.floor(3 * x),
    ),
    "exponentials and logarithms": (
        lambda x: (x * 9).apply("softplus") + (x.apply("exp") + 1).apply("log"),
        lambda x: np.logaddexp(9 * x, 0) + np.logaddexp(x, 0),
    ),
    "large angles": (
        lambda x: (
            (x * 2**17).apply("cos") * constants(range(WIDTH)) / WIDTH + (x * 64).apply("sin")
        ),
        lambda x: np.cos(x * 2**17) * np.arange(WIDTH) / WIDTH + np.sin(x * 64),
    ),
    "a softmax of large scores": (
        lambda x: (x * 40).softmax(37) * parameter("weight", 37, offset=2).tile(30),
        lambda x: (
            np.exp(40 * x)
            / (37 * means(np.exp(40 * x), 37))
            * np.tile(WEIGHT["weight"].floats() + 2, 30)
        ),
    ),
    "the top of each group, with ties": (
        lambda x: x.apply("floor").top(37, 5),
        lambda x: (
            (-np.floor(x)).reshape(5, -1, 37).argsort(stable=True).argsort().reshape(5, -1) < 5
        ),
    ),
    "a round of Sinkhorn's": (
        lambda x: x.take(range(9)).sigmoid().balanced(0.1).balanced(0.2),
        lambda x: balanced(balanced(sigmoid(x[:, :9]).reshape(-1, 3, 3), 0.1), 0.2).reshape(-1, 9),
    ),
    "a join within heads, and columns spread": (
        lambda x: join(x.take(range(4)), x.take([7]).spread(40), heads=2),
        lambda x: x[:, [0, 1, *[7] * 20, 2, 3, *[7] * 20]],
    ),
    "a join of a join": (
        lambda x: join(join(x.take([3]), x.take([1, 2])).take([2, 0]), x.take(range(1100, 1110))),
        lambda x: x[:, [2, 3, *range(1100, 1110)]],
    ),
}


def record(expression):
    return Graph(SimpleNamespace(forward=lambda ops: expression(ops.features(WIDTH))))


def check(case, **options):
    ours, theirs = EXPRESSIONS[case]
    encoder = EncoderPlacement(Options("", **options), record(ours), 16, 16).open(WEIGHT)

    def run(x):
        return encoder.encode(EncoderBatch([Span(0, len(x), [0])], features=x)).copy()

    x = np.random.default_rng(0).integers(-100, 100, (5, WIDTH)).astype(np.float32) / 32
    whole = run(x)
    np.testing.assert_allclose(whole, theirs(x.astype(np.float64)), rtol=1e-4, atol=1e-4)
    x[:3] = np.nan
    assert np.array_equal(run(x)[3:], whole[3:]) and np.array_equal(run(x[4:]), whole[4:])


@pytest.mark.parametrize("case", EXPRESSIONS)
def test_on_each_instruction_set(isa, case):
    check(case, backend="native")


@pytest.mark.parametrize("case", EXPRESSIONS)
def test_in_plain_torch(case):
    check(case, backend="torch", device="cpu")


@pytest.mark.parametrize("case", EXPRESSIONS)
def test_in_triton(device, case, monkeypatch):
    from tokenmill.backends.torch import kernels

    monkeypatch.setattr(backend, "kernels_for", lambda device: (kernels, torch.float16))
    check(case, backend="torch", device=device)


@pytest.mark.parametrize(
    ("case", "passes"),
    [("arithmetic", 1), ("a layer norm of each head", 1), ("two sizes of group", 3)],
)
def test_an_expression_is_one_pass_for_each_size_of_group(case, passes):
    nodes = record(EXPRESSIONS[case][0]).nodes
    assert sum(isinstance(node, RowNode) for node in nodes) == passes


def test_a_stream_of_row_ops_is_not_computed_again_from_its_start():
    def forward(ops):
        x = ops.features(8)
        for _ in range(500):
            x += ops.computed(x.silu())
        return x

    nodes = Graph(SimpleNamespace(forward=forward)).nodes[1:]
    assert max(len(node.instructions) for node in nodes) <= 5


def test_a_residual_may_be_read_again(target):
    def forward(ops):
        x = ops.features(37)
        return ops.norm(x, Norm("a", 37, 1e-6), residual=x) - x

    options = {"torch": {"backend": "torch"}, "cuda": {"device": "cuda"}}.get(target, {})
    weights, x = random_checkpoint({"a.weight": (37,)}), np.full((1, 37), 4, np.float32)
    graph = Graph(SimpleNamespace(forward=forward))
    encoder = EncoderPlacement(Options("", **options), graph, 16, 16).open(weights)
    [row] = encoder.encode(EncoderBatch([Span(0, 1, [0])], features=x))
    np.testing.assert_allclose(row, weights["a.weight"].floats(), rtol=0.01)


def test_a_router_is_found_behind_row_ops():
    def forward(ops):
        x = ops.features(8)
        scores = ops.linear(x, Matrix("router", 4, 8)).sigmoid() + parameter("bias", 4)
        return ops.experts(x, scores, Experts((), 1, "all"), residual=x)

    graph = Graph(SimpleNamespace(forward=forward))
    assert graph.precise == set(graph.nodes[1:3])


def test_mistakes_in_a_model_are_named():
    with pytest.raises(ValueError, match="8 and 4 columns"):
        Value(8) + Value(4)
    with pytest.raises(ValueError, match="outside a row of 8"):
        Value(8).split(4, 5)
    with pytest.raises(ValueError, match="groups of 3"):
        Value(8).mean(370)
