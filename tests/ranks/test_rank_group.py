"""Ranks' processes with no model, which start quickly, since they never import torch."""

import random
import signal
import subprocess
import sys

import psutil
import pytest
from support import wait_for
from support.rank_processes import ranks_of

from tokenmill.backends.interface import DeviceFault, Span
from tokenmill.errors import SetupError
from tokenmill.options import Options
from tokenmill.ranks import heartbeats
from tokenmill.ranks.backend import ShardedBackend
from tokenmill.ranks.group import RankGroup, encode
from tokenmill.ranks.local import LocalLauncher
from tokenmill.ranks.tables import TableReceiver, TableSender


class Running:
    """Code that a rank runs as it reads its call."""

    def __init__(self, code):
        self._code = code

    def __reduce__(self):
        return exec, (f"import ctypes, os, time\n{self._code}", {})


def running(code):
    return encode("update_adapters", {}, [Running(code)])


@pytest.fixture
def group():
    group = RankGroup(LocalLauncher(Options("", device="cpu", tensor_parallel_size=2)))
    group.call(running(""))
    yield group
    group.close()
    assert not ranks_of()


def test_a_rank_that_dies_in_a_step_ends_it_and_the_others(group):
    with pytest.raises(DeviceFault, match="rank 1 has died"):
        group.step({0: running("time.sleep(600)"), 1: running("os._exit(1)")})
    wait_for(lambda: not ranks_of())


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("os._exit(1)", "has died"),
        ("from tokenmill.ranks.channel import PeerLost\nraise PeerLost('no route')", "no route"),
    ],
    ids=["dead", "out of reach"],
)
def test_the_loss_of_a_rank_in_the_warm_up_refuses_the_start(group, code, cause):
    backend = ShardedBackend(group, 2, [[1], [1]], False, None)
    with pytest.raises(SetupError, match=rf"the model did not load, since rank \d .*{cause}"):
        backend.allocate([Running(code)])
    assert not ranks_of()


def test_a_rank_that_stops_while_idle_is_found(group, monkeypatch):
    ranks_of()[0].send_signal(signal.SIGSTOP)
    monitor = heartbeats.HeartbeatMonitor
    monkeypatch.setattr(monitor, "problem", hurried(monitor.problem))
    wait_for(lambda: group.fault == "rank 0 has hung: its heartbeats have stopped")
    wait_for(lambda: not ranks_of())


def hurried(problem):
    """Only rank 0's seconds pass faster, so a busy machine cannot make the other seem hung."""
    return lambda self, number: [problem(self, number) for _ in range(1 if number else 10)][-1]


def test_a_step_on_which_no_rank_works_has_hung(group, monkeypatch):
    monkeypatch.setattr(heartbeats, "_STUCK_SECONDS", 1)
    with pytest.raises(DeviceFault, match="a step has hung"):
        group.step({0: running(""), 1: running("time.sleep(600)")})


@pytest.mark.slow
def test_a_long_load_or_step_is_no_hang(group, monkeypatch):
    monkeypatch.setattr(heartbeats, "_STUCK_SECONDS", 2)
    group.call({0: running("ctypes.PyDLL(None).sleep(7)")})  # It keeps the GIL.
    group.step({0: running(""), 1: running("for _ in range(500): time.sleep(0.01)")})
    assert not group.fault


ENGINE = """
from tokenmill.options import Options
from tokenmill.ranks.group import RankGroup
from tokenmill.ranks.local import LocalLauncher
group = RankGroup(LocalLauncher(Options("", device="cpu", tensor_parallel_size=2)))
print(flush=True)
input()
"""


def test_ranks_end_with_an_engine_that_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ENGINE], **pipes) as engine:
        engine.stdout.readline()
        first, second = ranks_of(engine.pid)
        engine.kill()

    def has_ended(rank):
        try:
            return rank.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: has_ended(first) and has_ended(second))


def test_block_tables_arrive_whole_however_they_change():
    chance, sender, receiver = random.Random(0), TableSender(), TableReceiver()
    tables = [[] for _ in range(5)]
    for _ in range(300):
        for table in tables:
            if chance.random() < 0.2:
                del table[chance.randint(0, len(table)) :]
            table += chance.choices(range(4), k=chance.randrange(3))
        spans = [Span(0, 1, table) for table in chance.choices(tables, k=4)]
        assert receiver.unpack(sender.pack(spans)) == spans

    [before] = receiver.unpack(sender.pack(spans[:1]))
    spans[0].blocks.append(9)
    [sent] = sender.pack(spans[:1])
    assert sent.span.blocks == [9] and receiver.unpack([sent])[0].blocks is before.blocks
