"""The least time that a workload can take, from this machine's measured rates."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenmill import host
from tokenmill.backends.graph import Graph
from tokenmill.backends.native.machine import open_machine, zeros
from tokenmill.bench.workloads import Measure, Workload

_BYTES = 2  # Of a weight, a key or a value.
_PROBE_SECONDS = 0.4


@dataclass(frozen=True)
class Rates:
    bytes: float  # Read from memory, in a second.
    operations: float  # A multiply-add is two.

    def best_of(self, other: "Rates") -> "Rates":
        return Rates(max(self.bytes, other.bytes), max(self.operations, other.operations))

    def seconds(self, bytes: float, operations: float) -> float:
        return max(bytes / self.bytes, operations / self.operations)


class Probe:
    def __init__(self, threads: int) -> None:
        self._machine, self._threads = open_machine(threads), threads
        # Far larger than any cache, and written once so that its pages are real.
        self._words = zeros((min(1 << 30, host.free_memory() // 4) // 4,), np.uint32)
        self._words.fill(1)

    def measure(self) -> Rates:
        def read() -> float:
            self._machine.read_memory(self._words)
            return self._words.nbytes

        return Rates(
            _best(read), _best(lambda: self._machine.multiply_add(256 * min(self._threads, 255)))
        )


def _best(work: Callable[[], float]) -> float:
    rates, began = [], time.perf_counter()
    while (start := time.perf_counter()) < began + _PROBE_SECONDS:
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)


def least_seconds(graph: Graph, rates: Rates, workload: Workload, measure: Measure) -> float:
    *layers, head = (matrix.outputs * matrix.inputs for matrix in graph.products)
    weights = sum(layers) + head
    # For one query against one cached token, over all layers:
    attention = sum(4 * a.heads * a.head_dim for a in graph.attentions)
    kv_bytes = sum(2 * a.kv_heads * a.head_dim * _BYTES for a in graph.attentions)
    streams, prefix = workload.streams, workload.prefix

    def prefill(start: int, count: int) -> float:
        seen = sum(range(start + 1, start + count + 1))
        return (2 * sum(layers) * count + attention * seen) / rates.operations

    def decode_step(context: int) -> float:
        cached = prefix + streams * (context - prefix)
        return rates.seconds(weights * _BYTES, 2 * weights * streams) + rates.seconds(
            kv_bytes * cached, attention * context * streams
        )

    reading, writing = prefill(0, prefix), 0.0
    for turn in range(workload.turns):
        start = prefix + turn * (workload.new + workload.output)
        reading += streams * (prefill(start, workload.new) + 2 * head / rates.operations)
        writing += sum(decode_step(start + workload.new + i) for i in range(1, workload.output))
    return {"prefill": reading, "decode": writing, "whole": reading + writing}[measure]
