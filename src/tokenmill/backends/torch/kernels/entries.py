"""The write of entries to their cache, and their pooling. A program takes part of a row."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.entries import Entries
from tokenmill.backends.torch.caches import Stored
from tokenmill.backends.torch.kernels.attention import LOWEST
from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.kernels.tables import (
    BLOCK,
    entry_slot,
    entry_slots,
    table_of,
)
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import PoolingWeights, empty_rows
from tokenmill.host import ceil_div

_COLUMNS = tl.constexpr(256)


def store(entries: Entries, cache: torch.Tensor, step: Step, x: torch.Tensor) -> None:
    grid = len(x), ceil_div(entries.width, _COLUMNS.value)
    arguments = x, step.positions, step.work(entries).slots, cache, x.stride(0)
    launch(
        _store, x.device, grid, *arguments, WIDTH=entries.width, EVERY=entries.every, num_warps=1
    )


def pool(layer: PoolingWeights, stored: Stored, step: Step) -> torch.Tensor:
    op = layer.op
    out = empty_rows(len(step.owners), op.width, torch.float32, step.owners.device)
    launch(
        _pool,
        out.device,
        (len(out), ceil_div(op.width, _COLUMNS.value)),
        stored.cache,
        layer.bias,
        step.positions,
        step.owners,
        step.work(stored.entries).tasks,
        out,
        out.stride(0),
        WIDTH=op.width,
        ENTRY=stored.entries.width,
        SIZE=op.size,
        HALVES=1 + op.overlaps,
    )
    return out


@triton.jit
def _store(
    x: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    EVERY: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    take_turn(EARLY)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    if slot >= 0 and (position + 1) % EVERY == 0:
        own = cache + entry_slot(slot // BLOCK, position, EVERY) * WIDTH
        values = tl.load(x + row * stride + columns, columns < WIDTH).to(tl.float32)
        tl.store(own + columns, values, columns < WIDTH)


@triton.jit
def _pool(
    cache: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    ENTRY: tl.constexpr,
    SIZE: tl.constexpr,
    HALVES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """An online softmax down each column. Without a bias, all gates are 0."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    take_turn(EARLY)
    owner, end = tl.load(owners + row), tl.load(positions + row) + 1
    result = tl.zeros((_COLUMNS,), tl.float32)
    if owner >= 0 and end % SIZE == 0:
        table = table_of(tasks, owner)
        top, total = tl.full((_COLUMNS,), LOWEST, tl.float32), tl.zeros((_COLUMNS,), tl.float32)
        for first in range(tl.maximum(end - HALVES * SIZE, 0), end, BLOCK):
            at = first + tl.arange(0, BLOCK)
            inside = (at < end)[:, None] & (columns < WIDTH)[None, :]
            own = tl.where(at >= end - SIZE, (HALVES - 1) * WIDTH, 0)[:, None] + columns[None, :]
            values = cache + entry_slots(table, at, at < end, 1) * ENTRY + own
            gates = tl.zeros(inside.shape, tl.float32)
            if bias is not None:
                gates = tl.load(values + HALVES * WIDTH, inside, 0.0).to(tl.float32)
                gates += tl.load(bias + (at % SIZE)[:, None] * (HALVES * WIDTH) + own, inside, 0.0)
            gates = tl.where((at < end)[:, None], gates, float("-inf"))
            new_top = tl.maximum(top, tl.max(gates, 0))
            weights, shrink = tl.exp(gates - new_top[None, :]), tl.exp(top - new_top)
            terms = weights * tl.load(values, inside, 0.0).to(tl.float32)
            result = result * shrink + tl.sum(terms, 0)
            top, total = new_top, total * shrink + tl.sum(weights, 0)
        result /= total
    tl.store(out + row * stride + columns, result, columns < WIDTH)
