"""Activations times weights."""

import torch
from torch.nn.functional import gelu, silu

from tokenmill.backends.torch.weights import GROUP, Weight


def matmul(
    x: torch.Tensor, weight: Weight, dtype: torch.dtype, change: torch.Tensor | None = None
) -> torch.Tensor:
    """x times the weight, plus its bias and the change, times its scale. Then its function."""
    values = decoded(weight)[:, : x.shape[1]].to(x.dtype).float()

    def one(row: int) -> torch.Tensor:
        y = values @ x[row].float() + (0 if weight.bias is None else weight.bias)
        y += 0 if change is None else change[row]
        return _activate(y * weight.scale, weight)

    return torch.stack(list(map(one, range(len(x))))).to(dtype)


def _activate(y: torch.Tensor, weight: Weight) -> torch.Tensor:
    match weight.gate or weight.activation:
        case "gelu":
            return gelu(y)
        case "gelu_tanh":
            return gelu(y, approximate="tanh")
        case "swiglu":
            return silu(y[::2]) * y[1::2]
        case "geglu":
            return gelu(y[::2], approximate="tanh") * y[1::2]
        case "clamped_swiglu":
            gate = y[::2].clamp(max=7)
            return gate * (1.702 * gate).sigmoid() * (y[1::2].clamp(-7, 7) + 1)
    return weight.cap * (y / weight.cap).tanh() if weight.cap else y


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
