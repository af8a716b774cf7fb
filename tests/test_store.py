"""What is stored survives a kill, a full disk and an upgrade."""

import asyncio
import contextlib
import functools
import random
import resource
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import openai
import pytest
from stage import staged, wait_for
from support import refusal, serving

from tokenmill.server.store import Shelf, Store


def connect(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_a_kill_under_load(tiny, tmp_path):
    responses, items, flag = [], [], f"--state-dir={tmp_path / 'state'}"

    def load(client, conversation, stream):
        with contextlib.suppress(openai.APIError, httpx2.HTTPError):
            while True:
                reply = client.responses.create(
                    model="", input="Hi", max_output_tokens=4, stream=stream
                )
                responses.extend(
                    [
                        e.response
                        for e in reply
                        if e.type in ("response.completed", "response.incomplete")
                    ]
                    if stream
                    else [reply]
                )
                items.extend(
                    client.conversations.items.create(
                        conversation, items=[{"role": "user", "content": "a"}]
                    ).data
                )

    with serving(tiny, flag, "--threads=1") as (url, process), ThreadPoolExecutor(6) as pool:
        conversation = connect(url).conversations.create().id
        workers = [pool.submit(load, connect(url), conversation, n % 2 == 0) for n in range(6)]
        wait_for(lambda: len(responses) > 60 or any(worker.done() for worker in workers))
        fields = {"input": "Hi", "background": True, "extra_body": {"ignore_eos": True}}
        unfinished = connect(url).responses.create(model="", **fields).id
        process.kill()
    assert len(responses) > 60
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}

    with serving(tiny, flag) as (url, process):
        client = connect(url)
        assert [client.responses.retrieve(response.id) for response in responses] == responses
        kept = list(client.conversations.items.list(conversation))
        assert all(item in kept for item in items)
        assert client.responses.retrieve(unfinished).status in ("failed", "incomplete")
        process.terminate()
        assert process.wait(60) == 0
    assert [path.name for path in (tmp_path / "state").iterdir()] == ["state.sqlite"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux limits another process")
def test_a_full_disk(tiny, tmp_path):
    with serving(tiny, f"--state-dir={tmp_path}") as (url, process):
        client, request = connect(url), {"model": "", "input": "Hi", "max_output_tokens": 2}
        before = client.responses.create(**request)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        with pytest.raises(openai.APIStatusError, match="disk") as caught:
            client.responses.create(**request)
        assert caught.value.status_code == 507
        assert (
            "disk"
            in list(client.responses.create(**request, stream=True))[-1].response.error.message
        )
        assert client.responses.retrieve(before.id) == before
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        client.responses.create(**request, previous_response_id=before.id)


def test_a_newer_store_is_refused_untouched(tiny, tmp_path):
    path = tmp_path / "state.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA user_version = 2")
    before = path.read_bytes()
    assert "a newer tokenmill" in refusal(tiny, f"--state-dir={tmp_path}")
    assert path.read_bytes() == before


def test_a_response_expires_and_a_conversation_does_not(tmp_path, monkeypatch):
    def run(work):
        return asyncio.run(Store(tmp_path, days=1).run("", work))

    kinds, later = ("response", "conversation"), time.time() + 86_500
    run(lambda shelf: [shelf.add({"id": kind, "object": kind}) for kind in kinds])
    assert run(lambda shelf: shelf.find("response", "response"))
    monkeypatch.setattr(time, "time", lambda: later)
    assert run(lambda shelf: [bool(shelf.find(kind, kind)) for kind in kinds]) == [False, True]
    run(lambda shelf: shelf.add({"id": "response", "object": "response"}))  # The old row has gone.


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def test_deleted_text_has_left_the_disk_when_the_reply_comes(puppet_folder, tmp_path):
    def said(text):
        return [{"role": "user", "content": text}]

    with staged(puppet_folder, state_dir=tmp_path) as stage:
        responses, conversations = stage.openai.responses, stage.openai.conversations
        response = responses.create(model="m", input="one-text", max_output_tokens=16).id
        id = conversations.create(items=said("two-text"), metadata={"a": "three-text"}).id
        [item] = conversations.items.create(id, items=said("four-text")).data
        for text, delete in [
            (b"one-text", lambda: responses.delete(response)),
            (b"four-text", lambda: conversations.items.delete(item.id, conversation_id=id)),
            (b"three-text", lambda: conversations.update(id, metadata={})),
            (b"two-text", lambda: conversations.delete(id)),
        ]:
            assert text in on_disk(tmp_path)
            delete()
            assert text not in on_disk(tmp_path)


