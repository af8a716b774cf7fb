"""What comes before a delta net's recurrence, for all rows side by side."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.torch.caches import DeltaEntries
from tokenmill.backends.torch.kernels.activations import silu
from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.tasks import TASK_FIELDS
from tokenmill.backends.torch.weights import DeltaWeights

_BLOCK = tl.constexpr(BLOCK_SIZE)
_TASK_FIELDS = tl.constexpr(TASK_FIELDS)


def convolve(
    inputs: torch.Tensor, layer: DeltaWeights, entries: DeltaEntries, step: Step
) -> torch.Tensor:
    """Gives each row's token, as in `DeltaEntries`. If it has an entry, that is written too."""
    net, rows = layer.shape, len(inputs)
    tokens = entries.tokens.new_empty(rows, entries.tokens.shape[2])
    launch(
        _convolve,
        inputs.device,
        (rows, 2 * net.key_heads + net.value_heads),
        inputs,
        layer.order,
        layer.taps,
        layer.rates,
        layer.biases,
        step.positions,
        step.owners,
        step.recent.tasks,
        entries.inputs,
        entries.tokens,
        tokens,
        inputs.stride(0),
        entries.tokens.stride(0),
        KEY_HEADS=net.key_heads,
        HEADS=net.value_heads,
        KEY_DIM=net.key_dim,
        DIM=net.value_dim,
        LANES=triton.next_power_of_2(max(net.key_dim, net.value_dim)),
        TAPS=net.taps,
        num_warps=1,
    )
    return tokens


@triton.jit
def _convolve(
    inputs: tl.tensor,
    order: tl.tensor,
    taps: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    tasks: tl.tensor,
    kept_inputs: tl.tensor,
    kept_tokens: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    entry_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    TAPS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes one query, one key, or one value with its beta and decay."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    row, part, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, LANES)
    take_turn(EARLY)
    owner = tl.load(owners + row)
    if owner < 0:
        return
    tasks += tl.load(tasks + 1)
    task, position = tasks + owner * _TASK_FIELDS, tl.load(positions + row)
    start, table = tl.load(task + 2), tasks + tl.load(task + 3)
    head = part - 2 * KEY_HEADS
    channels = part * KEY_DIM + tl.maximum(head, 0) * (DIM - KEY_DIM) + lanes
    size = tl.where(head < 0, KEY_DIM, DIM)
    inside = lanes < size
    inputs += row * stride
    columns = tl.load(order + channels, inside, 0)

    y = tl.zeros((LANES,), tl.float32)
    for tap in tl.static_range(TAPS):  # The last is the row's own, and leaves its `x` and `entry`.
        at = position + tap + 1 - TAPS
        entry = tl.load(table + at // _BLOCK, at >= 0, 0).to(tl.int64)
        kept = kept_inputs + entry * entry_stride + at % _BLOCK * CHANNELS + channels
        if at >= start:
            x = tl.load(inputs + (tap + 1 - TAPS) * stride + columns, inside, 0.0).to(tl.float32)
        else:
            x = tl.load(kept, lanes < tl.where(at >= 0, size, 0), 0.0)
        y += x * tl.load(taps + tap * CHANNELS + channels, inside, 0.0)

    y = silu(y)
    tokens += row * (CHANNELS + 2 * HEADS)
    kept_tokens += entry * entry_stride + position % _BLOCK * (CHANNELS + 2 * HEADS)
    if head < 0:
        y *= tl.rsqrt((tl.sum(y * y) + 1e-6) * tl.where(part < KEY_HEADS, KEY_DIM, 1))
    else:
        pair = tl.arange(0, 2)
        places = CHANNELS + pair * HEADS + head
        both = tl.load(inputs + tl.load(order + HEADS * DIM + places)).to(tl.float32)
        decay = tl.exp(-tl.load(rates + head) * _softplus(both + tl.load(biases + head)))
        both = tl.where(pair == 0, tl.sigmoid(both), decay)
        tl.store(tokens + places, both)
        if entry >= 0:
            tl.store(kept_tokens + places, both)
    tl.store(tokens + channels, y, inside)
    if entry >= 0:
        tl.store(kept, x, inside)
        tl.store(kept_tokens + channels, y, inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Where 1 + t would round much of t away, the logarithm is its series."""
    t = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(t < 2.0**-8, t - 0.5 * t * t, tl.log(1 + t))
