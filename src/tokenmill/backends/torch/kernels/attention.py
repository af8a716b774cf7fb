"""Paged attention: one kernel for prefill, decode and mixed steps.

A tile holds the query heads of one KV head, for a run of one sequence's rows. It reads the cache in
segments fixed by absolute position. Each gives its own maximum, sum and output, and they fold in
order of position: in registers, or through memory where each segment has a program to itself.
A key that a row does not see changes none of its bits, so a tile reads all that any of them sees.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.kernels.activations import capped
from tokenmill.backends.torch.kernels.launch import Chip, chip, launch, take_turn
from tokenmill.backends.torch.kernels.tables import BLOCK, TASK_SIZE
from tokenmill.backends.torch.kernels.tuning import choose_variant
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.tasks import SEGMENT, tile_rows
from tokenmill.backends.torch.weights import AttentionWeights, empty_rows

_SEGMENT = tl.constexpr(SEGMENT)
LOWEST = tl.constexpr(-1e30)  # The maximum of no scores. Minus infinity would give NaNs.
LOG2_E = tl.constexpr(math.log2(math.e))


class Variant(NamedTuple):
    """What the tuner may choose, since it changes no bit."""

    stages: int  # A load of keys waits for one of the table, so it takes 5 to run a turn ahead.
    programs: int  # For each KV head. A graph's grid is fixed, so each may take several tasks.


def _variants(layer: AttentionWeights, rows: int, dims: int, keys: int, gpu: Chip) -> list[Variant]:
    """Those that fit in shared memory, with the default first."""
    op, tile = layer.op, tile_rows(layer.op)
    turn_bytes = 4 * keys * (dims + (0 if layer.bias is None else tile))
    free_bytes = gpu.shared_bytes - 2 * tile * (dims + keys) - 1024  # Less queries and weights.
    in_use = gpu.capability >= 90 and tile >= 64  # Those tensor cores read a turn where it lies.
    depths = [n for n in (5, 3, 7) if (n // 2 + in_use) * turn_bytes <= free_bytes] or [1]
    usual = max(32, min(rows, 128), rows * op.heads // op.kv_heads // tile + 8)
    return [Variant(stages, count) for stages in depths for count in (usual, usual // 2, 2 * usual)]


def attend(
    layer: AttentionWeights,
    cache: torch.Tensor,
    step: Step,
    query: torch.Tensor,
    gate: torch.Tensor | None = None,
) -> torch.Tensor:
    op, rows, tile = layer.op, query.shape[0], tile_rows(layer.op)
    group, dims = op.heads // op.kv_heads, max(16, triton.next_power_of_2(op.head_dim))
    out = empty_rows(rows, op.heads * op.head_dim, query.dtype, query.device)
    # These are part of the bits. Wide heads take more warps, so that their sums stay in registers.
    keys, warps = (64, 4) if dims <= 128 else (32, 8)
    most = triton.next_power_of_2(rows)
    heads = f"{op.kv_heads} x {group} heads of {op.head_dim}"
    stages, programs = choose_variant(
        f"attention, {heads}, window {op.window}, up to {most} rows",
        _variants(layer, most, dims, keys, chip(query.device)),
        query.device,
    )
    launch(
        _attention,
        query.device,
        (op.kv_heads, programs),
        query,
        gate,
        cache,
        layer.sinks,
        layer.bias,
        step.work(op).tasks,
        step.partials,
        step.arrivals,
        out,
        query.stride(0),
        0 if gate is None else gate.stride(0),
        out.stride(0),
        op.scale or op.head_dim**-0.5,
        KV_HEADS=op.kv_heads,
        GROUP=group,
        HEAD_DIM=op.head_dim,
        DIMS=dims,
        ROWS=tile,
        KEYS=keys,
        CAUSAL=op.causal,
        BOTH_WAYS=op.both_ways,
        WINDOW=op.window,
        CHUNKED=op.chunked,
        REACH=0 if layer.bias is None else layer.bias.shape[1] // 2,
        CAP=op.cap,
        num_warps=warps,
        num_stages=stages,
    )
    return out


@triton.jit
def _attention(
    queries: tl.tensor,
    gates: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    bias: tl.tensor,
    tasks: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    query_stride: tl.tensor,
    gate_stride: tl.tensor,
    out_stride: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
    BOTH_WAYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    REACH: tl.constexpr,
    CAP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP
    RECORD: tl.constexpr = HEAD_DIM + 4
    FOLDED: tl.constexpr = min(16, 2048 // DIMS)  # Heads of rows, at a time.
    kv_head, count = tl.program_id(0), tl.load(tasks)
    tasks += tl.load(tasks + 1)
    take_turn(EARLY)
    lanes, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    query, head = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    cache += kv_head * 2 * BLOCK * HEAD_DIM
    # Addresses that were hoisted out of this loop would spill from the registers.
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        task = tasks + index * TASK_SIZE
        row, length, position = tl.load(task), tl.load(task + 1), tl.load(task + 2)
        table, start, end = tasks + tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
        partial, open_end = tl.load(task + 6), tl.load(task + 7)
        inside = (query < length)[:, None] & (dims < HEAD_DIM)
        q = tl.load(_heads(queries, query_stride, row + query, head, HEAD_DIM) + dims, inside, 0.0)
        positions = (position + query)[:, None]
        first_seen = _oldest_seen(positions, WINDOW, CHUNKED)
        unseen = _horizon(positions, open_end, CAUSAL, BOTH_WAYS, WINDOW)

        # One loop over all segments, so that its loads run ahead across their ends.
        top, total, output = nothing(ROWS, DIMS)
        t, s, o = nothing(ROWS, DIMS)
        for first in range(start // KEYS * KEYS, end, KEYS):
            # Not at the loop's end, where Triton reads `o` before the tensor cores have written it.
            if first == first // _SEGMENT * _SEGMENT:
                top, total, output = fold(top, total, output, t, s, o)
                t = tl.full((ROWS,), LOWEST, tl.float32)  # Which gives `s` and `o` a weight of 0.
            at = first + tl.arange(0, KEYS)
            held = at < end if WINDOW is None else (start <= at) & (at < end)
            blocks = tl.load(table + at // BLOCK, held, 0).to(tl.int64)
            slots = blocks * (KV_HEADS * 2 * BLOCK) + at % BLOCK
            keys = cache + slots[:, None] * HEAD_DIM + dims
            cached = held[:, None] & (dims < HEAD_DIM)
            scores = tl.dot(q, tl.load(keys, cached, 0.0).T)
            if bias is not None:
                distance = tl.minimum(tl.maximum(at[None, :] - positions, -REACH), REACH)
                by_distance = bias + head[:, None] * (2 * REACH + 1) + REACH
                scores = tl.fma(tl.load(by_distance + distance), 1 / scale, scores)
            if CAP is not None:
                scores = capped(scores, CAP / scale)
            seen = at[None, :] < unseen
            if WINDOW is not None:
                seen &= at[None, :] >= first_seen
            scores = tl.where(seen, scores, float("-inf"))
            values = tl.load(keys + BLOCK * HEAD_DIM, cached, 0.0)
            t, s, o = absorb(t, s, o, scores, scale * LOG2_E, values)
        top, total, output = fold(top, total, output, t, s, o)

        if partial < 0:
            result = finish(top, total, output, sinks, head, query < length)
            _write(out, out_stride, gates, gate_stride, row + query, head, result, inside, HEAD_DIM)
        else:
            # The records of a segment's rows lie side by side, each with all heads.
            first_segment = _oldest_seen(position, WINDOW, CHUNKED) // _SEGMENT
            records, stride = partials + partial * (HEADS * RECORD), length * (HEADS * RECORD)
            own = records + (start // _SEGMENT - first_segment) * stride
            own += (query * HEADS + head) * RECORD
            tl.store(own[:, None] + dims, output, inside)
            tl.store(own + HEAD_DIM, top, query < length)
            tl.store(own + HEAD_DIM + 1, total, query < length)
            tl.debug_barrier()
            counter = arrivals + partial * KV_HEADS + kv_head
            horizon = _horizon(position + length - 1, open_end, CAUSAL, BOTH_WAYS, WINDOW)
            last = (horizon - 1) // _SEGMENT - first_segment
            if tl.atomic_add(counter, 1) == last:  # The last program to finish folds them all.
                tl.store(counter, 0)
                for lane in range(0, length * GROUP, FOLDED):
                    some = lane + tl.arange(0, FOLDED)
                    at_row, at_head = some // GROUP, kv_head * GROUP + some % GROUP
                    real, pieces = at_row < length, records + (at_row * HEADS + at_head) * RECORD
                    folded = fold_partials(
                        pieces, stride, last + 1, sinks, at_head, real, HEAD_DIM, DIMS
                    )
                    kept, at_row = real[:, None] & (dims < HEAD_DIM), row + at_row
                    _write(
                        out, out_stride, gates, gate_stride, at_row, at_head, folded, kept, HEAD_DIM
                    )


@triton.jit
def _heads(
    x: tl.tensor, stride: tl.tensor, rows: tl.tensor, heads: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Where these heads of these rows start, as a column."""
    return (x + (rows * stride + heads * HEAD_DIM))[:, None]


