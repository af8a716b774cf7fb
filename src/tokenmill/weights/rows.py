"""A view of some of a tensor's rows, which is all that a shard keeps of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenmill.weights.coding import Bytes, Codes, Coding, Floats
from tokenmill.weights.tables import Indices
from tokenmill.weights.tensor import Tensor, files_of


@dataclass(frozen=True, eq=False)
class SomeRows:
    """A `Tensor` of the rising `rows` of another. A vector's rows are its values."""

    whole: Tensor
    rows: Indices

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.whole.shape[1:]

    @property
    def dtype(self) -> str:
        return self.whole.dtype

    @property
    def coding(self) -> Coding | None:
        return self.whole.coding

    @property
    def file(self) -> Path | None:
        return self.whole.file

    @property
    def files(self) -> frozenset[Path]:
        return files_of(self.whole)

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
