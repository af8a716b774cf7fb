"""The sampler in plain torch, a request at a time."""

import math

import numpy as np
import torch

from tokenmill.backends.interface import Draw, SampleRequest
from tokenmill.backends.torch.reference_math import each, total


def sample(
    logits: torch.Tensor,
    usable: int,
    rows: list[int],
    requests: list[SampleRequest],
    scores: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each request: its token, score and rank, and what was taken from a logit to score it.

    One that fails has a score that is not finite, and still a token that exists. Requests for
    anything but raw log-probabilities need `scores`, in which each gets the logits that it is
    scored by.
    """
    results = []
    for index, (row, request) in enumerate(zip(rows, requests, strict=True)):
        x, normaliser = logits[row, :usable], _log_sum_exp(logits[row])
        if isinstance(asked := request.token, Draw):
            token, processed = _draw(x.clone(), asked, shifted=not request.logits)
        else:
            token, processed = asked, x.where(torch.arange(usable) == asked, -math.inf)
        if not normaliser.isfinite():
            token = None
        if request.processed:
            x, normaliser = processed, _log_sum_exp(processed)
        if request.logits:
            normaliser = torch.zeros(())
        if scores is not None:
            scores[index] = x
        logit = math.nan if token is None else x[token]
        results.append([token or 0, logit - normaliser, 1 + (x > logit).sum(), normaliser])
    return torch.tensor(results, device=logits.device)


def _log_sum_exp(x: torch.Tensor) -> torch.Tensor:
    return x.max() + total(each(torch.exp, x - x.max())).log()


def _draw(x: torch.Tensor, draw: Draw, shifted: bool) -> tuple[int | None, torch.Tensor]:
    """The token, and the logits that it is drawn from. The largest is 0 if they are `shifted`."""
    if draw.allowed is not None:
        x[torch.isin(torch.arange(len(x)), torch.tensor(draw.allowed), invert=True)] = -math.inf
    if draw.mask is not None:
        bits = np.unpackbits(np.frombuffer(draw.mask, np.uint8), count=len(x), bitorder="little")
        x[torch.from_numpy(bits == 0)] = -math.inf
    x[list(draw.bias)] += torch.tensor(list(draw.bias.values()))
    seen, penalty = x[list(draw.seen)], draw.repetition_penalty
    scaled = torch.where(seen > 0, seen / penalty, seen * penalty)
    x[list(draw.seen)] = scaled - torch.tensor(list(draw.seen.values()))
    if (first := draw.timestamps_from) and _log_sum_exp(x[first:]) > x[:first].max():
        x[:first] = -math.inf
    if not x.max().isfinite():
        return None, x
    processed = (x - x.max() * shifted) / (draw.temperature or 1)
    if draw.temperature == 0:
        return int(x.argmax()), processed

    weights = each(torch.exp, (x - x.max()) / draw.temperature).double()
    kept = weights[weights >= draw.min_p].sort(descending=True).values
    if 0 < draw.top_k < len(kept):
        kept = kept[kept >= kept[draw.top_k - 1]]
    if draw.top_p < 1:
        kept = kept[kept.cumsum(0) - kept < draw.top_p * total(kept)]
    speeds = weights / -each(torch.log1p, -_noise(draw.key, len(x)))
    is_kept = weights >= kept[-1]
    return int(speeds.where(is_kept, -1).argmax()), processed.where(is_kept, -math.inf)


def _noise(key: int, count: int) -> torch.Tensor:
    """SplitMix64's stream, as numbers between 0 and 1."""
    bits = np.uint64(key) + np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return torch.from_numpy((((bits ^ bits >> 31) >> 12) + 0.5) * 2.0**-52)
