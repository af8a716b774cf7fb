"""Paged attention. A layer's cache is [pages, KV heads, K and V, positions, head_dim]."""

import torch

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.ops import Attention
from tokenmill.backends.torch.reference.norm import normalise
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import AttentionWeights, NormWeight


def rotate_and_store(
    qkv: torch.Tensor, layer: AttentionWeights, cache: torch.Tensor, step: Step
) -> None:
    """Q changes in place."""

    def rotated(x: torch.Tensor, norm: NormWeight | None) -> torch.Tensor:
        x = normalise(x.float(), norm) if norm else x.float()
        if layer.turns is not None:
            cos, sin = layer.turns[step.turn_lines(layer.shape), None].chunk(2, 2)
            low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
            x = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2)
        return x.to(qkv.dtype)

    q, _, k, v = _heads(qkv, layer.shape)
    q.copy_(rotated(q, layer.query_norm))
    real, kv = step.owners >= 0, torch.stack([rotated(k, layer.key_norm), v], 2)
    slots = step.work(layer.shape).slots[real]
    cache[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE] = kv[real]


def attend(
    qkv: torch.Tensor, layer: AttentionWeights, cache: torch.Tensor, step: Step
) -> torch.Tensor:
    """Attention of each row's Q over its sequence's blocks, or with a window its entries."""
    shape, rows = layer.shape, list[torch.Tensor]()
    queries, gates, *_ = _heads(qkv, shape)
    for position, length, blocks, recent, _ in step.spans:
        window = shape.window or position + length
        first = max(0, position + 1 - window) // BLOCK_SIZE
        table = recent if shape.window else blocks
        pages = [table[index] for index in range(first, -(-(position + length) // BLOCK_SIZE))]
        kv, shift = cache[pages].permute(2, 1, 0, 3, 4).flatten(2, 3), first * BLOCK_SIZE
        for at in range(position, position + length):
            start, end = max(0, at + 1 - window), at + 1 if shape.causal else position + length
            row = _attend(queries[len(rows)], kv[:, :, start - shift : end - shift], layer)
            rows.append(row * gates[len(rows)].float().sigmoid() if shape.gated else row)
    return torch.stack(rows).flatten(1).to(qkv.dtype)


def _attend(query: torch.Tensor, kv: torch.Tensor, layer: AttentionWeights) -> torch.Tensor:
    shape, (k, v) = layer.shape, kv.to(torch.float32, memory_format=torch.contiguous_format)
    scores = query.float().unflatten(0, (shape.kv_heads, -1)) @ k.mT
    scores *= shape.scale or shape.head_dim**-0.5
    if shape.cap:
        scores = shape.cap * (scores / shape.cap).tanh()
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.view(shape.kv_heads, -1, 1)], 2)
    return torch.bmm(scores.softmax(2)[..., : k.shape[1]], v).flatten(0, 1)


def _heads(qkv: torch.Tensor, shape: Attention) -> tuple[torch.Tensor, ...]:
    """Views of Q, its gates if it has any, K and V."""
    sizes = [shape.heads << shape.gated, shape.kv_heads, shape.kv_heads]
    q, k, v = qkv.unflatten(1, (-1, shape.head_dim)).split(sizes, 1)
    return q[:, :: 1 + shape.gated], q[:, 1::2], k, v
