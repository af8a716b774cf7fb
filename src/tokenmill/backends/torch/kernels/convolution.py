"""A causal convolution, for all rows side by side."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.kernels.activations import silu
from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.kernels.tables import BLOCK, TASK_SIZE
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import ConvolutionWeights, empty_rows

_LANES = tl.constexpr(512)


def convolution(
    layer: ConvolutionWeights, cache: torch.Tensor, step: Step, x: torch.Tensor
) -> torch.Tensor:
    op, (rows, channels) = layer.op, x.shape
    out = empty_rows(rows, channels, torch.float32, x.device)
    tables = step.positions, step.owners, step.work(op).tasks
    grid, sizes = (rows, triton.cdiv(channels, _LANES.value)), (x.stride(0), out.stride(0))
    constants = channels, op.taps, op.dilation, op.silu
    inputs = x, layer.taps, layer.bias
    launch(_convolve, x.device, grid, *inputs, *tables, cache, out, *sizes, *constants)
    return out


@triton.jit
def _convolve(
    inputs: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    tasks: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    SILU: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * _LANES + tl.arange(0, _LANES)
    inside = channels < CHANNELS
    take_turn(EARLY)
    owner = tl.load(owners + row)
    if owner < 0:
        return
    tasks += tl.load(tasks + 1)
    task, position = tasks + owner * TASK_SIZE, tl.load(positions + row)
    start, table = tl.load(task + 2), tasks + tl.load(task + 3)
    y = tl.zeros((_LANES,), tl.float32)
    for tap in tl.static_range(TAPS):  # The last is the row's own, and leaves its `x` and `block`.
        at = position + (tap + 1 - TAPS) * DILATION
        block = tl.load(table + at // BLOCK, at >= 0, 0).to(tl.int64)
        cached = cache + (block * BLOCK + at % BLOCK) * CHANNELS + channels
        if at >= start:
            x = tl.load(inputs + (row + at - position) * stride + channels, inside, 0.0)
            x = x.to(tl.float32)
        else:
            x = tl.load(cached, channels < tl.where(at >= 0, CHANNELS, 0), 0.0)
        y += x * tl.load(taps + tap * CHANNELS + channels, inside, 0.0)
    if bias is not None:
        y += tl.load(bias + channels, inside, 0.0)
    if SILU:
        y = silu(y)
    tl.store(out + row * out_stride + channels, y, inside)
    if block >= 0:
        tl.store(cached, x, inside)
