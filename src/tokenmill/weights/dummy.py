"""Random weights of the right shapes, for measuring a model that has not been downloaded."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tokenmill.weights.tensor import Bytes, Codes, Floats, Tensors

_SLICE_WEIGHTS = 4 << 20


@dataclass(frozen=True)
class RandomTensor:
    """A tensor of random weights, which are the same on every run."""

    seed: int
    shape: tuple[int, ...]
    dtype = "F32"
    coding = None
    file = None

    @property
    def deviation(self) -> float:
        """A matrix with this one keeps the size of what it multiplies."""
        return float(self.shape[-1] ** -0.5)

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        (rows, width), generator = self.shape, np.random.default_rng(self.seed)
        step = max(1, _SLICE_WEIGHTS // width)
        for first in range(0, rows, step):
            values = generator.standard_normal((min(step, rows - first), width), np.float32)
            yield first, (values * self.deviation).view(np.uint8)

    def codes(self) -> Iterator[tuple[int, Codes]]:
        raise TypeError("only a quantised tensor has codes")

    def floats(self) -> Floats:
        return 0.5 + np.random.default_rng(self.seed).random(self.shape, np.float32)


def random_checkpoint(shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    return {name: RandomTensor(zlib.crc32(name.encode()), shape) for name, shape in shapes.items()}
