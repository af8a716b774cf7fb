"""Tells apart models that could give different bits."""

import contextlib
import json
import logging
import os
import secrets
import threading
import time
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128, xxh3_128_hexdigest

from tokenmill.weights.tensor import Tensors, files_of
from tokenmill.weights.updates import cache_folder

logger = logging.getLogger(__name__)

VERSION = "0.1.0"  # Of the package, which pyproject.toml reads from here.
MIXED = "mixed"  # In place of a fingerprint, where workers with different ones wrote a reply.
_READ_BYTES = 4 << 20
# Some file systems keep times in steps of 2 s. A second write within one would not show.
_SETTLED_NS = 2 * 10**9


def fingerprint(arithmetic: object, weights: object, options: object) -> str:
    """A hash of each, so that two fingerprints show where they differ. All must fit in JSON."""
    parts = (arithmetic, 8), (weights, 16), (options, 8)
    texts = ((json.dumps(part, sort_keys=True), digits) for part, digits in parts)
    return "_".join(["fp", *(xxh3_128_hexdigest(text.encode())[:digits] for text, digits in texts)])


def with_adapter(fingerprint: str, digest: str) -> str:
    return fingerprint if fingerprint == MIXED else f"{fingerprint}_{digest[:8]}"


def first_difference(one: str, other: str) -> str:
    """Of two unequal fingerprints: arithmetic, weights, options, adapter, or else engine."""
    parts = zip(one.split("_"), other.split("_"), strict=False)
    names = "engine", "arithmetic", "weights", "options"
    if min(one.count("_"), other.count("_")) < len(names) - 1:
        return "engine"
    return next((name for name, (a, b) in zip(names, parts, strict=False) if a != b), "adapter")


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int  # No program can set this time, but a chmod or a link moves it too.


class WeightsHash:
    """Hashes a checkpoint's files on a thread, while the model loads from the same pages.

    The cache folder keeps each file's digest with its stamp, so a later start reads nothing.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._stamps = {file: _stamp(file) for file in sorted(files_of(tensors.values()))}
        self._digests: list[str] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="tokenmill-hash", daemon=True)
        self._thread.start()

    def result(self) -> list[str]:
        """For after the load. It has no names in it, and is empty for random weights."""
        self._thread.join()
        try:
            if self._error:
                raise self._error
            if any(_stamp(file)[:3] != stamp[:3] for file, stamp in self._stamps.items()):
                raise OSError("they changed while the model loaded")
        except OSError as error:
            logger.warning(f"cannot hash the weights' files, so no fingerprint matches: {error}")
            return [secrets.token_hex(16)]
        return sorted(self._digests)

    def _run(self) -> None:
        try:
            self._digests = [_digest(file, stamp) for file, stamp in self._stamps.items()]
        except Exception as error:
            self._error = error


def _stamp(file: Path) -> _Stamp:
    stat = file.stat()
    return _Stamp(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _digest(file: Path, stamp: _Stamp) -> str:
    folder = cache_folder("digests", [file])
    note = folder and folder / xxh3_128_hexdigest(os.fsencode(file.resolve()))
    with contextlib.suppress(OSError, ValueError):  # It is missing, or was cut short.
        match note and json.loads(note.read_bytes()):
            case [*noted, str(digest)] if tuple(noted) == stamp:
                return digest
    is_settled = time.time_ns() - stamp.changed > _SETTLED_NS
    hash, buffer = xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(buffer):
            hash.update(buffer[:count])
    if note and is_settled:
        with contextlib.suppress(OSError):  # Then each start hashes it.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps([*stamp, hash.hexdigest()]))
    return hash.hexdigest()
