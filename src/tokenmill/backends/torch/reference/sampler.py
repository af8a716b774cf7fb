"""Choosing and scoring tokens."""

import math

import numpy as np
import torch

from tokenmill.backends.interface import Draw, SampleRequest


def sample(
    logits: torch.Tensor, usable: int, rows: list[int], requests: list[SampleRequest]
) -> torch.Tensor:
    """For each pick: its token, log-probability and rank, and the log of its row's sum.

    A pick that fails has a log-probability that is not finite, and still a token that exists.
    """
    results = []
    for row, request in zip(rows, requests, strict=True):
        x, normaliser = logits[row, :usable], logits[row].clone().logsumexp(0)
        token = (
            _draw(x.clone(), request.token) if isinstance(request.token, Draw) else request.token
        )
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
