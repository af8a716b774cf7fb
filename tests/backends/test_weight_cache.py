"""The cache of packed weights: its drafts, its locks and its limit."""

import errno
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from support import wait_for

from tokenmill import SetupError
from tokenmill.backends.native import weight_cache

SIZE = 100_000


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path))
    return tmp_path / "weights"


def cached(name, build=lambda words: words.fill(7), recipe="", size=SIZE):
    return weight_cache.cached([], name, recipe, size, build)


def names(folder):
    return {file.name.partition("-")[2] for file in folder.iterdir()}


def interrupted(words):
    words[0] = 5
    raise KeyboardInterrupt


def test_the_least_recently_used_goes_unless_it_is_mapped(folder, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE_SIZE", "350kB")
    mapped = cached("a")
    for name in "bcbd":
        cached(name)
    assert names(folder) == {"a", "b", "d"}
    del mapped
    cached("large", size=4 * SIZE)
    assert names(folder) == {"large"}


def test_nothing_is_evicted_in_vain_nor_any_file_of_the_users(folder, monkeypatch):
    cached("a")
    (folder / "my-notes").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        cached("b", size=2 * SIZE)
    assert names(folder) == {"a", "b", "notes"}
    monkeypatch.setenv("TOKENMILL_CACHE_SIZE", "0")
    cached("c")
    assert names(folder) == {"c", "notes"}


def test_a_bad_limit_is_refused(monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE_SIZE", "lots")
    with pytest.raises(SetupError, match="TOKENMILL_CACHE_SIZE must be a size"):
        cached("a")


@pytest.mark.parametrize(("recipe", "first"), [("", 5), ("another", 0)])
def test_an_interrupted_draft_serves_only_its_own_recipe(folder, recipe, first):
    with pytest.raises(KeyboardInterrupt):
        cached("a", interrupted)
    assert names(folder) == {"a.draft"}
    assert cached("a", lambda words: None, recipe)[0][0] == first
    assert names(folder) == {"a"}


def test_a_second_start_waits_for_the_first(folder, caplog):
    caplog.set_level("INFO")
    building = threading.Event()

    def build(words):
        building.set()
        wait_for(lambda: "waiting for the process" in caplog.text)
        words.fill(3)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(cached, "a", build)
        building.wait()
        assert cached("a")[1] == first.result()[1]
    assert names(folder) == {"a"}


def test_only_a_file_that_was_touched_is_read_through(folder, monkeypatch):
    digest, reads, read = cached("a")[1], [], weight_cache._digest
    monkeypatch.setattr(weight_cache, "_digest", lambda *given: reads.append(1) or read(*given))
    assert (cached("a", None)[1], reads) == (digest, [])
    next(folder.iterdir()).touch()
    for _ in range(2):
        assert (cached("a", None)[1], reads) == (digest, [1])


def test_a_full_disk_is_found_before_anything_is_packed(folder, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(SetupError, match=f"cannot write 0.1 MB to {folder} .No space left"):
        weight_cache.cached([], "a", "", SIZE, interrupted, must_map=True)
    assert cached("a")[0].min() == 7
    assert not names(folder)


def test_a_system_without_fallocate_reserves_by_writing(monkeypatch):
    digest = cached("a")[1]
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    assert cached("b")[1] == cached("b", None)[1] == digest


def test_a_source_that_cannot_be_read_is_not_blamed_on_the_cache(folder):
    with pytest.raises(SetupError, match=r"cannot pack the weights.*gone"):
        cached("a", lambda words: (folder / "gone").read_bytes())
    assert not names(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_what_has_been_packed_leaves_memory(folder):
    def build(words):
        words.fill(7)
        maps = psutil.Process().memory_maps
        wait_for(lambda: [one.rss for one in maps() if str(folder) in one.path] == [0])

    assert cached("a", build)[0].min() == 7
