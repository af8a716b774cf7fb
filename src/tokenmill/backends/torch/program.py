"""Runs a model's recorded nodes on a set of kernels."""

from types import ModuleType

import torch

from tokenmill.backends.graph import AttentionNode, EmbedNode, Graph, LinearNode, Node, NormNode
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import Weights


class Program:
    """`kernels` is the module `kernels` or the module `reference`."""

    def __init__(self, graph: Graph, weights: Weights, kernels: ModuleType) -> None:
        self._weights, self._kernels = weights, kernels
        *self._body, head = graph.nodes
        assert isinstance(head, LinearNode)
        self._head = weights.linears[head]
        self._last_reader = {x: node for node in self._body for x in node.inputs}

    def hidden(self, step: Step, cache: torch.Tensor) -> torch.Tensor:
        """From a step's tokens to what the output head reads."""
        weights, kernels, layers = self._weights, self._kernels, iter(cache)
        values: dict[Node, torch.Tensor] = {}
        owed: dict[Node, torch.Tensor] = {}  # A residual is added by the norm that reads the sum.
        for node in self._body:
            match node:
                case EmbedNode():
                    tokens = step.numbers.index_select(0, step.sources)
                    values[node] = weights.tables[node.table].index_select(0, tokens)
                case NormNode(inputs=(x,)):
                    values[x], values[node] = kernels.add_norm(
                        values[x], owed.pop(x, None), weights.norms[node]
                    )
                case LinearNode(inputs=(x, *residual)):
                    values[node] = kernels.matmul(values[x], weights.linears[node], weights.dtype)
                    if residual:
                        owed[node] = values[residual[0]]
                case AttentionNode(inputs=(qkv,)):
                    arguments = values[qkv], weights.attentions[node], next(layers), step
                    kernels.rotate_and_store(*arguments)
                    values[node] = kernels.attend(*arguments)
                case _:
                    raise NotImplementedError(f"no torch kernel for {type(node).__name__}")
            for x in node.inputs:
                assert x not in owed, "a sum with a residual is first read by a norm"
                if self._last_reader[x] is node:
                    del values[x]
        return values[self._body[-1]]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._kernels.matmul(hidden, self._head, torch.float32)
        return logits
