"""The store's tables, and what one owner can do with them in a transaction.

A response or a conversation is an *object*, with a list of *entries*. An entry is an item's id
and a reference to its *content*, which is kept once for each owner. A conversation has entries
of its own, since it can change. The entries of responses form a tree: each points to the one
before it, and a response points to its last, so responses that begin alike share those entries.
"""

import hashlib
import json
import math
import sqlite3
import time
from collections.abc import Iterator
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.protocols.fields import Json
from tokenmill.protocols.items import new_item, page

VERSION = 2  # A change to the tables, or to the JSON in them, needs a new one and a migration.
TABLES = (
    """CREATE TABLE objects (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,  -- The SHA-256 of the API key, or empty.
        expires REAL,  -- 0 once it is deleted, until its entries have been removed.
        last INTEGER NOT NULL DEFAULT 0,  -- A response's last entry.
        outputs INTEGER NOT NULL DEFAULT 0,  -- How many of its last entries are its output.
        content INTEGER NOT NULL  -- Its own JSON, but for a response's output.
    )""",
    """CREATE TABLE entries (
        place INTEGER PRIMARY KEY,  -- It rises along every list.
        parent INTEGER,  -- In the tree of responses, where a first entry has 0.
        conversation TEXT,
        content INTEGER NOT NULL,
        owner TEXT NOT NULL,
        id TEXT NOT NULL
    )""",
    """CREATE TABLE contents (
        number INTEGER PRIMARY KEY,
        digest BLOB NOT NULL UNIQUE,  -- Of the owner and the body.
        padding BLOB NOT NULL,  -- A page of zeros, so that the body can be erased: see eraser.py.
        body BLOB NOT NULL
    )""",
    "CREATE INDEX objects_by_expiry ON objects (expires, owner)",
    "CREATE INDEX objects_by_last ON objects (last)",
    "CREATE INDEX entries_by_parent ON entries (parent, content, id) WHERE parent NOT NULL",
    "CREATE INDEX entries_by_list ON entries (conversation, id) WHERE conversation NOT NULL",
    "CREATE INDEX entries_by_content ON entries (content)",
    "CREATE INDEX entries_by_id ON entries (owner, id)",
    # A server of version 1 that checked the version just before it rose would go on to make its
    # own tables, and lower it again. It cannot index a view, so its transaction fails.
    "CREATE VIEW items AS SELECT 'see entries and contents'",
)

MAX_HISTORY_ITEMS = 50_000  # In a conversation, or in the history that a response continues.
MAX_READ_BYTES = 64_000_000  # Of the stored items that one request reads.
_VALUE_BYTES = 64  # Each value in an item counts so much more, which it takes once it is parsed.
_PAGE_BYTES = 32_000_000  # A page ends early after the item that passes this size.
# One call of `collect` removes about so much, which keeps its time and its log small.
_COLLECT_ROWS, _COLLECT_BYTES = 1000, 4_000_000
VISIBLE = "owner = ? AND (expires IS NULL OR expires > ?)"


