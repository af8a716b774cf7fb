"""Random weights of the right shapes, for measuring a model that has not been downloaded."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenmill.weights.coding import Bytes, Floats
from tokenmill.weights.tensor import Indices, Shapes, Tensor, Tensors, to_bf16

_SLICE_WEIGHTS = 4 << 20
# A weight is a sum of four random bytes, which is nearly normal. numpy's own distributions call
# libm and may change with its release, but PCG64's integers may not.
_SUM_MEAN, _SUM_DEVIATION = 510, math.sqrt(4 * (256 * 256 - 1) / 12)


@dataclass(frozen=True)
class RandomTensor(Tensor):
    """A tensor of random weights, which are the same on every machine."""

    seed: int
    shape: tuple[int, ...]
    dtype = "BF16"

    @property
    def deviation(self) -> float:
        """A matrix with this one keeps the size of what it multiplies."""
        return 1 / math.sqrt(self.shape[-1])

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        (rows, width), generator = self.shape, np.random.PCG64(self.seed)
        step = max(1, _SLICE_WEIGHTS // width)
        for first in range(0, rows, step):
            count = min(step, rows - first) * width
            a, b, c, d = _random_bytes(generator, 4 * count).reshape(4, -1, width)
            values = (a.astype(np.int16) + b + c + d - _SUM_MEAN).astype(np.float32)
            values *= np.float32(self.deviation / _SUM_DEVIATION)
            yield first, to_bf16(values).view(np.uint8)

    def gather(self, indices: Indices) -> Floats:
        """Other values than `slices` has, since a table may be too large to draw whole."""
        rows = (RandomTensor(self.seed + index, self.shape[1:]) for index in indices.tolist())
        return np.stack([row.floats() - np.float32(1) for row in rows])

    def floats(self) -> Floats:
        words = _random_bytes(np.random.PCG64(self.seed), 2 * math.prod(self.shape)).view("<u2")
        return np.asarray(0.5 + words / 2**16, np.float32).reshape(self.shape)


def _random_bytes(generator: "np.random.PCG64", count: int) -> Bytes:
    return generator.random_raw(count // 8 + 1).view(np.uint8)[:count]


def random_checkpoint(shapes: Shapes) -> Tensors:
    return {name: RandomTensor(zlib.crc32(name.encode()), shape) for name, shape in shapes.items()}