@triton.jit
def _write(
    out: tl.tensor,
    out_stride: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    result: tl.tensor,
    inside: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, result.shape[1])[None, :]
    if gates is not None:
        gate = tl.load(_heads(gates, gate_stride, rows, heads, HEAD_DIM) + dims, inside, 0.0)
        result *= tl.sigmoid(gate.to(tl.float32))
    tl.store(_heads(out, out_stride, rows, heads, HEAD_DIM) + dims, result, inside)


@triton.jit
def _oldest_seen(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    """As in `tasks`."""
    start = tl.zeros_like(position)
    if WINDOW is not None:
        start = position - (position % WINDOW if CHUNKED else tl.minimum(position, WINDOW - 1))
    return start


@triton.jit
def _horizon(
    position: tl.tensor,
    open_end: tl.tensor,
    CAUSAL: tl.constexpr,
    BOTH_WAYS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """As in `tasks`."""
    if CAUSAL:
        end = tl.maximum(position + 1, open_end) if BOTH_WAYS else position + 1
    else:
        end = open_end if WINDOW is None else tl.minimum(position + WINDOW, open_end)
    return end


@triton.jit
def fold_partials(
    records: tl.tensor,
    stride: tl.tensor,
    segments: tl.tensor,
    sinks: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """The results of some heads, from their first segments' `records` and those that follow."""
    dims, counts = tl.arange(0, DIMS)[None, :], tl.where(real, segments, 0)
    top, total, output = nothing(records.shape[0], DIMS)
    for first in range(0, segments, 8):
        for offset in tl.static_range(8):  # Unrolled, so that the loads overlap.
            own, there = records + (first + offset) * stride, counts > first + offset
            inside = there[:, None] & (dims < HEAD_DIM)
            top, total, output = fold(
                top,
                total,
                output,
                tl.load(own + HEAD_DIM, there, LOWEST, cache_modifier=".cg"),
                tl.load(own + HEAD_DIM + 1, there, 0.0, cache_modifier=".cg"),
                tl.load(own[:, None] + dims, inside, 0.0, cache_modifier=".cg"),
            )
    return finish(top, total, output, sinks, heads, real)


# The online softmax, in base 2: for each row its maximum, sum and output.
@triton.jit
def nothing(ROWS: tl.constexpr, DIMS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.full((ROWS,), LOWEST, tl.float32)
    return top, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIMS), tl.float32)


@triton.jit
def absorb(
    top: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    scores: tl.tensor,
    scale: tl.tensor,
    values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax. Scores of minus infinity leave a row's bits alone."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_top[:, None]))
    shrink = tl.exp2(top - new_top)
    output = tl.dot(weights.to(values.dtype), values, output * shrink[:, None])
    return new_top, tl.fma(total, shrink, tl.sum(weights, 1)), output


@triton.jit
def fold(
    top: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    next_top: tl.tensor,
    next_total: tl.tensor,
    next_output: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Appends a segment. A fold with `nothing`, on either side, is exact."""
    new_top = tl.maximum(top, next_top)
    old, new = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    output = tl.fma(output, old[:, None], next_output * new[:, None])
    return new_top, tl.fma(total, old, next_total * new), output


@triton.jit
def finish(
    top: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
) -> tl.tensor:
    """A head's sink, if there are any, joins its sum last."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads, real, 0.0) * LOG2_E - top)
    return output * (1 / total)[:, None]
