"""The kernels in plain torch: slow, and what the Triton ones are tested against.

Torch chooses its order of summation by a tensor's shape, so whatever sums or takes a transcendental
function goes a row at a time.
"""

import math

import numpy as np
import torch

from tokenmill.backends.contract import BLOCK_SIZE, Draw, Pick
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import GROUP, AttentionWeights, NormWeight, Weight


def matmul(
    x: torch.Tensor, weight: Weight, dtype: torch.dtype, change: torch.Tensor | None = None
) -> torch.Tensor:
    """x times the weight, plus its bias and the change. Then its activation, or silu(gate) * up."""
    values = decoded(weight)[:, : x.shape[1]].to(x.dtype).float()

    def one(row: int) -> torch.Tensor:
        y = values @ x[row].float() + (0 if weight.bias is None else weight.bias)
        y += 0 if change is None else change[row]
        if weight.activation:
            form = "tanh" if weight.activation == "gelu_tanh" else "none"
            return torch.nn.functional.gelu(y, approximate=form)
        return torch.nn.functional.silu(y[::2]) * y[1::2] if weight.gated else y

    return torch.stack(list(map(one, range(len(x))))).to(dtype)


def matmul_by_slot(
    x: torch.Tensor, stack: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Each row times its slot's matrix, or zeros for slot -1. Padding with zeros changes no bit."""
    terms = (stack[slot].double() * row * (slot >= 0) for row, slot in zip(x, slots, strict=True))
    return torch.stack([some.cumsum(1)[:, -1] for some in terms]).to(dtype)


def decoded(weight: Weight) -> torch.Tensor:
    codes = weight.values
    if weight.scales is None:
        return codes
    if weight.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
    scale, offset = weight.scales.T.flatten().view(torch.bfloat16).view(-1, 2).float().split(1, 1)
    return torch.addcmul(offset, codes.view(-1, GROUP).float(), scale).view(codes.shape)


def add_norm(
    x: torch.Tensor, residual: torch.Tensor | None, norm: NormWeight
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum in float32, and its norm in the type of x."""
    total = x.float() + (0 if residual is None else residual)
    return total, _normalise(total, norm).to(x.dtype)


def _normalise(x: torch.Tensor, norm: NormWeight) -> torch.Tensor:
    weight, epsilon, bias = norm
    if bias is None:
        return torch.stack([torch.rms_norm(row, weight.shape, weight, epsilon) for row in x])
    return torch.stack([torch.layer_norm(row, weight.shape, weight, bias, epsilon) for row in x])


def rotate_and_store(
    qkv: torch.Tensor, layer: AttentionWeights, cache: torch.Tensor, step: Step
) -> None:
    """Q changes in place. The cache is [blocks, KV heads, K and V, positions, head_dim]."""

    def rotated(x: torch.Tensor, norm: NormWeight | None) -> torch.Tensor:
        x = _normalise(x.float(), norm) if norm else x.float()
        if layer.turns is not None:
            (low, high), (cos, sin) = x.chunk(2, 2), layer.turns[step.positions, None].chunk(2, 2)
            x = torch.cat([low * cos - high * sin, high * cos + low * sin], 2)
        return x.to(qkv.dtype)

    shape, real = layer.shape, step.slots >= 0
    heads = qkv.unflatten(1, (-1, shape.head_dim))
    q, k, v = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
    q.copy_(rotated(q, layer.query_norm))
    slots, kv = step.slots[real], torch.stack([rotated(k, layer.key_norm), v], 2)
    cache[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE] = kv[real]


def attend(
    qkv: torch.Tensor, layer: AttentionWeights, cache: torch.Tensor, step: Step
) -> torch.Tensor:
    """Attention of each row's Q over its sequence's blocks."""
    shape, rows = layer.shape, list[torch.Tensor]()
    queries = qkv[:, : shape.heads * shape.head_dim].unflatten(
        1, (shape.kv_heads, -1, shape.head_dim)
    )
    for position, length, blocks, _ in step.spans:
        kv = cache[blocks].permute(2, 1, 0, 3, 4).flatten(2, 3)
        for at in range(position, position + length):
            end = at + 1 if shape.causal else position + length
            k, v = kv[:, :, :end].to(torch.float32, memory_format=torch.contiguous_format)
            scores = queries[len(rows)].float() @ k.mT / math.sqrt(shape.head_dim)
            rows.append((scores.softmax(2) @ v).flatten())
    return torch.stack(rows).to(qkv.dtype)


def sample(logits: torch.Tensor, usable: int, rows: list[int], picks: list[Pick]) -> torch.Tensor:
    """For each pick: its token, log-probability and rank, and the log of its row's sum.

    A pick that fails has a log-probability that is not finite, and still a token that exists.
    """
    results = []
    for row, pick in zip(rows, picks, strict=True):
        x, normaliser = logits[row, :usable], logits[row].clone().logsumexp(0)
        token = _draw(x.clone(), pick.token) if isinstance(pick.token, Draw) else pick.token
        logit = math.nan if token is None else x[token]
        results.append([token or 0, logit - normaliser, 1 + (x > logit).sum(), normaliser])
    return torch.tensor(results, device=logits.device)


def _draw(x: torch.Tensor, draw: Draw) -> int | None:
    if draw.allowed is not None:
        x[torch.isin(torch.arange(len(x)), torch.tensor(draw.allowed), invert=True)] = -math.inf
    if draw.mask is not None:
        bits = np.unpackbits(np.frombuffer(draw.mask, np.uint8), count=len(x), bitorder="little")
        x[torch.from_numpy(bits == 0)] = -math.inf
    x[list(draw.bias)] += torch.tensor(list(draw.bias.values()))
    seen, penalty = x[list(draw.seen)], draw.repetition_penalty
    scaled = torch.where(seen > 0, seen / penalty, seen * penalty)
    x[list(draw.seen)] = scaled - torch.tensor(list(draw.seen.values()))
    if not x.max().isfinite():
        return None
    if draw.temperature == 0:
        return int(x.argmax())

    weights = ((x - x.max()) / draw.temperature).exp().double()
    kept = weights[weights >= draw.min_p].sort(descending=True).values
    if 0 < draw.top_k < len(kept):
        kept = kept[kept >= kept[draw.top_k - 1]]
    if draw.top_p < 1:
        kept = kept[kept.cumsum(0) - kept < draw.top_p * kept.sum()]
    speeds = weights / -torch.log1p(-_noise(draw.key, len(x)))
    return int(speeds.where(weights >= kept[-1], -1).argmax())


def _noise(key: int, count: int) -> torch.Tensor:
    """SplitMix64's stream, as numbers between 0 and 1."""
    bits = np.uint64(key) + np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return torch.from_numpy((((bits ^ bits >> 31) >> 12) + 0.5) * 2.0**-52)
