"""Arithmetic within one token's row, in float32.

These ops only build an expression. When a matmul or a mixing op reads one, `Ops` turns all of it
into a single pass over the rows.
"""

import functools
import itertools
import math
import operator
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from xxhash import xxh3_64_hexdigest

Unary = Literal["sigmoid", "silu", "softplus", "exp", "log", "sqrt", "floor", "cos", "sin"]
Reduction = Literal["mean", "largest", "normalise", "top", "balance"]
Function = Literal["load", "constant", "add", "multiply", "divide", "maximum", Unary, Reduction]
ZERO = -1  # In place of a column's index, it gives 0.


class Listed(tuple[int, ...]):
    """Columns' indices. They may be tens of thousands, so they print as a digest."""

    def __repr__(self) -> str:
        return f"Listed({xxh3_64_hexdigest(array('i', self))})"


@functools.lru_cache(256)
def _shared(columns: Listed) -> Listed:
    """Each layer takes the same ones, which would add up to hundreds of megabytes."""
    return columns


def compact(columns: Sequence[int]) -> range | Listed:
    """As a range, if they are one."""
    run = range(max(columns[0], 0), columns[0] + len(columns))
    return run if list(run) == list(columns) else _shared(Listed(columns))


@dataclass(frozen=True, eq=False)
class Value:
    """`width` numbers for each token of a step."""

    width: int

    def __add__(self, other: "Value | float") -> "Value":
        return Expression(self.width, "add", (self, self._operand(other)))

    def __mul__(self, other: "Value | float") -> "Value":
        return Expression(self.width, "multiply", (self, self._operand(other)))

    def __sub__(self, other: "Value | float") -> "Value":
        return self + other * -1

    def __truediv__(self, other: "Value | float") -> "Value":
        return Expression(self.width, "divide", (self, self._operand(other)))

    def at_least(self, other: "Value | float") -> "Value":
        """A NaN of its own stays."""
        return Expression(self.width, "maximum", (self, self._operand(other)))

    def abs(self) -> "Value":
        return self.at_least(self * -1)

    def apply(self, function: Unary) -> "Value":
        """To each column. The native backend takes `log`, `floor`, `cos` and `sin` one by one."""
        return Expression(self.width, function, (self,))

    def sigmoid(self) -> "Value":
        return self.apply("sigmoid")

    def silu(self) -> "Value":
        return self.apply("silu")

    def mean(self, group: int) -> "Value":
        """Each run of `group` columns becomes as many copies of its mean."""
        return Expression(self.width, "mean", (self,), group=group)

    def sum(self, group: int) -> "Value":
        return self.mean(group) * group

    def largest(self, group: int) -> "Value":
        return Expression(self.width, "largest", (self,), group=group)

    def softmax(self, group: int) -> "Value":
        terms = (self - self.largest(group)).apply("exp")
        return terms / terms.sum(group)

    def top(self, group: int, count: int) -> "Value":
        """1 for the `count` largest of each run, and of equal ones the first. Otherwise 0."""
        return Expression(self.width, "top", (self,), float(count), group)

    def balanced(self, epsilon: float) -> "Value":
        """Half a round of Sinkhorn's, on a square matrix.

        Divides each column by its sum plus `epsilon`, and transposes the result.
        """
        return Expression(self.width, "balance", (self,), epsilon, self.width)

    def normalised(self, group: int, epsilon: float) -> "Value":
        """Each run of `group` columns, over the root of its mean square plus `epsilon`."""
        return Expression(self.width, "normalise", (self,), epsilon, group)

    def take(self, columns: Sequence[int]) -> "Value":
        """These columns, in this order. Any may repeat."""
        if not ZERO <= min(columns) <= max(columns) < self.width:
            raise ValueError(f"a column is outside a row of {self.width}")
        if isinstance(self, Columns):
            return self.source.take([ZERO if i == ZERO else self.columns[i] for i in columns])
        return Columns(len(columns), self, compact(columns))

    def split(self, *widths: int) -> list["Value"]:
        edges = itertools.accumulate(widths, initial=0)
        return [self.take(range(start, end)) for start, end in itertools.pairwise(edges)]

    def tile(self, times: int) -> "Value":
        return self.take([*range(self.width)] * times)

    def spread(self, times: int) -> "Value":
        """Each column, so many times over."""
        return self.take([column for column in range(self.width) for _ in range(times)])

    def of_heads(self, heads: int, columns: Sequence[int]) -> "Value":
        """The same columns of each head."""
        starts = range(0, self.width, self.width // heads)
        return self.take([ZERO if i == ZERO else start + i for start in starts for i in columns])

    def _operand(self, other: "Value | float") -> "Value":
        """One column is broadcast, and a number too."""
        if not isinstance(other, Value):
            return Expression(self.width, "constant", (), float(other))
        if other.width not in (1, self.width):
            raise ValueError(f"rows of {self.width} and {other.width} columns do not match")
        return other if other.width == self.width else other.tile(self.width)


@dataclass(frozen=True, eq=False)
class Expression(Value):
    """A row op that has not been computed yet."""

    function: Function
    operands: tuple[Value, ...] = field(repr=False)
    number: float = 0.0
    group: int | None = None  # Of a function that reduces.

    def __post_init__(self) -> None:
        if self.group and self.width % self.group:
            raise ValueError(f"{self.width} columns do not fall into groups of {self.group}")


@dataclass(frozen=True, eq=False)
class Columns(Value):
    """Some of another value's columns. A range of them is read in place."""

    source: Value = field(repr=False)
    columns: range | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Parameter(Value):
    """A tensor of the checkpoint, flattened. It is the same for every token."""

    name: str
    shape: tuple[int, ...]
    offset: float  # Is added to the stored values.


@dataclass(frozen=True, eq=False)
class Constants(Value):
    """A number for each column, which is the same for every token."""

    values: tuple[float, ...]


def constants(values: Sequence[float]) -> Value:
    return Constants(len(values), tuple(values))


def parameter(name: str, *shape: int, offset: float = 0.0) -> Value:
    return Parameter(math.prod(shape), name, shape, offset)


def join(first: Value, second: Value, heads: int = 1) -> Value:
    """Side by side, within each head."""
    left, right = first.width // heads, second.width // heads
    widened = first.of_heads(heads, [*range(left), *[ZERO] * right])
    return widened + second.of_heads(heads, [*[ZERO] * left, *range(right)])


def total(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)
