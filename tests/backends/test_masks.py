"""Attention's masks, biases and coordinates on each backend, against numpy."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import Batch, EncoderBatch, Span
from tokenmill.backends.layers import Attention, Matrix, RelativeBias, Rotary
from tokenmill.backends.torch import backend, reference
from tokenmill.backends.torch.caches import TorchCache
from tokenmill.backends.torch.encoder import TorchEncoder
from tokenmill.backends.torch.program import Extras, TorchProgram
from tokenmill.backends.torch.step import StepWriter
from tokenmill.weights.dummy import random_checkpoint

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
ENDS = [3, 4, 45, 239, 240, 530, 531, 532, TOKENS]
TENSORS = {
    "bias": SimpleNamespace(
        shape=(9, 4), dtype="F32", coding=None, slices=lambda: [(0, TABLE.view("u1"))]
    )
}


def graph_of(op, *names):
    """Attention over features, with all of its parts or only those named."""

    def forward(ops):
        split = ops.features(ROWS.shape[1]).split(*op.widths)
        parts = dict(zip(("query", "key", "value"), split, strict=True))
        width = op.widths[0] if "query" in (names or parts) else 0
        return ops._mix(op, width, **{name: parts[name] for name in names or parts})

    return Graph(SimpleNamespace(forward=forward))


def span_of(start, end, **more):
    more |= {"both_ways": RUNS, "coordinates": list(map(tuple, COORDINATES[start:end].tolist()))}
    return Span(start, end - start, BLOCKS, [dict(enumerate(BLOCKS))], **more)


def attend(op, ends, threads=3, bits=16):
    """On the native backend, in steps that end at these positions."""
    # A GPU's machine has no build of the C++.
    from tokenmill.backends.native.caches import NativeCache
    from tokenmill.backends.native.machine import open_machine
    from tokenmill.backends.native.packing import PackedWeights
    from tokenmill.backends.native.program import NativeProgram

    graph, weights = graph_of(op), PackedWeights({}, {})
    weights.floats = lambda name: TABLE
    layout, (given, output), results = graph.cache_layout(), graph.nodes, []
    cache = NativeCache(layout, [48] * len(layout.groups), bits)
    machine = open_machine(threads)
    program = NativeProgram(
        [output], [given], [output], machine=machine, weights=weights, cache=cache, rows=TOKENS
    )
    for start, end in itertools.pairwise([0, *ends]):
        program.inputs[given][: end - start] = ROWS[start:end]
        program.run(end - start, [], [span_of(start, end)])
        results.append(program.buffers[output][: end - start].copy())
    return np.concatenate(results)


@pytest.fixture(
    params=[
        "reference",
        pytest.param("interpreter", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def runtime(request, monkeypatch):
    """The torch backend's, with each set of kernels."""
    if request.param != "cuda":
        chosen = reference
        if request.param == "interpreter":
            chosen = pytest.importorskip("tokenmill.backends.torch.kernels")
        monkeypatch.setattr(backend, "kernels_for", lambda device: (chosen, torch.float16))
    return backend.Runtime("cuda" if request.param == "cuda" else "cpu", 16, eager=False)


def cache_for(runtime, op):
    layout = graph_of(op).cache_layout()
    return TorchCache(layout, [48] * len(layout.groups), runtime.dtype, runtime.device)


def run_torch(runtime, graph, cache, ends, **more):
    """In steps that end at these positions, each with a row of padding."""
    cache.layout, results = graph.cache_layout(), []
    program = TorchProgram(graph, runtime.load(graph, TENSORS, TOKENS), runtime.kernels)
    writer = StepWriter.of(graph, cache.layout.groups, 1, TOKENS, runtime.device)
    for start, end in itertools.pairwise([0, *ends]):
        batch = Batch([0] * (end - start), [span_of(start, end, **more)], [])
        step = writer.write(batch, end - start + 1, cache.counts, torch.empty(0))
        rows = torch.from_numpy(ROWS[[*range(start, end), 0]]).to(runtime.device, runtime.dtype)
        results.append(program.run(step, cache, Extras(features=rows))[:-1])
    return torch.cat(results).float().cpu().numpy()


