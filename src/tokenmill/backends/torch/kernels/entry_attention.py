"""Attention over entries. A tile holds some heads of one token, and reads only what that needs.

It is one list: the first source's entries, and then the last one's. The list's length alone cuts
it into segments, which fold in order as in paged attention: in registers, or in a step of few rows
through memory, with a program for each.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.caches import Stored
from tokenmill.backends.torch.kernels.attention import (
    LOG2_E,
    absorb,
    finish,
    fold,
    fold_partials,
    nothing,
)
from tokenmill.backends.torch.kernels.launch import chip, launch, take_turn
from tokenmill.backends.torch.kernels.tables import entry_slots, table_of
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import EntryAttentionWeights, empty_rows
from tokenmill.host import ceil_div

# These are part of the bits.
_KEYS = tl.constexpr(32)  # Are read at a time.
_SHORTEST = tl.constexpr(128)  # Of a segment that is not the last.
_MOST_SEGMENTS = tl.constexpr(32)
_WIDE_TILE_BYTES = 128 << 10  # The shared memory that a tile of 32 heads may need.


def attend_entries(
    layer: EntryAttentionWeights,
    sources: Sequence[Stored],
    step: Step,
    query: torch.Tensor,
    chosen: torch.Tensor | None = None,
) -> torch.Tensor:
    op, rows, device = layer.op, len(query), query.device
    first, last, group = sources[0], sources[-1], op.heads // op.kv_heads
    gpu, dims = chip(device), _lanes(op.value_dim)
    # The tile orders a row's sum, so it may not depend on how many heads a shard has.
    tile = 32 if op.key_dim > 256 and gpu.shared_bytes >= _WIDE_TILE_BYTES else 16
    tiles = op.kv_heads * ceil_div(group, tile)
    # A key is read in two parts, so that 576 columns do not take 1,024 lanes.
    low = max(16, 1 << op.key_dim.bit_length() - 1)
    is_split = rows * tiles < gpu.processors // 2
    programs = _MOST_SEGMENTS.value if is_split else 1
    out = empty_rows(rows, op.heads * op.value_dim, last.cache.dtype, device)
    size = rows * is_split, programs, op.heads, op.value_dim + 4
    partials, segments = step.partials.new_empty(size), step.owners.new_empty(rows)
    sizes = {"HEADS": op.heads, "VALUE_DIM": op.value_dim, "DIMS": dims}
    launch(
        _attend_entries,
        device,
        (rows * tiles, programs),
        query,
        chosen,
        layer.sinks,
        step.positions,
        step.owners,
        first.cache if len(sources) > 1 else None,
        step.work(first.entries).tasks,
        last.cache,
        step.work(last.entries).tasks,
        partials,
        segments,
        out,
        query.stride(0),
        0 if chosen is None else chosen.stride(0),
        out.stride(0),
        op.scale,
        FIRST_WIDTH=first.entries.width,
        FIRST_EVERY=first.entries.every,
        FIRST_WINDOW=first.entries.window,
        WIDTH=last.entries.width,
        EVERY=last.entries.every,
        WINDOW=last.entries.window,
        BUDGET=0 if chosen is None else chosen.shape[1],
        RUN=last.run,
        KV_HEADS=op.kv_heads,
        KEY_DIM=op.key_dim,
        LOW=low,
        HIGH=_lanes(op.key_dim - low),
        VALUES_AT=op.values_at,
        TILE=tile,
        **sizes,
        num_warps=8 if tile * dims > 8192 else 4,
        num_stages=2 if op.key_dim <= 256 else 1,
    )
    if is_split:
        arguments = partials, segments, layer.sinks, step.owners, out, out.stride(0)
        launch(_merge, device, (rows, op.heads), *arguments, **sizes)
    return out


def _lanes(columns: int) -> int:
    return max(16, int(triton.next_power_of_2(max(columns, 1))))


@triton.jit
def _attend_entries(
    queries: tl.tensor,
    chosen: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    first_cache: tl.tensor,
    first_tasks: tl.tensor,
    cache: tl.tensor,
    tasks: tl.tensor,
    partials: tl.tensor,
    segments: tl.tensor,
    out: tl.tensor,
    query_stride: tl.tensor,
    chosen_stride: tl.tensor,
    out_stride: tl.tensor,
    scale: tl.tensor,
    FIRST_WIDTH: tl.constexpr,
    FIRST_EVERY: tl.constexpr,
    FIRST_WINDOW: tl.constexpr,
    WIDTH: tl.constexpr,
    EVERY: tl.constexpr,
    WINDOW: tl.constexpr,
    BUDGET: tl.constexpr,
    RUN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    VALUES_AT: tl.constexpr,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """What has no `first` in its name belongs to the last source, which may be the only one."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES: tl.constexpr = (GROUP + TILE - 1) // TILE
    row = (tl.program_id(0) // (KV_HEADS * TILES)).to(tl.int64)
    kv_head = tl.program_id(0) // TILES % KV_HEADS
    lanes = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    head, real = kv_head * GROUP + lanes, lanes < GROUP
    take_turn(EARLY)
    owner, end = tl.load(owners + row), tl.load(positions + row) + 1
    if owner < 0:
        return

    # The list has `before` entries of the first source, then the `listed`, then the `rest` on.
    before, listed, rest, seen = 0, 0, _oldest(end, EVERY, WINDOW), end // EVERY
    if first_cache is not None:
        first_table, oldest = table_of(first_tasks, owner), _oldest(end, FIRST_EVERY, FIRST_WINDOW)
        before = end // FIRST_EVERY - oldest
    if chosen is not None:
        listed = tl.where(seen // RUN > BUDGET, BUDGET * RUN, 0)
        rest = tl.where(listed > 0, seen // RUN * RUN, rest)
    count, table = before + listed + seen - rest, table_of(tasks, owner)
    length = tl.maximum(tl.cdiv(count, _MOST_SEGMENTS * _KEYS) * _KEYS, _SHORTEST)
    if tl.program_id(1) * length >= count:
        return

    queries += row * query_stride + head[:, None] * KEY_DIM
    low = _columns(queries, real, 0, KEY_DIM, LOW).to(cache.dtype.element_ty)
    high = _columns(queries, real, LOW, KEY_DIM, HIGH).to(cache.dtype.element_ty)
    top, total, output = nothing(TILE, DIMS)
    for start in range(tl.program_id(1) * length, count, tl.num_programs(1) * length):
        stop = tl.minimum(start + length, count)
        t, s, o = nothing(TILE, DIMS)
        if first_cache is not None:
            for first in range(start, tl.minimum(stop, before), _KEYS):
                at = first + tl.arange(0, _KEYS)
                held = at < tl.minimum(stop, before)
                slots = entry_slots(first_table, oldest + at, held, FIRST_EVERY)
                own = first_cache + slots * FIRST_WIDTH
                scores, values = _scores_and_values(
                    own, held, low, high, kv_head, KV_HEADS, KEY_DIM, VALUES_AT, VALUE_DIM, DIMS
                )
                t, s, o = absorb(t, s, o, scores, scale * LOG2_E, values)
        for first in range(tl.maximum(start - before, 0), stop - before, _KEYS):
            at = first + tl.arange(0, _KEYS)
            held, numbers = at < stop - before, rest + at - listed
            if chosen is not None:
                runs = tl.load(chosen + row * chosen_stride + at // RUN, at < listed, 0.0)
                numbers = tl.where(at < listed, runs.to(tl.int32) * RUN + at % RUN, numbers)
            own = cache + entry_slots(table, numbers, held, EVERY) * WIDTH
            scores, values = _scores_and_values(
                own, held, low, high, kv_head, KV_HEADS, KEY_DIM, VALUES_AT, VALUE_DIM, DIMS
            )
            t, s, o = absorb(t, s, o, scores, scale * LOG2_E, values)
        top, total, output = fold(top, total, output, t, s, o)

    dims = tl.arange(0, DIMS)[None, :]
    inside = real[:, None] & (dims < VALUE_DIM)
    # Not a constant, so that both ways have the same code and sum in the same order.
    if tl.num_programs(1) == 1:
        result = finish(top, total, output, sinks, head, real)
        tl.store(out + row * out_stride + head[:, None] * VALUE_DIM + dims, result, inside)
    else:
        record = (row * _MOST_SEGMENTS + tl.program_id(1)) * HEADS + head
        partial = partials + record * (VALUE_DIM + 4)
        tl.store(partial[:, None] + dims, output, inside)
        tl.store(partial + VALUE_DIM, top, real)
        tl.store(partial + VALUE_DIM + 1, total, real)
        tl.store(segments + row, tl.cdiv(count, length))


@triton.jit
def _oldest(end: tl.tensor, EVERY: tl.constexpr, WINDOW: tl.constexpr) -> tl.tensor:
    """The first entry that the token before position `end` sees."""
    return tl.maximum(end - (end if WINDOW is None else WINDOW), 0) // EVERY


@triton.jit
def _columns(
    rows: tl.tensor, held: tl.tensor, START: tl.constexpr, END: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    columns = START + tl.arange(0, LANES)[None, :]
    return tl.load(rows + columns, held[:, None] & (columns < END), 0.0)


@triton.jit
def _scores_and_values(
    entries: tl.tensor,
    held: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUES_AT: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The entries' scores for the queries' `low` and `high` columns, and their values."""
    LOW: tl.constexpr = low.shape[1]
    keys = _columns(entries + kv_head * KEY_DIM, held, 0, KEY_DIM, LOW)
    scores = tl.dot(low, keys.T)
    if KEY_DIM > LOW:
        others = _columns(entries + kv_head * KEY_DIM, held, LOW, KEY_DIM, high.shape[1])
        scores = tl.dot(high, others.T, scores)
    if KV_HEADS == 1 and VALUES_AT == 0 and VALUE_DIM == LOW and LOW <= KEY_DIM:
        values = keys
    else:
        values = _columns(entries + VALUES_AT + kv_head * VALUE_DIM, held, 0, VALUE_DIM, DIMS)
    return tl.where(held[None, :], scores, float("-inf")), values


@triton.jit
def _merge(
    partials: tl.tensor,
    segments: tl.tensor,
    sinks: tl.tensor,
    owners: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1), tl.arange(0, DIMS)
    take_turn(EARLY)
    if tl.load(owners + row) >= 0:
        records = partials + (row * _MOST_SEGMENTS * HEADS + head) * (VALUE_DIM + 4)
        apart, count = HEADS * (VALUE_DIM + 4), tl.load(segments + row)
        result = fold_partials(records, apart, count, sinks, head, head < HEADS, VALUE_DIM, DIMS)
        columns = head[:, None] * VALUE_DIM + dims[None, :]
        tl.store(out + row * stride + columns, result, dims[None, :] < VALUE_DIM)
