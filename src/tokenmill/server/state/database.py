"""The store's files: opening them, noticing that they were removed, and keeping room to delete."""

import contextlib
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from tokenmill.server.state.eraser import Eraser
from tokenmill.server.state.transaction import TABLES, VERSION
from tokenmill.server.state.version1 import migrate

T = TypeVar("T")

FAILURES = OSError, sqlite3.Error
_SETTINGS = """
PRAGMA page_size = 1024;  -- Of a new file. Each content is padded by one page.
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA journal_mode = WAL;
"""
_BUSY_SECONDS = 30  # Another server may be migrating or rewriting the file.
_NO_ROOM = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN
_RESERVE_TRIES = 2  # Another server's write may take the room back.
_RESERVE_STEP, _MAX_RESERVE = 128 << 10, 64 << 20


class Database:
    """One SQLite file, which other servers may share. Use it from one thread at a time.

    To delete, SQLite first writes to its log, which a full disk would refuse. So a *reserve* file
    holds that much room, and gives it up when it is needed.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._reserve = path, path.with_suffix(".reserve")
        self._log, self._log_index = Path(f"{path}-wal"), Path(f"{path}-shm")
        self._connection: sqlite3.Connection | None = None
        self._opened: list[int | None] = []
        self._reserve_is_short = False
        self._too_little = 0  # Free bytes with which a migration has failed.
        self.eraser: Eraser | None = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A transaction that only reads, and works even where nothing can be written."""
        with contextlib.ExitStack() as stack:
            try:
                connection = stack.enter_context(self._open())
            except FAILURES:
                connection = stack.enter_context(self.open_read_only())
            connection.execute("BEGIN")
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """A transaction in the newest format. It fails unless there is room to delete it again."""
        self.upgrade()
        try:
            with self.deleting() as connection:
                yield connection
                self._fill_reserve(connection)
        except FAILURES:
            self._reserve_is_short = True  # And the log may hold room that it no longer needs.
            raise

    @contextlib.contextmanager
    def deleting(self) -> Iterator[sqlite3.Connection]:
        """A transaction in whichever format the file has."""
        with self._open() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection
        if self._was_removed():
            raise OSError("it was removed during a write")

    def with_reserve(self, action: Callable[[], T]) -> T:
        """If the action finds the disk full, it runs again in the reserve's room."""
        try:
            for _ in range(_RESERVE_TRIES):
                try:
                    return action()
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode & 0xFF not in _NO_ROOM or not self._reserve.exists():
                        raise
                self._reserve_is_short = True
                os.truncate(self._reserve, 0)
            return action()
        finally:
            self._restore_reserve()

    def upgrade(self) -> None:
        """Migrates a file of version 1, in one transaction."""
        if version(self._open()) == VERSION:
            return
        # Its log is larger than the file. To find that out by trying would hold up all requests.
        free, needed = shutil.disk_usage(self.path).free, self.path.stat().st_size
        if free <= (needed := max(needed, self._too_little)):
            raise OSError(f"its migration to format {VERSION} needs over {needed:,} free bytes")
        try:
            with self.deleting() as connection:
                _make_current(connection)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                self._too_little = free + _RESERVE_STEP
            raise
        finally:
            self.note_deletion()

    def note_deletion(self) -> None:
        if self.eraser:
            self.eraser.note_deletion()

    def erase(self) -> None:
        if self.eraser:
            self.with_reserve(self.eraser.erase)

    def close(self) -> None:
        """SQLite then folds its log into the file, and removes it."""
        if self._connection:
            self._connection.close()
        self._connection = self.eraser = None

    @contextlib.contextmanager
    def open_read_only(self) -> Iterator[sqlite3.Connection]:
        def connect(options: str) -> sqlite3.Connection:
            return sqlite3.connect(f"{self.path.as_uri()}?{options}", uri=True)

        connection = connect("mode=ro")
        try:
            try:
                version(connection)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                    raise
                # The log's index cannot be made, so nobody is writing. In exclusive mode SQLite
                # builds it in memory, but `immutable` would pass over what a killed server logged.
                connection.close()
                has_log = self._log.exists() and self._log.stat().st_size
                connection = connect("mode=ro&vfs=unix-none" if has_log else "immutable=1")
                connection.execute("PRAGMA locking_mode = EXCLUSIVE")
                version(connection)
            yield connection
        finally:
            connection.close()

    def _open(self) -> sqlite3.Connection:
        if self._connection and self._was_removed():
            self.close()  # What it wrote would go to files that nobody can find.
        if self._connection is None:
            self._create()
            if not os.access(self.path, os.W_OK):
                raise PermissionError("it is read-only")
            self.with_reserve(self._connect)
        assert self._connection
        return self._connection

    def _create(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.path.touch(0o600, exist_ok=False)  # SQLite gives its other files the same mode.
            for orphan in self._log, self._log_index:
                orphan.unlink(missing_ok=True)

    def _connect(self) -> None:
        connection = sqlite3.connect(
            self.path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            is_new = version(connection) == 0
            connection.executescript(_SETTINGS)
            if is_new:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    _make_current(connection)
            self.eraser = Eraser(connection)
        except sqlite3.Error:
            connection.close()
            raise
        self._connection, self._opened = connection, self._inodes()

    def _was_removed(self) -> bool:
        return None in self._opened or self._inodes() != self._opened

    def _inodes(self) -> list[int | None]:
        files = self.path, self._log, self._log_index
        return [file.stat().st_ino if file.exists() else None for file in files]

    def _restore_reserve(self) -> None:
        """Takes back what it can of the reserve's room, before another program does."""
        if self._reserve_is_short and self._connection and self.eraser:
            with contextlib.suppress(*FAILURES):
                self.eraser.truncate_log()
                self._fill_reserve(self._connection)
                self._reserve_is_short = False

    def _fill_reserve(self, connection: sqlite3.Connection) -> None:
        """It has room for a log of every page in use, or else of the largest single deletion."""
        query = """SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        [used] = connection.execute(query).fetchone()
        size = min(_MAX_RESERVE, (int(used * 1.1) // _RESERVE_STEP + 2) * _RESERVE_STEP)
        self._reserve.touch(0o600)
        with self._reserve.open("ab", buffering=0) as file:
            while (missing := size - os.fstat(file.fileno()).st_size) > 0:
                file.write(os.urandom(min(missing, _RESERVE_STEP)))  # Zeros may be compressed.
            if missing:
                file.truncate(size)


def _make_current(connection: sqlite3.Connection) -> None:
    """It reads the version within the transaction, since another server may have come first."""
    if (found := version(connection)) == 0:
        for statement in TABLES:
            connection.execute(statement)
    elif found == 1:
        migrate(connection)
    connection.execute(f"PRAGMA user_version = {VERSION}")


def version(connection: sqlite3.Connection) -> int:
    """The file's format, or 0 if it has no tables yet. A newer one is refused."""
    found: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if found > VERSION:
        raise sqlite3.NotSupportedError(
            f"a newer tokenmill wrote it, in format {found}, and this one reads {VERSION}"
        )
    return found
