"""Packed weights on disk. They are mapped, so a start is quick and processes share the memory.

A file is the packed words, the digest of their recipe, and the digest of the words.
"""

import contextlib
import logging
import mmap
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs
from xxhash import xxh3_128_digest

from tokenmill.backends.native.packing import Words

logger = logging.getLogger(__name__)

VERSION = 1  # Of the file, the panels and the quantiser. A change to any needs a new one.
_DIGEST_BYTES = 16


def cached(
    sources: list[Path], variant: str, recipe: str, size: int, build: Callable[[], Words]
) -> tuple[Words, str]:
    """`size` bytes, and their digest. There is one file for each variant of some sources.

    It is built again if it is damaged, or if the sources or the recipe have changed.
    """
    sources = sorted({source.resolve() for source in sources})
    stamps = [(source.stat().st_size, source.stat().st_mtime_ns) for source in sources]
    key = xxh3_128_digest(repr((VERSION, stamps, recipe)).encode())
    folder = os.environ.get("TOKENMILL_CACHE") or platformdirs.user_cache_dir("tokenmill")
    name = xxh3_128_digest(repr(sources).encode()).hex()[:16]
    path = Path(folder).expanduser() / "weights" / f"{name}-{variant}"
    if found := _open(path, key, size):
        return found

    logger.info(f"packing the weights into {path}, once")
    words = build()
    digest = xxh3_128_digest(words.data)
    try:
        _write(path, words, key + digest)
    except OSError as error:
        logger.warning(
            f"cannot write to {path.parent} ({error.strerror}), so the next start packs the "
            "weights again; TOKENMILL_CACHE names another folder"
        )
    return _open(path, key, size) or (words, digest.hex())


def _open(path: Path, key: bytes, size: int) -> tuple[Words, str] | None:
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), size + 2 * _DIGEST_BYTES, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # It is missing, or too short.
        return None
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    words, digest = np.frombuffer(memory, np.uint32, size // 4), memory[-_DIGEST_BYTES:]
    if memory[size:-_DIGEST_BYTES] != key or xxh3_128_digest(words.data) != digest:
        return None
    return words, digest.hex()


def _write(path: Path, words: Words, trailer: bytes) -> None:
    """The digest shows up a file that a crash left incomplete, so there is no need to sync."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with (draft := Path(folder, "draft")).open("wb") as file:
            file.write(words.data)
            file.write(trailer)
        draft.replace(path)
