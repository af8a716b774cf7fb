"""The memory of the blocks and of the recent entries. csrc/kernels.h describes their pages."""

import math
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.native._kernels import (
    MAX_HEAD_DIM,
    MAX_QUERY_ROWS,
    PANEL,
    SLAB,
    delta_floats,
)
from tokenmill.backends.native.machine import padded, zeros
from tokenmill.backends.native.packing import Words
from tokenmill.backends.ops import Attention, DeltaNet
from tokenmill.errors import SetupError


@dataclass(frozen=True)
class NativeCache:
    """Without `recent`, sequences are whole, and all layers take turns in one layer's blocks."""

    blocks: Words
    recent: Words | None = None
    bits: int = 16

    @classmethod
    def of(cls, graph: Graph, blocks: int, entries: int, bits: int) -> "NativeCache":
        shapes = _kv_shape(graph.lasting, blocks, bits), _recent_shape(graph, entries, bits)
        return cls(zeros(shapes[0], np.uint32), zeros(shapes[1], np.uint32), bits)

    @classmethod
    def scratch(cls, graph: Graph, blocks: int) -> "NativeCache":
        return cls(zeros(_kv_shape(graph.attentions[:1], blocks, 16), np.uint32))

    def page(self, number: int, recent: bool) -> Words:
        """All that belongs to one block or entry."""
        words = self.recent if recent else self.blocks
        assert words is not None
        is_state = words.ndim == 4
        page: Words = words[number] if is_state else words[number // SLAB, ..., number % SLAB, :]
        return page


def page_bytes(graph: Graph, bits: int) -> tuple[int, int]:
    """Of a block, and of an entry."""
    block, entry = _kv_shape(graph.lasting, SLAB, bits), _recent_shape(graph, SLAB, bits)
    return 4 * math.prod(block) // SLAB, 4 * math.prod(entry) // SLAB


def delta_dim(net: DeltaNet) -> int:
    return -(-max(net.key_dim, net.value_dim) // (2 * PANEL)) * 2 * PANEL


def _recent_shape(graph: Graph, entries: int, bits: int) -> tuple[int, ...]:
    if nets := graph.deltas:
        return entries, len(nets), nets[0].value_heads, delta_floats(delta_dim(nets[0]))
    return _kv_shape(graph.windowed, entries, bits)


def _kv_shape(layers: list[Attention], blocks: int, bits: int) -> tuple[int, ...]:
    """Slabs keep a head's pages together, and still let the cache fill from one end."""
    first = layers[0] if layers else Attention(1, 1, PANEL, None)
    if first.head_dim > MAX_HEAD_DIM or first.heads > MAX_QUERY_ROWS * first.kv_heads:
        raise SetupError(
            f"head_dim is at most {MAX_HEAD_DIM} and a KV head serves at most {MAX_QUERY_ROWS} "
            "heads; use another model"
        )
    page = BLOCK_SIZE * (padded(first.head_dim) * bits // 32 + (bits == 8))
    return -(-blocks // SLAB), len(layers), first.kv_heads, 2, SLAB, page
