"""Where a row's sequence lies in a cache, for other kernels."""

import triton
import triton.language as tl

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.torch.tasks import TASK_FIELDS

BLOCK = tl.constexpr(BLOCK_SIZE)
TASK_SIZE = tl.constexpr(TASK_FIELDS)


@triton.jit
def table_of(tasks: tl.tensor, owner: tl.tensor) -> tl.tensor:
    """A span's block table, from a work that has one task for each span."""
    tasks += tl.load(tasks + 1)
    return tasks + tl.load(tasks + owner * TASK_SIZE + 3)


@triton.jit
def entry_slot(block: tl.tensor, position: tl.tensor, EVERY: tl.constexpr) -> tl.tensor:
    """Of a position's entry, among all of its layer's."""
    return block.to(tl.int64) * ((BLOCK + EVERY - 1) // EVERY) + position % BLOCK // EVERY


@triton.jit
def entry_slots(
    table: tl.tensor, numbers: tl.tensor, wanted: tl.tensor, EVERY: tl.constexpr
) -> tl.tensor:
    """Of a sequence's entries with these numbers, as a column."""
    positions = (numbers + 1) * EVERY - 1
    return entry_slot(tl.load(table + positions // BLOCK, wanted, 0), positions, EVERY)[:, None]
