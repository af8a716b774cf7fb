"""Adds the ops that have or read a cache to a native program."""

import numpy as np

from tokenmill import numerics
from tokenmill.backends.entries import Entries, EntryAttention, Indexer, Pooling
from tokenmill.backends.interface import Rows
from tokenmill.backends.layers import Attention, Convolution, DeltaRule, Recurrence
from tokenmill.backends.native._kernels import Program
from tokenmill.backends.native.caches import NativeCache
from tokenmill.backends.native.machine import Words, padded
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.nodes import MixerNode, ReaderNode


def add_mixer(
    program: Program,
    node: MixerNode,
    weights: PackedWeights,
    cache: NativeCache,
    inputs: list[Rows],
    output: Rows,
) -> None:
    parts, (array, group, layer) = _parts(node, inputs), _place(node, cache)
    states = array.view(np.float32)
    match op := node.op:
        case Attention():
            norms = weights.norm(op.query_norm), weights.norm(op.key_norm)
            sinks = weights.floats(op.sinks) if op.sinks else None
            by_distance = None
            if op.bias:
                by_distance = weights.floats(op.bias.name)[list(op.bias.buckets)].T.copy()
            program.attention(
                parts, op, *norms, sinks, by_distance, cache.bits, array, group, layer, output
            )
        case Entries():
            program.store(parts, (op, array, group, layer))
        case Convolution():
            taps = np.zeros((op.reach, padded(op.channels)), np.float32)
            taps[:: op.dilation, : op.channels] = weights.floats(f"{op.name}.weight").T
            bias = weights.vector(f"{op.name}.bias") if op.bias else None
            program.convolution(
                parts, op.channels, taps, bias, op.silu, states, group, layer, output
            )
        case DeltaRule():
            rates = numerics.exp(weights.floats(f"{op.name}.A_log")).astype(np.float32)
            biases = weights.floats(f"{op.name}.dt_bias")
            program.recurrence(parts, op, rates, biases, states, group, layer, output)
        case Recurrence():
            program.recurrence(parts, op, None, None, states, group, layer, output)


def add_reader(
    program: Program,
    node: ReaderNode,
    weights: PackedWeights,
    cache: NativeCache,
    inputs: list[Rows],
    output: Rows,
) -> None:
    parts = _parts(node, inputs)
    sources = [(one.entries, *_place(one.stored, cache)) for one in node.sources]
    match op := node.op:
        case Pooling():
            program.pool(op, sources[0], weights.floats(op.bias) if op.bias else None, output)
        case Indexer():
            program.choose(parts, op, sources[0], output)
        case EntryAttention():
            sinks = weights.floats(op.sinks) if op.sinks else None
            chosen, run = node.parts.get("chosen"), node.sources[-1].run
            budget = chosen.stop - chosen.start if chosen else 0
            program.entry_attention(parts, op, sources, budget, run, sinks, output)


def _parts(node: MixerNode | ReaderNode, inputs: list[Rows]) -> dict[str, tuple[Rows, int]]:
    named = zip(node.parts.items(), inputs, strict=True)
    return {name: (buffer, columns.start) for (name, columns), buffer in named}


def _place(node: MixerNode, cache: NativeCache) -> tuple[Words, int, int]:
    """Its spec's array, its cache group, and its layer in the array."""
    spec = node.op.cache
    return cache.arrays[spec], cache.layout.number(spec), cache.layout.index[node.cache_of or node]
