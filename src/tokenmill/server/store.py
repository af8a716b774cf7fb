"""Stored responses and conversations: whose turn it is, and the sweeping of what has expired."""

import asyncio
import atexit
import contextlib
import logging
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import platformdirs

from tokenmill import host
from tokenmill.errors import RequestError, SetupError
from tokenmill.server.state.database import FAILURES, Database, version
from tokenmill.server.state.running import RunningResponses
from tokenmill.server.state.transaction import Transaction
from tokenmill.server.state.version1 import Version1Transaction

logger = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[Transaction], T]

SWEEP_SECONDS = 1.0
_LONG_SECONDS = 0.05
_PAUSE_SECONDS = 0.01  # Between the parts of a long sweep, so that requests get in.


class Store:
    """Runs work in transactions, one at a time, with owners taking turns.

    The file is made on first use. Once it exists, a thread sweeps out what has expired.
    """

    def __init__(self, folder: str | None, days: int) -> None:
        home = host.user_folder(folder, platformdirs.user_data_dir)
        self._home, self._seconds = home, days * 86_400
        self._file = home and Database(home / "state.sqlite")
        self._thread = ThreadPoolExecutor(1, "tokenmill-store")
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._lock = threading.Lock()  # Of the database.
        self._sweeper = threading.Thread(target=self._keep_sweeping, daemon=True)
        self._closing = threading.Event()
        if not self._file:
            return
        path = self._file.path
        try:
            # A server whose default folder is out of reach can still do all else.
            if path.exists() if folder else os.access(path, os.R_OK):
                with self._file.open_read_only():  # It refuses a damaged or newer file.
                    pass
                self._start_sweeping()
        except FAILURES as error:
            raise SetupError(f"cannot use {path} ({error}); pass another --state-dir") from error

    def problem(self) -> str | None:
        """Why nothing can be stored, as far as that shows beforehand."""
        if self._home and host.can_write(self._home):
            return None
        cause = f"cannot write to {self._home}" if self._home else "has no home"
        return f"this user {cause}, so responses cannot be stored; pass --state-dir"

    async def read(
        self, owner: str, work: Work[T], reserve: Callable[[int], None] | None = None
    ) -> T:
        """`reserve` is told about how much memory the result takes, and may refuse it."""

        def read() -> tuple[T, int]:
            with self._database.reading() as connection:
                transaction = self._transaction(connection, owner)
                return work(transaction), transaction.bytes_read

        result, size = await self._in_turn(owner, read)
        if reserve:
            reserve(size)
        return result

    async def write(self, owner: str, work: Work[T]) -> T:
        """The work is on the disk when this returns."""
        return await self._in_turn(owner, lambda: self._write(owner, work))

    async def delete(self, owner: str, work: Work[T]) -> T:
        """For work that only deletes, which a full disk allows. Much text takes several turns."""
        result = await self._in_turn(owner, lambda: self._delete(owner, work))
        with contextlib.suppress(RequestError):  # The deletion stands. A sweep will finish it.
            while await self._in_turn(owner, lambda: self._collect(owner)):
                pass
        return result

    @contextlib.contextmanager
    def running(self) -> Iterator[RunningResponses]:
        """The background responses of all servers on this folder."""
        with self._reporting():
            yield RunningResponses(self._database.path.parent)

    @property
    def _database(self) -> Database:
        if not self._file:
            raise OSError("its user has no home")
        return self._file

    async def _in_turn(self, owner: str, action: Callable[[], T]) -> T:
        """The thread's queue holds one action for each owner, so no owner waits behind many.

        After a long action that kept others waiting, its owner rests for as long as it took.
        """
        seconds = 0.0

        def act() -> T:
            nonlocal seconds
            with self._reporting(), self._lock:
                start = time.monotonic()
                try:
                    return action()
                finally:
                    seconds = time.monotonic() - start
                    if self._database.eraser:  # It is open.
                        self._start_sweeping()

        async with self._turns.setdefault(owner, asyncio.Lock()):
            self._note_use()
            try:
                return await asyncio.get_running_loop().run_in_executor(self._thread, act)
            finally:
                if seconds > _LONG_SECONDS and len(self._turns) > 1:
                    await asyncio.sleep(seconds)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            logger.error(f"the store in {self._home} failed: {error}")
            message = "the server's store failed; check the disk of its --state-dir"
            raise RequestError(message, code="storage_error") from error
        except UnicodeEncodeError:
            raise RequestError("an id holds a lone surrogate, which is not text") from None

    def _transaction(self, connection: sqlite3.Connection, owner: str) -> Transaction:
        kind = Version1Transaction if version(connection) == 1 else Transaction
        return kind(connection, owner, self._seconds)

    def _write(self, owner: str, work: Work[T]) -> T:
        with self._database.writing() as connection:
            result = work(transaction := self._transaction(connection, owner))
        if transaction.has_deleted:
            self._database.note_deletion()
            with contextlib.suppress(*FAILURES):  # The work is done. A sweep will try again.
                self._database.erase()
        return result

    def _delete(self, owner: str, work: Work[T]) -> T:
        def attempt() -> T:
            with self._database.deleting() as connection:
                result = work(transaction := self._transaction(connection, owner))
            if transaction.has_deleted:
                self._database.note_deletion()
            return result

        return self._database.with_reserve(attempt)

    def _collect(self, owner: str) -> bool:
        """Removes a part of the owner's deleted rows, and erases after the last part."""
        if not (has_more := self._delete(owner, lambda transaction: transaction.collect())):
            self._database.erase()
        return has_more

    def _note_use(self) -> None:
        if eraser := self._file and self._file.eraser:
            eraser.note_use()

    def _start_sweeping(self) -> None:
        if not self._sweeper.ident:
            self._sweeper.start()
            atexit.register(self._close)

    def _close(self) -> None:
        self._closing.set()
        self._note_use()
        self._sweeper.join()
        self._database.close()

    def _keep_sweeping(self) -> None:
        """It polls, since other servers may share the file, and the machine may sleep."""
        RunningResponses(self._database.path.parent).remove_stale()
        try:
            with self._lock, self._database.writing():  # It migrates, and fills the reserve.
                pass
        except FAILURES as error:
            logger.warning(f"cannot write to {self._database.path} for now: {error}")
        failure, has_more = None, True
        while not self._closing.wait(_PAUSE_SECONDS if has_more else SWEEP_SECONDS):
            try:
                with self._lock:
                    failure, has_more = None, self._sweep()
            except FAILURES as error:
                if failure != str(error):
                    logger.warning(f"cannot erase old text from {self._database.path}: {error}")
                failure, has_more = str(error), False

    def _sweep(self) -> bool:
        """Removes a part of what has expired, or finishes any erasing that had to wait."""
        if not self._database.path.exists():
            self._database.close()
            return False
        with self._database.reading() as connection:
            owner = self._transaction(connection, "").expired_owner()
        if owner is None:
            self._database.erase()
        else:
            self._delete(owner, lambda transaction: transaction.collect())
        return owner is not None
