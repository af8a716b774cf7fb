"""Packed weights on disk. They are mapped, so a start is quick and processes share the memory.

A file is the packed words and a trailer. It is packed in place as a draft, under an exclusive
lock, and then renamed. Each process that maps it holds a shared lock, which stops its eviction.
"""

import contextlib
import fcntl
import json
import logging
import mmap
import os
import re
import shutil
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from tokenmill import host
from tokenmill.backends.native.machine import Words, zeros
from tokenmill.errors import SetupError
from tokenmill.options import format_size, parse_size
from tokenmill.weights.updates import cache_folder

logger = logging.getLogger(__name__)

VERSION = 4  # Of the file, the panels and the quantiser. A change to any needs a new one.
_TRAILER = struct.Struct("<16s16sq")  # The recipe's digest, the words' digest, the file's mtime.
_DEFAULT_LIMIT = "50GB"
_STALE_SECONDS = 24 * 3600  # Until then, a killed process's draft waits for its next start.
_POLL_SECONDS = 0.2
_UNMAP_SECONDS = 0.05  # Packing writes some tens of megabytes in this time.
_CHUNK_BYTES = 1 << 20

# Fills the words. They are zeros, but for what an interrupted build of the same recipe wrote.
Build = Callable[[Words], object]


class NotCached(Exception):
    """The weights are not on disk, and were not to be built."""


