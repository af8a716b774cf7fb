"""The residual sum and the norm that follows it. A program takes one whole row."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.weights import NormWeight, empty_rows


def add_norm(
    x: torch.Tensor, residual: torch.Tensor | None, norm: NormWeight, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = x.shape
    total = x.new_empty(rows, width, dtype=torch.float32)
    out = empty_rows(rows, width, dtype, x.device)
    lanes = triton.next_power_of_2(width)
    launch(
        _add_norm,
        x.device,
        (rows,),
        x,
        residual,
        norm.weight,
        norm.bias,
        total,
        out,
        x.stride(0),
        out.stride(0),
        norm.epsilon,
        WIDTH=width,
        LANES=lanes,
        num_warps=min(max(lanes // 512, 1), 16),
    )
    return total, out


@triton.jit
def row_lanes(LANES: tl.constexpr) -> tl.tensor:
    """Same bits: a thread sums four neighbours, whatever types are loaded and stored.

    Otherwise the narrowest type sets that number, and a pipeline's stage may read a wider one.
    """
    return tl.max_contiguous(tl.arange(0, LANES), min(LANES, 4))


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0), row_lanes(LANES)
    inside = lanes < WIDTH
    gain = tl.load(weight + lanes, inside)
    take_turn(EARLY)
    value = tl.load(x + row * x_stride + lanes, inside, 0.0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + row * WIDTH + lanes, inside, 0.0)
    tl.store(total + row * WIDTH + lanes, value, inside)
    if bias is not None:
        value = tl.where(inside, value - tl.sum(value) / WIDTH, 0.0)
    value = value * tl.rsqrt(tl.sum(value * value) / WIDTH + epsilon) * gain
    if bias is not None:
        value += tl.load(bias + lanes, inside)
    tl.store(out + row * out_stride + lanes, value, inside)
