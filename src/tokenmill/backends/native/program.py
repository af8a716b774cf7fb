"""Turns recorded nodes into a program that C++ replays in one call."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.contract import BLOCK_SIZE
from tokenmill.backends.graph import AttentionNode, EmbedNode, Graph, LinearNode, Node, NormNode
from tokenmill.backends.native import _kernels
from tokenmill.backends.native._kernels import (
    MAX_GROUP,
    MAX_HEAD_DIM,
    MAX_QUERY_ROWS,
    PANEL,
    SLAB,
    Epilogue,
    Index,
)
from tokenmill.backends.native.layout import layouts
from tokenmill.backends.native.machine import padded, zeros
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.ops import Norm, Rotary
from tokenmill.errors import SetupError

Buffer = NDArray[np.float32]


def cache_shape(graph: Graph, blocks: int, bits: int) -> tuple[int, ...]:
    """Slabs keep a head's pages together, and still let the cache fill from one end."""
    layers = graph.attentions
    first = layers[0]
    if first.head_dim > MAX_HEAD_DIM or first.heads > MAX_QUERY_ROWS * first.kv_heads:
        raise SetupError(
            f"head_dim is at most {MAX_HEAD_DIM} and a KV head serves at most {MAX_QUERY_ROWS} "
            "heads; use another model"
        )
    page = BLOCK_SIZE * (padded(first.head_dim) * bits // 32 + (bits == 8))
    return -(-blocks // SLAB), len(layers), first.kv_heads, 2, SLAB, page


def scratch_cache(graph: Graph, blocks: int) -> NDArray[np.uint32]:
    """One layer's, for layers that take turns."""
    if not graph.attentions:
        return np.zeros(0, np.uint32)
    slabs, _, *layer = cache_shape(graph, blocks, 16)
    return zeros((slabs, 1, *layer), np.uint32)


def fused_norm(node: Node) -> Norm | None:
    """An RMS norm is done by the linear that reads it."""
    return node.norm if isinstance(node, NormNode) and not node.norm.centred else None


def reads(node: Node) -> list[Node]:
    """The values that a node's kernel reads."""
    return [x.inputs[0] if fused_norm(x) else x for x in node.inputs]


class Program:
    """Runs `nodes` on the buffers of `inputs`, and leaves `outputs` in theirs."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        *,
        machine: _kernels.Machine,
        weights: PackedWeights,
        cache: NDArray[np.uint32],
        rows: int,
        cache_bits: int = 16,
    ) -> None:
        self._native = _kernels.Program(machine, rows)
        self.run = self._native.run
        self._weights, self._cache, self._rows = weights, cache, rows
        self._cache_bits, self._layers = cache_bits, 0
        # Buffers are reused only at the same width, so that their padding stays zero.
        self._free: dict[int, list[Buffer]] = defaultdict(list)
        self.inputs = {node: self._buffer(node) for node in inputs}
        self.buffers = dict(self.inputs)
        self.embedded: dict[Node, Buffer] = {}  # A row that is `GIVEN` is written here first.
        self._numbers = {layout: number for number, layout in enumerate(layouts(weights.plan))}

        nodes = [node for node in nodes if node in outputs or not fused_norm(node)]
        depth = max((padded(x.width) for node in nodes for x in node.inputs), default=0)
        self._operands = zeros(((rows + PANEL) * (depth + MAX_GROUP),), np.float32)
        last_reader = {x: node for node in nodes for x in reads(node) if x not in outputs}
        for node in nodes:
            spent = [x for x in dict.fromkeys(reads(node)) if last_reader.get(x) is node]
            if residual := node.residual:
                assert residual in spent, "a residual is added in place, so it is read last"
                spent.remove(residual)
                self.buffers[node] = self.buffers[residual]
            else:
                self.buffers[node] = self._buffer(node)
            self._emit(node)
            for x in spent:
                self._free[x.width].append(self.buffers.pop(x))

    def _buffer(self, node: Node) -> Buffer:
        free = self._free[node.width]
        return free.pop() if free else zeros((self._rows, padded(node.width)), np.float32)

    def _emit(self, node: Node) -> None:
        weights, output = self._weights, self.buffers[node]
        match node:
            case EmbedNode():
                [layout] = weights.plan[node]
                how = Index[node.by], node.offset, bool(node.residual)
                self._native.embed(weights.panels[layout], layout.format, node.width, output, *how)
                self.embedded[node] = output
            case NormNode(inputs=(x,), norm=norm):
                bias = weights.vector(f"{norm.name}.bias") if norm.centred else None
                self._native.normalise(self.buffers[x], weights.norm(norm), bias, output)
            case LinearNode(inputs=(x, *residual)):
                epilogue = Epilogue[
                    node.activation or ("gate" if node.gated else "add" if residual else "store")
                ]
                column = 0
                for layout in weights.plan[node]:
                    self._native.linear(
                        self.buffers[reads(node)[0]],
                        weights.norm(fused_norm(x)),
                        weights.input_scales.get(layout),
                        weights.panels[layout],
                        layout.format,
                        weights.bias(layout),
                        epilogue,
                        output,
                        column,
                        self._operands,
                        self._numbers[layout],
                    )
                    column += layout.shape[0] * PANEL
            case AttentionNode(inputs=(qkv,), attention=attention):
                rotary = attention.rotary or Rotary(())
                self._native.attention(
                    self.buffers[qkv],
                    attention.heads,
                    attention.head_dim,
                    weights.norm(attention.query_norm),
                    weights.norm(attention.key_norm),
                    rotary.frequencies,
                    rotary.scale,
                    self._cache,
                    self._cache_bits,
                    self._layers % self._cache.shape[1],
                    output,
                    attention.causal,
                )
                self._layers += 1
            case _:
                raise NotImplementedError(f"no native kernel for {type(node).__name__}")
