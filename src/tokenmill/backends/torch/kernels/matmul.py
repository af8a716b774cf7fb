"""Activations times weights, with the bias and the gated activation fused in.

An output is one chain of tensor-core steps along the whole reduced axis, which is never split.
So neither the tile nor the number of rows changes its bits, and tiles are chosen for speed alone.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenmill.backends.torch.kernels.launch import KNOBS, Chip, chip, launch, take_turn
from tokenmill.backends.torch.weights import GROUP, Weight, empty_rows

_GROUP = tl.constexpr(GROUP)
_BAND = tl.constexpr(16)  # Tiles of rows that pass over the weights together, for the L2 cache.


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swap: bool = False
    persistent: int = 0


def choose_tile(rows: int, outputs: int, bits: int, gpu: Chip) -> Tile:
    """The largest tile that gives most processors one."""
    if rows <= 16:
        tiles = [Tile(16, 64, 256, 4, 4), Tile(16, 32, 256, 4, 5), Tile(16, 16, 256, 2, 6)]
    elif rows <= 64:
        tiles = [Tile(64, 128, 128, 4, 4), Tile(64, 64, 128, 4, 5), Tile(64, 32, 128, 4, 6)]
    else:
        tiles = [
            Tile(128, 256, 64, 8, 3),
            Tile(128, 128, 64, 8, 5),
            Tile(128, 64, 128, 4, 4),
            Tile(64, 64, 128, 4, 5),
        ]
    for tile in tiles:
        if -(-rows // tile.rows) * -(-outputs // tile.columns) >= 0.7 * gpu.processors:
            break
    return tile


def matmul(
    x: torch.Tensor, weight: Weight, dtype: torch.dtype, tile: Tile | None = None
) -> torch.Tensor:
    (rows, inputs), outputs, gpu = x.shape, weight.values.shape[0], chip(x.device)
    tile = tile or choose_tile(rows, outputs, weight.bits, gpu)
    out = empty_rows(rows, outputs >> weight.gated, dtype, x.device)
    tiles = -(-rows // tile.rows) * -(-outputs // tile.columns)
    launch(
        _matmul,
        x.device,
        (min(tiles, gpu.processors * tile.persistent) if tile.persistent else tiles,),
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(
            weight.values, [tile.columns, tile.depth >> (weight.bits == 4)]
        ),
        weight.scales,
        weight.bias,
        TensorDescriptor.from_tensor(out, [tile.rows, tile.columns >> weight.gated]),
        weight.values,
        weight.values.stride(0),
        rows,
        outputs,
        inputs,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        BITS=weight.bits,
        GATED=weight.gated,
        SWAP=tile.swap,
        PERSISTENT=bool(tile.persistent),
        PREFETCH=KNOBS["prefetch"] if rows <= 16 else 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit(do_not_specialize=["rows", "outputs", "inputs", "stride"])
def _matmul(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    raw: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GATED: tl.constexpr,
    SWAP: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PREFETCH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    if PREFETCH:
        if tl.program_id(0) < 132:
            lines = tl.minimum(tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), outputs - 1)
            ahead = tl.minimum(tl.arange(0, PREFETCH // COLUMNS // 128) * 64, stride - 1)
            address = raw + lines[:, None].to(tl.int64) * stride + ahead[None, :]
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; // $0", "=r,l", [address], tl.int32, False, 1
            )
    take_turn(EARLY)
    row_tiles, column_tiles = tl.cdiv(rows, ROWS), tl.cdiv(outputs, COLUMNS)
    if PERSISTENT:
        for tile in tl.range(
            tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True
        ):
            _tile(
                x,
                weights,
                scales,
                bias,
                out,
                tile,
                row_tiles,
                column_tiles,
                outputs,
                inputs,
                ROWS,
                COLUMNS,
                DEPTH,
                BITS,
                GATED,
                SWAP,
                0,
            )
    else:
        _tile(
            x,
            weights,
            scales,
            bias,
            out,
            tl.program_id(0),
            row_tiles,
            column_tiles,
            outputs,
            inputs,
            ROWS,
            COLUMNS,
            DEPTH,
            BITS,
            GATED,
            SWAP,
            EARLY,
        )


@triton.jit
def _tile(
    x,
    weights,
    scales,
    bias,
    out,
    tile,
    row_tiles,
    column_tiles,
    outputs,
    inputs,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GATED: tl.constexpr,
    SWAP: tl.constexpr,
    EARLY: tl.constexpr,
):
    band, place = tile // (_BAND * column_tiles), tile % (_BAND * column_tiles)
    height = tl.minimum(row_tiles - band * _BAND, _BAND)
    row, column = (band * _BAND + place % height) * ROWS, place // height * COLUMNS
    columns = tl.minimum(column + tl.arange(0, COLUMNS), outputs - 1)

    total = tl.zeros((COLUMNS, ROWS) if SWAP else (ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(inputs, DEPTH)):
        a = x.load([row, step * DEPTH])
        b = weights.load([column, step * (DEPTH // 2 if BITS == 4 else DEPTH)])
        if BITS < 16:
            groups = step * (DEPTH // _GROUP) + tl.arange(0, DEPTH // _GROUP)
            groups = tl.minimum(groups, (inputs - 1) // _GROUP)
            pairs = tl.load(scales + groups[None, :] * outputs + columns[:, None])
            b = _decode(b, pairs, COLUMNS, DEPTH, BITS).to(a.dtype)
        total = tl.dot(b, a.T, total) if SWAP else tl.dot(a, b.T, total)
    if EARLY == 3:
        tl.extra.cuda.gdc_launch_dependents()
    if SWAP:
        total = total.T
    if bias is not None:
        total += tl.load(bias + columns)[None, :]
    if GATED:
        gate, up = tl.split(total.reshape(ROWS, COLUMNS // 2, 2))
        out.store([row, column // 2], (gate * tl.sigmoid(gate) * up).to(out.dtype))
    else:
        out.store([row, column], total.to(out.dtype))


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
