"""What the process takes of the machine."""

import platform
import subprocess
import sys

import pytest

# Small blocks, in a cycle, and below one that stays: neither Python nor glibc frees them unasked.
PROGRAM = """
import gc, time, psutil
from tokenmill import host

gc.disable()
host._WORK_SECONDS = -1
host.return_freed_memory()
resident = lambda: psutil.Process().memory_info().rss
before, garbage = resident(), [bytearray(10_000) for _ in range(10_000)]
garbage.append(garbage)
kept = [bytearray(10_000) for _ in range(100)]
assert resident() > before + 90e6
del garbage
while resident() > before + 20e6:
    time.sleep(0.05)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc for the memory")
def test_an_idle_server_gives_back_what_its_requests_left():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=60)
