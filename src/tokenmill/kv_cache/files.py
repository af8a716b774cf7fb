"""One model's blocks on disk, encrypted under keys that come from their own tokens.

A run's *secret* is a hash of the model, the salt and all tokens up to its end. It gives the file's
name and key, and is stored nowhere. A file is a random nonce, and then its blocks in frames, each
sealed with AEGIS-256. It is never changed, so processes share a folder with no lock.
"""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterable
from pathlib import Path

import numpy as np

from tokenmill.backends.interface import Pages
from tokenmill.host import ceil_div
from tokenmill.kv_cache.runs import Run

VERSION = 1  # Of the files, the runs and each backend's pages. A change to any needs a new one.
_NONCE_BYTES, _TAG_BYTES = 24, 32
_FRAME_BYTES = 256 << 10  # Its copies stay in the processor's cache.
_OURS = re.compile(r"[0-9a-f]{32}\.kv.*")  # With those half written, by a process that was killed.
_SCANS = 32  # Of the folder, while a process writes as much as the limit.


class DamagedFile(Exception):
    """A file is not what was written under its name. It has been deleted."""


class BlockFiles:
    """The files of the model with this `identity`. All models in `root` share the `limit`."""

    def __init__(self, root: Path, identity: str, block_bytes: list[int], limit: int | None):
        self.identity, self.block_bytes = f"{VERSION} {identity}", block_bytes
        self.root, self._limit = root, limit
        self._folder = root / hashlib.sha256(self.identity.encode()).hexdigest()[:16]
        self._room = 0  # What may be written before the next scan.

    def exists(self, run: Run, secrets: list[bytes]) -> bool:
        with contextlib.suppress(OSError):
            return self._locate(run, secrets)[0].stat().st_size == self._size(run)
        return False

    def touch(self, run: Run, secrets: list[bytes], used_ns: int) -> None:
        stamp = _stamp(run, used_ns)
        os.utime(self._locate(run, secrets)[0], ns=(stamp, stamp))

    def make_room(self, run: Run, used_ns: int, rest: Callable[[], None]) -> bool:
        """For a run that is about to be written, but not at the cost of those that it follows."""
        if (size := self._size(run)) > self._room:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._room = self._evict(size, range(_stamp(run, used_ns), used_ns), rest)
        if fits := size <= self._room:
            self._room -= size
        return fits

    def write(
        self, run: Run, secrets: list[bytes], blocks: Iterable[Pages], rest: Callable[[], None]
    ) -> None:
        """`rest` is called between frames."""
        from nacl.bindings import crypto_aead_aegis256_encrypt as encrypt

        path, key = self._locate(run, secrets)
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(prefix=path.name, dir=self._folder)  # Its mode is 600.
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(nonce := os.urandom(_NONCE_BYTES))
                for pages in blocks:
                    for frame in _frames(pages):
                        own_nonce = nonce + file.tell().to_bytes(8)
                        file.write(encrypt(frame.tobytes(), None, own_nonce, key))
                        rest()
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def read(
        self, run: Run, secrets: list[bytes], on_frame: Callable[[int], None]
    ) -> Generator[Pages]:
        """Each of its blocks, in one buffer. `on_frame` gets each frame's size."""
        from nacl.bindings import crypto_aead_aegis256_decrypt as decrypt
        from nacl.exceptions import CryptoError

        path, key = self._locate(run, secrets)
        pages = np.empty((1, self.block_bytes[run.group]), np.uint8)
        try:
            with path.open("rb") as file:
                nonce = file.read(_NONCE_BYTES)
                for _ in run.blocks:
                    for frame in _frames(pages):
                        own_nonce = nonce + file.tell().to_bytes(8)
                        sealed = file.read(len(frame) + _TAG_BYTES).ljust(_TAG_BYTES)
                        frame[:] = decrypt(sealed, None, own_nonce, key)
                        on_frame(len(frame))
                    yield pages
        except CryptoError as error:
            path.unlink(missing_ok=True)
            raise DamagedFile(f"{path} was damaged") from error

    def clear(self) -> None:
        for entry in _files(self._folder):
            Path(entry).unlink(missing_ok=True)

    def _locate(self, run: Run, secrets: list[bytes]) -> tuple[Path, bytes]:
        """Its file and its key."""
        digest = hashlib.blake2b(b"%d" % run.group, key=secrets[run.blocks[-1]]).digest()
        return self._folder / f"{digest[:16].hex()}.kv", digest[32:]

    def _size(self, run: Run) -> int:
        size = self.block_bytes[run.group]
        return _NONCE_BYTES + len(run.blocks) * (size + _TAG_BYTES * ceil_div(size, _FRAME_BYTES))

    def _evict(self, size: int, kept: range, rest: Callable[[], None]) -> int:
        """Deletes the least recently used files, to make room for a while. Gives that room."""
        files = []
        for entry in (entry for folder in self.root.iterdir() for entry in _files(folder)):
            with contextlib.suppress(OSError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
            rest()
        held = sum(size for _, size, _ in files)
        space = shutil.disk_usage(self.root).free + held
        limit = space // 10 if self._limit is None else min(self._limit, space * 9 // 10)
        wanted = max(limit // _SCANS, size if size <= limit else 0)
        for _, freed, path in sorted(file for file in files if file[0] not in kept):
            if held + wanted <= limit:
                break
            with contextlib.suppress(OSError):
                Path(path).unlink(missing_ok=True)
                held -= freed
            rest()
        return min(wanted, limit - held)


def _stamp(run: Run, used_ns: int) -> int:
    """Its file's time. A prefix's later runs count as older, so that they leave first."""
    return used_ns - 1000 * run.blocks.stop


def _frames(pages: Pages) -> list[memoryview]:
    data = pages.reshape(-1).data
    return [data[at : at + _FRAME_BYTES] for at in range(0, len(data), _FRAME_BYTES)]


def _files(folder: Path) -> list[os.DirEntry[str]]:
    """Only our own: the user may keep others there."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [entry for entry in entries if _OURS.fullmatch(entry.name)]
    return []
