"""The reference's sums and functions, in which a result depends only on its own operands.

Torch's own choose an order of summation by the tensor's shape and the number of threads, and give
a tensor's last few elements to other code than the rest. A shard would then differ from the whole.
"""

from collections.abc import Callable

import torch
from torch.nn.functional import pad

_BLOCK = 1024  # Whole vectors on any processor, and too few elements to share among threads.


def each(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """An elementwise function, called on blocks of one size."""
    padded = pad(x.flatten(), (0, -x.numel() % _BLOCK)).contiguous()
    blocks = [function(padded[at : at + _BLOCK]) for at in range(0, len(padded), _BLOCK)]
    return torch.cat(blocks)[: x.numel()].view(x.shape)


def total(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """The sum along an axis, in index order."""
    return x.cumsum(dim).select(dim, -1)


def mean(x: torch.Tensor) -> torch.Tensor:
    """Along the last axis, which stays."""
    return total(x)[..., None] / x.shape[-1]


def normalised(x: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Over its root mean square along the last axis."""
    return x * (mean(x * x) + epsilon).rsqrt()


def dots(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.mT` in float32, for a few rows on the left."""
    return total(left[..., :, None, :] * right[..., None, :, :])


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.mT` in float32, of rows that are first rounded so that BLAS's sums are exact.

    Up to 32,768 inputs, a value errs by at most 2**-19 of the largest in its row.
    """
    bits = (53 - (left.shape[-1] - 1).bit_length()) // 2
    return (_rounded(left, bits) @ _rounded(right, bits).mT).float()


def _rounded(x: torch.Tensor, bits: int) -> torch.Tensor:
    """To multiples of one power of two for each row: adding `shift` drops the bits below it."""
    x = x.to(torch.float64, copy=True)
    shift = x.abs().amax(-1, keepdim=True).mul_(2.0 ** (53 - bits))
    return x.add_(shift).sub_(shift)
