"""The instruction set, the threads and the memory that the kernels run on."""

import contextlib
import functools
import logging
import math
import mmap
import os
import threading
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.native import _kernels, numa
from tokenmill.errors import SetupError
from tokenmill.host import ceil_div, processor
from tokenmill.options import format_size

logger = logging.getLogger(__name__)
Scalar = TypeVar("Scalar", bound=np.generic)
Words = NDArray[np.uint32]
_EARLY_WORDS = 16 << 20  # At a time. Between two pieces, the thread waits for the GIL.


def instruction_set() -> str:
    """The fastest set that passes the start-up check. TOKENMILL_ISA names the fastest to try."""
    usable = _kernels.instruction_sets()
    name = os.environ.get("TOKENMILL_ISA") or usable[-1]
    if name not in usable:
        raise SetupError(f"TOKENMILL_ISA={name} cannot run here; use one of {', '.join(usable)}")
    return next(filter(_has_the_same_bits, usable[usable.index(name) :: -1]))


@functools.cache
def _has_the_same_bits(name: str) -> bool:
    if _kernels.self_check(name) == _kernels.self_check("portable"):
        return True
    logger.warning(
        f"the {name} kernels give other bits than the portable ones on this {processor()}, "
        "so slower ones will run; please report it"
    )
    return False


@functools.cache
def _pool(threads: int, process: int) -> _kernels.Pool:
    """Models share a pool. A forked child has none of its parent's threads."""
    pool = _kernels.Pool(threads)
    if nodes := numa.thread_nodes(threads):
        numa.pin(pool, nodes)
    return pool


def open_machine(threads: int) -> _kernels.Machine:
    _kernels.report_bus_errors()
    return _kernels.Machine(instruction_set(), _pool(threads, os.getpid()))


def padded(width: int) -> int:
    return ceil_div(width, _kernels.PANEL) * _kernels.PANEL


def zeros(shape: tuple[int, ...], dtype: type[Scalar]) -> NDArray[Scalar]:
    """An aligned array that takes memory only as it is written, on huge pages where possible."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size + numa.HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise SetupError(
            f"the system refused {format_size(size)} of memory; lower --memory or raise its limit"
        ) from error
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not every build.
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % numa.HUGE_PAGE
    return whole[start : start + size].view(dtype).reshape(shape)


class EarlyZeros:
    """`zeros` whose pages a thread maps until they are taken.

    On a virtual machine, mapping takes longer than packing weights into them.
    """

    def __init__(self, size: int) -> None:
        self._words, self._is_taken = zeros((size // 4,), np.uint32), False
        self._thread = threading.Thread(target=self._touch, name="tokenmill-map", daemon=True)
        self._thread.start()

    def take(self) -> Words:
        self._is_taken = True
        self._thread.join()
        return self._words

    def _touch(self) -> None:
        for at in range(0, len(self._words), _EARLY_WORDS):
            if not self._is_taken:
                self._words[at : at + _EARLY_WORDS : mmap.PAGESIZE // 4] = 0
