"""Takes deleted text out of a SQLite database's files."""

import sqlite3
import time

_SMALL_BYTES = 8 << 20  # A store of this size is rewritten in under a tenth of a second.
_QUIET_SECONDS = 5
_REST = 100  # A large one is rewritten for at most one part in so many of the time.
_READERS_MS = 250  # A checkpoint waits so long for other processes.


class Eraser:
    """Erases what SQLite's `secure_delete`, which zeroes a deleted row, leaves in the files.

    The write-ahead log still has the row's old pages, until a checkpoint truncates the log.

    SQLite also moves rows between pages, and leaves pieces behind. No text is in those: only a
    row's first page of bytes can move, and the store fills that with padding. VACUUM removes the
    pieces, which hold ids and digests, and gives the free pages back to the disk. It rewrites the
    whole file, so for a large one it waits for a lull and gives way to requests.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql, self._used, self._rested = connection, time.monotonic(), 0.0
        # An earlier process may have ended before it had erased.
        self._in_log, self._in_pages = True, self._pragma("freelist_count") > 0

    def note_use(self) -> None:
        """A request wants the database. It may be called on any thread."""
        self._used = time.monotonic()

    def note_deletion(self) -> None:
        self._in_log = self._in_pages = True

    def erase(self) -> None:
        """Does what it can now. The rest is left for a later call."""
        try:
            if self._in_pages:
                self._vacuum()
        finally:
            if self._in_log:
                self.truncate_log()

    def _vacuum(self) -> None:
        now, used = time.monotonic(), self._used
        if self._pragma("page_count") * self._pragma("page_size") > _SMALL_BYTES:
            if now < max(used + _QUIET_SECONDS, self._rested):
                return
            self._sql.set_progress_handler(lambda: self._used != used, 100)
        self._in_log = True
        try:
            self._sql.execute("VACUUM")
            self._in_pages = False
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_INTERRUPT:
                raise
        finally:
            self._sql.set_progress_handler(None, 0)
            self._rested = now + _REST * (time.monotonic() - now)

    def truncate_log(self) -> None:
        usual = self._pragma("busy_timeout")
        self._pragma(f"busy_timeout = {_READERS_MS}")
        try:
            self._in_log = bool(self._pragma("wal_checkpoint(TRUNCATE)"))  # 1 if it was blocked.
        finally:
            self._pragma(f"busy_timeout = {usual}")

    def _pragma(self, statement: str) -> int:
        return int(self._sql.execute(f"PRAGMA {statement}").fetchone()[0])
