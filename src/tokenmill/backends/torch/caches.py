"""The memory of the blocks and of the recent entries."""

import math
from typing import NamedTuple

import torch

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.ops import Attention, DeltaNet
from tokenmill.backends.torch.tasks import TILE_ROWS
from tokenmill.errors import SetupError


class TorchCache(NamedTuple):
    """Each is [layers, blocks or entries, ...]. If it has one layer, all take turns in that."""

    blocks: torch.Tensor
    recent: torch.Tensor

    @classmethod
    def of(
        cls, graph: Graph, blocks: int, entries: int, dtype: torch.dtype, device: torch.device
    ) -> "TorchCache":
        kv = torch.empty(_kv_shape(graph.lasting, blocks), dtype=dtype, device=device)
        if nets := graph.deltas:
            size = -(-sum(map(math.prod, _entry_shapes(nets[0]))) // 16) * 16
            return cls(kv, kv.new_empty(len(nets), entries, size, dtype=torch.float32))
        return cls(kv, kv.new_empty(_kv_shape(graph.windowed, entries)))

    @classmethod
    def scratch(
        cls, graph: Graph, blocks: int, dtype: torch.dtype, device: torch.device
    ) -> "TorchCache":
        """For whole sequences: windows use the blocks too, and delta nets need no entry."""
        kv = torch.empty(_kv_shape(graph.attentions[:1], blocks), dtype=dtype, device=device)
        return cls(kv, cls.of(graph, 0, 0, dtype, device).recent if graph.deltas else kv)

    @property
    def sizes(self) -> tuple[int, int]:
        return self.blocks.shape[1], self.recent.shape[1]

    def pages(self, recent: bool) -> torch.Tensor:
        """By block or entry, and then by layer."""
        return (self.recent if recent else self.blocks).transpose(0, 1)


class DeltaEntries(NamedTuple):
    """Views of one delta net's entries."""

    states: torch.Tensor  # [entries, value heads, value_dim, key_dim]
    inputs: torch.Tensor  # [entries, positions, channels]: what the convolution reads.
    tokens: torch.Tensor  # [entries, positions, ...]: its results, then betas, then decays.

    @classmethod
    def of(cls, net: DeltaNet, layer: torch.Tensor) -> "DeltaEntries":
        shapes = _entry_shapes(net)
        sizes = list(map(math.prod, shapes))
        parts = layer[:, : sum(sizes)].split(sizes, 1)
        return cls(*(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)))


def page_bytes(graph: Graph) -> tuple[int, int]:
    """Of a block, and of an entry."""
    block, entry = TorchCache.of(graph, 1, 1, torch.bfloat16, torch.device("meta"))
    return block.nbytes, entry.nbytes


def _entry_shapes(net: DeltaNet) -> list[tuple[int, ...]]:
    return [
        (net.value_heads, net.value_dim, net.key_dim),
        (BLOCK_SIZE, net.channels),
        (BLOCK_SIZE, net.channels + 2 * net.value_heads),
    ]


def _kv_shape(layers: list[Attention], blocks: int) -> tuple[int, ...]:
    first = layers[0] if layers else Attention(1, 1, 2, None)
    if first.head_dim > 256 or first.heads > TILE_ROWS * first.kv_heads:
        raise SetupError(
            f"head_dim is at most 256 and a KV head serves at most {TILE_ROWS} heads; "
            "use another model"
        )
    return len(layers), blocks, first.kv_heads, 2, BLOCK_SIZE, first.head_dim
