"""Format version 1, where each record had its own copy of all of its items, and its migration."""

import json
import sqlite3
import time

from tokenmill.protocols.fields import Json
from tokenmill.server.state.transaction import TABLES, VISIBLE, Transaction


def migrate(connection: sqlite3.Connection) -> None:
    """Moves all rows to the new tables, within the caller's transaction.

    A server of version 1 that still has the file open then finds no `records`, so it refuses
    every request to its store, and acknowledges nothing that would be lost.
    """
    connection.execute("ALTER TABLE items RENAME TO old_items")
    for statement in TABLES:
        connection.execute(statement)
    query = "SELECT owner, expires, body FROM records"
    for owner, expires, body in connection.execute(query):
        Transaction(connection, owner).insert(json.loads(body), expires)
    query = """SELECT owner, expires, record, is_output, old_items.body
        FROM old_items CROSS JOIN records ON record = records.id ORDER BY place"""
    for owner, expires, record, is_output, body in connection.execute(query):
        transaction, items = Transaction(connection, owner), [json.loads(body)]
        if expires is None:
            transaction.append(record, items)
        else:
            transaction.extend(record, items, are_output=bool(is_output))
    connection.execute("DROP TABLE old_items")
    connection.execute("DROP TABLE records")


class Version1Transaction(Transaction):
    """Reads and deletes in a store that cannot be migrated yet: its disk is full or read-only."""

    def collect(self) -> bool:
        query = "SELECT id FROM records WHERE expires <= ? AND owner = ?"
        if id := self._value(query, time.time(), self._owner):
            self._discard(id)
        return bool(id)

    def expired_owner(self) -> str | None:
        query = "SELECT owner FROM records WHERE expires <= ?"
        owner: str | None = self._value(query, time.time())
        return owner

    def _discard(self, id: str) -> None:
        self._sql.execute("DELETE FROM items WHERE record = ?", [id])
        self._sql.execute("DELETE FROM records WHERE id = ?", [id])
        self.has_deleted = True

    def _remove(self, place: int) -> int:
        self._sql.execute("DELETE FROM items WHERE place = ?", [place])
        return 0

    def _object(self, id: str) -> Json | None:
        query = f"SELECT body FROM records WHERE id = ? AND {VISIBLE}"
        body = self._value(query, id, self._owner, time.time())
        return self._parse(body.encode()) if body else None

    def _outputs(self, id: str) -> int:
        return int(self._value("SELECT count(*) FROM items WHERE record = ? AND is_output", id))

    def _places(self, id: str) -> list[int]:
        return self._column("SELECT place FROM items WHERE record = ? ORDER BY place", id)

    def _places_with(self, id: str, limit: int = -1) -> list[int]:
        query = "SELECT place FROM items JOIN records ON record = records.id WHERE items.id = ?"
        query += f" AND {VISIBLE} ORDER BY place LIMIT ?"
        return self._column(query, id, self._owner, time.time(), limit)

    def _entry(self, place: int) -> tuple[str, bytes]:
        query = "SELECT id, body FROM items WHERE place = ?"
        id, body = self._sql.execute(query, [place]).fetchone()
        return id, body.encode()
