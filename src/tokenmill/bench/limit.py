"""The least time that a workload can take, from this machine's measured rates."""

from dataclasses import dataclass

from tokenmill.backends.graph import Graph
from tokenmill.bench.workloads import Measure, Workload

_KV_BYTES = 2


@dataclass(frozen=True)
class Rates:
    bytes: float  # Read from memory, in a second.
    operations: float  # A multiply-add is two.

    def best_of(self, other: "Rates") -> "Rates":
        return Rates(max(self.bytes, other.bytes), max(self.operations, other.operations))

    def seconds(self, bytes: float, operations: float) -> float:
        return max(bytes / self.bytes, operations / self.operations)


def least_seconds(
    graph: Graph, rates: Rates, workload: Workload, measure: Measure, bits: int = 16
) -> float:
    *layers, head = (matrix.outputs * matrix.inputs for matrix in graph.products)
    weights = sum(layers) + head
    # For one query against one cached token, over all layers:
    attention = sum(4 * a.heads * a.head_dim for a in graph.attentions)
    kv_bytes = sum(2 * a.kv_heads * a.head_dim * _KV_BYTES for a in graph.attentions)
    streams, prefix = workload.streams, workload.prefix

    def prefill(start: int, count: int) -> float:
        seen = sum(range(start + 1, start + count + 1))
        return (2 * sum(layers) * count + attention * seen) / rates.operations

    def decode_step(context: int) -> float:
        cached = prefix + streams * (context - prefix)
        return rates.seconds(weights * bits / 8, 2 * weights * streams) + rates.seconds(
            kv_bytes * cached, attention * context * streams
        )

    reading, writing = prefill(0, prefix), 0.0
    for turn in range(workload.turns):
        start = prefix + turn * (workload.new + workload.output)
        reading += streams * (prefill(start, workload.new) + 2 * head / rates.operations)
        writing += sum(decode_step(start + workload.new + i) for i in range(1, workload.output))
    return {"prefill": reading, "decode": writing, "whole": reading + writing}[measure]
