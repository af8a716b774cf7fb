"""A decoder, and the layers that many architectures share. Others live in their model's file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tokenmill.backends.layers import Activation, Attention, Experts, Gate, Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.tower import Tower
from tokenmill.text.content_parts import MediaKind


class Layer(Protocol):
    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        """Its result for `x`, added to the residual if there is one."""


class Sublayer(Protocol):
    def forward(self, ops: Ops, stream: Value) -> Value:
        """Takes the residual stream one step further."""


@dataclass(frozen=True)
class SelfAttention:
    """The usual attention: Q, K and V from one matrix or three, the op, and a projection."""

    inputs: tuple[Matrix, ...]
    op: Attention
    output: Matrix
    scale: float = 1.0

    def changed(self, **settings: Any) -> "SelfAttention":
        """With other settings for its op."""
        return replace(self, op=replace(self.op, **settings))

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        x = ops.attention(self.op, *ops.linear(x, *self.inputs).split(*self.op.widths))
        return ops.linear(x, self.output, scale=self.scale, residual=residual)


@dataclass(frozen=True)
class Mlp:
    """A feed-forward layer. With a `Gate`, its inputs are the gate's matrix and then the up one."""

    inputs: tuple[Matrix, ...]
    function: Gate | Activation
    output: Matrix
    scale: float = 1.0
    limit: float | None = None

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        x = ops.expand(x, self.inputs, self.function, self.limit)
        return ops.linear(x, self.output, scale=self.scale, residual=residual)


@dataclass(frozen=True)
class MoE:
    """A mixture of experts: sets of them, each with its router. A shared expert is a set of one."""

    sets: list[tuple[Matrix, Experts]]

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        for scores, experts in [(ops.linear(x, router), one) for router, one in self.sets]:
            residual = ops.experts(x, scores, experts, residual=residual)
        assert residual
        return residual


@dataclass(frozen=True)
class Branch:
    """The usual `Sublayer`: a layer, with a norm before it, after it, or both."""

    norm: Norm | None
    body: Layer
    result_norm: Norm | None = None

    def forward(self, ops: Ops, stream: Value) -> Value:
        x = ops.norm(stream, self.norm) if self.norm else stream
        if not self.result_norm:
            return self.body.forward(ops, x, stream)
        return ops.norm(self.body.forward(ops, x, None), self.result_norm, residual=stream)


@dataclass(frozen=True)
class Streams:
    """A `Sublayer` that makes several residual streams of one. They lie side by side."""

    count: int

    def forward(self, ops: Ops, stream: Value) -> Value:
        return ops.computed(stream.tile(self.count))


@dataclass(frozen=True)
class Decoder:
    """A language model: an embedding, sublayers that add to the residual stream, and a head."""

    embedding: Matrix
    sublayers: Sequence[Sublayer]
    norm: Norm | Callable[[Value], Value] | None  # The last. It may be made of row ops.
    head: Matrix | None  # An embedder has none.
    context: int
    positions: Matrix | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    # A function, so that a tower that is not supported leaves the model its text.
    towers: Callable[[], Mapping[MediaKind, Tower]] | None = None

    def forward(self, ops: Ops) -> Value:
        x = ops.embed(self.embedding, scale=self.embedding_scale)
        if self.positions:
            x = ops.embed(self.positions, "position", residual=x)
        for sublayer in self.sublayers:
            ops.streams.append(x)
            x = sublayer.forward(ops, x)
        ops.streams.append(x)
        if self.norm:
            x = ops.norm(x, self.norm) if isinstance(self.norm, Norm) else self.norm(x)
        if not self.head:
            return x
        return ops.linear(x, self.head, scale=self.logit_scale, cap=self.logit_cap)
