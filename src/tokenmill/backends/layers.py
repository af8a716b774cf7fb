"""What the ops take beside their inputs: the names and shapes of tensors, and settings."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from tokenmill.backends.cache_groups import CacheGroup, CacheSpec
from tokenmill.backends.entries import Entries

Activation = Literal["gelu", "gelu_tanh", "relu2"]
# Of a gate `g` and its `up`: silu(g) * up, gelu_tanh(g) * up, gelu(g) * up, and
# g * sigmoid(1.702 g) * (up + 1) after g is held below 7 and up within 7 of zero. The last is the
# first, within a limit of its own.
Gate = Literal["swiglu", "geglu", "exact_geglu", "clamped_swiglu", "limited_swiglu"]
Index = Literal["token", "position", "type"]
GATES = frozenset(get_args(Gate))


@dataclass(frozen=True)
class Matrix:
    """The tensors `name.weight` and, with `bias`, `name.bias`."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    precise: bool = False  # It is small and steers much, as a router does, so is never quantised.

    def shapes(self) -> dict[str, tuple[int, ...]]:
        bias = {f"{self.name}.bias": (self.outputs,)} if self.bias else {}
        return {f"{self.name}.weight": (self.outputs, self.inputs), **bias}


@dataclass(frozen=True)
class Norm:
    """An RMS norm. If `centred`, a layer norm, which subtracts the mean and may have a bias."""

    name: str
    size: int
    epsilon: float
    centred: bool = False
    offset: float = 0.0  # Is added to the stored weights.
    bias: bool = True  # Only if it is centred.

    def shapes(self) -> dict[str, tuple[int, ...]]:
        parts = ("weight", "bias") if self.centred and self.bias else ("weight",)
        return {f"{self.name}.{part}": (self.size,) for part in parts}


@dataclass(frozen=True)
class Rotary:
    """Dimensions `i` and `i + len(frequencies)` turn by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]
    scale: float = 1.0
    axes: tuple[int, ...] = ()  # If so, frequency `i` takes a row's coordinate `axes[i]` instead.


@dataclass(frozen=True, kw_only=True)
class LongRope(Rotary):
    """A rotary with a second set of frequencies, for sequences longer than `short_context`.

    All of such a sequence's tokens take that set, even its first. A backend uses it for a span
    that `is_long`, or that ends past the short context.
    """

    long_frequencies: tuple[float, ...]
    short_context: int


@dataclass(frozen=True)
class RelativeBias:
    """Is added to scores. The tensor `name` has a row for each bucket, and a column for each head.

    `buckets` goes by a key's position less the query's, with 0 in the middle. Its two ends serve
    all that are further away.
    """

    name: str
    count: int  # Of the tensor's rows.
    buckets: tuple[int, ...]


@dataclass(frozen=True)
class Attention:
    """Paged attention. Queries and keys are normalised and rotated on their way in."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    causal: bool = True
    window: int | None = None  # A token sees this many, itself included. If not causal, each way.
    scale: float | None = None  # Of the scores, in place of 1 / sqrt(head_dim).
    cap: float | None = None  # Scores become cap * tanh(score / cap).
    sinks: str | None = None  # A tensor with one more score for each head, which has no value.
    chunked: bool = False  # A token's window starts at the last multiple of its length.
    both_ways: bool = False  # It heeds those runs of a span. A window still hides what is behind.
    bias: RelativeBias | None = None  # After the scale, and before the cap.
    # Its keys are those of a span's source. One node writes them, and another has the queries.
    cross: bool = False
    longest_source: int = 0

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        keys = self.kv_heads * self.head_dim
        return self.heads * self.head_dim, keys, keys

    @property
    def cache(self) -> CacheSpec:
        group = CacheGroup(self.window, is_source=self.cross)
        return CacheSpec("kv", (self.kv_heads, self.head_dim), group)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {self.sinks: (self.heads,)} if self.sinks else {}
        if self.bias:
            shapes[self.bias.name] = self.bias.count, self.heads
        for norm in filter(None, (self.query_norm, self.key_norm)):
            shapes |= norm.shapes()
        return shapes


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel by itself. Its tensors are those of a `Matrix`."""

    name: str
    channels: int
    taps: int
    silu: bool = False  # Of the result. As a row op, it would slow a hybrid's prefill.
    bias: bool = False
    dilation: int = 1

    @property
    def reach(self) -> int:
        """In tokens. At most 16, so that it never reads past the block before."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec("convolution", (self.channels,), CacheGroup(is_state=True))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return Matrix(self.name, self.channels, self.taps, self.bias).shapes()


@dataclass(frozen=True)
class Recurrence:
    """Linear attention. For each token, a value head's state of [key_dim, value_dim] does

        S *= decay
        S += outer(key, beta * (value - key @ S))    or with no beta, as in Mamba-2,
        S += outer(key, value)

    and the result is query @ S. A head has one decay, or `by_channel` one for each of its rows.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    by_channel: bool = False

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    @property
    def cache(self) -> CacheSpec:
        decays = self.key_dim if self.by_channel else 1
        shape = self.key_heads, self.value_heads, self.key_dim, self.value_dim, decays
        return CacheSpec("recurrence", shape, CacheGroup(is_state=True))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Recurrence):
    """A gated delta net's recurrence, which prepares its own inputs: that is faster than row ops.

    Keys get length 1, and queries length 1 / sqrt(key_dim). It takes the sigmoid of beta, and for
    the decay exp(-exp(A_log) * softplus(decay + dt_bias)). Those two tensors are under `name`.
    """

    name: str

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.name}.{part}": (self.value_heads,) for part in ("A_log", "dt_bias")}


MixingOp = Attention | Convolution | Recurrence | Entries  # Those that have a cache.


class Expert(NamedTuple):
    """The matrices of one expert's MLP."""

    inputs: tuple[Matrix, ...]  # A gate and its up, or with an `Activation` only an up.
    down: Matrix

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return *self.inputs, self.down


@dataclass(frozen=True)
class Experts:
    """A token takes those with the highest scores, and of equal ones the first.

    Their results are weighted by a softmax over `all` scores or the `chosen`, by a `sigmoid`, or
    by weights that are `given` beside the scores.
    """

    each: tuple[Expert, ...]
    chosen: int
    weighting: Literal["all", "chosen", "sigmoid", "given"]
    gate: Gate | Activation = "swiglu"
    limit: float | None = None  # Of a `limited_swiglu`.
    first: int = 0  # On a shard, `each` has only some of those that are scored, from this one on.
