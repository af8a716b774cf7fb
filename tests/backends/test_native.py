"""The border with C++: a bad index is an exception, never a crash."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import ids, run, wait_for

from tokenmill import LLM
from tokenmill.backends.interface import Batch, Draw, SampleRequest, Span
from tokenmill.backends.native import _kernels
from tokenmill.backends.native.factory import NativeFactory
from tokenmill.backends.native.machine import open_machine
from tokenmill.bench.runner import read_graph
from tokenmill.options import Options
from tokenmill.weights.checkpoint import open_checkpoint
from tokenmill.weights.coding import BF16, Coding

DRAW = Draw(None, {}, 1.0, {}, 1.0, 0.0, 0, 1.0, 0)


@pytest.fixture(scope="module")
def backend(tiny):
    graph = read_graph(str(tiny))
    tensors = open_checkpoint(tiny, graph.tensor_shapes())
    options = Options("", threads=2, max_num_batched_tokens=4)
    backend = NativeFactory(options, graph, {}).open(tensors, 64, 258, [])
    backend.allocate([16])
    return backend


@pytest.mark.parametrize(
    ("tokens", "spans"),
    [
        ([-1], [Span(0, 1, [0])]),
        ([10**6], [Span(0, 1, [0])]),
        ([1], [Span(0, 1, [16])]),
        ([1], [Span(0, 1, [-1])]),
        ([1], [Span(16, 1, [0])]),
        ([1], [Span(-1, 1, [0])]),
        ([1], [Span(2**31 - 1, 1, [0])]),
        ([1], [Span(0, 2, [0])]),
        ([1], []),
        ([], []),
        ([1] * 5, [Span(0, 5, [0])]),
    ],
)
def test_a_bad_batch(backend, tokens, spans):
    with pytest.raises(ValueError, match=r"span|outside"):
        backend.forward(Batch(tokens, spans, []))


@pytest.mark.parametrize(
    "token",
    [
        -1,
        258,
        replace(DRAW, allowed=[258]),
        replace(DRAW, bias={-1: 1.0}),
        replace(DRAW, seen={258: 1.0}),
        replace(DRAW, min_p=2.0),
        replace(DRAW, top_p=float("nan")),
    ],
)
def test_a_bad_pick(backend, token):
    backend.forward(Batch([1], [Span(0, 1, [0])], []))
    with pytest.raises(ValueError, match="out"):
        backend.sample([SampleRequest(0, token, 0)])


def test_buffers_of_the_wrong_shape():
    program = _kernels.Program(open_machine(1), 4)
    table = np.zeros((1, 8, 16), np.uint32)
    for shape in (3, 16), (4, 32):
        with pytest.raises(ValueError, match="wrong shape"):
            program.embed(table, BF16, 16, np.zeros(shape, np.float32))
    grid = Coding(2, 32, 256, grid="ternary", index_bits=13)
    for coding in (
        grid,
        *(Coding(b, n, n) for b, n in [(8, 32), (4, 0), (4, 48), (3, 64), (8, 512)]),
    ):
        with pytest.raises(ValueError, match=r"wrong shape|unusable coding"):
            program.embed(table, coding, 16, np.zeros((4, 16), np.float32))
    with pytest.raises(ValueError, match="outside"):
        open_machine(1).pack(
            np.zeros((1, 32), np.uint8), _kernels.Dtype.BF16, np.array([16]), table
        )


@pytest.mark.parametrize(
    "line",
    [
        ("load", 0, 0, 1, None),
        ("load", 0, 0, 0, np.full(16, 16, np.int32)),
        ("load", 0, 0, 0, np.zeros(15, np.int32)),
        ("add", 0, 0, 0, None),
    ],
)
def test_a_row_pass_that_reads_outside(line):
    program, rows = _kernels.Program(open_machine(1), 4), np.zeros((4, 16), np.float32)
    function, first, second, *columns = line
    with pytest.raises(ValueError, match=r"outside|wrong shape|too late"):
        program.row_pass(
            [(_kernels.Function[function], first, second, 0.0, rows, *columns)], 16, 16, rows
        )


def test_an_adapter_of_the_wrong_shape(backend):
    adapter, panel = _kernels.Adapter(100), np.zeros((1, 8, 16), np.uint32)
    with pytest.raises(ValueError, match="window is outside"):
        adapter.set(0, panel, panel, np.array([2], np.int32))
    with pytest.raises(ValueError, match="outside the step"):
        backend._body.run(1, [1], [Span(0, 1, [0])], (), [(0, 2, adapter)])
    adapter.set(1, panel, panel, np.array([0], np.int32))
    with pytest.raises(ValueError, match="wrong shape"):
        backend._body.run(1, [1], [Span(0, 1, [0])], (), [(0, 1, adapter)])


@pytest.mark.parametrize("dtype", ["F16", "F32"])
def test_weights_round_to_bf16_as_in_torch(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    values = values[~values.isnan()]
    if dtype == "F32":
        values = values.float() * 1.001
    packed = np.zeros((1, len(values) // 2, 16), np.uint32)
    source = values.view(torch.uint8).numpy()[None]
    open_machine(1).pack(source, _kernels.Dtype[dtype], np.array([3]), packed)
    assert packed[0, :, 3].tobytes() == values.bfloat16().view(torch.int16).numpy().tobytes()


def test_an_idle_engine_maps_the_next_slabs_and_spares_those_in_use(tiny):
    llm, params = LLM(tiny), {"max_tokens": 3, "logprobs": 1, "seed": 1}
    first = run(llm, ids(300), **params)  # It uses one slab and a part of the second.
    [slabs] = llm._service.engine._core._backend.cache.arrays.values()
    slabs[2:7] = 1
    llm._service.engine.abort([])  # Any command ends in a new rest.
    wait_for(lambda: not slabs[5].all())
    assert slabs[6].all()
    again = run(llm, ids(300), **params)
    assert again.num_cached_tokens == 288 and again.outputs == first.outputs
