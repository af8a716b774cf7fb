"""The memory of the KV cache. A new layout needs a new `VERSION` in kv_cache/files.py."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from tokenmill.backends.cache_groups import CacheLayout, CacheSpec
from tokenmill.backends.entries import Entries
from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.layers import Recurrence
from tokenmill.backends.nodes import EntrySource, MixerNode
from tokenmill.host import ceil_div


class Stored(NamedTuple):
    """An `EntrySource` on the device."""

    entries: Entries
    cache: torch.Tensor  # [blocks, a block's entries, width]
    run: int = 0


class TorchCache:
    """A tensor of [layers, blocks, ...] for each spec. States are float32, the rest `dtype`."""

    def __init__(
        self, layout: CacheLayout, counts: list[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layout, self.counts = layout, counts
        self.tensors = {
            spec: torch.empty(
                (layers, counts[layout.number(spec)], *_block_shape(spec)),
                dtype=torch.float32 if spec.group.is_state else dtype,
                device=device,
            )
            for spec, layers in layout.layers.items()
        }

    def borrow_sources(self, decoder: "TorchCache") -> None:
        """In an encoder: its last group becomes the decoder's."""
        self.tensors |= {spec: one for spec, one in decoder.tensors.items() if spec.group.is_source}
        self.counts = [*self.counts[:-1], decoder.counts[-1]]

    def of(self, node: MixerNode) -> torch.Tensor:
        return self.tensors[node.op.cache][self.layout.index[node.cache_of or node]]

    def stored(self, source: EntrySource) -> Stored:
        return Stored(source.entries, self.of(source.stored), source.run)

    def by_block(self, group: int) -> Iterator[torch.Tensor]:
        """Views of a group's tensors, as [blocks, layers, ...]."""
        return (self.tensors[spec].transpose(0, 1) for spec in self.layout.specs(group))


def block_bytes(layout: CacheLayout) -> list[int]:
    cache = TorchCache(layout, [1] * len(layout.groups), torch.bfloat16, torch.device("meta"))
    return [sum(one.nbytes for one in cache.by_block(group)) for group in range(len(cache.counts))]


def recurrence_views(op: Recurrence, layer: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Of a layer's blocks: states of [heads, value_dim, key_dim], and each token's update.

    An update is the query, key and value as they apply, and then the betas and the decays.
    """
    heads, decays = op.value_heads, op.key_dim if op.by_channel else 1
    update = sum(op.widths) + heads * (1 + decays)
    size = heads * op.value_dim * op.key_dim
    states, updates = layer[:, :size], layer[:, size : size + BLOCK_SIZE * update]
    return states.unflatten(1, (heads, -1, op.key_dim)), updates.unflatten(1, (-1, update))


def _block_shape(spec: CacheSpec) -> tuple[int, ...]:
    match spec.kind, spec.shape:
        case "kv", (heads, dim):
            return heads, 2, BLOCK_SIZE, dim
        case "entries", (width, every):
            return ceil_div(BLOCK_SIZE, every), width
        case "convolution", (channels,):
            return BLOCK_SIZE, channels
        case "recurrence", (key_heads, heads, key_dim, value_dim, decays):
            update = 2 * key_heads * key_dim + heads * (value_dim + 1 + decays)
            return (ceil_div(heads * value_dim * key_dim + BLOCK_SIZE * update, 16) * 16,)
    raise NotImplementedError(f"no torch cache for {spec}")
