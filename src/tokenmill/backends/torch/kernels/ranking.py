"""The largest few of a short row, for other kernels."""

import triton
import triton.language as tl


@triton.jit
def top_ranks(x: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each lane's place among the `COUNT` largest, or `COUNT`. NaN is first. Ties go by lane."""
    lanes, key = tl.arange(0, x.shape[0]), tl.where(x == x, x, float("inf"))
    ranks = tl.full(x.shape, COUNT, tl.int32)
    for rank in range(COUNT):
        free = ranks == COUNT
        best = free & (key == tl.max(tl.where(free, key, float("-inf"))))
        ranks = tl.where(lanes == tl.min(tl.where(best, lanes, x.shape[0])), rank, ranks)
    return ranks
