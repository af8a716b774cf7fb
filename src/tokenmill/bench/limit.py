"""The least time that a workload can take, from this machine's measured rates."""

from dataclasses import astuple, dataclass

from tokenmill.backends.graph import Graph
from tokenmill.bench.workloads import Measure, Workload


@dataclass(frozen=True)
class Rates:
    bytes: float  # Read from memory, in a second.
    operations: float  # A multiply-add is two.
    quantised_operations: float  # The same, with quantised weights.

    def best_of(self, other: "Rates") -> "Rates":
        return Rates(*map(max, astuple(self), astuple(other)))

    def for_weights(self, bits: int) -> float:
        return self.operations if bits == 16 else self.quantised_operations


@dataclass(frozen=True)
class Precision:
    """In bits, with nothing for scales."""

    weights: int = 16
    cache: int = 16


def least_seconds(
    graph: Graph, rates: Rates, workload: Workload, measure: Measure, bits: Precision
) -> float:
    *layers, head = (matrix.outputs * matrix.inputs for matrix in graph.products)
    weights = sum(layers) + head
    # For one query against one cached token, over all layers:
    attention = sum(4 * a.heads * a.head_dim for a in graph.attentions)
    kv_bytes = sum(2 * a.kv_heads * a.head_dim * bits.cache // 8 for a in graph.attentions)
    streams, prefix = workload.streams, workload.prefix
    multiply = 2 / rates.for_weights(bits.weights)  # One weight by one token.

    def prefill(start: int, count: int) -> float:
        seen = sum(range(start + 1, start + count + 1))
        return multiply * sum(layers) * count + attention * seen / rates.operations

    def decode_step(context: int) -> float:
        cached = prefix + streams * (context - prefix)
        return weights * max(bits.weights / 8 / rates.bytes, multiply * streams) + max(
            kv_bytes * cached / rates.bytes, attention * context * streams / rates.operations
        )

    reading, writing = prefill(0, prefix), 0.0
    for turn in range(workload.turns):
        start = prefix + turn * (workload.new + workload.output)
        reading += streams * (prefill(start, workload.new) + multiply * head)
        writing += sum(decode_step(start + workload.new + i) for i in range(1, workload.output))
    return {"prefill": reading, "decode": writing, "whole": reading + writing}[measure]
