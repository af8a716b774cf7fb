"""Activations times weights, with the bias, an adapter's change and the activation fused in.

An output is one chain of tensor-core steps along the whole reduced axis, which is never split.
So neither the tile nor the number of rows changes its bits, and tiles are chosen for speed alone.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenmill.backends.torch.kernels.activations import activate
from tokenmill.backends.torch.kernels.launch import Chip, chip, launch, take_turn
from tokenmill.backends.torch.weights import GROUP, Weight, empty_rows
from tokenmill.host import ceil_div

_GROUP = tl.constexpr(GROUP)
_BAND = tl.constexpr(16)  # Tiles of rows that pass over the weights together, for the L2 cache.


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int


# For up to so many rows, from the largest tile down.
TILES = {
    16: [Tile(16, 64, 256, 4), Tile(16, 32, 256, 4), Tile(16, 16, 256, 2)],
    64: [Tile(64, 128, 128, 4), Tile(64, 64, 128, 4), Tile(64, 32, 128, 4)],
    math.inf: [
        Tile(128, 256, 64, 8),
        Tile(128, 128, 64, 8),
        Tile(128, 64, 128, 4),
        Tile(64, 64, 128, 4),
    ],
}


def choose_tile(rows: int, outputs: int, bits: int, gpu: Chip, *, lean: bool) -> tuple[Tile, int]:
    """The largest tile that gives most processors one, and how many of its loads are in flight.

    The widest need a `lean` kernel: decoded weights and a float32 result each take shared memory.
    """
    # Triton shuffles the inputs of weights decoded in registers, and not of those in shared memory,
    # where Hopper's tiles of 64 rows have them. For the same bits, all must be in one place.
    if bits < 16 and gpu.capability >= 90:
        rows = max(rows, 64)
    widest = 256 if lean and bits == 16 else 128
    for tile in next(tiles for most, tiles in TILES.items() if rows <= most):
        count = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.columns)
        if tile.columns <= widest and count >= 0.7 * gpu.processors:
            break
    room = gpu.shared_bytes - 1024 - (bits < 16) * 2 * tile.columns * tile.depth
    stage = tile.depth * (2 * tile.rows + tile.columns * bits // 8 + tile.columns // 16)
    return tile, min(room // stage, 5)


def matmul(
    x: torch.Tensor, weight: Weight, dtype: torch.dtype, change: torch.Tensor | None = None
) -> torch.Tensor:
    rows, outputs, groups = len(x), len(weight.values), weight.groups
    lean = dtype.itemsize == 2 and change is None
    tile, stages = choose_tile(rows, outputs, weight.bits, chip(x.device), lean=lean)
    out = empty_rows(rows, outputs >> weight.gated, dtype, x.device)
    launch(
        _matmul,
        x.device,
        (ceil_div(rows, tile.rows) * ceil_div(outputs // groups, tile.columns), groups),
        _described(x, groups, tile.rows, tile.depth),
        TensorDescriptor.from_tensor(
            weight.values, [tile.columns, tile.depth >> (weight.bits == 4)]
        ),
        weight.scales,
        weight.bias,
        change,
        _described(out, groups, tile.rows, tile.columns >> weight.gated),
        rows,
        outputs,
        x.shape[1] // groups,
        GROUPED=groups > 1,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        BITS=weight.bits,
        SCALE=weight.scale,
        CAP=weight.cap,
        FUNCTION=weight.gate or weight.activation,
        num_warps=tile.warps,
        num_stages=stages,
    )
    return out


def _described(x: torch.Tensor, groups: int, *block: int) -> TensorDescriptor:
    """Groups get an axis of their own, so that a tile ends where its group does."""
    if groups == 1:
        return TensorDescriptor.from_tensor(x, list(block))
    return TensorDescriptor.from_tensor(x.unflatten(1, (groups, -1)).transpose(0, 1), [1, *block])


@triton.jit(do_not_specialize=["rows", "outputs", "inputs"])
def _matmul(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    change: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    GROUPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    FUNCTION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    group, share = tl.program_id(1), outputs // tl.num_programs(1)
    band_tiles = _BAND * tl.cdiv(share, COLUMNS)
    band, place = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * _BAND, _BAND)
    row, column = (band * _BAND + place % height) * ROWS, group * share + place // height * COLUMNS
    columns = tl.minimum(column + tl.arange(0, COLUMNS), outputs - 1)
    take_turn(EARLY)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(inputs, DEPTH)):
        if GROUPED:
            a = x.load([group, row, step * DEPTH]).reshape(ROWS, DEPTH)
        else:
            a = x.load([row, step * DEPTH])
        b = load_weights(weights, scales, column, columns, step, outputs, inputs, DEPTH, BITS)
        total = tl.dot(a, b.to(a.dtype).T, total)
    if bias is not None:
        total += tl.load(bias + columns)[None, :]
    if change is not None:
        own = tl.minimum(row + tl.arange(0, ROWS), rows - 1).to(tl.int64)
        total += tl.load(change + own[:, None] * outputs + columns[None, :])
    total *= SCALE
    result = activate(total, FUNCTION, CAP).to(out.dtype)
    if GROUPED:
        out.store([group, row, place // height * COLUMNS], result.reshape(1, ROWS, COLUMNS))
    else:
        out.store([row, place // height * result.shape[1]], result)


@triton.jit
def load_weights(
    weights: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    step: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """One step of a tile, decoded. `columns` go up from `first`, but stay below `outputs`."""
    values = weights.load([first, step * (DEPTH // 2 if BITS == 4 else DEPTH)])
    if BITS < 16:
        groups = step * (DEPTH // _GROUP) + tl.arange(0, DEPTH // _GROUP)
        groups = tl.minimum(groups, (inputs - 1) // _GROUP)
        pairs = tl.load(scales + groups[None, :] * outputs + columns[:, None])
        values = _decode(values, pairs, values.shape[0], DEPTH, BITS)
    return values


@triton.jit
def _decode(
    codes: tl.tensor,
    pairs: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """code * scale + offset. A code goes into the mantissa of 2**23: quicker than a conversion."""
    codes = codes.to(tl.int32)
    if BITS == 4:
        codes = tl.join(codes & 15, codes >> 4)
    codes = codes.reshape(COLUMNS, DEPTH // _GROUP, _GROUP)
    values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23
    scale = (pairs << 16).to(tl.float32, bitcast=True)[:, :, None]
    offset = (pairs & -65536).to(tl.float32, bitcast=True)[:, :, None]
    return tl.fma(values, scale, offset).reshape(COLUMNS, DEPTH)
