"""The processor's read bandwidth and peak multiply-add rate."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from tokenmill import host
from tokenmill.backends.native.machine import instruction_set, open_machine, zeros
from tokenmill.estimate.limit import Rates

_PROBE_SECONDS = 0.4


class CpuProbe:
    rehearse = False

    def __init__(self, threads: int) -> None:
        self.kind = instruction_set()
        self.name = f"{self.kind} on {threads} threads"
        self._machine, self._threads = open_machine(threads), threads
        # Far larger than any cache, and written once so that its pages are real.
        self._words = zeros((min(1 << 30, host.free_memory() // 4) // 4,), np.uint32)
        self._words.fill(1)

    def measure(self) -> Rates:
        def read() -> float:
            self._machine.read_memory(self._words)
            return self._words.nbytes

        multiply = partial(self._machine.multiply_add, 256 * min(self._threads, 255))
        return Rates(_best(read), _best(partial(multiply, 16)), _best(partial(multiply, 8)))


def _best(work: Callable[[], float]) -> float:
    rates, began = [], time.perf_counter()
    while (start := time.perf_counter()) < began + _PROBE_SECONDS:
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)
