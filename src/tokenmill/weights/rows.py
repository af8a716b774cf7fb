"""Views that take some of a tensor's rows, or join those of several."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tokenmill.weights.coding import Bytes, Codes, Floats
from tokenmill.weights.tensor import Indices, Tensor, files_of, to_floats


class SomeRows(Tensor):
    """The rising `rows` of a tensor, such as a shard keeps. A vector's rows are its values."""

    def __init__(self, whole: Tensor, rows: Indices) -> None:
        self.whole, self.rows = whole, rows
        self.shape = len(rows), *whole.shape[1:]
        self.dtype, self.coding, self.files = whole.dtype, whole.coding, whole.files

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        for first, stored in self.whole.slices():
            start, own = self._among(first, len(stored))
            if len(own):
                yield start, stored[own]

    def floats(self) -> Floats:
        return self.whole.floats()[self.rows]

    def codes(self) -> Iterator[tuple[int, Codes]]:
        for first, codes in self.whole.codes():
            start, own = self._among(first, len(codes.low))
            if len(own):
                parts = {k: v for k, v in codes._asdict().items() if v is not None and k != "order"}
                yield start, codes._replace(**{name: part[own] for name, part in parts.items()})

    def _among(self, first: int, count: int) -> tuple[int, Indices]:
        """Of a run of the whole's rows: where its own start in this view, and which they are."""
        start, end = self.rows.searchsorted([first, first + count])
        return int(start), self.rows[start:end] - first


def whole_of(tensor: Tensor) -> Tensor:
    return tensor.whole if isinstance(tensor, SomeRows) else tensor


class Concatenated(Tensor):
    """A matrix that is stored as several, each with the next rows.

    It is decoded unless they have one type.
    """

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts, self.files = parts, files_of(parts)
        *starts, rows = itertools.accumulate((part.shape[0] for part in parts), initial=0)
        self._starts, self.shape = np.array(starts), (rows, *parts[0].shape[1:])
        self.dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else "F32"
        self.coding = parts[0].coding if len({part.coding for part in parts}) == 1 else None

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        for start, part in zip(self._starts.tolist(), self.parts, strict=True):
            for first, rows in part.slices():
                is_same = part.dtype == self.dtype
                yield start + first, rows if is_same else to_floats(rows, part.dtype).view(np.uint8)

    def floats(self) -> Floats:
        return np.concatenate([part.floats() for part in self.parts])

    def codes(self) -> Iterator[tuple[int, Codes]]:
        for start, part in zip(self._starts.tolist(), self.parts, strict=True):
            yield from ((start + first, codes) for first, codes in part.codes())

    def gather(self, indices: Indices) -> Floats:
        owners = self._starts.searchsorted(indices, "right") - 1
        some = ((at, indices[owners == at] - self._starts[at]) for at in np.unique(owners))
        return np.concatenate([self.parts[at].gather(own) for at, own in some])