def cached(
    sources: list[Path],
    variant: str,
    recipe: str,
    size: int,
    build: Build | None,
    must_map: bool = False,
) -> tuple[Words, bytes]:
    """`size` bytes, and their digest. There is one file for each variant of some sources.

    It is built again if it is damaged, or if the sources or the recipe have changed. If no file
    can be written the words are in memory, unless `must_map`.
    """
    sources = sorted({source.resolve() for source in set(sources)})
    # Fine-tunes have one size, and some archives give all files one mtime. None can set a ctime.
    stamps = [(stat.st_size, stat.st_ctime_ns) for stat in map(Path.stat, sources)]
    key = xxh3_128_digest(repr((VERSION, stamps, recipe)).encode())
    name = xxh3_128_digest(repr(sources).encode()).hex()[:16]
    path = (folder := cache_folder("weights", sources)) and folder / f"{name}-{variant}"
    if folder:
        _drop_stale_drafts(folder)
    found = path and _open(path, key, size)
    if folder and (found or build):
        _note_sources(folder, name, sources)
    if found:
        return found
    if build is None:
        raise NotCached

    problem = "this user has no home"
    if path:
        logger.info(f"packing the weights into {path}, once")
        try:
            return _pack(path, key, size, build)
        except OSError as error:
            problem = f"cannot write {format_size(size)} to {path.parent} ({error.strerror})"
    if must_map:
        raise SetupError(
            f"the weights do not fit in memory, and {problem}; make room, or set TOKENMILL_CACHE"
        )
    logger.warning(f"{problem}, so each start packs the weights; set TOKENMILL_CACHE to a folder")
    build(words := zeros((size // 4,), np.uint32))
    return words, xxh3_128_digest(words.data)


def packed_files() -> dict[Path, set[Path]]:
    """Each file in the cache, with the files that it was packed from, if those are noted."""
    if not ((folder := host.cache_folder("weights")) and os.access(folder, os.R_OK)):
        return {}
    sources = {path: set[Path]() for path in _files(folder)}
    for path in sources:
        with contextlib.suppress(OSError, ValueError):
            note = _note(folder, path.name.partition("-")[0])
            sources[path].update(map(Path, json.loads(note.read_bytes())))
    return sources


def _note(folder: Path, name: str) -> Path:
    return folder.with_name("sources") / name


def _note_sources(folder: Path, name: str, sources: list[Path]) -> None:
    """By this note, `tokenmill list` and `rm` know whose the packed weights are."""
    with contextlib.suppress(OSError):
        (note := _note(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(list(map(str, sources))))


def _open(path: Path, key: bytes, size: int) -> tuple[Words, bytes] | None:
    """Only a file that has been written to since it was packed is read through."""
    with contextlib.suppress(OSError, struct.error), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        found, digest, mtime = _TRAILER.unpack(os.pread(file.fileno(), _TRAILER.size, size))
        untouched = os.fstat(file.fileno()).st_mtime_ns == mtime
        if found == key and (untouched or _digest(file, size) == digest):
            with contextlib.suppress(OSError):  # The folder may be read-only, or another user's.
                os.utime(file.fileno(), ns=(time.time_ns(), mtime))
            return _words(_map(file, size, mmap.ACCESS_READ)), digest
    return None


def _pack(path: Path, key: bytes, size: int, build: Build) -> tuple[Words, bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    with _lock_draft(draft) as file:
        try:
            if found := _open(path, key, size):  # Another process has just packed it.
                draft.unlink()
                return found
            path.unlink(missing_ok=True)
            if os.pread(file.fileno(), len(key), size) != key:
                file.truncate(0)
                _evict(path.parent, size)
                _reserve(file, size + _TRAILER.size)
                os.pwrite(file.fileno(), key, size)
            _fill(_map(file, size, mmap.ACCESS_WRITE), build)
            digest = _seal(file, key, size)
            draft.replace(path)
        except BaseException as error:
            if isinstance(error, Exception):  # An interrupted draft stays, as a killed one does.
                draft.unlink(missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_UN)
            raise
        fcntl.flock(file, fcntl.LOCK_SH)
        return _words(_map(file, size, mmap.ACCESS_READ)), digest


def _lock_draft(draft: Path) -> BinaryIO:
    """Polls, since the holder of the lock keeps it on the finished file for as long as it runs."""
    announced = False
    while True:
        with contextlib.ExitStack() as stack:
            handle = os.open(draft, os.O_RDWR | os.O_CREAT, 0o666)
            file = stack.enter_context(os.fdopen(handle, "r+b", buffering=0))
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(handle), draft.stat()):
                    stack.pop_all()
                    return file
        if not announced:
            logger.log(
                host.visible_level(logger), f"waiting for the process that is writing {draft}"
            )
        announced = True
        time.sleep(_POLL_SECONDS)


def _reserve(file: BinaryIO, size: int) -> None:
    """A full disk is an error here. Under a mapping it would be a signal."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        while left := size - file.tell():
            file.write(bytes(min(left, _CHUNK_BYTES)))


def _fill(memory: mmap.mmap, build: Build) -> None:
    """A thread keeps handing the written pages to the system, so that few are ever resident."""
    done = threading.Event()

    def unmap() -> None:
        while not done.wait(_UNMAP_SECONDS):
            memory.madvise(mmap.MADV_DONTNEED)

    threading.Thread(target=unmap, name="tokenmill-unmap", daemon=True).start()
    try:
        build(_words(memory))
    except OSError as error:
        raise SetupError(f"cannot pack the weights: {error}") from error
    finally:
        done.set()
    memory.flush()


def _seal(file: BinaryIO, key: bytes, size: int) -> bytes:
    """Once the words are safely on disk, the trailer vouches for them while the mtime stands."""
    digest = _digest(file, size)
    os.fsync(file.fileno())
    # Every file system can hold an even second, and no later write gets one in the past.
    mtime = (int(time.time()) // 2 - 1) * 2 * 10**9
    os.pwrite(file.fileno(), _TRAILER.pack(key, digest, mtime), size)
    os.utime(file.fileno(), ns=(time.time_ns(), mtime))
    return digest


def _digest(file: BinaryIO, size: int) -> bytes:
    """Through a small buffer, since the file may be larger than memory."""
    digest = xxh3_128()
    for start in range(0, size, _CHUNK_BYTES):
        digest.update(os.pread(file.fileno(), min(_CHUNK_BYTES, size - start), start))
    return digest.digest()


def _map(file: BinaryIO, size: int, access: int) -> mmap.mmap:
    """The mapping keeps the file open, and so keeps its lock."""
    memory = mmap.mmap(file.fileno(), size, access=access)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _words(memory: mmap.mmap) -> Words:
    return np.frombuffer(memory, np.uint32)


def _files(folder: Path) -> dict[Path, os.stat_result]:
    """Only our own: the user may keep others in a folder of this name."""
    files = {}
    for path in folder.iterdir():
        if re.fullmatch(r"[0-9a-f]{16}-.+|.+\.draft", path.name):
            with contextlib.suppress(FileNotFoundError):
                files[path] = path.stat()
    return files


def _drop_stale_drafts(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for path, stat in _files(folder).items():
            if path.suffix == ".draft" and stat.st_mtime < time.time() - _STALE_SECONDS:
                _drop(path)


def _evict(folder: Path, size: int) -> None:
    """Drops drafts and then the least recently used files, until `size` more bytes fit."""
    limit = os.environ.get("TOKENMILL_CACHE_SIZE") or _DEFAULT_LIMIT
    files, free = _files(folder), shutil.disk_usage(folder).free
    held = sum(stat.st_size for stat in files.values())
    room = min(parse_size(limit, "TOKENMILL_CACHE_SIZE") - held, free)
    if size > free + held:  # No eviction would help.
        return
    for path in sorted(files, key=lambda path: (path.suffix != ".draft", files[path].st_atime_ns)):
        if room < size and _drop(path):
            room += files[path].st_size


def _drop(path: Path) -> bool:
    """Unless a process maps it or is writing it."""
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except OSError:
        return False
    logger.info(f"dropped {path} from the cache")
    return True
