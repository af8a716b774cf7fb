"""Runs a model's recorded nodes on a set of kernels."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType

import torch

from tokenmill.backends.entries import Entries, Indexer, Pooling
from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import Attention, Convolution
from tokenmill.backends.nodes import (
    EmbedNode,
    ExpertsNode,
    FeaturesNode,
    GatherNode,
    LinearNode,
    LookupNode,
    MediaNode,
    MixerNode,
    Node,
    NormNode,
    PositionsNode,
    ReaderNode,
    ReceiveNode,
    RowNode,
    SendNode,
)
from tokenmill.backends.torch import exchanges
from tokenmill.backends.torch.adapters import Adapters
from tokenmill.backends.torch.caches import TorchCache
from tokenmill.backends.torch.cpu_experts import CpuExperts
from tokenmill.backends.torch.loading import DeviceWeights
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import empty_rows

Parts = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Extras:
    """The inputs that only some steps have."""

    types: torch.Tensor | None = None
    features: torch.Tensor | None = None
    embeddings: Sequence[tuple[int, torch.Tensor]] = ()
    media: Sequence[tuple[int, torch.Tensor]] = ()  # The columns past the embedding's own.
    adapters: Adapters | None = None
    rows: slice = field(default_factory=lambda: slice(None))  # This pass's, among the step's.
    routes: Mapping[ExpertsNode, torch.Tensor] = field(default_factory=dict)  # Where to list them.
    taps: Mapping[Node, torch.Tensor] = field(default_factory=dict)  # Where to copy these values.


class TorchProgram:
    """Calls a kernel for each node. `kernels` is the module `kernels` or `reference`."""

    def __init__(self, graph: Graph, weights: DeviceWeights, kernels: ModuleType) -> None:
        nodes, self._precise = graph.nodes, graph.precise
        self._nodes, self.weights, self._kernels = nodes, weights, kernels
        self._last_reader = {x: node for node in nodes for x in node.inputs}
        # A row pass or a norm rounds its result to 16 bits only if all of its readers would.
        self._exact = {nodes[-1]}
        for node in nodes:
            rounds_first = isinstance(node, LinearNode | ExpertsNode | ReaderNode)
            self._exact.update(node.inputs[rounds_first:])

    def run(self, step: Step, cache: TorchCache, extras: Extras) -> torch.Tensor:
        """Gives the last node's value."""
        values: dict[Node, torch.Tensor] = {}
        residuals: dict[Node, torch.Tensor] = {}  # Yet to be added. A norm does that for free.
        for node in self._nodes:
            for x in node.inputs[1:] if isinstance(node, NormNode) else node.inputs:
                if x in residuals:
                    values[x] = values[x].float() + residuals.pop(x)
            if isinstance(node, NormNode):
                x, norm = node.inputs[0], self.weights.of[node]
                values[x], values[node] = self._kernels.add_norm(
                    values[x], residuals.pop(x, None), norm, self._dtype(node)
                )
            else:
                inputs = [values[x] for x in node.inputs]
                values[node] = self._call(node, inputs, step, cache, extras)
            if node.residual:
                residuals[node] = values[node.residual].float().contiguous()
            for x in set(node.inputs):
                if self._last_reader[x] is node:
                    if x in extras.taps:
                        extras.taps[x][extras.rows] = values[x]
                    del values[x]
        for node in extras.taps.keys() & values:
            extras.taps[node][extras.rows] = values[node]
        last = self._nodes[-1]
        return values[last] + residuals[last] if last in residuals else values[last]

    def _call(
        self, node: Node, inputs: list[torch.Tensor], step: Step, cache: TorchCache, extras: Extras
    ) -> torch.Tensor:
        kernels, layer, dtype = self._kernels, self.weights.of.get(node), self.weights.dtype
        result: torch.Tensor
        match node:
            case FeaturesNode() if extras.features is not None:
                result = extras.features
            case EmbedNode():
                result = self._embed(node, step, extras)
            case PositionsNode() if node.width > 1 and step.coordinates is not None:
                result = step.coordinates.float()
            case PositionsNode():
                result = step.positions[:, None].float()
            case MediaNode():
                result = torch.zeros(len(step.owners), node.width, device=step.owners.device)
                for row, some in extras.media:
                    result[row : row + len(some), : some.shape[1]] = some
            case LookupNode():
                result = step.looked_up[node.lookup]
            case LinearNode():
                x, change = self._narrowed(inputs[0]), None
                if extras.adapters:
                    change = extras.adapters.change(node, x, extras.rows)
                dtype = torch.float32 if node in self._precise else dtype
                result = kernels.matmul(x, layer, dtype, change)
            case ExpertsNode():
                result = self._experts(node, inputs, step, extras)
            case RowNode():
                # A mere copy stays narrow, so that a shard's kernels read the types of one rank's.
                is_copy = len(node.instructions) == 1 and [x.dtype for x in inputs] == [dtype]
                result = kernels.row_pass(
                    layer, step, inputs, dtype if is_copy else self._dtype(node)
                )
            case MixerNode():
                result = self._mix(node, _parts(node, inputs), step, cache.of(node))
            case ReaderNode():
                result = self._read(node, _parts(node, inputs), step, cache)
            case GatherNode():
                result = exchanges.gather_columns(node.shares, inputs[0])
            case SendNode():
                result = exchanges.send(node, inputs[0])
            case ReceiveNode():
                result = exchanges.receive(node, len(step.owners), step.owners.device)
            case _:
                raise NotImplementedError(f"no torch kernel for {type(node).__name__}")
        return result

    def _dtype(self, node: NormNode | RowNode) -> torch.dtype:
        return torch.float32 if node in self._exact else self.weights.dtype

    def _experts(
        self, node: ExpertsNode, inputs: list[torch.Tensor], step: Step, extras: Extras
    ) -> torch.Tensor:
        routes = extras.routes[node][extras.rows] if node in extras.routes else None
        x, scores, *given = inputs[: 1 + len(node.routing)]
        if isinstance(layer := self.weights.of[node], CpuExperts):
            return layer.run(node, [self._narrowed(x), scores, *given], step.owners, routes)
        merge = None
        if node.shares:
            if routes is None:
                routes = step.owners.new_empty(len(x), node.experts.chosen)
            merge = functools.partial(exchanges.gather_rows, node.shares, routes[: len(x)])
        arguments = self._narrowed(x), scores, layer, step, routes, *given
        result: torch.Tensor = self._kernels.experts(*arguments, merge=merge)
        return result

    def _mix(self, node: MixerNode, parts: Parts, step: Step, cache: torch.Tensor) -> torch.Tensor:
        kernels, arguments = self._kernels, (self.weights.of.get(node), cache, step)
        result: torch.Tensor
        match node.op:
            case Attention():
                gate = parts.pop("gate", None)
                result = kernels.rotate_and_store(*arguments, **parts)
                if "query" in parts:
                    result = kernels.attend(*arguments, result, gate)
            case Entries():
                kernels.store(node.op, cache, step, **parts)
                result = cache.new_empty(len(step.owners), 0)
            case Convolution():
                result = kernels.convolution(*arguments, **parts)
            case _:
                result = kernels.recurrence(*arguments, **parts)
        return result

    def _read(self, node: ReaderNode, parts: Parts, step: Step, cache: TorchCache) -> torch.Tensor:
        kernels, layer = self._kernels, self.weights.of[node]
        sources = [cache.stored(source) for source in node.sources]
        match node.op:
            case Pooling():
                result: torch.Tensor = kernels.pool(layer, sources[0], step)
            case Indexer():
                result = kernels.choose(layer, sources[0], step, **parts)
            case _:
                result = kernels.attend_entries(layer, sources, step, **parts)
        return result

    def _embed(self, node: EmbedNode, step: Step, extras: Extras) -> torch.Tensor:
        ids = step.positions if node.by == "position" else extras.types
        if node.by == "token":
            ids = step.numbers.index_select(0, step.sources)
        assert ids is not None
        table = self.weights.tables[node.table]
        table = table._replace(values=table.values[node.offset :])
        own = exchanges.own_rows(node.shares, ids) if node.shares else ids
        rows: torch.Tensor = self._kernels.look_up(table, own, self.weights.dtype)
        if node.shares:
            rows = exchanges.gather_rows(node.shares, ids, rows)
        if extras.adapters and node.by == "token":
            extras.adapters.embed(rows, ids, extras.rows)
        if node.scale != 1:
            rows *= node.scale
        for row, given in extras.embeddings if node.by == "token" else ():
            rows[row : row + len(given)] = given
        return rows

    def _narrowed(self, x: torch.Tensor) -> torch.Tensor:
        """As a matmul reads it: in 16 bits, and with its rows aligned."""
        if x.dtype == self.weights.dtype and x.stride(0) % 8 == 0:
            return x
        return empty_rows(len(x), x.shape[1], self.weights.dtype, x.device).copy_(x)


def _parts(node: MixerNode | ReaderNode, inputs: list[torch.Tensor]) -> Parts:
    named = zip(node.parts.items(), inputs, strict=True)
    return {name: x[:, columns] for (name, columns), x in named}
