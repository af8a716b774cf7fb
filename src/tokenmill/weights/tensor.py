"""What a backend reads of a tensor, whatever it is stored in."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Coding(NamedTuple):
    bits: int  # A code fits in this many: 4 or 8.
    group: int  # This many inputs share a scale and an offset: 16 or 32.


class Codes(NamedTuple):
    """Rows of a quantised matrix, with the file's own integers: weight = scale * code + offset."""

    codes: NDArray[np.uint8]  # [rows, inputs]
    scales: NDArray[np.float32]  # [rows, inputs // group]
    offsets: NDArray[np.float32]  # [rows, inputs // group]

    def floats(self) -> NDArray[np.float32]:
        values = self.codes.reshape(*self.scales.shape, -1) * self.scales[..., None]
        values += self.offsets[..., None]
        return values.reshape(self.codes.shape)


class Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str:
        """What `slices` yields: BF16, F16 or F32. A quantised tensor is decoded to F32."""

    @property
    def coding(self) -> Coding | None:
        """None unless it is quantised."""

    @property
    def file(self) -> Path | None:
        """None for random weights."""

    def slices(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """A matrix as runs of rows: the first row's index, and [rows, bytes]."""

    def floats(self) -> NDArray[np.float32]:
        """A vector's values."""

    def codes(self) -> Iterator[tuple[int, Codes]]:
        """A matrix that has a `coding`, as runs of rows, each with its first row's index."""


Tensors = Mapping[str, Tensor]  # Under Hugging Face's names.
