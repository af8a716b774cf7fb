"""Stored responses and conversations, in SQLite. Each is a record with a list of items."""

import asyncio
import atexit
import contextlib
import json
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import platformdirs

from tokenmill import host
from tokenmill.errors import RequestError, SetupError
from tokenmill.protocols.fields import Json
from tokenmill.protocols.items import new_item
from tokenmill.server.eraser import Eraser

logger = logging.getLogger(__name__)

T = TypeVar("T")

VERSION = 1  # A change to the tables, or to the JSON in them, needs a new one and a migration.
_SETTINGS = "PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
_TABLES = f"""
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,  -- The SHA-256 of the API key, or empty.
    expires REAL,
    body TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS items (
    place INTEGER PRIMARY KEY,
    record TEXT NOT NULL REFERENCES records ON DELETE CASCADE,
    id TEXT NOT NULL,
    is_output INTEGER NOT NULL,  -- Of a response. Its other items are all that it read.
    body TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS records_by_expiry ON records (expires);
CREATE INDEX IF NOT EXISTS items_by_record ON items (record, place);
CREATE INDEX IF NOT EXISTS items_by_id ON items (id);
PRAGMA user_version = {VERSION};
COMMIT;
"""
MAX_REFERRED_BYTES = 32_000_000  # In one request.
SWEEP_SECONDS = 1.0
_VISIBLE = "owner = ? AND (expires IS NULL OR expires > ?)"


class Store:
    """The file is made on first use. Once it exists, a thread sweeps out what has expired."""

    def __init__(self, folder: str | None, days: int) -> None:
        home = host.user_folder(folder, platformdirs.user_data_dir)
        self._path, self._seconds = home and home / "state.sqlite", days * 86_400
        self._thread = ThreadPoolExecutor(1, "tokenmill-store")
        self._connection: sqlite3.Connection | None = None
        self._eraser: Eraser | None = None
        self._lock = threading.Lock()  # Of the connection.
        self._sweeper = threading.Thread(target=self._keep_sweeping, daemon=True)
        self._closing = threading.Event()
        try:
            # A server whose default folder is out of reach can still do all else.
            if self._path and (self._path.exists() if folder else os.access(self._path, os.R_OK)):
                _check_version(self._path)
                self._start_sweeping()
        except (OSError, sqlite3.Error) as error:
            raise SetupError(
                f"cannot use {self._path} ({error}); pass another --state-dir"
            ) from error

    def problem(self) -> str | None:
        """Why nothing can be stored, as far as that shows beforehand."""
        if self._path and host.can_write(self._path.parent):
            return None
        cause = f"cannot write to {self._path.parent}" if self._path else "has no home"
        return f"this user {cause}, so responses cannot be stored; pass --state-dir"

    async def run(self, owner: str, work: Callable[["Shelf"], T]) -> T:
        """Does the work in one transaction, which is on the disk when this returns."""

        def transact() -> T:
            try:
                with self._lock:
                    return self._transact(owner, work)
            except (OSError, sqlite3.Error) as error:
                logger.error(f"{self._path} failed: {error}")
                message = "the server's store failed; check the disk of its --state-dir"
                raise RequestError(message, code="storage_error") from error
            except UnicodeEncodeError:
                raise RequestError("an id holds a lone surrogate, which is not text") from None

        if self._eraser:
            self._eraser.note_use()
        return await asyncio.get_running_loop().run_in_executor(self._thread, transact)

    def _transact(self, owner: str, work: Callable[["Shelf"], T]) -> T:
        with self._open() as connection:
            connection.execute("BEGIN IMMEDIATE")
            result = work(shelf := Shelf(connection, owner, self._seconds))
        if shelf.has_deleted:
            assert self._eraser
            self._eraser.note_deletion()
            with contextlib.suppress(sqlite3.Error):  # The work is done. A sweep will try again.
                self._eraser.erase()
        return result

    def _start_sweeping(self) -> None:
        if not self._sweeper.ident:
            self._sweeper.start()
            atexit.register(self._close)

    def _close(self) -> None:
        """SQLite then folds its log into the file, and removes it."""
        self._closing.set()
        if self._eraser:
            self._eraser.note_use()
        self._sweeper.join()
        if self._connection:
            self._connection.close()

    def _keep_sweeping(self) -> None:
        """It polls, since other servers may share the file, and the machine may sleep."""
        failure = None
        while not self._closing.is_set():
            try:
                with self._lock:
                    self._sweep()
                failure = None
            except (OSError, sqlite3.Error) as error:
                if failure != str(error):
                    logger.warning(f"cannot erase old text from {self._path}: {error}")
                failure = str(error)
            self._closing.wait(SWEEP_SECONDS)

    def _sweep(self) -> None:
        """Removes what has expired, and finishes any erasing that had to wait."""
        query = "SELECT 1 FROM records WHERE expires <= ? LIMIT 1"
        if self._open().execute(query, [time.time()]).fetchall():
            self._transact("", Shelf.expire)
        assert self._eraser
        self._eraser.erase()

    def _open(self) -> sqlite3.Connection:
        if self._connection is None:
            if not (path := self._path):
                raise OSError("its user has no home")
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not path.exists():
                path.touch(0o600)  # SQLite gives its other files the same mode.
            _check_version(path)
            connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            connection.executescript(f"{_SETTINGS} {_TABLES}")
            self._connection, self._eraser = connection, Eraser(connection)
            self._start_sweeping()
        return self._connection


