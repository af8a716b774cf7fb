"""Activations times weights, with the bias, an adapter's change and the activation fused in.

An output is one chain of tensor-core steps along the whole reduced axis, which is never split.
So neither the tile nor the number of rows changes its bits, and tiles are chosen for speed alone.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenmill.backends.torch.kernels.activations import activate
from tokenmill.backends.torch.kernels.decoding import decode
from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.kernels.tiles import Tile, choose_tile
from tokenmill.backends.torch.weights import Part, Weight, empty_rows
from tokenmill.host import ceil_div

_BAND = tl.constexpr(16)  # Tiles of rows that pass over the weights together, for the L2 cache.
_LINE_BYTES = tl.constexpr(128)


def matmul(
    x: torch.Tensor, weight: Weight, dtype: torch.dtype, change: torch.Tensor | None = None
) -> torch.Tensor:
    out = empty_rows(len(x), weight.outputs >> weight.gated, dtype, x.device)
    if len(weight.parts) == 1:
        _multiply(x, weight, weight.parts[0], out, weight.bias, change)
    elif weight.gated:
        gates = matmul(x, Weight(weight.parts[:1]), torch.float32)
        _multiply(x, weight, weight.parts[1], out, weight.bias, change, gates)
    else:
        first = 0
        for part in weight.parts:
            own = slice(first, first := first + len(part.values))
            bias, added = (one if one is None else one[..., own] for one in (weight.bias, change))
            if own.start % 16:  # The copy engine cannot write there.
                out[:, own] = matmul(x, replace(weight, parts=(part,), bias=bias), dtype, added)
            else:
                _multiply(x, weight, part, out[:, own], bias, added)
    return out


def _multiply(
    x: torch.Tensor,
    weight: Weight,
    part: Part,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    change: torch.Tensor | None,
    gates: torch.Tensor | None = None,
) -> None:
    """With `gates`, the sums of the gate, `part` is only up."""
    rows, outputs, groups = len(x), len(part.values), weight.groups
    inputs, lean = x.shape[1] // groups, out.itemsize == 2 and change is None and gates is None
    tile = choose_tile("matmul", rows, (outputs, inputs), part.packing, x.device, lean=lean)
    if part.order is not None:
        x = empty_rows(rows, inputs, x.dtype, x.device).copy_(x.index_select(1, part.order[0]))
    launch(
        _matmul,
        x.device,
        (ceil_div(rows, tile.rows) * ceil_div(outputs // groups, tile.columns), groups),
        _described(x, groups, tile.rows, tile.depth),
        readable(part, tile),
        part.values,
        bias,
        change,
        gates,
        _described(out, groups, tile.rows, tile.columns * out.shape[1] // outputs),
        rows,
        outputs,
        inputs,
        part.values.stride(0),
        0 if change is None else change.stride(0),
        0 if gates is None else gates.stride(0),
        GROUPED=groups > 1,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        PREFETCH=tile.prefetch,
        PACKING=part.packing,
        SCALE=weight.scale,
        CAP=weight.cap,
        FUNCTION=weight.function,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def readable(part: Part, tile: Tile) -> torch.Tensor | TensorDescriptor:
    """As `load_weights` takes it."""
    return part.values if part.packing else _described(part.values, 1, tile.columns, tile.depth)


def _described(x: torch.Tensor, groups: int, *block: int) -> TensorDescriptor:
    """Groups get an axis of their own, so that a tile ends where its group does."""
    if groups == 1:
        return TensorDescriptor.from_tensor(x, list(block))
    return TensorDescriptor.from_tensor(x.unflatten(1, (groups, -1)).transpose(0, 1), [1, *block])


@triton.jit(do_not_specialize=["rows", "outputs", "inputs", "stride", "change_stride"])
def _matmul(
    x: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    change: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    change_stride: tl.tensor,
    gates_stride: tl.tensor,
    GROUPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCH: tl.constexpr,
    PACKING: tl.constexpr,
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
    if EARLY and PREFETCH:
        _prefetch(values, columns, stride, PREFETCH // COLUMNS)
    take_turn(EARLY)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(inputs, DEPTH)):
        if GROUPED:
            a = x.load([group, row, step * DEPTH]).reshape(ROWS, DEPTH)
        else:
            a = x.load([row, step * DEPTH])
        b = load_weights(weights, column, columns, step, PACKING, DEPTH)
        total = tl.dot(a, b.to(a.dtype).T, total)
    own = tl.minimum(row + tl.arange(0, ROWS), rows - 1).to(tl.int64)[:, None]
    if gates is not None:
        total = tl.interleave(tl.load(gates + own * gates_stride + columns[None, :]), total)
        columns = tl.interleave(2 * columns, 2 * columns + 1)
    if bias is not None:
        total += tl.load(bias + columns)[None, :]
    if change is not None:
        total += tl.load(change + own * change_stride + columns[None, :])
    total *= SCALE
    result = activate(total, FUNCTION, CAP).to(out.dtype)
    if GROUPED:
        out.store([group, row, place // height * COLUMNS], result.reshape(1, ROWS, COLUMNS))
    else:
        out.store([row, place // height * result.shape[1]], result)


@triton.jit
def _prefetch(values: tl.tensor, rows: tl.tensor, stride: tl.tensor, LINES: tl.constexpr) -> None:
    """Asks the L2 cache for the start of each row, while the kernel before this one still runs."""
    LINE: tl.constexpr = 8 * _LINE_BYTES // values.dtype.element_ty.primitive_bitwidth
    starts = tl.minimum(tl.arange(0, LINES) * LINE, stride - 1)
    lines = values + rows.to(tl.int64)[:, None] * stride + starts[None, :]
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def load_weights(
    weights: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    step: tl.tensor,
    PACKING: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """One step of a tile, decoded. `columns` go up from `first`, but stay within the weights."""
    if PACKING is None:
        values = weights.load([first, step * DEPTH])
    else:
        values = decode(weights, columns, step, PACKING, DEPTH)
    return values
