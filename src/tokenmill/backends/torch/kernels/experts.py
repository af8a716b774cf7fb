"""A mixture of experts. The grids depend on the number of rows alone, so a graph can hold them.

A use is a row's choice of one expert: row * chosen + rank. Each expert gets a list of its uses, and
a tile of a product takes a run of one list. So only the weights of chosen experts are read, and as
in any matmul, a use's place in its tile changes none of its bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tokenmill.backends.layers import Experts
from tokenmill.backends.torch.kernels.activations import activate
from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.kernels.matmul import load_weights, readable
from tokenmill.backends.torch.kernels.ranking import top_ranks
from tokenmill.backends.torch.kernels.tiles import choose_tile
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import ExpertsWeights, Merge, Weight, empty_rows
from tokenmill.host import ceil_div

_COLUMNS = tl.constexpr(512)  # Of a program of `_combine`.


class Routing(NamedTuple):
    shares: torch.Tensor  # [rows, chosen]
    counts: torch.Tensor  # Of each expert's uses. Rows of padding have none.
    lists: torch.Tensor  # [experts, rows]: the uses, in no particular order.


def experts(
    x: torch.Tensor,
    scores: torch.Tensor,
    layer: ExpertsWeights,
    step: Step,
    routes: torch.Tensor | None,
    given: torch.Tensor | None = None,
    merge: Merge | None = None,
) -> torch.Tensor:
    routing = route(scores, layer.op, step, routes, given)
    held = slice(layer.op.first, layer.op.first + len(layer.op.each))
    own = routing._replace(counts=routing.counts[held], lists=routing.lists[held])
    results = _product(_product(x, layer.up, own), layer.down, own)
    return _weighted_sum(merge(results) if merge else results, routing)


def route(
    scores: torch.Tensor,
    op: Experts,
    step: Step,
    routes: torch.Tensor | None,
    given: torch.Tensor | None = None,
) -> Routing:
    rows, count = scores.shape
    routing = Routing(
        scores.new_empty(rows, op.chosen),
        step.owners.new_zeros(count),
        step.owners.new_empty(count, rows),
    )
    launch(
        _route,
        scores.device,
        (rows,),
        scores,
        given,
        step.owners,
        *routing,
        routes,
        scores.stride(0),
        0 if given is None else given.stride(0),
        0 if routes is None else routes.stride(0),
        EXPERTS=count,
        CHOSEN=op.chosen,
        WEIGHTING=op.weighting,
        num_warps=1,
    )
    return routing


def _weighted_sum(results: torch.Tensor, routing: Routing) -> torch.Tensor:
    (rows, chosen), width = routing.shares.shape, results.shape[1]
    out = empty_rows(rows, width, results.dtype, results.device)
    grid = rows, ceil_div(width, _COLUMNS.value)
    launch(_combine, out.device, grid, results, routing.shares, out, out.stride(0), width, chosen)
    return out


def _product(
    x: torch.Tensor, weight: Weight, routing: Routing, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """It has a row for each use. `x` has one for each use, or for each row of the step."""
    part, gates = weight.parts[-1], None
    if len(weight.parts) > 1:
        gates = _product(x, Weight(weight.parts[:1]), routing, torch.float32)
    count, uses = len(routing.counts), routing.shares.numel()
    outputs, busy = len(part.values) // count, min(count, uses)
    shape = busy * outputs, x.shape[1]
    tile = choose_tile("experts", ceil_div(uses, count), shape, part.packing, x.device, lean=False)
    out = empty_rows(uses, weight.outputs // count >> weight.gated, dtype or x.dtype, x.device)
    launch(
        _matmul_by_expert,
        x.device,
        (ceil_div(outputs, tile.columns), busy + (uses - busy) // tile.rows),
        x,
        readable(part, tile),
        part.order,
        gates,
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
        PACKING=part.packing,
        WIDTH=out.shape[1],
        FUNCTION=weight.function,
        CAP=weight.cap,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit(do_not_specialize=["list_stride"])
def _matmul_by_expert(
    x: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    gates: tl.tensor,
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
    PACKING: tl.constexpr,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    CAP: tl.constexpr,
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
        inside = depth < INPUTS
        if order is not None:
            depth = tl.load(order + expert * INPUTS + depth, inside, 0)
        a = tl.load(x + uses // USES_PER_ROW * x_stride + depth, listed & inside, 0.0)
        b = load_weights(weights, first, columns, step, PACKING, DEPTH)
        total = tl.dot(a, b.to(a.dtype).T, total)
    if gates is not None:  # Their rows are as far apart as those of `out`.
        sums = gates + uses * out_stride + (columns - expert * OUTPUTS)[None, :] % OUTPUTS
        total = tl.interleave(tl.load(sums, listed), total)
        columns = tl.interleave(2 * columns, 2 * columns + 1)
    if bias is not None:
        total += tl.load(bias + columns)[None, :]
    result = activate(total, FUNCTION, CAP)
    own = tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + uses * out_stride + own, result, listed & (own < WIDTH))


@triton.jit
def _route(
    scores: tl.tensor,
    given: tl.tensor,
    owners: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    routes: tl.tensor,
    scores_stride: tl.tensor,
    given_stride: tl.tensor,
    routes_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    WEIGHTING: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A NaN ranks first, so that its row still has distinct experts, and shares that are NaN."""
    row, lanes = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    take_turn(EARLY)
    if tl.load(owners + row) < 0:
        return
    score = tl.load(scores + row * scores_stride + lanes, lanes < EXPERTS, float("-inf"))
    ranks = top_ranks(score, CHOSEN)
    chosen, uses = ranks < CHOSEN, row * CHOSEN + ranks
    if WEIGHTING == "given":
        share = tl.load(given + row * given_stride + lanes, chosen)
    elif WEIGHTING == "sigmoid":
        share = tl.sigmoid(score)
    else:
        terms = tl.exp(score - tl.max(tl.where(score == score, score, float("inf"))))
        share = terms / tl.sum(terms if WEIGHTING == "all" else tl.where(chosen, terms, 0.0))
    tl.store(shares + uses, share, chosen)
    places = tl.atomic_add(counts + lanes, 1, chosen, sem="relaxed")
    tl.store(lists + lanes * tl.num_programs(0) + places, uses, chosen)
    if routes is not None:
        tl.store(routes + row * routes_stride + ranks, lanes, chosen)


@triton.jit
def _combine(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    take_turn(EARLY)
    total = tl.zeros((_COLUMNS,), tl.float32)
    for rank in tl.static_range(CHOSEN):
        result = tl.load(results + (row * CHOSEN + rank) * stride + columns, columns < WIDTH, 0.0)
        total += result.to(tl.float32) * tl.load(shares + row * CHOSEN + rank)
    tl.store(out + row * stride + columns, total, columns < WIDTH)
