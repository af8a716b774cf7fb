"""The online softmax of attention, in base 2: for each row its maximum, sum and output."""

import math

import triton
import triton.language as tl

LOWEST = tl.constexpr(-1e30)  # The maximum of no scores. Minus infinity would give NaNs.
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def nothing(ROWS: tl.constexpr, DIMS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.full((ROWS,), LOWEST, tl.float32)
    return top, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIMS), tl.float32)


@triton.jit
def absorb(
    top: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    scores: tl.tensor,
    scale: tl.tensor,
    values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax. Scores of minus infinity leave a row's bits alone."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_top[:, None]))
    shrink = tl.exp2(top - new_top)
    output = tl.dot(weights.to(values.dtype), values, output * shrink[:, None])
    return new_top, tl.fma(total, shrink, tl.sum(weights, 1)), output


@triton.jit
def fold(
    top: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    next_top: tl.tensor,
    next_total: tl.tensor,
    next_output: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Appends a segment. A fold with `nothing`, on either side, is exact."""
    new_top = tl.maximum(top, next_top)
    old, new = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    output = tl.fma(output, old[:, None], next_output * new[:, None])
    return new_top, tl.fma(total, old, next_total * new), output


@triton.jit
def finish(
    top: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
) -> tl.tensor:
    """A head's sink, if there are any, joins its sum last."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads, real, 0.0) * LOG2_E - top)
    return output * (1 / total)[:, None]