def fill_and_thin(store, rounds):
    """Yields a pattern for each deleted record's text. Deleting moves others between pages."""
    dice, kept = random.Random(2), []

    def add(shelf):
        texts = [f"<{number}> " * dice.choice([3, 20, 60, 150]) for _ in range(4)]
        shelf.add({"id": str(number), "object": "response", "text": texts[0]})
        shelf.append(str(number), [{"id": str(n), "text": one} for n, one in enumerate(texts)])

    for number in range(rounds):
        if kept and dice.random() < 0.45:
            gone = kept.pop(dice.randrange(len(kept)))
            asyncio.run(store.run("", functools.partial(Shelf.delete, id=str(gone))))
            yield b"<%d>" % gone
        else:
            asyncio.run(store.run("", add))
            kept.append(number)


def test_no_piece_stays_in_a_page_that_a_row_has_moved_out_of(tmp_path):
    for text in fill_and_thin(Store(tmp_path, 1), 400):
        assert text not in on_disk(tmp_path)


def test_a_large_store_is_rewritten_in_a_lull(tmp_path, monkeypatch):
    def free_pages():
        with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite")) as connection:
            return connection.execute("PRAGMA freelist_count").fetchone()[0]

    store, record = (
        Store(tmp_path, 1),
        {"id": "a", "object": "response", "text": "old " * 3_000_000},
    )
    monkeypatch.setattr("tokenmill.server.eraser._QUIET_SECONDS", 1000)
    asyncio.run(store.run("", lambda shelf: shelf.add(record)))
    asyncio.run(store.run("", lambda shelf: shelf.delete("a")))
    assert b"old old" not in on_disk(tmp_path) and free_pages()
    monkeypatch.setattr("tokenmill.server.eraser._QUIET_SECONDS", 0)
    wait_for(lambda: not free_pages())


def test_expired_text_leaves_the_disk_with_no_request_and_after_a_readers_end(tmp_path):
    record = {"id": "a", "object": "response", "text": "old-text"}
    asyncio.run(Store(tmp_path, 1).run("", lambda shelf: shelf.add(record)))
    with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite")) as other:
        with other:
            other.execute("UPDATE records SET expires = ?", [time.time() + 0.1])
        other.execute("BEGIN")
        other.execute("SELECT * FROM records").fetchall()
        with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite")) as watcher:
            wait_for(lambda: not watcher.execute("SELECT * FROM records").fetchall())
        other.rollback()
        wait_for(lambda: b"old-text" not in on_disk(tmp_path))


def test_a_store_of_version_1_opens_whole(puppet_folder, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite")) as connection:
        connection.executescript(Path(__file__).with_name("store_v1.sql").read_text())
        ids = dict(connection.execute("SELECT substr(id, 1, 4), id FROM records"))
    with staged(puppet_folder, state_dir=tmp_path, api_keys=["a"]) as stage:
        client = stage.openai
        response = client.responses.retrieve(ids["resp"])
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
        assert client.conversations.retrieve(ids["conv"]).metadata == {"topic": "été"}
        assert len(list(client.conversations.items.list(ids["conv"]))) == 5
        client.responses.create(model="m", input="And?", previous_response_id=response.id)
        assert all(text in stage.puppet.prompt for text in ("Hello.", "Weather?", "So.", "Oslo"))