def _check_version(path: Path) -> None:
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as reader:
        [version] = reader.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise sqlite3.NotSupportedError(
            f"a newer tokenmill wrote it, in format {version}, and this one reads {VERSION}"
        )


def _missing(kind: str, id: str) -> RequestError:
    return RequestError(f"there is no {kind} {id[:99]!r}", code="not_found")


class Shelf:
    """One owner's part of the store. A method that takes a record's id follows a `get` of it."""

    def __init__(self, connection: sqlite3.Connection, owner: str, lifetime: float) -> None:
        self._sql, self._owner, self._lifetime = connection, owner, lifetime
        self.has_deleted = False

    def find(self, kind: str, id: str) -> Json | None:
        query = f"SELECT body FROM records WHERE id = ? AND {_VISIBLE}"
        found = self._bodies(query, id, self._owner, time.time())
        return found[0] if found and found[0]["object"] == kind else None

    def get(self, kind: str, id: str) -> Json:
        if (record := self.find(kind, id)) is None:
            raise _missing(kind, id)
        return record

    def add(self, record: Json) -> None:
        expires = time.time() + self._lifetime if record["object"] == "response" else None
        self._delete("records WHERE id = ? AND expires <= ?", record["id"], time.time())
        row = record["id"], self._owner, expires, json.dumps(record)
        self._sql.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row)

    def update(self, record: Json) -> None:
        self._sql.execute(
            "UPDATE records SET body = ? WHERE id = ?", [json.dumps(record), record["id"]]
        )
        self.has_deleted |= record["object"] == "conversation"  # Its old metadata.

    def delete(self, id: str) -> None:
        self._delete("records WHERE id = ?", id)

    def expire(self) -> None:
        """Deletes every owner's expired responses."""
        self._delete("records WHERE expires <= ?", time.time())

    def append(self, record: str, items: list[Json], *, are_output: bool = False) -> None:
        """An item whose id the record already has gets a new one."""
        taken = {
            id for [id] in self._sql.execute("SELECT id FROM items WHERE record = ?", [record])
        }
        for item in items:
            if item["id"] in taken:
                item["id"] = new_item(item["type"])["id"]
            taken.add(item["id"])
        rows = ((record, item["id"], are_output, json.dumps(item)) for item in items)
        self._sql.executemany("INSERT INTO items VALUES (NULL, ?, ?, ?, ?)", rows)

    def items(self, record: str) -> list[Json]:
        return self._bodies("SELECT body FROM items WHERE record = ? ORDER BY place", record)

    def page(self, record: str, after: str | None, limit: int, *, rising: bool) -> list[Json]:
        """Of a response, only the input."""
        beyond, order = (">", "ASC") if rising else ("<", "DESC")
        start = 0 if rising else 2**63 - 1
        if after:
            query = "SELECT max(place) FROM items WHERE record = ? AND id = ?"
            [start] = self._sql.execute(query, [record, after]).fetchone()
            if start is None:
                raise _missing("item", after)
        query = f"SELECT body FROM items WHERE record = ? AND NOT is_output AND place {beyond} ?"
        return self._bodies(f"{query} ORDER BY place {order} LIMIT ?", record, start, limit)

    def item(self, id: str, record: str | None = None) -> Json:
        """From that record, or from any."""
        query = (
            "SELECT items.body FROM items JOIN records ON record = records.id "
            f"WHERE items.id = ? AND record = coalesce(?, record) AND {_VISIBLE} LIMIT 1"
        )
        if not (found := self._bodies(query, id, record, self._owner, time.time())):
            raise _missing("item", id)
        return found[0]

    def followed(self, items: list[Json]) -> list[Json]:
        """With the stored item in place of each reference."""
        result, size = [], 0
        for item in items:
            if item["type"] == "item_reference":
                size += len(json.dumps(item := self.item(item["id"])))
            if size > MAX_REFERRED_BYTES:
                raise RequestError(f"the items referred to are over {MAX_REFERRED_BYTES:,} bytes")
            result.append(item)
        return result

    def delete_item(self, id: str, record: str) -> None:
        if not self._delete("items WHERE record = ? AND id = ?", record, id):
            raise _missing("item", id)

    def _delete(self, rows: str, *values: object) -> bool:
        found = self._sql.execute(f"DELETE FROM {rows}", values).rowcount > 0
        self.has_deleted |= found
        return found

    def _bodies(self, query: str, *values: object) -> list[Json]:
        return [json.loads(body) for [body] in self._sql.execute(query, values)]
