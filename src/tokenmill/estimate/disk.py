"""The time that weights on disk add to a workload."""

import fcntl
import functools
import os
import sys
import tempfile
import time
from pathlib import Path

from tokenmill.backends.graph import Graph
from tokenmill.errors import SetupError
from tokenmill.estimate.limit import chosen_share
from tokenmill.estimate.workloads import Measure, Workload
from tokenmill.host import cache_folder, ceil_div

_PIECE_BYTES, _PIECES = 4 << 20, 16


def read_rate() -> float:
    """Of the weight cache's disk, in bytes a second."""
    if not (folder := cache_folder("weights")):
        raise SetupError("its weights must stay on disk, so set TOKENMILL_CACHE to a folder")
    return _read_rate(folder)


@functools.cache
def _read_rate(folder: Path) -> float:
    """From a scratch file that is kept out of the system's cache."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            if sys.platform == "darwin":
                fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
            for _ in range(_PIECES):
                file.write(os.urandom(_PIECE_BYTES))  # Some file systems compress.
            os.fsync(file.fileno())
            if sys.platform == "linux":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.seek(0)
            buffer, start = bytearray(_PIECE_BYTES), time.perf_counter()
            size = sum(file.readinto(buffer) or 0 for _ in range(_PIECES))
            return size / (time.perf_counter() - start)
    except OSError as error:
        raise SetupError(
            f"its weights must stay on disk, but {folder} cannot be written ({error.strerror}); "
            "set TOKENMILL_CACHE to another folder"
        ) from error


def expert_reads(graph: Graph, workload: Workload, measure: Measure, max_rows: int) -> float:
    """How many times the workload reads the average expert, if tokens choose evenly."""
    if not graph.routed:
        return 0
    experts = graph.routed[0].experts
    prompts = workload.prefix + workload.turns * workload.streams * workload.new
    steps = ceil_div(prompts, max_rows)
    reading = steps * chosen_share(experts, prompts / steps)
    writing = workload.turns * (workload.output - 1) * chosen_share(experts, workload.streams)
    return {"prefill": reading, "decode": writing, "whole": reading + writing}[measure]
