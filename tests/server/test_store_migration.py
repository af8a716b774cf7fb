"""A store of version 1 reads back the same: migrated, killed meanwhile, or with no room to be."""

import asyncio
import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import httpx2
import openai
import pytest
from support.app_fixture import serve_scripted, wait_for
from support.stores import connect, on_disk, opened, said, small_disk

from tokenmill.server.store import Store

DUMP = (Path(__file__).parents[1] / "store_v1.sql").read_text()
KEY = {"authorization": "Bearer a"}


def write_version_1(folder):
    with opened(folder) as connection:
        connection.executescript(f"PRAGMA journal_mode = WAL; {DUMP}")


def dumped(query, *values):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(DUMP)
        return [json.loads(body) for [body] in connection.execute(query, values)]


CONVERSATION, RESPONSE = dumped("SELECT body FROM records ORDER BY id")
ITEMS = "SELECT body FROM items WHERE record = ? AND is_output <= ? ORDER BY place"


def version(folder):
    with opened(folder) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def check_every_route(url):
    def get(path, **query):
        return http.get(path, params=query).raise_for_status().json()

    response, talk = f"/responses/{RESPONSE['id']}", f"/conversations/{CONVERSATION['id']}"
    with httpx2.Client(base_url=f"{url}/v1", headers=KEY) as http:
        assert json.dumps([get(response), get(talk)]) == json.dumps([RESPONSE, CONVERSATION])
        for path, record in (f"{response}/input_items", RESPONSE), (f"{talk}/items", CONVERSATION):
            items = dumped(ITEMS, record["id"], False)
            for order, expected in ("asc", items), ("desc", items[::-1]):
                assert json.dumps(get(path, order=order)["data"]) == json.dumps(expected)
                page = get(path, order=order, after=expected[0]["id"], limit=1)
                assert (page["data"], page["has_more"]) == (expected[1:2], len(items) > 2)
            assert http.get(path, headers={"authorization": "Bearer b"}).status_code == 404
        assert [get(f"{talk}/items/{item['id']}") for item in items] == items


def test_it_reads_back_route_by_route_and_a_running_older_server_cannot_write(
    scripted_folder, tmp_path
):
    write_version_1(tmp_path)
    with opened(tmp_path) as older:
        older.execute("SELECT * FROM records").fetchall()
        with serve_scripted(
            scripted_folder, state_dir=tmp_path, api_keys=["a", "b"]
        ) as scripted_app:
            client = scripted_app.openai
            client.responses.create(model="m", input="And?", previous_response_id=RESPONSE["id"])
            assert all(
                text in scripted_app.model.prompt for text in ("Hello.", "Weather?", "So.", "Oslo")
            )
            assert version(tmp_path) == 2
            check_every_route(scripted_app.http.base_url)
        for statement in (
            "INSERT INTO records VALUES ('a', '', NULL, '{}')",
            "CREATE INDEX IF NOT EXISTS items_by_record ON items (record, place)",  # As it opens.
        ):
            with pytest.raises(sqlite3.OperationalError):
                older.execute(statement)
        older.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert on_disk(tmp_path).count(b"Weather?") == 1


# Each child migrates a copy, and is killed a few SQL statements later than the one before.
KILLER = """
import itertools, os, pathlib, shutil, signal, sqlite3, sys
from tokenmill.server.state.database import Database

def connect(*arguments, real=sqlite3.connect, **options):
    statements, connection = itertools.count(), real(*arguments, **options)
    connection.execute("PRAGMA cache_size = 1")  # So that unfinished work reaches the log.
    connection.set_trace_callback(
        lambda _: next(statements) == last and os.kill(os.getpid(), signal.SIGKILL)
    )
    return connection

sqlite3.connect, root = connect, pathlib.Path(sys.argv[1])
for last in itertools.count(0, 5):
    folder = shutil.copytree(root / "original", root / str(last))
    if not os.fork():
        Database(folder / "state.sqlite").upgrade()
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
        break
"""


def test_a_kill_during_the_migration_loses_nothing(tmp_path):
    def read(transaction):
        transaction.add({"id": "new", "object": "conversation"})
        return [
            (transaction.get(one["object"], one["id"]), transaction.items(one["id"]))
            for one in records
        ]

    (tmp_path / "original").mkdir()
    write_version_1(tmp_path / "original")
    subprocess.run([sys.executable, "-c", KILLER, tmp_path], check=True, timeout=120)
    records, folders = (CONVERSATION, RESPONSE), list(tmp_path.glob("[0-9]*"))
    [owner] = dumped("SELECT DISTINCT json_quote(owner) FROM records")
    expected = [(one, dumped(ITEMS, one["id"], True)) for one in records]
    assert sum((one / "state.sqlite-wal").stat().st_size > 0 for one in tmp_path.glob("[2-9]?")) > 5
    assert {version(folder) for folder in folders} == {1, 2}
    for folder in folders:
        assert asyncio.run(Store(folder, 1).write(owner, read)) == expected
        shutil.rmtree(folder, ignore_errors=True)  # Its sweeper may be writing.


def test_with_no_room_to_migrate_it_is_read_and_deleted_from(tiny, tmp_path_factory):
    write_version_1(original := tmp_path_factory.mktemp("original"))
    with small_disk(tmp_path_factory.mktemp("disk")) as disk:
        shutil.copy(original / "state.sqlite", disk.files)
        disk.fill()
        with disk.serving(tiny, "--api-key=a", "--api-key=b") as (url, process):
            client = connect(url)
            check_every_route(url)
            with (disk.files / "filler").open("ab") as filler:
                filler.truncate(filler.tell() - 90_000)  # The migration starts, and runs out.
            for _ in range(2):
                with pytest.raises(openai.APIStatusError, match="disk"):
                    client.conversations.create()
            wait_for(lambda: "disk is full" in "".join(process.log))
            check_every_route(url)
            client.responses.delete(RESPONSE["id"])
            assert RESPONSE["id"].encode() not in on_disk(disk.files)
            disk.free()
            client.conversations.items.create(CONVERSATION["id"], items=said("More"))
            assert len(list(client.conversations.items.list(CONVERSATION["id"]))) == 6
