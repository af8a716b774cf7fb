"""What starts the ranks' processes, wherever they run."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from tokenmill import host

LOOPBACK = "127.0.0.1"
_GPU_RESERVE = 512 << 20  # NCCL's buffers.
_PROCESS_BYTES = 256 << 20  # Python and torch, in each rank.

# Where the ranks find each other: a file on their one machine, or the first rank's address.
Rendezvous = str | tuple[str, int]


class Site(NamedTuple):
    """Where one rank runs."""

    machine: str  # Empty for the engine's own. Otherwise a Ray node's id.
    address: str  # The machine's, at which the other ranks reach it.
    device: str
    threads: int | None  # None for its share of the machine's cores.
    free: int  # Bytes of the device's memory, before any rank has loaded.
    total: int


class Sockets(NamedTuple):
    """The connections between the engine and one rank."""

    steps: socket.socket
    blocks: socket.socket  # Other threads move blocks while a step runs.
    heartbeats: socket.socket


class Launcher(Protocol):
    """Places ranks. Its lists go by stage, and then by shard."""

    def survey(self) -> list[Site]:
        """Where they would run now. This starts none."""

    def launch(self, until: ExitStack) -> list[tuple[Site, Sockets]]:
        """Their processes end when the stack closes."""


def start_process(sockets: Sequence[socket.socket], until: ExitStack) -> subprocess.Popen[bytes]:
    """A rank, on this machine. It is a new program, so that a user's script is not run again."""
    numbers = [one.fileno() for one in sockets]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "tokenmill.ranks.process", *map(str, [os.getpid(), *numbers])],
        stdin=subprocess.DEVNULL,
        pass_fds=numbers,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        process_group=0,  # Ctrl-C is for the engine, which may go on, or finish its streams first.
    )
    until.callback(process.wait)
    until.callback(process.kill)
    return process


def measure(device: str, unstarted: int = 0) -> tuple[int, int]:
    """A device's free and total memory, less what the processes of so many ranks will take."""
    if device == "cpu":
        return host.free_memory() - unstarted * _PROCESS_BYTES, 0
    from tokenmill.backends.torch import gpu

    free, total = gpu.memory(device)
    return free - unstarted * _GPU_RESERVE, total
