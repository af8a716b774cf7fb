"""What is stored takes little room, survives a kill and a full disk, and can be erased."""

import asyncio
import contextlib
import hashlib
import random
import resource
import shutil
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import httpx2
import openai
import pytest
from support import refusal, serving
from support.app_fixture import serve_scripted, wait_for
from support.stores import connect, on_disk, opened, said, small_disk

from tokenmill.errors import RequestError
from tokenmill.server.store import Store


@pytest.fixture(scope="module")
def keyed(scripted_folder, tmp_path_factory):
    """A server with two keys, whose state folder each test finds empty."""
    folder = tmp_path_factory.mktemp("state")
    with serve_scripted(scripted_folder, state_dir=folder, api_keys=["a", "b"]) as scripted_app:
        scripted_app.folder, scripted_app.other = (
            folder,
            scripted_app.openai.with_options(api_key="b"),
        )
        scripted_app.model.script = "Ok"
        yield scripted_app


@pytest.fixture
def fresh(keyed):
    shutil.rmtree(keyed.folder, ignore_errors=True)
    return keyed


def respond(client, input="Hi", **fields):
    return client.responses.create(model="m", input=input, max_output_tokens=16, **fields)


def texts(items):
    return [item.content[0].text for item in items]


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
    assert [path.name for path in (tmp_path / "state").glob("*.sqlite*")] == ["state.sqlite"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux limits another process")
def test_a_write_that_fails_is_not_acknowledged(tiny, tmp_path):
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
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA user_version = 3")
    before = path.read_bytes()
    assert "a newer tokenmill" in refusal(tiny, f"--state-dir={tmp_path}")
    assert path.read_bytes() == before


def test_a_full_or_read_only_disk_is_read_and_a_full_one_deleted_from(tiny, tmp_path):
    with small_disk(tmp_path) as disk:
        with disk.serving(tiny) as (url, process):
            api = connect(url).conversations
            first, second, kept = [api.create(items=said(f"<{n}>" * 99_000)).id for n in range(3)]
            [item] = api.items.create(kept, items=said("an-item")).data
            response = connect(url).responses.create(model="", input="a-turn", max_output_tokens=1)
            for text, delete in [
                (b"<0><0>", lambda: api.delete(first)),
                (b"an-item", lambda: api.items.delete(item.id, conversation_id=kept)),
                (b"a-turn", lambda: connect(url).responses.delete(response.id)),
            ]:
                disk.fill()
                delete()
                assert text not in on_disk(disk.files)
            process.terminate()
            process.wait(60)

        disk.fill()
        with disk.serving(tiny) as (url, process):
            api = connect(url).conversations
            with pytest.raises(openai.APIStatusError, match="disk"):
                api.create(items=said("more" * 99_000))
            disk.fill()
            api.delete(second)
            last = api.create(items=said("in the log")).id  # The deletion has made room.
        process.wait(60)

        (disk.files / "state.sqlite-shm").unlink()  # As in a backup.
        disk.make_read_only()
        with disk.serving(tiny) as (url, _):
            api = connect(url).conversations
            assert texts(api.items.list(kept)) == ["<2>" * 99_000]
            assert texts(api.items.list(last)) == ["in the log"]
            with pytest.raises(openai.APIStatusError, match="disk"):
                api.delete(kept)


@pytest.mark.parametrize("removed", ["", "state.sqlite", "state.sqlite-wal"])
def test_a_write_after_the_files_are_removed_is_on_the_disk(fresh, removed, tmp_path):
    respond(fresh.openai)
    gone = (fresh.folder / removed).rename(tmp_path / "gone")  # At once: the store also sweeps.
    gone.unlink() if removed else shutil.rmtree(gone)
    id = respond(fresh.openai, "written-after").id
    assert b"written-after" in on_disk(fresh.folder)
    assert texts(fresh.openai.responses.input_items.list(id)) == ["written-after"]


def test_a_write_during_which_the_folder_is_removed_fails(tmp_path):
    with pytest.raises(RequestError, match="store failed"):
        asyncio.run(Store(tmp_path, 1).write("", lambda _: shutil.rmtree(tmp_path)))


@pytest.mark.parametrize("kind", ["chain", "conversation"])
def test_ten_times_the_turns_take_at_most_twelve_times_the_disk(fresh, kind):
    dice, sizes = random.Random(0), []
    id = fresh.openai.conversations.create().id if kind == "conversation" else None
    for turn in range(1, 51):
        # An unknown field is stored but not shown to the model, which keeps the prompts short.
        item = {"role": "user", "content": "a", "attachment": dice.randbytes(5000).hex()}
        if kind == "chain":
            id = respond(fresh.openai, [item], previous_response_id=id).id
        else:
            respond(fresh.openai, [item], conversation=id)
        if turn in (5, 50):
            with opened(fresh.folder) as connection:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            sizes.append((fresh.folder / "state.sqlite").stat().st_size)
    assert sizes[1] <= 12 * sizes[0]
    assert sizes[1] < 2 * 50 * 10_000


def test_shared_text_stays_until_the_last_that_read_it_is_deleted(fresh):
    client, api = fresh.openai, fresh.openai.responses
    talk = client.conversations.create(items=said("root-text")).id
    first = respond(client, "first-text", conversation=talk).id
    left, right = [respond(client, f"{x}-text", previous_response_id=first).id for x in "lr"]
    client.conversations.delete(talk)
    api.delete(first)
    api.delete(left)
    counts = [on_disk(fresh.folder).count(text) for text in (b"root-t", b"first-t", b"l-text")]
    assert counts == [1, 1, 0]
    expected = ["root-text", "first-text", "Ok", "r-text"]
    items = list(api.input_items.list(right, order="asc", limit=3))
    assert texts(items) == expected
    api.delete(right)
    assert b"-text" not in on_disk(fresh.folder)
    with pytest.raises(openai.NotFoundError):
        respond(client, [{"id": items[0].id}])


def test_a_response_keeps_a_history_that_is_deleted_as_it_runs(fresh):
    api, first = fresh.openai.responses, respond(fresh.openai, "One")
    fresh.model.go.clear()
    with respond(fresh.openai, "Two", previous_response_id=first.id, stream=True) as events:
        id = next(events).response.id
        api.delete(first.id)
        fresh.model.go.set()
        assert list(events)[-1].type == "response.completed"
    assert texts(api.input_items.list(id, order="asc")) == ["One", "Ok", "Two"]


def test_keys_share_nothing_even_with_the_same_text_and_ids(fresh):
    item = {"id": "msg_1", "role": "user", "content": "same-text"}
    mine = respond(fresh.openai, [item]).id
    with pytest.raises(openai.NotFoundError):
        respond(fresh.other, [{"id": "msg_1"}])
    theirs = respond(fresh.other, [item]).id
    for route in "retrieve", "delete", "cancel":
        with pytest.raises(openai.NotFoundError):
            getattr(fresh.other.responses, route)(mine)
    fresh.openai.responses.delete(mine)
    with pytest.raises(openai.NotFoundError):
        respond(fresh.openai, [{"id": "msg_1"}])
    assert texts(fresh.other.responses.input_items.list(theirs)) == ["same-text"]


def test_what_one_request_reads_is_bounded(fresh, monkeypatch):
    api, limits = fresh.openai.conversations, "tokenmill.server.state.transaction"
    id = api.create(items=said("a" * 500) * 4).id
    monkeypatch.setattr(f"{limits}._PAGE_BYTES", 2000)
    page = api.items.list(id)
    assert (len(page.data), page.has_more, len(list(page))) == (2, True, 4)
    monkeypatch.setattr(f"{limits}.MAX_READ_BYTES", 2000)
    with pytest.raises(openai.BadRequestError, match="2,000 bytes"):
        respond(fresh.openai, conversation=id)
    monkeypatch.setattr(f"{limits}.MAX_HISTORY_ITEMS", 4)
    with pytest.raises(openai.BadRequestError, match="4 items"):
        api.items.create(id, items=said("b"))


def test_what_is_read_counts_against_the_servers_memory(fresh, monkeypatch):
    api = fresh.openai.conversations
    id = api.create(items=[{"role": "user", "content": "a", "more": [{}] * 20_000}]).id
    monkeypatch.setattr(memory := fresh.app.state.serving.memory, "size", 1)
    [item], held = api.items.list(id), contextlib.ExitStack()
    with held:
        memory.take(hashlib.sha256(b"a").hexdigest(), 10, held)
        for read in (
            lambda: api.items.list(id),
            lambda: api.create(items=[{"id": item.id}]),
            lambda: respond(fresh.openai, conversation=id),
        ):
            with pytest.raises(openai.RateLimitError, match="--max-open-bytes"):
                read()


def test_the_events_of_ended_background_responses_are_bounded(fresh, monkeypatch):
    monkeypatch.setattr("tokenmill.server.routes.responses._FOLLOW_BYTES", 100_000)
    small, large = [
        list(respond(fresh.openai, background=True, stream=True, **fields))[-1].response.id
        for fields in ({}, {"text": {"unused": "a" * 50_000}})
    ]
    assert list(fresh.openai.responses.retrieve(small, stream=True))
    with pytest.raises(openai.BadRequestError, match="whose events it still has"):
        fresh.openai.responses.retrieve(large, stream=True)


def test_a_key_waits_for_one_transaction_of_another(tmp_path):
    store, order, queued = Store(tmp_path, 1), [], threading.Event()

    async def run():
        def ask(owner):
            return store.write(owner, lambda _: order.append(queued.wait(60) and owner))

        all_done = asyncio.gather(*map(ask, "aaaab"))
        await asyncio.sleep(0)
        queued.set()
        await all_done

    asyncio.run(run())
    assert "".join(order) == "abaaa"


def test_a_key_rests_after_a_long_transaction_only_if_another_waited(tmp_path, monkeypatch):
    async def rest(seconds):
        rests.append(seconds)

    async def run(owners):
        await asyncio.gather(*(store.read(one, lambda _: time.sleep(0.06)) for one in owners))

    store, rests = Store(tmp_path, 1), []
    monkeypatch.setattr(
        "tokenmill.server.store.asyncio", Mock(wraps=asyncio, sleep=rest, Lock=asyncio.Lock)
    )
    asyncio.run(run("aa"))
    assert not rests
    asyncio.run(run("ab"))
    assert rests[0] >= 0.06


def add(store, id, *texts, kind="response"):
    def work(transaction):
        transaction.add({"id": id, "object": kind, "text": texts[0]})
        items = [{"id": str(n), "text": text} for n, text in enumerate(texts)]
        (transaction.extend if kind == "response" else transaction.append)(id, items)

    asyncio.run(store.write("", work))


def deletion(store, id, kind="response"):
    return store.delete("", lambda transaction: transaction.delete(kind, id))


@pytest.mark.parametrize("kind", ["response", "conversation"])
def test_a_large_deletion_lets_other_keys_in(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("tokenmill.server.state.transaction._COLLECT_ROWS", 10)
    monkeypatch.setattr("tokenmill.server.store.Store._start_sweeping", lambda _: None)
    add(store := Store(tmp_path, 1), "a", *(f"part-{n}" for n in range(100)), kind=kind)

    async def run():
        deleting, turns = asyncio.create_task(deletion(store, "a", kind)), 0
        while not deleting.done():
            turns += await store.read("other", lambda _: 1)
        return turns

    assert asyncio.run(run()) >= 10
    assert b"part-" not in on_disk(tmp_path)


def test_a_response_expires_and_a_conversation_does_not(tmp_path, monkeypatch):
    def found():
        return [bool(asyncio.run(store.read("", lambda t, k=k: t.find(k, k)))) for k in kinds]

    store, kinds, later = Store(tmp_path, 1), ("response", "conversation"), time.time() + 86_500
    for kind in kinds:
        add(store, kind, "shared-text", f"{kind}-text", kind=kind)
    assert found() == [True, True]
    monkeypatch.setattr(time, "time", lambda: later)
    assert found() == [False, True]
    wait_for(lambda: b"response-text" not in on_disk(tmp_path))
    assert len(asyncio.run(store.read("", lambda t: t.items("conversation")))) == 2


def test_deleted_text_has_left_the_disk_when_the_reply_comes(fresh):
    responses, conversations = fresh.openai.responses, fresh.openai.conversations
    response = respond(fresh.openai, "one-text").id
    id = conversations.create(items=said("two-text"), metadata={"a": "three-text"}).id
    [item] = conversations.items.create(id, items=said("four-text")).data
    for text, delete in [
        (b"one-text", lambda: responses.delete(response)),
        (b"four-text", lambda: conversations.items.delete(item.id, conversation_id=id)),
        (b"three-text", lambda: conversations.update(id, metadata={})),
        (b"two-text", lambda: conversations.delete(id)),
    ]:
        assert text in on_disk(fresh.folder)
        delete()
        assert text not in on_disk(fresh.folder)


def test_no_piece_of_text_stays_in_a_store_that_is_never_rewritten(tmp_path, monkeypatch):
    """Deleting moves other rows between pages. Without padding, this seed leaves a piece."""
    monkeypatch.setattr("tokenmill.server.state.eraser.Eraser._vacuum", lambda _: None)
    store, dice, kept = Store(tmp_path, 1), random.Random(3), []
    for number in range(220):
        if kept and dice.random() < 0.45:
            asyncio.run(deletion(store, gone := kept.pop(dice.randrange(len(kept)))))
            assert f"<{gone}>".encode() not in (tmp_path / "state.sqlite").read_bytes()
        else:
            kept.append(id := f"number {number}")
            add(store, id, *(f"<{id}> " * dice.choice([1, 2, 4, 12]) for _ in range(4)))


def test_a_large_store_is_rewritten_in_a_lull(tmp_path, monkeypatch):
    def free_pages():
        with opened(tmp_path) as connection:
            return connection.execute("PRAGMA freelist_count").fetchone()[0]

    monkeypatch.setattr("tokenmill.server.state.eraser._QUIET_SECONDS", 1000)
    add(store := Store(tmp_path, 1), "a", "old " * 1_100_000)
    asyncio.run(deletion(store, "a"))
    assert b"old old" not in on_disk(tmp_path) and free_pages()
    monkeypatch.setattr("tokenmill.server.state.eraser._QUIET_SECONDS", 0)
    wait_for(lambda: not free_pages())


def test_expired_text_leaves_the_disk_with_no_request_and_after_a_readers_end(tmp_path):
    add(Store(tmp_path, 1), "a", "old-text")
    with opened(tmp_path) as other, opened(tmp_path) as watcher:
        other.execute("UPDATE objects SET expires = ?", [time.time() + 0.1])
        other.execute("BEGIN")
        other.execute("SELECT * FROM objects").fetchall()
        wait_for(lambda: not watcher.execute("SELECT * FROM objects").fetchall())
        other.rollback()
        wait_for(lambda: b"old-text" not in on_disk(tmp_path))


def test_two_servers_agree_on_a_background_response(fresh, tiny):
    def begin(client, **fields):
        return client.responses.create(model="", input="Hi", background=True, **fields).id

    flags = f"--state-dir={fresh.folder}", "--api-key=a", "--threads=1"
    with serving(tiny, *flags) as (url, process):
        here, there = fresh.openai.responses, connect(url).responses
        try:
            fresh.model.script = lambda _: time.sleep(0.01) or " on"
            id = begin(fresh.openai)
            assert there.retrieve(id).status == "in_progress"
            with pytest.raises(openai.BadRequestError, match="not finished"):
                begin(connect(url), previous_response_id=id)
            assert there.cancel(id).status == here.retrieve(id).status == "cancelled"
            there.delete(id := begin(fresh.openai))
            wait_for(fresh.app.state.background[id].task.done)
        finally:
            fresh.model.script = "Ok"

        id = begin(connect(url), extra_body={"ignore_eos": True})
        process.send_signal(signal.SIGSTOP)
        before = here.retrieve(id).status
        process.kill()
        process.wait(60)
        assert (before, here.retrieve(id).status) == ("in_progress", "failed")
