"""A mixture of experts."""

from dataclasses import replace

import torch

from tokenmill.backends.layers import Experts
from tokenmill.backends.torch.reference.matmul import matmul
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import ExpertsWeights, Weight


def experts(
    x: torch.Tensor,
    scores: torch.Tensor,
    layer: ExpertsWeights,
    step: Step,
    routes: torch.Tensor | None,
) -> torch.Tensor:
    """The weighted sum of each row's experts, from the best down. `routes` gets their numbers."""
    shape = layer.shape
    best = scores.sort(dim=1, descending=True, stable=True).indices[:, : shape.chosen]
    shares = torch.stack([_shares(*row, shape) for row in zip(scores, best, strict=True)])
    results = x.new_zeros(*best.shape, x.shape[1])
    for expert in best[step.owners >= 0].unique().tolist():
        rows, ranks = (best == expert).nonzero(as_tuple=True)
        up, down = (_part(weight, expert, len(shape.each)) for weight in (layer.up, layer.down))
        results[rows, ranks] = matmul(matmul(x[rows], up, x.dtype), down, x.dtype)
    if routes is not None:
        routes[: len(x)] = best
    return (results * shares[..., None]).cumsum(1)[:, -1].to(x.dtype)


def _shares(scores: torch.Tensor, best: torch.Tensor, shape: Experts) -> torch.Tensor:
    if shape.weighting == "all":
        return scores.softmax(0)[best]
    return scores[best].softmax(0) if shape.weighting == "chosen" else scores[best].sigmoid()


def _part(weight: Weight, index: int, count: int) -> Weight:
    return replace(
        weight,
        values=weight.values.chunk(count)[index],
        scales=None if weight.scales is None else weight.scales.chunk(count, 1)[index],
        bias=None if weight.bias is None else weight.bias.chunk(count)[index],
    )
