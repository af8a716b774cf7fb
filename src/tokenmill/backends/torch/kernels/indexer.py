"""An indexer: one kernel scores a row's entries, and another selects the best by radix.

Scores pass through memory as ranks: integers in the scores' order. A few rows go at a time, which
bounds that memory.
"""

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.caches import Stored
from tokenmill.backends.torch.kernels.launch import chip, launch, take_turn
from tokenmill.backends.torch.kernels.tables import entry_slots, table_of
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import IndexerWeights, empty_rows
from tokenmill.host import ceil_div

_MOST_RANKS = 1 << 26
_TILE_VALUES = 128 * 128  # Of the entries that are scored at a time.
_LANES = tl.constexpr(1024)  # The ranks that are read at a time.
_LEAST = tl.constexpr(-(2**31))


def choose(
    layer: IndexerWeights,
    stored: Stored,
    step: Step,
    query: torch.Tensor,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    op, device, rows = layer.op, query.device, len(query)
    out = empty_rows(rows, op.budget, torch.float32, device)
    most = max(1, layer.context // stored.entries.every)
    wave = max(1, _MOST_RANKS // most)
    ranks = empty_rows(min(rows, wave), most, torch.int32, device)
    dims = max(16, triton.next_power_of_2(op.head_dim))
    keys = min(128, _TILE_VALUES // dims)
    sizes = {"EVERY": stored.entries.every, "BUDGET": op.budget}
    for first in range(0, rows, wave):
        count = min(wave, rows - first)
        common = first, step.positions, step.owners, ranks, ranks.stride(0)
        launch(
            _score,
            device,
            (count, min(ceil_div(most, keys), ceil_div(2 * chip(device).processors, count))),
            *common,
            query,
            weights,
            stored.cache,
            step.work(stored.entries).tasks,
            query.stride(0),
            0 if weights is None else weights.stride(0),
            **sizes,
            HEADS=op.heads,
            HEAD_DIM=op.head_dim,
            DIMS=dims,
            KEYS=keys,
            num_stages=2 if dims <= 256 else 1,
        )
        launch(_select, device, (count,), *common, out, out.stride(0), **sizes, num_warps=8)
    return out


@triton.jit(do_not_specialize=["first_row"])
def _score(
    first_row: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    ranks: tl.tensor,
    ranks_stride: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    tasks: tl.tensor,
    query_stride: tl.tensor,
    weights_stride: tl.tensor,
    EVERY: tl.constexpr,
    BUDGET: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row = (first_row + tl.program_id(0)).to(tl.int64)
    heads = tl.arange(0, triton.next_power_of_2(max(HEADS, 16)))
    dims = tl.arange(0, DIMS)[None, :]
    take_turn(EARLY)
    owner, seen = tl.load(owners + row), (tl.load(positions + row) + 1) // EVERY
    if owner < 0 or seen <= BUDGET:
        return
    table = table_of(tasks, owner)
    ranks += tl.program_id(0) * ranks_stride
    queries += row * query_stride + heads[:, None] * HEAD_DIM + dims
    q = tl.load(queries, (heads < HEADS)[:, None] & (dims < HEAD_DIM), 0.0)
    q = q.to(cache.dtype.element_ty)
    weight = 1.0
    if weights is not None:
        weight = tl.load(weights + row * weights_stride + heads, heads < HEADS, 0.0)[None, :]
    for first in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
        numbers = first + tl.arange(0, KEYS)
        keys = cache + entry_slots(table, numbers, numbers < seen, EVERY) * HEAD_DIM + dims
        k = tl.load(keys, (numbers < seen)[:, None] & (dims < HEAD_DIM), 0.0)
        scores = tl.sum(tl.maximum(tl.dot(k, q.T), 0.0, tl.PropagateNan.ALL) * weight, 1)
        bits = scores.to(tl.int32, bitcast=True)
        # The magnitude with its sign, so that the two zeros tie.
        tl.store(ranks + numbers, tl.where(bits < 0, _LEAST - bits, bits), numbers < seen)


@triton.jit(do_not_specialize=["first_row"])
def _select(
    first_row: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    ranks: tl.tensor,
    ranks_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    EVERY: tl.constexpr,
    BUDGET: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, lanes = (first_row + tl.program_id(0)).to(tl.int64), tl.arange(0, _LANES)
    take_turn(EARLY)
    seen = (tl.load(positions + row) + 1) // EVERY
    if tl.load(owners + row) < 0 or seen <= BUDGET:
        return
    ranks += tl.program_id(0) * ranks_stride

    # Finds the least rank that is chosen, four bits at a time, and how many are above it.
    least, above = tl.full((), _LEAST, tl.int32), 0
    for digit in range(8):
        candidates = least ^ (tl.arange(0, 16) << (28 - 4 * digit))
        reached = tl.zeros((16, _LANES), tl.int32)
        for first in range(0, seen, _LANES):
            rank = tl.load(ranks + first + lanes, first + lanes < seen, _LEAST)
            reached += (rank[None, :] >= candidates[:, None]).to(tl.int32)
        counts = tl.sum(reached, 1)
        least = tl.max(tl.where(counts >= BUDGET, candidates, _LEAST))
        above = tl.maximum(above, tl.max(tl.where(counts < BUDGET, counts, 0)))

    ties, listed = BUDGET - above, 0
    for first in range(0, seen, _LANES):
        rank = tl.load(ranks + first + lanes, first + lanes < seen, _LEAST)
        tied = (rank == least).to(tl.int32)
        taken = tl.where(rank > least, 1, tl.where(tl.cumsum(tied) <= ties, tied, 0))
        places = listed + tl.cumsum(taken) - 1
        tl.store(out + row * out_stride + places, (first + lanes).to(tl.float32), taken > 0)
        ties -= tl.sum(tied)
        listed += tl.sum(taken)
