"""Packed weights on disk. They are mapped, so a start is quick and processes share the memory.

A file is the packed words, the digest of their recipe, and the digest of the words.
"""

import contextlib
import logging
import mmap
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs
from xxhash import xxh3_128_digest

from tokenmill import host
from tokenmill.backends.native.packing import Words

logger = logging.getLogger(__name__)

VERSION = 2  # Of the file, the panels and the quantiser. A change to any needs a new one.
_TRAILER_BYTES = 32
_ABANDONED_SECONDS = 60  # A draft that has not grown for this long is a killed process's.


class NotCached(Exception):
    """The weights are not on disk, and were not to be built."""


def cached(
    sources: list[Path], variant: str, recipe: str, size: int, build: Callable[[], Words] | None
) -> tuple[Words, bytes]:
    """`size` bytes, and their digest. There is one file for each variant of some sources.

    It is built again if it is damaged, or if the sources or the recipe have changed.
    """
    sources = sorted({source.resolve() for source in sources})
    # Fine-tunes have one size, and some archives give all files one mtime. None can set a ctime.
    stamps = [(stat.st_size, stat.st_ctime_ns) for stat in map(Path.stat, sources)]
    key = xxh3_128_digest(repr((VERSION, stamps, recipe)).encode())
    folder = host.user_folder(os.environ.get("TOKENMILL_CACHE"), platformdirs.user_cache_dir)
    name = xxh3_128_digest(repr(sources).encode()).hex()[:16]
    path = folder and folder / "weights" / f"{name}-{variant}"
    if path and (found := _open(path, key, size)):
        return found
    if build is None:
        raise NotCached

    if not path:
        logger.warning(
            "this user has no home, so each start packs the weights; set TOKENMILL_CACHE"
        )
        return (words := build()), xxh3_128_digest(words.data)
    logger.info(f"packing the weights into {path}, once")
    words = build()
    digest = xxh3_128_digest(words.data)
    try:
        words = _write(path, words, key + digest)
    except OSError as error:
        logger.warning(
            f"cannot write to {path.parent} ({error.strerror}), so the next start packs the "
            "weights again; TOKENMILL_CACHE names another folder"
        )
    return words, digest


def _open(path: Path, key: bytes, size: int) -> tuple[Words, bytes] | None:
    try:
        words, trailer = _map(path, size)
    except (OSError, ValueError):  # It is missing, or too short.
        return None
    if trailer.startswith(key) and trailer.endswith(digest := xxh3_128_digest(words.data)):
        return words, digest
    return None


def _map(path: Path, size: int) -> tuple[Words, bytes]:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), size + _TRAILER_BYTES, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint32, size // 4), memory[size:]


def _write(path: Path, words: Words, trailer: bytes) -> Words:
    """The digest shows up a file that a crash left incomplete, so there is no need to sync."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for draft in path.parent.glob("*.draft"):
        with contextlib.suppress(OSError):
            if draft.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                draft.unlink()
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            file.write(words.data)
            file.write(trailer)
        mapped, _ = _map(draft, words.nbytes)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return mapped
