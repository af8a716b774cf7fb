"""A pre-norm decoder: branches that each read the stream and add to it."""

from dataclasses import dataclass, replace
from typing import Any

from tokenmill.backends.ops import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    Gate,
    Matrix,
    Norm,
    Ops,
    T,
)
from tokenmill.models.vision import Vision


@dataclass(frozen=True)
class Mixer:
    """Where a token reads the earlier ones."""

    inputs: tuple[Matrix, ...]
    op: Attention | DeltaNet
    output: Matrix
    scale: float = 1.0

    def changed(self, **settings: Any) -> "Mixer":
        """With other settings for its op."""
        return replace(self, op=replace(self.op, **settings))

    def forward(self, ops: Ops[T], x: T, residual: T | None) -> T:
        x = ops.linear(x, *self.inputs)
        x = ops.attention(x, self.op) if isinstance(self.op, Attention) else ops.delta(x, self.op)
        return ops.linear(x, self.output, scale=self.scale, residual=residual)


@dataclass(frozen=True)
class GatedMlp:
    inputs: tuple[Matrix, ...]
    gate: Gate
    output: Matrix
    scale: float = 1.0

    def forward(self, ops: Ops[T], x: T, residual: T | None) -> T:
        x = ops.gated(x, *self.inputs, gate=self.gate)
        return ops.linear(x, self.output, scale=self.scale, residual=residual)


@dataclass(frozen=True)
class PlainMlp:
    up: Matrix
    activation: Activation
    output: Matrix

    def forward(self, ops: Ops[T], x: T, residual: T | None) -> T:
        x = ops.activated(x, self.up, self.activation)
        return ops.linear(x, self.output, residual=residual)


@dataclass(frozen=True)
class MoE:
    """Sets of experts, each with its router. A shared expert is a set of one."""

    sets: list[tuple[Matrix, Experts]]

    def forward(self, ops: Ops[T], x: T, residual: T | None) -> T:
        assert residual is not None
        for scores, experts in [(ops.linear(x, router), one) for router, one in self.sets]:
            residual = ops.experts(x, scores, experts, residual=residual)
        return residual


@dataclass(frozen=True)
class Branch:
    norm: Norm
    body: Mixer | GatedMlp | PlainMlp | MoE
    result_norm: Norm | None = None

    def forward(self, ops: Ops[T], x: T) -> T:
        if not self.result_norm:
            return self.body.forward(ops, ops.norm(x, self.norm), x)
        result = self.body.forward(ops, ops.norm(x, self.norm), None)
        return ops.norm(result, self.result_norm, residual=x)


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    branches: list[Branch]
    norm: Norm
    head: Matrix | None  # An embedder has none.
    context: int
    positions: Matrix | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    vision: Vision | None = None

    def forward(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding, scale=self.embedding_scale)
        if self.positions:
            x = ops.embed(self.positions, "position", residual=x)
        for branch in self.branches:
            x = branch.forward(ops, x)
        x = ops.norm(x, self.norm)
        if not self.head:
            return x
        return ops.linear(x, self.head, scale=self.logit_scale, cap=self.logit_cap)
