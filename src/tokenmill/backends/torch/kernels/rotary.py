"""The norms and rotation of Q and K, and the write of K and V to the cache."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.contract import BLOCK_SIZE
from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import AttentionWeights

_BLOCK = tl.constexpr(BLOCK_SIZE)


def rotate_and_store(
    qkv: torch.Tensor, layer: AttentionWeights, cache: torch.Tensor, step: Step
) -> None:
    shape = layer.shape
    launch(
        _rotate_and_store,
        qkv.device,
        (qkv.shape[0], 2),
        qkv,
        qkv.stride(0),
        step.positions,
        step.slots,
        layer.turns,
        layer.query_norm,
        layer.key_norm,
        cache,
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        HALF=shape.head_dim // 2,
    )


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    stride: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    turns: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cache: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each row has one program for Q, and one for K and V."""
    row = tl.program_id(0)
    qkv += row * stride
    slot = tl.load(slots + row).to(tl.int64)
    lanes = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    cos, sin = 1.0, 0.0
    if turns is not None:
        turns += tl.load(positions + row).to(tl.int64) * 2 * HALF + lanes
        cos, sin = tl.load(turns, lanes < HALF), tl.load(turns + HALF, lanes < HALF)
    take_turn(EARLY)

    if tl.program_id(1) == 0:
        heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
        q, used = qkv + heads * 2 * HALF + lanes, (heads < HEADS) & (lanes < HALF)
        q_low, q_high = _rotate(q, used, lanes, cos, sin, query_norm, HALF)
        tl.store(q, q_low, used)
        tl.store(q + HALF, q_high, used)
    elif slot >= 0:
        kv_heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
        inside = (kv_heads < KV_HEADS) & (lanes < HALF)
        k = qkv + (HEADS + kv_heads) * 2 * HALF + lanes
        k_low, k_high = _rotate(k, inside, lanes, cos, sin, key_norm, HALF)
        v_low = tl.load(k + KV_HEADS * 2 * HALF, inside).to(tl.float32)
        v_high = tl.load(k + KV_HEADS * 2 * HALF + HALF, inside).to(tl.float32)
        # Earlier rows multiply this V by zero, so it stays finite, and spoils its K instead.
        finite = tl.abs(v_low) + tl.abs(v_high) < float("inf")
        page = (slot // _BLOCK * KV_HEADS + kv_heads) * 2
        keys = cache + (page * _BLOCK + slot % _BLOCK) * 2 * HALF + lanes
        values = keys + _BLOCK * 2 * HALF
        tl.store(keys, tl.where(finite, k_low, float("nan")), inside)
        tl.store(keys + HALF, k_high, inside)
        tl.store(values, tl.where(finite, v_low, 0.0), inside)
        tl.store(values + HALF, tl.where(finite, v_high, 0.0), inside)


@triton.jit
def _rotate(
    x: tl.tensor,
    inside: tl.tensor,
    lanes: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low = tl.load(x, inside, 0.0).to(tl.float32)
    high = tl.load(x + HALF, inside, 0.0).to(tl.float32)
    if norm is not None:
        mean = tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF)
        scale = tl.rsqrt(mean + norm.epsilon)
        low *= scale * tl.load(norm.weight + lanes, lanes < HALF)
        high *= scale * tl.load(norm.weight + HALF + lanes, lanes < HALF)
    return low * cos - high * sin, high * cos + low * sin
