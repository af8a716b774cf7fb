"""The processor's read bandwidth and peak multiply-add rates."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tokenmill import host
from tokenmill.backends.native.machine import instruction_set, open_machine, zeros
from tokenmill.estimate.limit import Rates


class CpuProbe:
    rehearse = False

    def __init__(self, threads: int) -> None:
        self.kind = instruction_set()
        self.name = f"{self.kind} on {threads} threads"
        self._machine, self._threads = open_machine(threads), threads
        # Far larger than any cache, and written once so that its pages are real.
        self._words = zeros((min(1 << 30, host.free_memory() // 4) // 4,), np.uint32)
        self._words.fill(1)

    def measure(self, seconds: float = 1) -> Rates:
        def read() -> float:
            self._machine.read_memory(self._words)
            return self._words.nbytes

        multiply = partial(self._machine.multiply_add, 256 * min(self._threads, 255))
        multiplies = [partial(multiply, weight_bits) for weight_bits in (16, 8, 4)]
        return Rates(*mean_rates([read, *multiplies], seconds))


def mean_rates(works: Sequence[Callable[[], float]], seconds: float) -> list[float]:
    """What each function gets done in a second, on average. A call returns the amount that it did.

    They take turns, each at least once, so that all of them meet the same spells of other load.
    """
    done, spent = [0.0] * len(works), [0.0] * len(works)
    while not all(spent) or sum(spent) < seconds:
        turn, start = spent.index(min(spent)), time.perf_counter()
        done[turn] += works[turn]()
        spent[turn] += time.perf_counter() - start
    return [amount / taken for amount, taken in zip(done, spent, strict=True)]
