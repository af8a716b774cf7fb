"""The ops that models are written against, and the descriptions of weights that they take."""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

T = TypeVar("T")
Activation = Literal["gelu", "gelu_tanh"]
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


@dataclass(frozen=True)
class Rotary:
    """Dimensions `i` and `i + head_dim / 2` turn by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    causal: bool = True


class Ops(Protocol[T]):
    """`T` is the backend's own value: one row for each token of the step."""

    def features(self, width: int) -> T:
        """Rows that the caller gives, in place of tokens."""

    def embed(
        self, table: Matrix, by: Index = "token", *, offset: int = 0, residual: T | None = None
    ) -> T: ...

    def norm(self, x: T, norm: Norm) -> T: ...

    def linear(self, x: T, *matrices: Matrix, residual: T | None = None) -> T:
        """The products side by side, plus the residual."""

    def gated(self, x: T, gate: Matrix, up: Matrix) -> T:
        """silu(gate(x)) * up(x)."""

    def activated(self, x: T, matrix: Matrix, activation: Activation) -> T: ...

    def attention(self, qkv: T, attention: Attention) -> T:
        """Normalises and rotates, writes this layer's KV, and attends."""


class Model(Protocol):
    def forward(self, ops: Ops[T]) -> T:
        """From the step's tokens to their logits, or in an encoder to their states."""
