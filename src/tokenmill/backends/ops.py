"""The ops that models are written against, and the descriptions of weights that they take."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

T = TypeVar("T")
Activation = Literal["gelu", "gelu_tanh"]
# Of a gate `g` and its `up`: silu(g) * up, gelu_tanh(g) * up, and g * sigmoid(1.702 g) * (up + 1)
# after g is held below 7 and up within 7 of zero.
Gate = Literal["swiglu", "geglu", "clamped_swiglu"]
Index = Literal["token", "position", "type"]


@dataclass(frozen=True)
class Matrix:
    """The tensors `name.weight` and, with `bias`, `name.bias`."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False


@dataclass(frozen=True)
class Norm:
    """An RMS norm. If `centred`, a layer norm, which subtracts the mean and has a bias."""

    name: str
    size: int
    epsilon: float
    centred: bool = False
    offset: float = 0.0  # Is added to the stored weights.


@dataclass(frozen=True)
class Rotary:
    """Dimensions `i` and `i + len(frequencies)` turn by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class LongRope(Rotary):
    """A rotary with a second set of frequencies, for sequences longer than `short_context`.

    All of such a sequence's tokens take that set, even its first. A backend uses it for a span
    that `is_long`, or that ends past the short context.
    """

    long_frequencies: tuple[float, ...]
    short_context: int


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    causal: bool = True
    window: int | None = None  # A token sees this many, itself included.
    scale: float | None = None  # Of the scores, in place of 1 / sqrt(head_dim).
    cap: float | None = None  # Scores become cap * tanh(score / cap).
    sinks: str | None = None  # A tensor with one more score for each head, which has no value.
    gated: bool = False  # Each query head is followed by a gate, whose sigmoid scales its result.


class DeltaColumns(NamedTuple):
    """Where one value head's inputs start."""

    query: int
    key: int
    value: int
    gate: int
    beta: int
    decay: int


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net. Its tensors are `name.conv1d.weight`, `name.A_log` and `name.dt_bias`.

    Queries, keys and values go through a causal convolution and a SiLU. Keys then get length 1,
    and queries length 1 / sqrt(key_dim). For each token, a value head's state S does

        S *= exp(-exp(A_log) * softplus(decay + dt_bias))
        S += outer(key, sigmoid(beta) * (value - key @ S))

    and the result is norm(query @ S) * silu(gate).
    """

    name: str
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm: Norm
    grouped: bool = False  # Whether the inputs come key head by key head, and not kind by kind.

    @property
    def channels(self) -> int:
        """Of the convolution. It has them kind by kind, even if the inputs are grouped."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def columns(self, head: int, *, grouped: bool) -> DeltaColumns:
        groups = self.key_heads if grouped else 1
        key_heads, value_heads = self.key_heads // groups, self.value_heads // groups
        keys, values = key_heads * self.key_dim, value_heads * self.value_dim
        group, own = divmod(head, value_heads)
        start = group * 2 * (keys + values)
        query = start + own * key_heads // value_heads * self.key_dim
        value = start + 2 * keys + own * self.value_dim
        beta = (groups * (keys + values) + group * value_heads) * 2 + own
        return DeltaColumns(query, query + keys, value, value + values, beta, beta + value_heads)


class Expert(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Experts:
    """A token takes those with the highest scores, and of equal ones the first.

    Their results are weighted by a softmax over `all` scores or the `chosen`, or by a `sigmoid`.
    """

    each: tuple[Expert, ...]
    chosen: int
    weighting: Literal["all", "chosen", "sigmoid"]
    gate: Gate = "swiglu"


class Ops(Protocol[T]):
    """`T` is the backend's own value: one row for each token of the step."""

    def features(self, width: int) -> T:
        """Rows that the caller gives, in place of tokens."""

    def embed(
        self,
        table: Matrix,
        by: Index = "token",
        *,
        offset: int = 0,
        scale: float = 1.0,
        residual: T | None = None,
    ) -> T: ...

    def norm(self, x: T, norm: Norm, *, residual: T | None = None) -> T: ...

    def linear(
        self,
        x: T,
        *matrices: Matrix,
        scale: float = 1.0,
        cap: float | None = None,
        residual: T | None = None,
    ) -> T:
        """The products side by side, scaled, and then either capped or added to the residual."""

    def gated(self, x: T, *matrices: Matrix, gate: Gate = "swiglu") -> T:
        """The first half of the products is the gate, and the second its `up`."""

    def activated(self, x: T, matrix: Matrix, activation: Activation) -> T: ...

    def attention(self, qkv: T, attention: Attention) -> T:
        """Normalises and rotates, writes this layer's KV, and attends."""

    def delta(self, inputs: T, net: DeltaNet) -> T:
        """Moves this layer's state on, in float32."""

    def experts(self, x: T, scores: T, experts: Experts, *, residual: T) -> T: ...


class Model(Protocol):
    def forward(self, ops: Ops[T]) -> T:
        """From the step's tokens to their logits, or in an encoder to their states."""
