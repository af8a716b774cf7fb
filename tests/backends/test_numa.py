"""Cores and NUMA nodes, on described machines."""

import os
import sys

import numpy as np
import psutil
import pytest
from support import ids, run

from tokenmill import LLM, host
from tokenmill.backends.native import _kernels, numa
from tokenmill.backends.native.machine import zeros

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells its topology")


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Each has four cores, and processors n and n + 8 share one."""
    for cpu in range(16):
        (topology := tmp_path / f"cpu/cpu{cpu}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
        (tmp_path / f"node/node{cpu % 8 // 4}/cpu{cpu}").mkdir(parents=True)
    monkeypatch.setattr(host, "SYSTEM", tmp_path)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))


@pytest.mark.parametrize(("mask", "cores"), [(range(16), 8), ([0, 8], 1), ([0, 1, 9], 2)])
def test_a_thread_for_each_physical_core(two_sockets, monkeypatch, mask, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask))
    assert host.usable_cores() == cores


def test_threads_spread_only_when_one_node_is_too_small(two_sockets, monkeypatch):
    assert numa.thread_nodes(4) == []
    assert numa.thread_nodes(6) == [0, 0, 0, 1, 1, 1]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    assert numa.thread_nodes(8) == []


def test_a_worker_is_pinned_and_the_caller_is_not(monkeypatch):
    cpus, before = os.sched_getaffinity(0), {one.id for one in psutil.Process().threads()}
    monkeypatch.setattr(host, "numa_nodes", lambda: {0: {min(cpus)}, 1: {max(cpus)}})
    numa.pin(pool := _kernels.Pool(2), [0, 1])
    started = {one.id for one in psutil.Process().threads()} - before
    assert {max(cpus)} in map(os.sched_getaffinity, started), pool
    assert os.sched_getaffinity(0) == cpus


def test_each_stream_is_shared_out_in_the_order_of_the_threads(monkeypatch):
    moved = {}
    monkeypatch.setattr(_kernels, "move_pages", lambda *both: moved.update(zip(*both, strict=True)))
    matrix = zeros((16 * numa.HUGE_PAGE // 4,), np.uint32)
    numa.place(matrix, 4, [3, 3, 5, 5])
    by_huge_page = np.array(list(moved.values())).reshape(16, -1)
    assert min(moved) == matrix.ctypes.data
    assert (by_huge_page.T == [3, 3, 5, 5] * 4).all()


def test_a_node_that_refuses_costs_only_a_warning(tiny, monkeypatch, caplog):
    expected = run(LLM(tiny, threads=1), ids(9), max_tokens=4, logprobs=1, seed=1).outputs
    monkeypatch.setattr(numa, "thread_nodes", lambda threads: [999] * threads)
    assert run(LLM(tiny, threads=1), ids(9), max_tokens=4, logprobs=1, seed=1).outputs == expected
    assert "cannot move" in caplog.text
