"""Keeps each thread, and the weights that it reads, on one NUMA node."""

import mmap

import numpy as np
from numpy.typing import NDArray

from tokenmill import host
from tokenmill.backends.native import _kernels

HUGE_PAGE = 2 << 20


def thread_nodes(threads: int) -> list[int]:
    """Each thread's node. Empty where one node has cores for all, since Linux then does well."""
    if len(nodes := host.numa_nodes()) < 2:
        return []
    counts = {node: host.cores_of(cpus) for node, cpus in nodes.items()}
    if threads <= max(counts.values()):
        return []
    cores = [node for node, count in counts.items() for _ in range(count)]
    return [cores[thread * len(cores) // threads] for thread in range(threads)]


def pin(pool: _kernels.Pool, nodes: list[int]) -> None:
    """Thread 0 is the pool's caller, and stays free: threads that it starts would inherit a pin."""
    cpus = host.numa_nodes()
    for thread in range(1, len(nodes)):
        pool.pin(thread, sorted(cpus[nodes[thread]]))


def place(matrix: NDArray[np.uint32], streams: int, nodes: list[int]) -> None:
    """Moves a matrix's pages to the nodes of the threads that read them.

    A decode step cuts it into `streams` runs, and gives each thread a share of each.
    """
    start = matrix.ctypes.data
    pages = np.arange(start - start % mmap.PAGESIZE, start + matrix.nbytes, mmap.PAGESIZE)
    # A huge page moves whole, so its middle decides.
    middles = (pages - pages % HUGE_PAGE + HUGE_PAGE // 2 - start).clip(0, matrix.nbytes - 1)
    along_stream = middles * streams / matrix.nbytes % 1
    readers = (along_stream * len(nodes)).astype(int)
    _kernels.move_pages(pages.astype(np.uintp), np.array(nodes, np.int32)[readers])
