"""A mixture of experts. The grids depend on the number of rows alone, so a graph can hold them.

A use is a row's choice of one expert: row * chosen + rank. Each expert gets a list of its uses, and
a tile of a product takes a run of one list. So only the weights of chosen experts are read, and as
in any matmul, a use's place in its tile changes none of its bits.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenmill.backends.torch.kernels.activations import activate
from tokenmill.backends.torch.kernels.launch import chip, launch, take_turn
from tokenmill.backends.torch.kernels.matmul import choose_tile, load_weights
from tokenmill.backends.torch.kernels.routing import Routing, combine, route
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import ExpertsWeights, Weight, empty_rows
from tokenmill.host import ceil_div


def experts(
    x: torch.Tensor,
    scores: torch.Tensor,
    layer: ExpertsWeights,
    step: Step,
    routes: torch.Tensor | None,
) -> torch.Tensor:
    routing = route(scores, layer.shape, step, routes)
    inner = _product(x, layer.up, routing)
    return combine(_product(inner, layer.down, routing), routing)


def _product(x: torch.Tensor, weight: Weight, routing: Routing) -> torch.Tensor:
    """It has a row for each use. `x` has one for each use, or for each row of the step."""
    count, uses = len(routing.counts), routing.shares.numel()
    outputs, busy = len(weight.values) // count, min(count, uses)
    gpu = chip(x.device)
    tile, stages = choose_tile(ceil_div(uses, count), busy * outputs, weight.bits, gpu, lean=False)
    out = empty_rows(uses, outputs >> weight.gated, x.dtype, x.device)
    block = [tile.columns, tile.depth >> (weight.bits == 4)]
    launch(
        _matmul_by_expert,
        x.device,
        (ceil_div(outputs, tile.columns), busy + (uses - busy) // tile.rows),
        x,
        TensorDescriptor.from_tensor(weight.values, block),
        weight.scales,
        weight.bias,
        routing.counts,
        routing.lists,
        out,
        x.stride(0),
        routing.lists.stride(0),
        out.stride(0),
        EXPERTS=count,
        USES_PER_ROW=uses // len(x),
        OUTPUTS=outputs,
        INPUTS=x.shape[1],
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        BITS=weight.bits,
        GATE=weight.gate,
        num_warps=tile.warps,
        num_stages=stages,
    )
    return out


@triton.jit(do_not_specialize=["list_stride"])
def _matmul_by_expert(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    list_stride: tl.tensor,
    out_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    USES_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GATE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    lanes, tile = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.program_id(1)
    tiles = tl.cdiv(tl.load(counts + lanes, lanes < EXPERTS, 0), ROWS)
    passed = tl.cumsum(tiles) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(passed, tiles, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
    listed = places < tl.load(counts + expert)
    uses = tl.load(lists + expert * list_stride + places, listed, 0).to(tl.int64)
    first = expert * OUTPUTS + tl.program_id(0) * COLUMNS
    columns = tl.minimum(first + tl.arange(0, COLUMNS), EXPERTS * OUTPUTS - 1)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(INPUTS, DEPTH)):
        depth = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x + uses // USES_PER_ROW * x_stride + depth, listed & (depth < INPUTS), 0.0)
        b = load_weights(
            weights, scales, first, columns, step, EXPERTS * OUTPUTS, INPUTS, DEPTH, BITS
        )
        total = tl.dot(a, b.to(a.dtype).T, total)
    if bias is not None:
        total += tl.load(bias + columns)[None, :]
    result = activate(total, GATE)
    own = tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    inside = own < (OUTPUTS if GATE is None else OUTPUTS // 2)
    tl.store(out + uses * out_stride + own, result, listed & inside)
