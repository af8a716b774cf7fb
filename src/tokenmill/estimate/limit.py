"""The least time that a workload can take, from this machine's measured rates."""

import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import DeltaRule, Experts
from tokenmill.estimate.workloads import Measure, Workload
from tokenmill.options import WEIGHT_BITS, Options
from tokenmill.weights.coding import Coding


@dataclass(frozen=True)
class Rates:
    bytes: float  # Read from memory, in a second.
    operations: float  # A multiply-add is two.
    quantised_operations: float  # The same, with 8-bit weights.
    int4_operations: float  # With 4-bit weights. On AVX2 their sums can stay in 16 bits for longer.

    def for_weights(self, bits: int) -> float:
        return {16: self.operations, 8: self.quantised_operations, 4: self.int4_operations}[bits]


@dataclass(frozen=True)
class Precision:
    """In bits, with nothing for scales."""

    weights: float = 16
    cache: int = 16
    products: int | None = None  # The width whose rate the weights have, if not their own.

    @classmethod
    def of(cls, options: Options, codings: Mapping[str, Coding]) -> "Precision":
        """For a quantised file that runs as it is, that of most of its tensors."""
        if (bits := WEIGHT_BITS[options.quantization]) < 16 or not codings:
            return cls(bits, options.cache_bits(bits))
        usual = statistics.mode(codings.values())
        is_narrow = not usual.book and usual.bits + usual.high_bits <= 4
        products = 16 if usual.e4m3 else 4 if is_narrow else 8
        return cls(usual.code_bits, options.cache_bits(usual.bits), products)


def least_seconds(
    graph: Graph, rates: Rates, workload: Workload, measure: Measure, bits: Precision
) -> float:
    *layers, head = (matrix.outputs * matrix.inputs for matrix in graph.products)
    streams, prefix = workload.streams, workload.prefix
    multiply = 2 / rates.for_weights(bits.products or int(bits.weights))  # One weight by one token.
    per_token = sum(layers) + _chosen_weights(graph, 1)
    per_step = sum(layers) + _chosen_weights(graph, streams) + head
    # A state's value is read once a step, and meets three multiply-adds for each token.
    rules = (node.op for node in graph.mixers if isinstance(node.op, DeltaRule))
    states = sum(rule.value_heads * rule.key_dim * rule.value_dim for rule in rules)
    attentions = Counter(
        (a.heads, a.kv_heads, a.head_dim, a.window or inf) for a in graph.attentions
    )

    def mixing(contexts: range) -> float:
        """The seconds of reading earlier tokens, for a token at the end of each context."""
        attending = sum(
            4 * count * heads * dim * sum(min(context, window) for context in contexts)
            for (heads, _, dim, window), count in attentions.items()
        )
        recurring = 6 * states * len(contexts)
        return attending / rates.for_weights(bits.cache) + recurring / rates.operations

    def prefill(start: int, count: int) -> float:
        contexts = range(start + 1, start + count + 1)
        return multiply * per_token * count + mixing(contexts)

    def decode_step(context: int) -> float:
        cached: float = 4 * states * streams
        for (_, kv_heads, dim, window), count in attentions.items():
            own, seen = min(context - prefix, window), min(context, window)
            cached += count * 2 * kv_heads * dim * bits.cache // 8 * (seen + (streams - 1) * own)
        return max(
            per_step * bits.weights / 8 / rates.bytes, (per_token + head) * multiply * streams
        ) + max(cached / rates.bytes, mixing(range(context, context + 1)) * streams)

    reading, writing = prefill(0, prefix), 0.0
    for turn in range(workload.turns):
        start = prefix + turn * (workload.new + workload.output)
        reading += streams * (prefill(start, workload.new) + multiply * head)
        writing += sum(decode_step(start + workload.new + i) for i in range(1, workload.output))
    return {"prefill": reading, "decode": writing, "whole": reading + writing}[measure]


def chosen_share(experts: Experts, tokens: float) -> float:
    """The share of a layer's experts that so many tokens choose, if they choose evenly."""
    return float(1 - (1 - experts.chosen / len(experts.each)) ** tokens)


def _chosen_weights(graph: Graph, tokens: int) -> float:
    """Of the experts that so many tokens choose between them, if they choose evenly."""
    return sum(
        sum(matrix.outputs * matrix.inputs for matrix in experts.each[0].matrices)
        * len(experts.each)
        * chosen_share(experts, tokens)
        for experts in (node.experts for node in graph.mixtures)
    )
