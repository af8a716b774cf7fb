"""How each format lays out a matrix."""

import numpy as np

from tokenmill.errors import SetupError
from tokenmill.weights.quantised.tensor import Levels, Reader
from tokenmill.weights.safetensors import PlainTensor

# Twice each e2m1 value is an integer. This is it plus 12, for both halves of each byte.
_E2M1 = 12 + np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).ravel()
_E2M1_PAIRS = (_E2M1 | _E2M1[:, None] << 8).ravel().astype("<u2")


def mxfp4(stored: dict[str, PlainTensor], module: str, outputs: int, inputs: int) -> Reader:
    blocks, exponents = (stored.pop(f"{module}.{part}") for part in ("blocks", "scales"))
    if (blocks.shape, exponents.shape) != ((outputs, inputs // 32, 16), (outputs, inputs // 32)):
        raise SetupError(f"{module}.blocks has the shape {blocks.shape}; check config.json")

    def read(rows: slice) -> Levels:
        levels = _E2M1_PAIRS[blocks[rows].read()].view(np.uint8).reshape(-1, inputs)
        scales = np.ldexp(np.float32(1), exponents[rows].read().astype(np.int32) - 128)
        return Levels(levels, scales, np.full_like(scales, 12), 32)

    return read
