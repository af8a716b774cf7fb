"""Reads single rows of a table that stays in its files."""

import os
import weakref
from pathlib import Path

import numpy as np

from tokenmill.weights.coding import Bytes
from tokenmill.weights.files import damaged, reading
from tokenmill.weights.tensor import Indices

RowIndex = slice | Indices  # A run of a matrix's rows, or single ones.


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
