"""The cores, memory, GPUs and folders that this process may use, under its masks and limits."""

import atexit
import contextlib
import ctypes
import gc
import logging
import math
import os
import platform
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs
import psutil

CGROUPS = Path("/sys/fs/cgroup")
SYSTEM = Path("/sys/devices/system")
MEMBERSHIP = Path("/proc/self/cgroup")
_IDLE_SHARE = 0.1  # Of a core.
_WORK_SECONDS = 1  # Of CPU time, between one tidying of the memory and the next.


def visible_level(logger: logging.Logger) -> int:
    """For news of a long wait. Commands show INFO, but the Python API shows only warnings."""
    return logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def processor() -> str:
    name = ""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            name = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        elif found := re.search(r"model name\s*:(.*)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return name.strip() or platform.machine()


def usable_cores() -> int:
    """Physical ones: a second thread on a core shares its multipliers and its path to memory."""
    if sys.platform == "linux":
        limits = [cores_of(os.sched_getaffinity(0))]
    else:
        limits = [psutil.cpu_count(logical=False) or 1]
    for group in _groups("cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def cores_of(cpus: set[int]) -> int:
    """How many physical cores Linux's logical processors are on."""
    siblings = (_words(SYSTEM / f"cpu/cpu{cpu}/topology", "thread_siblings_list") for cpu in cpus)
    return len({"".join(words) or cpu for cpu, words in zip(cpus, siblings, strict=True)})


def numa_nodes() -> dict[int, set[int]]:
    """The usable logical processors of each node. Empty on other systems than Linux."""
    nodes: dict[int, set[int]] = {}
    for link in sorted(SYSTEM.glob("node/node*/cpu[0-9]*")):
        if (cpu := int(link.name.removeprefix("cpu"))) in os.sched_getaffinity(0):
            nodes.setdefault(int(link.parent.name.removeprefix("node")), set()).add(cpu)
    return nodes


def free_memory() -> int:
    limits = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        version_1 = "memory.limit_in_bytes", "memory.usage_in_bytes"
        match _words(group, "memory.max", "memory.current", *version_1):
            case [limit, used] if limit.isdigit():
                words = _words(group, "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                # Cached files count as used, but give way.
                files = sum(
                    int(stat.get(f"total_{name}", stat.get(name, 0)))
                    for name in ("active_file", "inactive_file")
                )
                limits.append(max(0, int(limit) - int(used) + files))
    return min(limits)


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """For imports, which make many objects and next to no garbage."""
    gc.disable()
    try:
        yield
    finally:
        freeze_objects()
        gc.enable()


def freeze_objects() -> None:
    """Hides all that exists from the collector, whose pass over torch would stall every stream."""
    gc.freeze()
    atexit.unregister(gc.unfreeze)
    atexit.register(gc.unfreeze)  # Or nanobind reports them as leaks.


def release_garbage() -> None:
    """Collects all of it, frozen or not, and gives glibc's free pages back."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        freeze_objects()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def return_freed_memory() -> None:
    """Makes a server give memory back: large blocks at once, and the rest when it falls idle.

    By default glibc keeps each thread's peak, and a failed request waits for a rare collection.
    """
    glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if glibc:
        trim_threshold, mmap_threshold = -1, -3  # From malloc.h.
        glibc.mallopt(mmap_threshold, 1 << 20)
        glibc.mallopt(trim_threshold, 4 << 20)

    def tidy() -> None:
        tidied = time.process_time()
        while True:
            before = time.process_time()
            time.sleep(1)
            if time.process_time() - before < _IDLE_SHARE and before - tidied > _WORK_SECONDS:
                gc.collect()
                if glibc:
                    glibc.malloc_trim(0)
                tidied = time.process_time()

    threading.Thread(target=tidy, name="tokenmill-memory", daemon=True).start()


def has_gpu() -> bool:
    """Asks NVIDIA's driver, since importing torch to ask would take seconds."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


def user_folder(given: str | Path | None, default: Callable[[str], str]) -> Path | None:
    """`default` is one of platformdirs' functions. None if that needs a home, and there is none."""
    try:
        return Path(given or default("tokenmill")).expanduser().absolute()
    except RuntimeError:
        return None


def cache_folder(part: str) -> Path | None:
    """A folder in our cache. None if that needs a home, and there is none."""
    folder = user_folder(os.environ.get("TOKENMILL_CACHE"), platformdirs.user_cache_dir)
    return folder and folder / part


def can_write(folder: Path) -> bool:
    """Or make it, if it is not there."""
    nearest = next(one for one in (folder, *folder.absolute().parents) if os.access(one, os.F_OK))
    return os.access(nearest, os.W_OK | os.X_OK)


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroups of either version, and their ancestors."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            yield from (CGROUPS / controllers / group for group in (path, *path.parents))


def _words(group: Path, *names: str) -> list[str]:
    files = (group / name for name in names)
    return [word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()]
