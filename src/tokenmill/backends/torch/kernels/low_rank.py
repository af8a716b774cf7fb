"""Either product of the adapters. A tile of rows takes the slots that occur in it in turn."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.host import ceil_div

_ROWS, _COLUMNS, _DEPTH = tl.constexpr(16), tl.constexpr(64), tl.constexpr(64)


def matmul_by_slot(
    x: torch.Tensor, stack: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    rows, (_, outputs, inputs) = len(x), stack.shape
    out = x.new_empty(rows, outputs, dtype=dtype)
    grid = ceil_div(rows, _ROWS.value), ceil_div(outputs, _COLUMNS.value)
    sizes = rows, outputs, inputs
    launch(_matmul_by_slot, x.device, grid, x, stack, slots, out, x.stride(0), *sizes)
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul_by_slot(
    x: tl.tensor,
    stack: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    take_turn(EARLY)
    own = tl.load(slots + row, row < rows, -1)
    result = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for slot in range(tl.min(tl.where(own < 0, 1 << 30, own)), tl.max(own) + 1):
        total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
        for first in range(0, inputs, _DEPTH):
            depth = first + tl.arange(0, _DEPTH)
            a = tl.load(x + row * stride + depth, (row < rows) & (depth < inputs), 0.0)
            place = (slot * outputs + column).to(tl.int64) * inputs + depth[:, None]
            b = tl.load(stack + place, (column < outputs) & (depth[:, None] < inputs), 0.0)
            total = tl.dot(a, b, total)
        result = tl.where(own == slot, total, result)
    tl.store(out + row * outputs + column, result, (row < rows) & (column < outputs))
