"""A sum whose bits do not depend on how the compiler spreads a tile over its threads."""

import triton
import triton.language as tl


@triton.jit
def pairwise_sum(x: tl.tensor) -> tl.tensor:
    """Of each row, as a column. It adds neighbours, then neighbouring sums, and so on.

    `tl.sum` takes its order from the layout, which changes with a tile's rows and with the
    alignment of its loads, and so with the number of heads that a shard has.
    """
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(x.reshape(x.shape[0], x.shape[1] // 2, 2), 2)
    return x
