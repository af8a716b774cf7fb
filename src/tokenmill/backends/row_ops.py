"""Arithmetic within one token's row, in float32.

These ops only build an expression. When a matmul or a mixing op reads one, `Ops` turns all of it
into a single pass over the rows.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Function = Literal["load", "constant", "add", "multiply", "sigmoid", "silu", "mean", "normalise"]
ZERO = -1  # In place of a column's index, it gives 0.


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

    def sigmoid(self) -> "Value":
        return Expression(self.width, "sigmoid", (self,))

    def silu(self) -> "Value":
        return Expression(self.width, "silu", (self,))

    def mean(self, group: int) -> "Value":
        """Each run of `group` columns becomes as many copies of its mean."""
        return Expression(self.width, "mean", (self,), group=group)

    def normalised(self, group: int, epsilon: float) -> "Value":
        """Each run of `group` columns, over the root of its mean square plus `epsilon`."""
        return Expression(self.width, "normalise", (self,), epsilon, group)

    def take(self, columns: Sequence[int]) -> "Value":
        """These columns, in this order. Any may repeat."""
        if not ZERO <= min(columns) <= max(columns) < self.width:
            raise ValueError(f"a column is outside a row of {self.width}")
        if isinstance(self, Columns):
            return self.source.take([ZERO if i == ZERO else self.columns[i] for i in columns])
        run = range(max(columns[0], 0), columns[0] + len(columns))
        return Columns(len(columns), self, run if list(run) == list(columns) else tuple(columns))

    def split(self, *widths: int) -> list["Value"]:
        edges = itertools.accumulate(widths, initial=0)
        return [self.take(range(start, end)) for start, end in itertools.pairwise(edges)]

    def tile(self, times: int) -> "Value":
        return self.take([*range(self.width)] * times)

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


def parameter(name: str, *shape: int) -> Value:
    return Parameter(math.prod(shape), name, shape)


def join(first: Value, second: Value) -> Value:
    """Side by side."""
    left = first.take([*range(first.width), *[ZERO] * second.width])
    return left + second.take([*[ZERO] * first.width, *range(second.width)])
