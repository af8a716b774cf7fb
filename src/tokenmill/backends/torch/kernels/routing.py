"""From a mixture's scores to its experts' lists of uses, and from their results back to rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tokenmill.backends.layers import Experts
from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import empty_rows
from tokenmill.host import ceil_div

_COLUMNS = tl.constexpr(512)


class Routing(NamedTuple):
    shares: torch.Tensor  # [rows, chosen]
    counts: torch.Tensor  # Of each expert's uses. Rows of padding have none.
    lists: torch.Tensor  # [experts, rows]: the uses, in no particular order.


def route(scores: torch.Tensor, shape: Experts, step: Step, routes: torch.Tensor | None) -> Routing:
    rows, count = scores.shape
    routing = Routing(
        scores.new_empty(rows, shape.chosen),
        step.owners.new_zeros(count),
        step.owners.new_empty(count, rows),
    )
    launch(
        _route,
        scores.device,
        (rows,),
        scores,
        step.owners,
        *routing,
        routes,
        scores.stride(0),
        0 if routes is None else routes.stride(0),
        EXPERTS=count,
        CHOSEN=shape.chosen,
        WEIGHTING=shape.weighting,
        num_warps=1,
    )
    return routing


def combine(results: torch.Tensor, routing: Routing) -> torch.Tensor:
    (rows, chosen), width = routing.shares.shape, results.shape[1]
    out = empty_rows(rows, width, results.dtype, results.device)
    grid = rows, ceil_div(width, _COLUMNS.value)
    launch(_combine, out.device, grid, results, routing.shares, out, out.stride(0), width, chosen)
    return out


@triton.jit
def _route(
    scores: tl.tensor,
    owners: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    routes: tl.tensor,
    scores_stride: tl.tensor,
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
    key = tl.where(score == score, score, float("inf"))
    ranks = tl.full(lanes.shape, CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        free = ranks == CHOSEN
        best = free & (key == tl.max(tl.where(free, key, float("-inf"))))
        ranks = tl.where(lanes == tl.min(tl.where(best, lanes, EXPERTS)), rank, ranks)
    chosen, uses = ranks < CHOSEN, row * CHOSEN + ranks
    if WEIGHTING == "sigmoid":
        share = tl.sigmoid(score)
    else:
        terms = tl.exp(score - tl.max(key))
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
