"""The memory of the KV cache. csrc/kernels.h describes its pages.

Pages are saved as they lie, so a new layout needs a new `VERSION` in kv_cache/files.py.
"""

import math
import mmap
from collections.abc import Iterator

import numpy as np

from tokenmill.backends.cache_groups import CacheLayout, CacheSpec
from tokenmill.backends.interface import BLOCK_SIZE, Pages
from tokenmill.backends.native._kernels import SLAB, delta_floats
from tokenmill.backends.native.machine import Words, padded, zeros
from tokenmill.backends.native.numa import HUGE_PAGE
from tokenmill.host import ceil_div

_SLABS_AHEAD, _BYTES_AHEAD = 4, 64 << 20


class NativeCache:
    """An array for each spec, of `counts[group]` blocks.

    KV has `bits`, entries have 16, and states are float32.
    """

    def __init__(self, layout: CacheLayout, counts: list[int], bits: int = 16) -> None:
        self.layout, self.bits = layout, bits
        self.arrays = {
            spec: zeros(_shape(spec, layers, counts[layout.number(spec)], bits), np.uint32)
            for spec, layers in layout.layers.items()
        }

    def views(self, group: int, block: int) -> Iterator[Words]:
        """All that belongs to one block."""
        for spec in self.layout.specs(group):
            words, in_slabs = self.arrays[spec], not spec.group.is_state
            yield words[block // SLAB, ..., block % SLAB, :] if in_slabs else words[block]

    def touch(self, first: int) -> Iterator[None]:
        """Writes to the pages of group 0's next unused slabs, so that no prompt waits for them.

        On some virtual machines, mapping them takes a tenth as long as the prefill.
        """
        for spec in self.layout.specs(0):
            slabs = self.arrays[spec][ceil_div(first, SLAB) :][:_SLABS_AHEAD]
            words, piece = slabs.reshape(-1)[: _BYTES_AHEAD // 4], HUGE_PAGE // 4
            for at in range(0, len(words), piece):
                words[at : at + piece : mmap.PAGESIZE // 4] = 0
                yield

    def views_in(
        self, group: int, blocks: list[int], pages: Pages
    ) -> Iterator[tuple[Words, Words]]:
        """Each of the blocks' views, with its place among their pages."""
        for block, page in zip(blocks, pages, strict=True):
            rest = page.view(np.uint32)
            for view in self.views(group, block):
                yield view, rest[: view.size].reshape(view.shape)
                rest = rest[view.size :]


def block_bytes(layout: CacheLayout, bits: int) -> list[int]:
    sizes = [0] * len(layout.groups)
    for spec, layers in layout.layers.items():
        sizes[layout.number(spec)] += 4 * math.prod(_shape(spec, layers, SLAB, bits)) // SLAB
    return sizes


def _shape(spec: CacheSpec, layers: int, blocks: int, bits: int) -> tuple[int, ...]:
    match spec.kind, spec.shape:
        case "kv", (heads, dim):
            # Slabs keep a head's pages together, and still let the cache fill from one end.
            page = BLOCK_SIZE * (padded(dim) * bits // 32 + (bits == 8))
            return ceil_div(blocks, SLAB), layers, heads, 2, SLAB, page
        case "entries", (width, every):
            slots = ceil_div(BLOCK_SIZE, every)
            return ceil_div(blocks, SLAB), layers, SLAB, slots * padded(width) // 2
        case "convolution", (channels,):
            return blocks, layers, BLOCK_SIZE * padded(channels)
        case "recurrence", (_, heads, *sizes):
            return blocks, layers, heads * delta_floats(*sizes)
    raise NotImplementedError(f"no native cache for {spec}")