def expected(op, source_length=TOKENS):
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
    seen[:, source_length:] = False
    weights = np.exp(scores) * (seen & (-ahead < (op.window or TOKENS)))
    result = weights / weights.sum(2, keepdims=True) @ value.repeat(2, 0)
    return result.swapaxes(0, 1).reshape(TOKENS, -1)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("bits", [16, 8])
def test_it_agrees_with_numpy_whatever_the_steps_and_threads(isa, case, bits):
    op = replace(PLAIN, **CASES[case])
    whole = attend(op, [TOKENS], bits=bits)
    assert abs(whole - expected(op)).max() < 0.05
    ends = ENDS if op.causal else [TOKENS]
    assert (attend(op, ends, threads=1, bits=bits) == whole).all()


def test_a_step_may_not_end_within_a_run():
    with pytest.raises(ValueError, match="attends both ways"):
        attend(replace(PLAIN, both_ways=True), [20, TOKENS])


@pytest.mark.parametrize("case", CASES)
def test_torch_agrees_with_numpy_whatever_the_steps(runtime, case):
    op = replace(PLAIN, **CASES[case])
    whole = run_torch(runtime, graph_of(op), cache_for(runtime, op), [TOKENS])
    assert abs(whole - expected(op)).max() < 0.05
    if op.causal:
        assert (run_torch(runtime, graph_of(op), cache_for(runtime, op), ENDS) == whole).all()


@pytest.mark.parametrize("length", [5, 530])
def test_torch_reads_a_source_that_another_step_wrote(runtime, length):
    """The lone rows of the long source are split by segment."""
    op = replace(PLAIN, causal=False, cross=True)
    cache, reader = cache_for(runtime, op), graph_of(op, "query")
    run_torch(runtime, graph_of(op, "key", "value"), cache, [2, TOKENS], source_length=TOKENS)
    whole = run_torch(runtime, reader, cache, [40], source_length=length)
    assert abs(whole - expected(op, length)[:40]).max() < 0.05
    assert (run_torch(runtime, reader, cache, [1, 39, 40], source_length=length) == whole).all()


def test_a_torch_encoder_takes_coordinates(runtime):
    op = replace(PLAIN, causal=False, **CASES["axes"])
    encoder = TorchEncoder(runtime, graph_of(op), {}, TOKENS, 48)
    result = encoder.encode(EncoderBatch([span_of(0, TOKENS)], features=ROWS))
    assert abs(result - expected(op)).max() < 0.05


def test_torch_refuses_what_would_read_outside_its_tables(runtime):
    def run(settings, end, *names):
        op = replace(PLAIN, **settings)
        run_torch(runtime, graph_of(op, *names), cache_for(runtime, op), [end])

    with pytest.raises(ValueError, match="attends both ways"):
        run({"both_ways": True}, 20)
    with pytest.raises(ValueError, match="lacks a source"):
        run({"causal": False, "cross": True}, 1, "query")
    encoder = TorchEncoder(runtime, graph_of(replace(PLAIN, **CASES["axes"])), {}, 9, 48)
    with pytest.raises(ValueError, match="coordinate is outside"):
        encoder.encode(EncoderBatch([span_of(0, 9)], features=ROWS[:9]))


def test_a_torch_generator_takes_coordinates_and_media(runtime):
    """On a GPU, the later steps of two rows replay the graph of the first."""

    def forward(ops):
        x = ops.embed(Matrix("table", 9, 16))
        given = ops.computed(ops.media(3) + ops.coordinates())
        taps.append(given)
        return ops.linear(x + given.take([0] * 16), Matrix("head", 9, 16))

    def step(*spans, embeddings=()):
        rows = sum(span.length for span in spans)
        model.forward(Batch([1] * rows, list(spans), [], embeddings=list(embeddings)))
        return model.hidden(range(rows)).tolist()

    taps = []
    graph = Graph(SimpleNamespace(forward=forward)).tapped(taps)
    model = backend.TorchBackend(runtime, graph, random_checkpoint(graph.tensor_shapes()), 16, 8, 9)
    model.allocate([1])
    text, image = Span(7, 1, [0]), Span(2, 1, [0], coordinates=[(1, 2, 3)])
    given = (1, np.arange(18, dtype="f4")[None])
    assert step(text, image, embeddings=[given]) == [[7, 7, 7], [17, 19, 3]]
    assert step(text, image) == [[7, 7, 7], [1, 2, 3]]
    assert step(image, text) == [[1, 2, 3], [7, 7, 7]]
