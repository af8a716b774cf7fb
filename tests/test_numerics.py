"""The functions that give the same bits everywhere, and a search for code that goes round them."""

import ast
import math
import re
from pathlib import Path

import numpy as np
import pytest

from tokenmill import numerics

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, 2000)

SOURCE = Path(numerics.__file__).parent
# Their sums count columns or are timings and forecasts, or they have an arithmetic of their own.
EXEMPT = "backends/shards/", "backends/torch/", "bench/", "cli/", "engine/speculation/", "estimate/"
FUNCTIONS = r"(log|exp)(2|10|1p|m1|addexp2?)?|(a|arc)?(sin|cos|tan)[hc2]?|(float_)?pow(er)?|cbrt"
FUNCTIONS += r"|erfc?|l?gamma|hypot|dist|(log|geom)space|interp|poly\w*|fft|linalg"
SUMS = r"(nan)?(sum|mean|std|var)|average|\w*dot|matmul|einsum|inner|convolve"
DRAWS = r"default_rng|Generator|RandomState"


@pytest.mark.parametrize(
    ("ours", "theirs", "x"),
    [
        (numerics.exp, np.exp, 700 * X),
        (numerics.exp, np.exp, X),
        (numerics.log, np.log, np.exp(700 * X)),
        (numerics.log, np.log, 1 + X / 2),
        (numerics.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 100 * X),
        (numerics.sin_pi, lambda x: np.sin(np.pi * x), X / 2),
    ],
)
def test_errs_by_a_few_units_in_the_last_place(ours, theirs, x):
    np.testing.assert_array_max_ulp(ours(x), theirs(x), 4)


@pytest.mark.filterwarnings("error")
def test_ends_of_the_ranges():
    assert numerics.exp([-np.inf, -800, 0]).tolist() == [0, 0, 1]
    assert numerics.sigmoid([-np.inf, 0, np.inf]).tolist() == [0, 0.5, 1]
    assert np.isnan(numerics.exp(np.nan)) and np.isnan(numerics.tanh(np.nan))
    assert numerics.log(1) == 0
    assert numerics.sin_pi([-3, 2]).tolist() == [0, 0]
    assert np.allclose(numerics.sin_pi(9 * X), np.sin(9 * np.pi * X), 0, 1e-14)
    assert np.allclose(numerics.tanh(30 * X), np.tanh(30 * X), 0, 1e-15)


def test_gelu():
    exact = [x * math.erfc(-x / math.sqrt(2)) / 2 for x in 12 * X]
    assert np.allclose(numerics.gelu(12 * X), exact, 0, 1e-13)


def test_power():
    assert [numerics.power(*pair) for pair in [(7, 1), (64, -0.5), (3, 0)]] == [7, 0.125, 1]
    np.testing.assert_array_max_ulp([numerics.power(5e5, x) for x in X[:50]], 5e5 ** X[:50], 2)


@pytest.mark.parametrize("count", [0, 1, 2, 7, 100])
def test_a_total_does_not_depend_on_the_layout(count):
    x = X[: 3 * count].reshape(3, count)
    totals = numerics.total(x)
    assert np.allclose(totals, list(map(math.fsum, x)), 0, 1e-14)
    assert totals.tolist() == numerics.total(x.T.copy(), 0).tolist() == [*map(numerics.total, x)]


@pytest.mark.parametrize("terms", [1, 5, 256])
def test_a_product_does_not_depend_on_the_order_of_its_terms(terms):
    left, right = RANDOM.uniform(0.9, 1, (30, terms)), RANDOM.uniform(0.9, 1, (terms, 20))
    product, order = numerics.matmul(left, right), RANDOM.permutation(terms)
    assert np.array_equal(product, numerics.matmul(left[:, order], right[order]))
    assert np.allclose(product, left @ right, 2e-7, 0)


def may_vary(node, has_arrays):
    match node:
        case ast.BinOp(ast.Constant(int()), ast.Pow()) | ast.BinOp(_, ast.Pow(), ast.Constant(2)):
            return False
        case ast.BinOp(op=ast.Pow() | ast.MatMult()) | ast.AugAssign(op=ast.Pow() | ast.MatMult()):
            return True
        case ast.Name("pow") | ast.ImportFrom("math" | "numpy"):
            return True
        case ast.Attribute(ast.Name("numerics" | "functools")):
            return False
        case ast.Attribute(ast.Name("math" | "np"), name):
            return re.fullmatch(f"{FUNCTIONS}|{SUMS}", name)
        case ast.Attribute(ast.Attribute(attr="add" | "multiply"), "reduce" | "reduceat"):
            return True
        case ast.Attribute(attr=name):
            return has_arrays and re.fullmatch(f"{SUMS}|{DRAWS}", name)


def varying_lines(text):
    """A line is excused by a comment that starts with "Same bits:" and says why."""
    lines, has_arrays = text.split("\n"), "import numpy" in text
    found = {node.lineno for node in ast.walk(ast.parse(text)) if may_vary(node, has_arrays)}
    return [lines[at - 1].strip() for at in sorted(found) if "# Same bits: " not in lines[at - 1]]


def test_the_search_finds_what_varies():
    varying = [
        "np.exp(x)",
        "math.log(x)",
        "x**-0.5",
        "a @ b",
        "x.sum(0)",
        "np.random.default_rng()",
    ]
    steady = ["import numpy", "2**bits", "x**2", "math.sqrt(x)", "numerics.mean(x)"]
    assert varying_lines("\n".join(steady + varying)) == varying


def test_no_source_uses_what_varies_by_machine():
    """Use `tokenmill.numerics` in its place."""
    files = {file.relative_to(SOURCE).as_posix(): file for file in SOURCE.rglob("*.py")}
    checked = {name: file for name, file in files.items() if not name.startswith(EXEMPT)}
    assert [(name, x) for name in checked for x in varying_lines(files[name].read_text())] == []
