"""The residual sum and the norm that follows it."""

import torch

from tokenmill.backends.torch.weights import NormWeight


def add_norm(
    x: torch.Tensor, residual: torch.Tensor | None, norm: NormWeight
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum in float32, and its norm in the type of x."""
    total = x.float() + (0 if residual is None else residual)
    return total, normalise(total, norm).to(x.dtype)


def normalise(x: torch.Tensor, norm: NormWeight) -> torch.Tensor:
    weight, epsilon, bias = norm
    if bias is None:
        return torch.stack([torch.rms_norm(row, weight.shape, weight, epsilon) for row in x])
    return torch.stack([torch.layer_norm(row, weight.shape, weight, bias, epsilon) for row in x])
