"""A recurrence. One loop takes every update, whether it is new or replayed from the cache."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.caches import recurrence_views
from tokenmill.backends.torch.kernels.activations import softplus
from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.kernels.sums import pairwise_sum
from tokenmill.backends.torch.kernels.tables import BLOCK, TASK_SIZE
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import RecurrenceWeights

# A value's dimensions do not meet. One warp holds the state of this many, and needs no barrier.
_COLUMNS = tl.constexpr(8)
_MOST_SPANS = 64  # Run side by side. A graph's grid is fixed, so a program may take several.


def recurrence(
    layer: RecurrenceWeights, cache: torch.Tensor, step: Step, **parts: torch.Tensor
) -> torch.Tensor:
    op, work = layer.op, step.work(layer.op)
    states, cached = recurrence_views(op, cache)
    rows, heads, dim = len(step.owners), op.value_heads, op.value_dim
    updates, out = cache.new_empty(rows, cached.shape[2]), cache.new_empty(rows, heads * dim)
    inputs = [parts.get(name) for name in ("query", "key", "value", "beta", "decay")]
    sizes = op.key_heads, heads, op.key_dim, dim, op.key_dim if op.by_channel else 1
    launch(
        _update,
        cache.device,
        (rows, 2 * op.key_heads + heads),
        *inputs,
        *(0 if x is None else x.stride(0) for x in inputs),
        layer.rates,
        layer.biases,
        work.slots,
        cached,
        updates,
        cache.stride(0),
        *sizes,
        num_warps=1,
    )
    grid = triton.cdiv(dim, _COLUMNS.value), heads, min(rows, _MOST_SPANS)
    arguments = updates, work.tasks, states, cached, out, cache.stride(0)
    launch(_recur, cache.device, grid, *arguments, *sizes, CORRECTS="beta" in parts, num_warps=1)
    return out


@triton.jit
def _update(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    beta: tl.tensor,
    decay: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    beta_stride: tl.tensor,
    decay_stride: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    slots: tl.tensor,
    cached: tl.tensor,
    updates: tl.tensor,
    block_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes one query, one key, or one value with its beta and decays.

    With `rates`, it prepares them as a `DeltaRule` does.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    WIDTH: tl.constexpr = CHANNELS + HEADS * (1 + DECAYS)
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, lanes = part - 2 * KEY_HEADS, tl.arange(0, triton.next_power_of_2(max(KEY_DIM, DIM)))
    inside = lanes < tl.where(head < 0, KEY_DIM, DIM)
    take_turn(EARLY)
    slot = tl.load(slots + row).to(tl.int64)
    updates += row * WIDTH
    cached += slot // BLOCK * block_stride + slot % BLOCK * WIDTH
    if head < 0:
        columns = part % KEY_HEADS * KEY_DIM + lanes
        if part < KEY_HEADS:
            x = tl.load(query + row * query_stride + columns, inside, 0.0).to(tl.float32)
        else:
            x = tl.load(key + row * key_stride + columns, inside, 0.0).to(tl.float32)
        if rates is not None:
            squares = pairwise_sum((x * x)[None, :]).reshape(1)
            x *= tl.rsqrt((squares + 1e-6) * tl.where(part < KEY_HEADS, KEY_DIM, 1))
    else:
        x = tl.load(value + row * value_stride + head * DIM + lanes, inside, 0.0).to(tl.float32)
        share = tl.full((), 1.0, tl.float32)
        if beta is not None:
            share = tl.load(beta + row * beta_stride + head).to(tl.float32)
        own = head * DECAYS + lanes
        kept = tl.load(decay + row * decay_stride + own, lanes < DECAYS, 0.0).to(tl.float32)
        if rates is not None:
            share = tl.sigmoid(share)
            kept = tl.exp(-tl.load(rates + head) * softplus(kept + tl.load(biases + head)))
        _keep(updates, cached, slot, CHANNELS + head + lanes, share, lanes == 0)
        _keep(updates, cached, slot, CHANNELS + HEADS + own, kept, lanes < DECAYS)
    places = part * KEY_DIM + tl.maximum(head, 0) * (DIM - KEY_DIM) + lanes
    _keep(updates, cached, slot, places, x, inside)


@triton.jit
def _keep(
    updates: tl.tensor,
    cached: tl.tensor,
    slot: tl.tensor,
    places: tl.tensor,
    x: tl.tensor,
    inside: tl.tensor,
) -> None:
    """For this step and, if the row has a slot, for later ones."""
    tl.store(updates + places, x, inside)
    if slot >= 0:
        tl.store(cached + places, x, inside)


@triton.jit
def _recur(
    updates: tl.tensor,
    tasks: tl.tensor,
    states: tl.tensor,
    cached: tl.tensor,
    out: tl.tensor,
    block_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    CORRECTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * DIM
    WIDTH: tl.constexpr = CHANNELS + HEADS * (1 + DECAYS)
    head, dims = tl.program_id(1), tl.arange(0, triton.next_power_of_2(KEY_DIM))[None, :]
    columns = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)[:, None]
    queries, values = head // (HEADS // KEY_HEADS) * KEY_DIM + dims, head * DIM + columns
    states += values * KEY_DIM + dims
    inside = (dims < KEY_DIM) & (columns < DIM)
    take_turn(EARLY)
    count = tl.load(tasks)
    tasks += tl.load(tasks + 1)
    for index in range(tl.program_id(2), count, tl.num_programs(2)):
        task = tasks + index * TASK_SIZE
        position, table = tl.load(task + 2), tasks + tl.load(task + 3)
        shift, block = (tl.load(task) - position).to(tl.int64), position // BLOCK
        state = tl.zeros(inside.shape, tl.float32)
        if block > 0:
            before = tl.load(table + block - 1).to(tl.int64)
            state = tl.load(states + before * block_stride, inside, 0.0)
        replayed = cached + tl.load(table + block).to(tl.int64) * block_stride
        for offset in range(position % BLOCK + tl.load(task + 1)):
            at = block * BLOCK + offset
            row, new = shift + at, at >= position
            update = tl.where(new, updates + row * WIDTH, replayed + offset * WIDTH)
            query = tl.load(update + queries, dims < KEY_DIM, 0.0)
            key = tl.load(update + KEYS + queries, dims < KEY_DIM, 0.0)
            value = tl.load(update + 2 * KEYS + values, columns < DIM, 0.0)
            decays = update + CHANNELS + HEADS + head * DECAYS
            if DECAYS == 1:
                state *= tl.load(decays)
            else:
                state *= tl.load(decays + dims, dims < KEY_DIM, 0.0)
            if CORRECTS:
                value -= pairwise_sum(key * state)
                value *= tl.load(update + CHANNELS + head)
            state = tl.fma(key, value, state)
            if new:
                answer = pairwise_sum(query * state)
                tl.store(out + row * (HEADS * DIM) + values, answer, columns < DIM)
            if at % BLOCK == BLOCK - 1:
                own = tl.load(table + at // BLOCK).to(tl.int64)
                if own >= 0:
                    tl.store(states + own * block_stride, state, inside)
