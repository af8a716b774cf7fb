"""Paged attention. A layer's cache is [blocks, KV heads, K and V, positions, head_dim]."""

import torch

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.torch.reference.norm import normalise
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import AttentionWeights, NormWeight


def rotate_and_store(
    layer: AttentionWeights,
    cache: torch.Tensor,
    step: Step,
    query: torch.Tensor,
    key: torch.Tensor | None = None,
    value: torch.Tensor | None = None,
) -> torch.Tensor:
    """Gives the queries, normalised and rotated. Any keys and values go into the cache."""
    heads = -1, layer.shape.head_dim

    def rotated(x: torch.Tensor, norm: NormWeight | None) -> torch.Tensor:
        x = x.unflatten(1, heads).float()
        x = normalise(x, norm) if norm else x
        if layer.turns is not None:
            cos, sin = layer.turns[step.turn_lines(layer.shape), None].chunk(2, 2)
            low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
            x = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2)
        return x.to(cache.dtype)

    if key is not None and value is not None:
        both = rotated(key, layer.key_norm), value.unflatten(1, heads).to(cache.dtype)
        slots = step.work(layer.shape).slots[real := step.owners >= 0]
        cache[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE] = torch.stack(both, 2)[real]
    return rotated(query, layer.query_norm).flatten(1)


def attend(
    layer: AttentionWeights,
    cache: torch.Tensor,
    step: Step,
    query: torch.Tensor,
    gate: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention of each row's query over its sequence's blocks."""
    shape, results = layer.shape, torch.zeros_like(query)
    for row, span, table in step.tables(shape.cache):
        required, stop = shape.cache.group.required(span), span.position + span.length
        kv = cache[[table[index] for index in required]].permute(2, 1, 0, 3, 4).flatten(2, 3)
        shift, window = required.start * BLOCK_SIZE, shape.window or stop
        for own, at in enumerate(range(span.position, stop), row):
            start, end = max(0, at + 1 - window), at + 1 if shape.causal else stop
            result = _attend(query[own], kv[:, :, start - shift : end - shift], layer)
            if gate is not None:
                result *= gate[own].view(result.shape).float().sigmoid()
            results[own] = result.flatten()
    return results


def _attend(query: torch.Tensor, kv: torch.Tensor, layer: AttentionWeights) -> torch.Tensor:
    shape, (k, v) = layer.shape, kv.to(torch.float32, memory_format=torch.contiguous_format)
    scores = query.float().view(shape.kv_heads, -1, shape.head_dim) @ k.mT
    scores *= shape.scale or shape.head_dim**-0.5
    if shape.cap:
        scores = shape.cap * (scores / shape.cap).tanh()
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.view(shape.kv_heads, -1, 1)], 2)
    return torch.bmm(scores.softmax(2)[..., : k.shape[1]], v).flatten(0, 1)
