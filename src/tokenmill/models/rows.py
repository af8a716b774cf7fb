"""Norms and positions as row ops, for where the tuned ops cannot do them."""

from dataclasses import dataclass

from tokenmill.backends.layers import Norm, Rotary
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import ZERO, Value, constants, parameter


def normed(x: Value, norm: Norm, group: int | None = None) -> Value:
    """An RMS norm of each head, or of each `group` of columns within the norm's size."""
    weight = parameter(f"{norm.name}.weight", norm.size, offset=norm.offset)
    return x.normalised(group or norm.size, norm.epsilon) * weight.tile(x.width // norm.size)


def paired(x: Value, dim: int) -> Value:
    """Moves neighbouring dimensions half a head apart, for a model that rotates them together."""
    return x.of_heads(x.width // dim, [*range(0, dim, 2), *range(1, dim, 2)])


@dataclass(frozen=True)
class QueryScale:
    """Llama 4's way to keep attention sharp in a long context. Positions count from `first`.

    It multiplies queries by 1 + growth * log(1 + position // period).
    """

    growth: float
    period: int
    first: int = 0

    def __call__(self, ops: Ops, x: Value) -> Value:
        if self not in ops.shared:
            periods = ((ops.positions() + self.first) / self.period).apply("floor")
            ops.shared[self] = ops.computed((periods + 1).apply("log") * self.growth + 1)
        return x * ops.shared[self]


@dataclass(frozen=True)
class Rotation:
    """Turns the columns of each head from `first` on, by a token's position less `lag`."""

    rotary: Rotary
    head_dim: int
    first: int = 0
    interleaved: bool = False  # Neighbouring columns are a pair, and not those of the two halves.
    lag: int = 0
    coordinates: Value | None = None  # For a rotary with axes, in place of the tokens' own.

    def __call__(self, ops: Ops, x: Value, backwards: bool = False) -> Value:
        if self not in ops.shared:  # Layers share a step's angles.
            if self.rotary.axes:
                angles = (self.coordinates or ops.coordinates() - self.lag).take(self.rotary.axes)
            else:
                angles = (ops.positions() - self.lag).tile(len(self.rotary.frequencies))
            ops.shared[self] = ops.computed(angles * constants(self.rotary.frequencies))
            ops.shared[self, "cos"], ops.shared[self, "sin"] = self._factors(ops.shared[self])
        heads, partners = x.width // self.head_dim, [ZERO] * self.head_dim
        for low, high in self._pairs():
            partners[low], partners[high] = high, low
        kept = x.take(range(x.width)) * ops.shared[self, "cos"].tile(heads)
        turned = x.of_heads(heads, partners) * ops.shared[self, "sin"].tile(heads)
        return kept - turned if backwards else kept + turned

    def _pairs(self) -> list[tuple[int, int]]:
        count = len(self.rotary.frequencies)
        step, distance = (2, 1) if self.interleaved else (1, count)
        lows = range(self.first, self.first + step * count, step)
        return [(low, low + distance) for low in lows]

    def _factors(self, angles: Value) -> tuple[Value, Value]:
        """For each column of a head: that of the column itself, and that of its partner."""
        angle_of, signs = [ZERO] * self.head_dim, [0.0] * self.head_dim
        for index, (low, high) in enumerate(self._pairs()):
            angle_of[low] = angle_of[high] = index
            signs[low], signs[high] = -self.rotary.scale, self.rotary.scale
        cos, sin = angles.apply("cos") * self.rotary.scale, angles.apply("sin")
        unturned = constants([float(index == ZERO) for index in angle_of])
        return cos.take(angle_of) + unturned, sin.take(angle_of) * constants(signs)
