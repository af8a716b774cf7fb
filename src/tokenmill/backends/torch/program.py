"""Runs a model's recorded nodes on a set of kernels."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType

import torch

from tokenmill.backends.graph import (
    AttentionNode,
    DeltaNode,
    EmbedNode,
    ExpertsNode,
    FeaturesNode,
    LinearNode,
    Node,
    NormNode,
)
from tokenmill.backends.torch.adapters import Adapters
from tokenmill.backends.torch.caches import DeltaEntries, TorchCache
from tokenmill.backends.torch.loading import DeviceWeights
from tokenmill.backends.torch.step import Step


@dataclass(frozen=True)
class Extras:
    """What only some steps have."""

    types: torch.Tensor | None = None
    features: torch.Tensor | None = None
    embeddings: Sequence[tuple[int, torch.Tensor]] = ()
    adapters: Adapters | None = None
    rows: slice = field(default_factory=lambda: slice(None))  # This pass's, among the step's.
    routes: Mapping[ExpertsNode, torch.Tensor] = field(default_factory=dict)  # Where to list them.


class Program:
    """`kernels` is the package `kernels` or the package `reference`."""

    def __init__(self, nodes: list[Node], weights: DeviceWeights, kernels: ModuleType) -> None:
        self._nodes, self._weights, self._kernels = nodes, weights, kernels
        self._last_reader = {x: node for node in nodes for x in node.inputs}
        self._routers = {node.inputs[1] for node in weights.mixtures}

    def run(self, step: Step, caches: TorchCache, extras: Extras) -> torch.Tensor:
        """Gives the last node's value."""
        weights, kernels = self._weights, self._kernels
        lasting, recent = map(itertools.cycle, caches)
        values: dict[Node, torch.Tensor] = {}
        owed: dict[Node, torch.Tensor] = {}  # A residual is added by the norm that reads the sum.
        for node in self._nodes:
            match node:
                case FeaturesNode() if extras.features is not None:
                    values[node] = extras.features
                case EmbedNode():
                    values[node] = self._embed(node, step, extras)
                case NormNode(inputs=(x, *_)):
                    values[x], values[node] = kernels.add_norm(
                        values[x], owed.pop(x, None), weights.norms[node]
                    )
                case LinearNode(inputs=(x, *_)):
                    values[node] = self._linear(node, values[x], extras)
                case AttentionNode(inputs=(qkv,)):
                    layer = next(recent if node.attention.window else lasting)
                    arguments = values[qkv], weights.attentions[node], layer, step
                    kernels.rotate_and_store(*arguments)
                    values[node] = kernels.attend(*arguments)
                case DeltaNode(inputs=(x,)):
                    entries = DeltaEntries.of(node.net, next(recent))
                    values[node] = kernels.delta(values[x], weights.deltas[node], entries, step)
                case ExpertsNode(inputs=(x, scores, _)):
                    mixture, routes = weights.mixtures[node], extras.routes.get(node)
                    routes = None if routes is None else routes[extras.rows]
                    values[node] = kernels.experts(values[x], values[scores], mixture, step, routes)
                case _:
                    raise NotImplementedError(f"no torch kernel for {type(node).__name__}")
            if residual := node.residual:
                owed[node] = values[residual].float().contiguous()
                if residual in owed:
                    owed[node] += owed.pop(residual)
            for x in node.inputs:
                assert x not in owed, "a sum with a residual is first read by a norm"
                if self._last_reader[x] is node:
                    del values[x]
        return values[self._nodes[-1]]

    def _embed(self, node: EmbedNode, step: Step, extras: Extras) -> torch.Tensor:
        ids = step.positions if node.by == "position" else extras.types
        if node.by == "token":
            ids = step.numbers.index_select(0, step.sources)
        assert ids is not None
        rows = self._weights.tables[node.table][node.offset :].index_select(0, ids)
        if extras.adapters and node.by == "token":
            rows = extras.adapters.embed(rows, ids, extras.adapters.slots[extras.rows])
        if node.scale != 1:
            rows *= node.scale
        for row, given in extras.embeddings if node.by == "token" else ():
            rows[row : row + len(given)] = given
        return rows

    def _linear(self, node: LinearNode, x: torch.Tensor, extras: Extras) -> torch.Tensor:
        kernels, dtype, change = self._kernels, self._weights.dtype, None
        if extras.adapters and extras.adapters.changes(node):
            change = extras.adapters.change(node, x, extras.adapters.slots[extras.rows])
        dtype = torch.float32 if node in self._routers else dtype
        result: torch.Tensor = kernels.matmul(x, self._weights.linears[node], dtype, change)
        return result