class Transaction:
    """One owner's view of the store. `items`, `update`, `extend` and `append` check no owner."""

    def __init__(self, connection: sqlite3.Connection, owner: str, lifetime: float = 0) -> None:
        self._sql, self._owner, self._lifetime = connection, owner, lifetime
        self.bytes_read = 0
        self.has_deleted = False

    def find(self, kind: str, id: str) -> Json | None:
        found = self._object(id)
        return found if found and found["object"] == kind else None

    def get(self, kind: str, id: str) -> Json:
        if (found := self.find(kind, id)) is None:
            raise _missing(kind, id)
        return found

    def items(self, id: str) -> list[Json]:
        """The whole list: of a response, its input and then its output."""
        _check_length(len(places := self._places(id)))
        return [self._load(place, MAX_READ_BYTES) for place in places]

    def page(self, kind: str, id: str, after: str | None, limit: int, *, rising: bool) -> Json:
        """Of a response, only the input."""
        self.get(kind, id)
        places = self._places(id)
        left = places[: len(places) - self._outputs(id)]
        if after:
            start = self._place_of(after, places)
            left = [place for place in left if (place > start if rising else place < start)]
        items: list[Json] = []
        for place in (left if rising else left[::-1])[:limit]:
            if items and self.bytes_read > _PAGE_BYTES:
                break
            items.append(self._load(place))
        return page(items, has_more=len(items) < len(left))

    def item(self, id: str, conversation: str) -> Json:
        self.get("conversation", conversation)
        return self._load(self._place_of(id, self._places(conversation)))

    def followed(self, items: list[Json]) -> list[Json]:
        """With the stored item in place of each reference."""
        ids = [item["id"] for item in items if item["type"] == "item_reference"]
        places = {id: self._place_of(id) for id in dict.fromkeys(ids)}
        stored = (self._load(places[id], MAX_READ_BYTES) for id in ids)
        return [next(stored) if item["type"] == "item_reference" else item for item in items]

    def add(self, body: Json) -> None:
        expires = time.time() + self._lifetime if body["object"] == "response" else None
        self.insert(body, expires)

    def insert(self, body: Json, expires: float | None) -> None:
        """A response's output is left out, for `extend` to add."""
        query = "INSERT INTO objects (id, owner, expires, content) VALUES (?, ?, ?, ?)"
        self._sql.execute(query, [body["id"], self._owner, expires, self._object_content(body)])

    def update(self, body: Json) -> None:
        self._remove_content(self._value("SELECT content FROM objects WHERE id = ?", body["id"]))
        self._set(body["id"], content=self._object_content(body))
        self.has_deleted |= body["object"] == "conversation"  # Its old metadata.

    def inherit(self, response: str, previous: str | None) -> bool:
        """Starts a response's list with that of a finished one, if that is still there."""
        query = f"SELECT last FROM objects WHERE id = ? AND {VISIBLE}"
        if last := self._value(query, previous, self._owner, time.time()):
            self._set(response, last=last)
        return bool(last)

    def extend(self, response: str, items: list[Json], *, are_output: bool = False) -> None:
        query = "SELECT last, outputs FROM objects WHERE id = ?"
        last, outputs = self._sql.execute(query, [response]).fetchone()
        query = "SELECT place FROM entries WHERE parent = ? AND content = ? AND id = ?"
        for item in items:
            content = self._content(item | {"id": None})
            shared = self._value(query, last, content, item["id"])
            last = shared or self._enter(last, None, content, item["id"])
        self._set(response, last=last, outputs=outputs + len(items) if are_output else outputs)

    def append(self, conversation: str, items: list[Json]) -> None:
        """An item whose id the conversation already has gets a new one."""
        query = "SELECT 1 FROM entries WHERE conversation = ? AND id = ?"
        for item in items:
            if self._value(query, conversation, item["id"]):
                item["id"] = new_item(item["type"])["id"]
            self._enter(None, conversation, self._content(item | {"id": None}), item["id"])

    def add_items(self, conversation: str, items: list[Json]) -> None:
        """As `append`, but the conversation must be the owner's, and have room."""
        self.get("conversation", conversation)
        _check_length(len(self._places(conversation)) + len(items))
        self.append(conversation, items)

    def delete(self, kind: str, id: str) -> None:
        self.get(kind, id)
        self._discard(id)

    def delete_item(self, id: str, conversation: str) -> Json:
        """Returns the conversation."""
        found = self.get("conversation", conversation)
        self._remove(self._place_of(id, self._places(conversation)))
        self.has_deleted = True
        return found

    def collect(self) -> bool:
        """Removes a part of what is deleted or expired. Returns whether there may be more."""
        size = 0
        for rows, removed in enumerate(self._removals(), 1):
            self.has_deleted = True
            if rows >= _COLLECT_ROWS or (size := size + removed) >= _COLLECT_BYTES:
                return True
        return False

    def expired_owner(self) -> str | None:
        """Of all owners, one who has something to collect."""
        query = "SELECT owner FROM objects WHERE expires <= ?"
        owner: str | None = self._value(query, time.time())
        return owner

    def _discard(self, id: str) -> None:
        """Hides an object at once. `collect` then removes it."""
        self._set(id, expires=0)
        self.has_deleted = True

    def _removals(self) -> Iterator[int]:
        """Yields the bytes of each row that it removes. It may be left at any of them."""
        due = "SELECT id, last, content FROM objects WHERE expires <= ? AND owner = ?"
        needed = """SELECT 1 FROM entries WHERE parent = :last
            UNION ALL SELECT 1 FROM objects WHERE last = :last AND id != :id"""
        while row := self._sql.execute(due, [time.time(), self._owner]).fetchone():
            id, last, content = row
            self._discard(id)
            while place := self._value("SELECT place FROM entries WHERE conversation = ?", id):
                yield self._remove(place)
            while last and not self._sql.execute(needed, {"last": last, "id": id}).fetchone():
                place, last = last, self._value("SELECT parent FROM entries WHERE place = ?", last)
                self._set(id, last=last)
                yield self._remove(place)
            self._sql.execute("DELETE FROM objects WHERE id = ?", [id])
            yield self._remove_content(content)

    def _remove(self, place: int) -> int:
        """Removes an entry, and its content unless another has it. Returns the bytes of both."""
        query = "SELECT content, length(id) FROM entries WHERE place = ?"
        content, size = self._sql.execute(query, [place]).fetchone()
        self._sql.execute("DELETE FROM entries WHERE place = ?", [place])
        if not self._value("SELECT 1 FROM entries WHERE content = ?", content):
            size += self._remove_content(content)
        return int(size)

    def _remove_content(self, number: int) -> int:
        query = "SELECT length(padding) + length(body) FROM contents WHERE number = ?"
        size: int = self._value(query, number)
        self._sql.execute("DELETE FROM contents WHERE number = ?", [number])
        return size

    def _object(self, id: str) -> Json | None:
        query = (
            f"SELECT body FROM objects JOIN contents ON content = number WHERE id = ? AND {VISIBLE}"
        )
        if not (body := self._value(query, id, self._owner, time.time())):
            return None
        found = self._parse(body)
        if outputs := self._outputs(id):
            found["output"] = list(map(self._load, self._path(id, outputs)))
        return found

    def _outputs(self, id: str) -> int:
        return int(self._value("SELECT outputs FROM objects WHERE id = ?", id))

    def _places(self, id: str) -> list[int]:
        query = "SELECT place FROM entries WHERE conversation = ? ORDER BY place"
        return self._column(query, id) or self._path(id)

    def _path(self, response: str, limit: int = -1) -> list[int]:
        """The places of a response's entries, or of so many at its end."""
        query = """WITH RECURSIVE path (place) AS (
            SELECT last FROM objects WHERE id = ?
            UNION ALL SELECT parent FROM entries JOIN path USING (place) LIMIT ?
        ) SELECT place FROM path WHERE place ORDER BY place"""
        return self._column(query, response, limit)

    def _places_with(self, id: str, limit: int = -1) -> list[int]:
        query = "SELECT place FROM entries WHERE owner = ? AND id = ? ORDER BY place LIMIT ?"
        return self._column(query, self._owner, id, limit)

    def _entry(self, place: int) -> tuple[str, bytes]:
        query = "SELECT id, body FROM entries JOIN contents ON content = number WHERE place = ?"
        id, body = self._sql.execute(query, [place]).fetchone()
        return id, body

    def _place_of(self, id: str, among: list[int] | None = None) -> int:
        """Clients choose ids, so several items may have one. This is the oldest."""
        places = self._places_with(id, 1) if among is None else {*self._places_with(id)} & {*among}
        if not places:
            raise _missing("item", id)
        return min(places)

    def _load(self, place: int, limit: float = math.inf) -> Json:
        id, body = self._entry(place)
        self.bytes_read += len(id)
        return self._parse(body, limit) | {"id": id}

    def _parse(self, body: bytes, limit: float = math.inf) -> Json:
        most_values = body.count(b",") + body.count(b"[") + body.count(b"{")
        self.bytes_read += len(body) + _VALUE_BYTES * most_values
        if self.bytes_read > limit:
            raise RequestError(f"a request may read {limit:,} bytes of stored items")
        value: Json = json.loads(body)
        return value

    def _object_content(self, body: Json) -> int:
        return self._content(body | {"output": []} if "output" in body else body)

    def _content(self, value: Json) -> int:
        """The number of this content, which is added if it is new."""
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        body = text.encode(errors="surrogatepass")  # Version 1 may hold half of a pair.
        digest = hashlib.sha256(self._owner.encode() + body).digest()
        number = self._value("SELECT number FROM contents WHERE digest = ?", digest)
        row = "contents SELECT NULL, ?, zeroblob(page_size), ? FROM pragma_page_size"
        return int(number or self._insert(row, digest, body))

    def _enter(self, parent: int | None, conversation: str | None, content: int, id: str) -> int:
        row = parent, conversation, content, self._owner, id
        return self._insert("entries VALUES (NULL, ?, ?, ?, ?, ?)", *row)

    def _insert(self, row: str, *values: object) -> int:
        return self._sql.execute(f"INSERT INTO {row}", values).lastrowid or 0

    def _set(self, id: str, **columns: object) -> None:
        names = ", ".join(f"{name} = ?" for name in columns)
        self._sql.execute(f"UPDATE objects SET {names} WHERE id = ?", [*columns.values(), id])

    def _value(self, query: str, *values: object) -> Any:
        row = self._sql.execute(f"{query} LIMIT 1", values).fetchone()
        return row and row[0]

    def _column(self, query: str, *values: object) -> list[int]:
        return [value for [value] in self._sql.execute(query, values)]


def _check_length(items: int) -> None:
    if items > MAX_HISTORY_ITEMS:
        raise RequestError(f"a conversation or a chain may have {MAX_HISTORY_ITEMS:,} items")


def _missing(kind: str, id: str) -> RequestError:
    return RequestError(f"there is no {kind} {id[:99]!r}", code="not_found")
