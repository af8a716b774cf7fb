"""Finds the processes of a sharded model's ranks."""

import contextlib

import psutil


def ranks_of(pid=None):
    """Those that run beneath a process, by default this one, in the order in which they began."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * ("tokenmill.ranks.process" in child.cmdline())
    return sorted(found, key=lambda one: (one.create_time(), one.pid))
