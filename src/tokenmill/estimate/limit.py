"""The least time that a workload can take, from this machine's measured rates."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from tokenmill.backends.entries import EntryAttention, Indexer
from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import Experts, Recurrence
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


class _Reads(NamedTuple):
    """What a token reads of one cache."""

    products: int  # For each entry, as are the values.
    values: int
    bits: int
    every: int = 1  # Tokens to an entry.
    most: float = inf  # Entries.

    def entries(self, context: int) -> float:
        return min(context // self.every, self.most)


def least_seconds(
    graph: Graph, rates: Rates, workload: Workload, measure: Measure, bits: Precision
) -> float:
    streams, prefix = workload.streams, workload.prefix
    multiply = 2 / rates.for_weights(bits.products or int(bits.weights))  # One weight by one token.
    # A prompt's tokens skip the head, and all layers that only read the KV of earlier ones.
    shares = any(mixer.cache_of for mixer in graph.only(graph.tail).mixers)
    body = graph.only(graph.nodes[: -len(graph.tail) if shares else -1])
    per_token, per_prompt_token = _weights(graph, 1), _weights(body, 1)
    per_step = _weights(graph, streams)
    # A state's value is read once a step, and meets three multiply-adds for each token.
    rules = (node.op for node in graph.mixers if isinstance(node.op, Recurrence))
    states = sum(rule.value_heads * rule.key_dim * rule.value_dim for rule in rules)
    all_reads, prompt_reads = (Counter(_reads(one, bits.cache)) for one in (graph, body))

    def mixing(reads: Counter[_Reads], contexts: range) -> float:
        """The seconds of reading earlier tokens, for a token at the end of each context."""
        attending = sum(
            2 * count * one.products * sum(map(one.entries, contexts)) / rates.for_weights(one.bits)
            for one, count in reads.items()
        )
        return attending + 6 * states * len(contexts) / rates.operations

    def prefill(start: int, count: int) -> float:
        contexts = range(start + 1, start + count + 1)
        return multiply * per_prompt_token * count + mixing(prompt_reads, contexts)

    def decode_step(context: int) -> float:
        cached: float = 4 * states * streams
        for one, count in all_reads.items():
            entries = one.entries(context) + (streams - 1) * one.entries(context - prefix)
            cached += count * one.values * one.bits // 8 * entries
        return max(per_step * bits.weights / 8 / rates.bytes, per_token * multiply * streams) + max(
            cached / rates.bytes, mixing(all_reads, range(context, context + 1)) * streams
        )

    reading, writing = prefill(0, prefix), 0.0
    for turn in range(workload.turns):
        start = prefix + turn * (workload.new + workload.output)
        reading += streams * (
            prefill(start, workload.new) + multiply * (per_token - per_prompt_token)
        )
        writing += sum(decode_step(start + workload.new + i) for i in range(1, workload.output))
    return {"prefill": reading, "decode": writing, "whole": reading + writing}[measure]


def chosen_share(experts: Experts, tokens: float) -> float:
    """The share of a layer's experts that so many tokens choose, if they choose evenly."""
    return float(1 - (1 - experts.chosen / len(experts.each)) ** tokens)


def _weights(graph: Graph, tokens: int) -> float:
    """That so many tokens are multiplied by between them, if they choose experts evenly."""
    return sum(matrix.outputs * matrix.inputs for matrix in graph.products) + sum(
        sum(matrix.outputs * matrix.inputs for matrix in experts.each[0].matrices)
        * len(experts.each)
        * chosen_share(experts, tokens)
        for experts in (node.experts for node in graph.mixtures)
    )


def _reads(graph: Graph, cache_bits: int) -> Iterator[_Reads]:
    for one in graph.attentions:
        queries, keys, values = one.widths
        yield _Reads(2 * queries, keys + values, cache_bits, most=one.window or inf)
    for node in graph.entry_readers:
        for source in node.sources:
            op, entries, most = node.op, source.entries, source.entries.window or inf
            if source.run:
                most = source.run * (node.parts["chosen"].stop - node.parts["chosen"].start)
            if isinstance(op, Indexer | EntryAttention):
                dims = op.head_dim if isinstance(op, Indexer) else op.key_dim + op.value_dim
                yield _Reads(op.heads * dims, entries.width, 16, entries.every, most)
