"""Either product of the adapters. A tile of rows takes the adapters that occur in it in turn."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.weights import RowAdapters
from tokenmill.host import ceil_div

_ROWS, _COLUMNS, _DEPTH = tl.constexpr(16), tl.constexpr(64), tl.constexpr(64)


def matmul_by_adapter(
    x: torch.Tensor, adapters: RowAdapters, number: int, width: int, dtype: torch.dtype
) -> torch.Tensor:
    out = x.new_empty(len(x), width, dtype=dtype)
    grid = ceil_div(len(x), _ROWS.value), ceil_div(width, _COLUMNS.value)
    arguments = x, adapters.addresses, out, number, len(x), x.stride(0), x.shape[1], width
    launch(_matmul_by_adapter, x.device, grid, *arguments)
    return out


@triton.jit(do_not_specialize=["addresses", "number", "rows"])
def _matmul_by_adapter(
    x: tl.tensor,
    addresses: tl.tensor,
    out: tl.tensor,
    number: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    x_width: tl.tensor,
    width: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
    first_column = tl.program_id(1) * _COLUMNS
    column = first_column + tl.arange(0, _COLUMNS)[None, :]
    take_turn(EARLY)
    pending = tl.load(addresses + row, row < rows, 0)
    result = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    address = tl.max(pending)
    while address > 0:
        entry = address.to(tl.pointer_type(tl.int64)) + 3 * number
        matrix = tl.multiple_of(tl.load(entry).to(x.dtype), 16)
        outputs, inputs = tl.load(entry + 1), tl.multiple_of(tl.load(entry + 2).to(tl.int32), 16)
        total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
        for first in range(0, tl.where(first_column < outputs, inputs, 0), _DEPTH):
            depth = first + tl.arange(0, _DEPTH)
            a = tl.load(x + row * x_stride + depth, (row < rows) & (depth < x_width), 0.0)
            place = column.to(tl.int64) * inputs + depth[:, None]
            b = tl.load(matrix + place, (column < outputs) & (depth[:, None] < inputs), 0.0)
            total = tl.dot(a, b, total)
        result = tl.where(pending == address, total, result)
        pending = tl.where(pending == address, 0, pending)
        address = tl.max(pending)
    tl.store(out + row * width + column, result, (row < rows) & (column < width))
