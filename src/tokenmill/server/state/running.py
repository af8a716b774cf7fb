"""How servers that share a folder know which background responses run, and cancel each other's.

The server that runs one holds a lock on an empty file, which the system frees however that server
ends. Another asks it to cancel by giving the file a length, which needs no room on the disk.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_NEW_SECONDS = 60  # A file of this age may not have its lock yet.


class RunningResponses:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def claim(self, id: str) -> Iterator[Callable[[], bool]]:
        """Marks the response as running here. Gives a check of whether to cancel it."""
        path = self._path(id)
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield lambda: os.fstat(file.fileno()).st_size > 0
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()

    def has(self, id: str) -> bool:
        try:
            with self._path(id).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def ask_to_cancel(self, id: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self._path(id), 1)

    def remove_stale(self) -> None:
        """Removes the files that killed servers have left."""
        for path in self._folder.glob("*.running"):
            with contextlib.suppress(OSError):
                if path.stat().st_mtime < time.time() - _NEW_SECONDS and not self.has(path.stem):
                    path.unlink()

    def _path(self, id: str) -> Path:
        return self._folder / f"{id}.running"
