"""The norms and rotation of Q and K, and the write of K and V to the cache."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.kernels.sums import pairwise_sum
from tokenmill.backends.torch.kernels.tables import BLOCK
from tokenmill.backends.torch.step import AXES, Step
from tokenmill.backends.torch.weights import AttentionWeights, NormWeight, empty_rows

_AXES = tl.constexpr(AXES)


def rotate_and_store(
    layer: AttentionWeights,
    cache: torch.Tensor,
    step: Step,
    query: torch.Tensor | None = None,
    key: torch.Tensor | None = None,
    value: torch.Tensor | None = None,
) -> torch.Tensor:
    op = layer.op
    rows, width = (len(step.owners), 0) if query is None else query.shape
    out = empty_rows(rows, width, cache.dtype, cache.device)
    launch(
        _rotate_and_store,
        out.device,
        (len(out), 1 if query is None or key is None else 2),
        query,
        key,
        value,
        None if query is None else out,
        *(0 if x is None else x.stride(0) for x in (query, key, value, out)),
        step.turn_lines(op),
        step.work(op).slots,
        layer.turns,
        layer.axes,
        *_gain_and_epsilon(layer.query_norm),
        *_gain_and_epsilon(layer.key_norm),
        cache,
        HEADS=op.heads,
        KV_HEADS=op.kv_heads,
        HALF=op.head_dim // 2,
        TURNED=op.head_dim // 2 if layer.turns is None else layer.turns.shape[1] // 2,
    )
    return out


def _gain_and_epsilon(norm: NormWeight | None) -> tuple[torch.Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.epsilon)


@triton.jit
def _rotate_and_store(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    out_stride: tl.tensor,
    lines: tl.tensor,
    slots: tl.tensor,
    turns: tl.tensor,
    axes: tl.tensor,
    query_gain: tl.tensor,
    query_epsilon: tl.tensor,
    key_gain: tl.tensor,
    key_epsilon: tl.tensor,
    cache: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each row has one program for any Q, and one for any K and V.

    A lane has two of a head's dimensions. The first `TURNED` lanes have those that turn together.
    """
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    lanes = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    turned = lanes < TURNED
    low, high = lanes + tl.where(turned, 0, TURNED), lanes + tl.where(turned, TURNED, HALF)
    cos, sin = 1.0, 0.0
    if turns is not None:
        if axes is None:
            line = tl.load(lines + row)
        else:
            line = tl.load(lines + row * _AXES + tl.load(axes + lanes, turned, 0))
        turns += line.to(tl.int64) * 2 * TURNED + lanes
        cos, sin = tl.load(turns, turned, 1.0), tl.load(turns + TURNED, turned, 0.0)
    take_turn(EARLY)

    if query is not None and tl.program_id(1) == 0:
        heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
        q, used = query + row * query_stride + heads * 2 * HALF, (heads < HEADS) & (lanes < HALF)
        q_low, q_high = _rotate(q, used, low, high, cos, sin, query_gain, query_epsilon, HALF)
        rotated = out + row * out_stride + heads * 2 * HALF
        tl.store(rotated + low, q_low, used)
        tl.store(rotated + high, q_high, used)
    elif key is not None and slot >= 0:
        kv_heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
        inside = (kv_heads < KV_HEADS) & (lanes < HALF)
        k = key + row * key_stride + kv_heads * 2 * HALF
        v = value + row * value_stride + kv_heads * 2 * HALF
        k_low, k_high = _rotate(k, inside, low, high, cos, sin, key_gain, key_epsilon, HALF)
        v_low = tl.load(v + low, inside).to(tl.float32)
        v_high = tl.load(v + high, inside).to(tl.float32)
        # Other rows multiply this V by zero, so it stays finite, and spoils its K instead.
        finite = tl.abs(v_low) + tl.abs(v_high) < float("inf")
        page = (slot // BLOCK * KV_HEADS + kv_heads) * 2
        keys = cache + (page * BLOCK + slot % BLOCK) * 2 * HALF
        values = keys + BLOCK * 2 * HALF
        tl.store(keys + low, tl.where(finite, k_low, float("nan")), inside)
        tl.store(keys + high, k_high, inside)
        tl.store(values + low, tl.where(finite, v_low, 0.0), inside)
        tl.store(values + high, tl.where(finite, v_high, 0.0), inside)


@triton.jit
def _rotate(
    heads: tl.tensor,
    inside: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    x = tl.load(heads + low, inside, 0.0).to(tl.float32)
    y = tl.load(heads + high, inside, 0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(pairwise_sum(x * x + y * y) / (2 * HALF) + epsilon)
        x *= scale * tl.load(gain + low, high < 2 * HALF)
        y *= scale * tl.load(gain + high, high < 2 * HALF)
    return x * cos - y * sin, y * cos + x * sin
