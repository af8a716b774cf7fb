"""Tells checkpoints apart."""

import logging
import secrets
import threading
from collections.abc import Collection
from concurrent.futures import Future
from importlib import metadata
from pathlib import Path

from xxhash import xxh3_128

from tokenmill.weights.tensor import Tensors

logger = logging.getLogger(__name__)


class Fingerprint:
    """A hash of our version and a model's settings and weights. Equal ones mean the same bits.

    It reads every weight, so it is computed only once a router or another worker needs it.
    `covered` names the matrices that the settings already have a digest of.
    """

    def __init__(self, settings: object, tensors: Tensors, covered: Collection[str] = ()) -> None:
        self._settings, self._tensors, self._covered = settings, tensors, covered
        self._files = {tensor.file for tensor in tensors.values() if tensor.file}
        self._loaded = _stamps(self._files)
        self._future: Future[str] | None = None

    def compute(self) -> Future[str]:
        """The first call starts the work, on a thread that does not hold up an exit."""
        if self._future is None:
            self._future = future = Future[str]()
            future.set_running_or_notify_cancel()  # Its waiters share it, so none may cancel it.
            threading.Thread(target=self._run, args=[future], daemon=True).start()
        return self._future

    def _run(self, future: Future[str]) -> None:
        try:
            value = self._hash()
            if _stamps(self._files) != self._loaded:
                raise OSError("they have changed since the model loaded")
        except Exception as error:
            logger.warning(f"cannot hash the weights' files, so no other worker matches: {error}")
            value = secrets.token_hex(16)
        future.set_result(value)

    def _hash(self) -> str:
        """Random matrices follow from their shapes."""
        hash = xxh3_128(repr((metadata.version("tokenmill"), self._settings)).encode())
        for name, tensor in sorted(self._tensors.items()):
            hash.update(repr((name, tensor.shape, tensor.dtype)).encode())
            if len(tensor.shape) == 1:
                hash.update(tensor.floats().tobytes())
            elif tensor.file and name not in self._covered:
                for _, rows in tensor.slices():
                    hash.update(rows.data)
        return hash.hexdigest()


def _stamps(files: Collection[Path]) -> dict[Path, tuple[int, int, int]]:
    stats = {file: file.stat() for file in files}
    return {file: (one.st_ino, one.st_size, one.st_mtime_ns) for file, one in stats.items()}
