"""Attention's masks, biases and coordinates on the native backend, against numpy."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import Span
from tokenmill.backends.layers import Attention, RelativeBias, Rotary
from tokenmill.backends.native.caches import NativeCache
from tokenmill.backends.native.machine import open_machine
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.native.program import NativeProgram

TOKENS, BLOCKS = 600, list(range(47, 7, -1))
RUNS = (3, 4), (10, 45), (45, 60), (240, 530)
RANDOM = np.random.default_rng(0)
COORDINATES = RANDOM.integers(0, 50, (TOKENS, 3))
BIAS = RelativeBias("bias", 9, tuple(RANDOM.integers(0, 9, 2 * 70 + 1).tolist()))
TABLE = RANDOM.normal(0, 2, (9, 4)).astype("f4")
PLAIN = Attention(4, 2, 24, None)
ROWS = RANDOM.normal(size=(TOKENS, sum(PLAIN.widths))).astype("f4")
CASES = {
    "both ways": {"both_ways": True},
    "both ways, in a window": {"both_ways": True, "window": 100},
    "runs that it does not heed": {},
    "a window each way": {"causal": False, "window": 9},
    "a long window each way": {"causal": False, "window": 300},
    "a bias": {"bias": BIAS},
    "a bias, not causal": {"bias": BIAS, "causal": False},
    "axes": {"rotary": Rotary((1.0, 0.5, 0.1, 0.03), axes=(2, 0, 1, 0))},
}


def attend(op, ends, threads=3, bits=16):
    """In steps that end at these positions."""

    def forward(ops):
        return ops.attention(op, *ops.features(ROWS.shape[1]).split(*op.widths))

    graph, weights = Graph(SimpleNamespace(forward=forward)), PackedWeights({}, {})
    weights.floats = lambda name: TABLE
    layout, (given, output), results = graph.cache_layout(), graph.nodes, []
    cache = NativeCache(layout, [48] * len(layout.groups), bits)
    machine = open_machine(threads)
    program = NativeProgram(
        [output], [given], [output], machine=machine, weights=weights, cache=cache, rows=TOKENS
    )
    for start, end in itertools.pairwise([0, *ends]):
        program.inputs[given][: end - start] = ROWS[start:end]
        more = {"both_ways": RUNS, "coordinates": list(map(tuple, COORDINATES[start:end].tolist()))}
        span = Span(start, end - start, BLOCKS, [dict(enumerate(BLOCKS))], **more)
        program.run(end - start, [], [span])
        results.append(program.buffers[output][: end - start].copy())
    return np.concatenate(results)


def expected(op):
    query, key, value = (
        part.reshape(TOKENS, -1, op.head_dim).swapaxes(0, 1).astype(float)
        for part in np.split(ROWS, np.cumsum(op.widths[:2]), 1)
    )
    for x in (query, key) if op.rotary else ():
        turned = x[..., :4] + 1j * x[..., 4:8]
        turned *= np.exp(1j * COORDINATES[:, op.rotary.axes] * op.rotary.frequencies)
        x[..., :4], x[..., 4:8] = turned.real, turned.imag
    scores = query @ key.repeat(2, 0).swapaxes(1, 2) / op.head_dim**0.5
    ahead = np.arange(TOKENS) - np.arange(TOKENS)[:, None]
    if op.bias:
        scores += TABLE[np.array(BIAS.buckets)[ahead.clip(-70, 70) + 70]].transpose(2, 0, 1)
    seen = ahead <= 0 if op.causal else ahead < (op.window or TOKENS)
    for start, end in RUNS if op.both_ways else ():
        seen[start:end, start:end] = True
    weights = np.exp(scores) * (seen & (-ahead < (op.window or TOKENS)))
    result = weights / weights.sum(2, keepdims=True) @ value.repeat(2, 0)
    return result.swapaxes(0, 1).reshape(TOKENS, -1)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("bits", [16, 8])
def test_it_agrees_with_numpy_whatever_the_steps_and_threads(isa, case, bits):
    op = replace(PLAIN, **CASES[case])
    whole = attend(op, [TOKENS], bits=bits)
    assert abs(whole - expected(op)).max() < 0.05
    ends = [3, 4, 45, 239, 240, 530, 531, 532, TOKENS] if op.causal else [TOKENS]
    assert (attend(op, ends, threads=1, bits=bits) == whole).all()


def test_a_step_may_not_end_within_a_run():
    with pytest.raises(ValueError, match="attends both ways"):
        attend(replace(PLAIN, both_ways=True), [20, TOKENS])
