"""A gated delta net. One loop takes every token, whether it is new or replayed from an entry."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.torch.caches import DeltaEntries
from tokenmill.backends.torch.kernels.activations import silu
from tokenmill.backends.torch.kernels.convolution import convolve
from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.tasks import TASK_FIELDS
from tokenmill.backends.torch.weights import DeltaWeights, empty_rows

_BLOCK = tl.constexpr(BLOCK_SIZE)
_TASK_FIELDS = tl.constexpr(TASK_FIELDS)
# A value's dimensions do not meet. One warp holds the state of this many, and needs no barrier.
_COLUMNS = tl.constexpr(8)
_MOST_SPANS = 64  # Run side by side. A graph's grid is fixed, so a program may take several.


def delta(
    inputs: torch.Tensor, layer: DeltaWeights, entries: DeltaEntries, step: Step
) -> torch.Tensor:
    net, rows, device = layer.shape, len(inputs), inputs.device
    heads, dim = net.value_heads, net.value_dim
    tokens = convolve(inputs, layer, entries, step)
    answers = tokens.new_empty(rows, heads * dim)
    launch(
        _recur,
        device,
        (-(-dim // _COLUMNS.value), heads, min(rows, _MOST_SPANS)),
        tokens,
        step.recent.tasks,
        entries.states,
        entries.tokens,
        answers,
        entries.states.stride(0),
        KEY_HEADS=net.key_heads,
        HEADS=heads,
        KEY_DIM=net.key_dim,
        DIM=dim,
        num_warps=1,
    )
    out = empty_rows(rows, heads * dim, inputs.dtype, device)
    gates, strides = layer.order[net.channels :], (inputs.stride(0), out.stride(0))
    norm = layer.norm.weight, layer.norm.epsilon
    launch(_gate, device, (rows,), answers, inputs, gates, *norm, out, *strides, heads, dim)
    return out


@triton.jit
def _recur(
    tokens: tl.tensor,
    tasks: tl.tensor,
    states: tl.tensor,
    kept_tokens: tl.tensor,
    answers: tl.tensor,
    entry_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * DIM
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    head, dims = tl.program_id(1), tl.arange(0, triton.next_power_of_2(KEY_DIM))[None, :]
    columns = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)[:, None]
    queries, values = head // (HEADS // KEY_HEADS) * KEY_DIM + dims, head * DIM + columns
    states += values * KEY_DIM + dims
    inside = (dims < KEY_DIM) & (columns < DIM)
    take_turn(EARLY)
    count = tl.load(tasks)
    tasks += tl.load(tasks + 1)
    for index in range(tl.program_id(2), count, tl.num_programs(2)):
        task = tasks + index * _TASK_FIELDS
        position, table = tl.load(task + 2), tasks + tl.load(task + 3)
        shift, block = (tl.load(task) - position).to(tl.int64), position // _BLOCK
        state = tl.zeros(inside.shape, tl.float32)
        if block > 0:
            before = tl.load(table + block - 1).to(tl.int64)
            state = tl.load(states + before * entry_stride, inside, 0.0)
        replayed = kept_tokens + tl.load(table + block).to(tl.int64) * entry_stride
        for offset in range(position % _BLOCK + tl.load(task + 1)):
            at = block * _BLOCK + offset
            row, new = shift + at, at >= position
            token = tl.where(new, tokens + row * WIDTH, replayed + offset * WIDTH)
            query = tl.load(token + queries, dims < KEY_DIM, 0.0)
            key = tl.load(token + KEYS + queries, dims < KEY_DIM, 0.0)
            value = tl.load(token + 2 * KEYS + values, columns < DIM, 0.0)
            beta, decay = tl.load(token + CHANNELS + head), tl.load(token + CHANNELS + HEADS + head)
            state *= decay
            state = tl.fma(key, beta * (value - tl.sum(key * state, 1, keep_dims=True)), state)
            if new:
                answer = tl.sum(query * state, 1, keep_dims=True)
                tl.store(answers + row * (HEADS * DIM) + values, answer, columns < DIM)
            if at % _BLOCK == _BLOCK - 1:
                entry = tl.load(table + at // _BLOCK).to(tl.int64)
                if entry >= 0:
                    tl.store(states + entry * entry_stride, state, inside)


@triton.jit
def _gate(
    answers: tl.tensor,
    inputs: tl.tensor,
    gates: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """norm(answer) * silu(gate), for each head of a row. `gates` are their columns in `inputs`."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    lanes = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    places, inside = heads * DIM + lanes, (heads < HEADS) & (lanes < DIM)
    columns = tl.load(gates + heads * DIM, heads < HEADS, 0) + lanes
    take_turn(EARLY)
    x = tl.load(answers + row * (HEADS * DIM) + places, inside, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + epsilon)
    x *= tl.load(gain + lanes, lanes < DIM, 0.0)
    gate = tl.load(inputs + row * stride + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * out_stride + places, x * silu(gate), inside)
