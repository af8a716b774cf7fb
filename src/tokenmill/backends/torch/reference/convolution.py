"""A causal convolution. A layer's cache is its inputs: [blocks, positions, channels]."""

import torch
from torch.nn.functional import silu

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import ConvolutionWeights


def convolution(
    layer: ConvolutionWeights, cache: torch.Tensor, step: Step, x: torch.Tensor
) -> torch.Tensor:
    """Each span goes on from its blocks, and writes those that it has. The result is float32."""
    results, taps = cache.new_zeros(x.shape), layer.taps
    for row, span, table in step.tables(layer.shape.cache):
        history = list(torch.zeros_like(taps))
        for at in range(max(0, span.position + 1 - len(taps)), span.position):
            history.append(cache[table[at // BLOCK_SIZE], at % BLOCK_SIZE])
        for own, at in enumerate(range(span.position, span.position + span.length), row):
            history.append(x[own].float())
            y = (torch.stack(history[-len(taps) :]) * taps).sum(0)
            results[own] = silu(y) if layer.shape.silu else y
            if (block := table.get(at // BLOCK_SIZE, -1)) >= 0:
                cache[block, at % BLOCK_SIZE] = history[-1]
    return results
