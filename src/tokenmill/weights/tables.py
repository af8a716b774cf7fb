"""Reads single rows of a table that stays in its files."""

import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.weights.coding import Bytes, Codes, Floats
from tokenmill.weights.files import damaged, reading
from tokenmill.weights.tensor import Tensor, files_of

Indices = NDArray[np.int64]
Rows = slice | Indices  # A run of a matrix's rows, or single ones.


class Table(Tensor, Protocol):
    def gather(self, indices: Indices) -> Floats:
        """These rows. The indices rise."""


class RowReader:
    """Keeps a file open, so that moving or deleting it changes nothing. Tables share one."""

    def __init__(self, file: Path) -> None:
        self._file, self._descriptor = file, os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    @classmethod
    def of(cls, file: Path) -> "RowReader":
        with reading(file):
            key = file.stat().st_dev, file.stat().st_ino
            return _READERS.get(key) or _READERS.setdefault(key, cls(file))

    def __reduce__(self) -> tuple[object, ...]:
        """Another process opens the file for itself."""
        return RowReader.of, (self._file,)

    def read(self, offsets: Indices, size: int) -> Bytes:
        """[offsets, size]. All are asked for first, so that the disk seeks them together."""
        starts = offsets.tolist()
        for start in starts if len(starts) > 1 and hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(self._descriptor, start, size, os.POSIX_FADV_WILLNEED)
        rows = b"".join(os.pread(self._descriptor, size, start) for start in starts)
        if len(rows) < len(starts) * size:
            raise damaged(self._file, "it got shorter while it was in use")
        return np.frombuffer(rows, np.uint8).reshape(len(starts), size)


_READERS = weakref.WeakValueDictionary[tuple[int, int], RowReader]()  # By device and inode.


@dataclass(frozen=True)
class ShardedTable:
    """A table that is stored as several, each with the next rows."""

    shards: Sequence[Table]
    coding = None

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(shard.shape[0] for shard in self.shards), *self.shards[0].shape[1:]

    @property
    def dtype(self) -> str:
        return self.shards[0].dtype

    @property
    def file(self) -> Path | None:
        return self.shards[0].file

    @property
    def files(self) -> frozenset[Path]:
        return frozenset(file for shard in self.shards for file in files_of(shard))

    @functools.cached_property
    def _starts(self) -> Indices:
        return np.cumsum([0, *(shard.shape[0] for shard in self.shards)])

    def gather(self, indices: Indices) -> Floats:
        starts = self._starts
        owners = np.searchsorted(starts, indices, "right") - 1
        some = ((at, indices[owners == at] - starts[at]) for at in np.unique(owners))
        return np.concatenate([self.shards[at].gather(own) for at, own in some])

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        raise TypeError("a sharded table is read only by its rows")

    def floats(self) -> Floats:
        raise TypeError("only a vector has these")

    def codes(self) -> Iterator[tuple[int, Codes]]:
        raise TypeError("only a quantised tensor has codes")
