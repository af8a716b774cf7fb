"""Each Triton kernel against plain torch: interpreted in float16, or on a GPU in bf16."""

import math
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import ids
from support.families import CASES
from support.poolers import save_encoder

from tokenmill import LLM, SamplingParams
from tokenmill.backends.cache_groups import CacheLayout
from tokenmill.backends.interface import BLOCK_SIZE, Batch, Draw, SampleRequest, Span
from tokenmill.backends.layers import Attention, Convolution, DeltaRule, Experts, Recurrence
from tokenmill.backends.torch import backend, reference, tasks
from tokenmill.backends.torch.caches import TorchCache
from tokenmill.backends.torch.packing import packing_of, quantise, rounded_coding
from tokenmill.backends.torch.step import StepWriter
from tokenmill.backends.torch.weights import (
    AttentionWeights,
    ConvolutionWeights,
    ExpertsWeights,
    LowRanks,
    NormWeight,
    Part,
    RecurrenceWeights,
    RowAdapters,
    Weight,
    empty_rows,
)

kernels = pytest.importorskip("tokenmill.backends.torch.kernels")
route = pytest.importorskip("tokenmill.backends.torch.kernels.experts").route
choosing = pytest.importorskip("tokenmill.backends.torch.kernels.tuning").choosing
DTYPES = {"cpu": torch.float16, "cuda": torch.bfloat16}


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda rows, width: empty_rows(rows, width, DTYPES[device], device).normal_()


def assert_close(got, want, device):
    """Within a few roundings to the 16-bit type, row by row."""
    errors = (got.float() - want.float()).norm(dim=-1) / want.float().norm(dim=-1)
    assert errors.max() < torch.finfo(DTYPES[device]).eps


def rounded(values, bits):
    return Part(quantise(values, bits), packing_of(rounded_coding(bits), values.shape[1]))


def some_weight(randn, outputs, inputs, bits, gated, biased):
    values = randn(outputs, inputs).div_(inputs**0.5)
    bias = randn(1, outputs)[0].float() if biased else None
    part = rounded(values, bits) if bits < 16 else Part(values)
    return Weight((part,), bias, "swiglu" if gated else None)


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize(("rows", "gated"), [(1, False), (3, True), (50, False), (300, True)])
def test_matmul(device, randn, rows, gated, bits):
    x, weight = randn(rows, 650), some_weight(randn, 302, 650, bits, gated, biased=rows < 10)
    got = kernels.matmul(x, weight, x.dtype)
    assert_close(got, reference.matmul(x, weight, torch.float32), device)


@pytest.mark.parametrize(
    "function",
    [
        *({"function": name} for name in ("gelu", "gelu_tanh", "relu2")),
        *({"function": name} for name in ("swiglu", "geglu", "exact_geglu", "clamped_swiglu")),
        {"function": "limited_swiglu", "cap": 2},
        {"scale": 0.6, "cap": 3.0},
    ],
    ids=str,
)
def test_matmul_with_a_change_and_a_function(device, randn, function):
    weight = some_weight(randn, 102, 70, 16, gated=False, biased=True)
    arguments = randn(19, 70), replace(weight, **function), torch.float32
    change = 4 * randn(19, 102).float().contiguous()  # Past where a gate clamps.
    got, want = kernels.matmul(*arguments, change), reference.matmul(*arguments, change)
    assert torch.allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(("rows", "bits"), [(1, 16), (70, 8)])
def test_a_grouped_matmul(device, randn, rows, bits):
    """Tiles are wider and deeper than a group."""
    x, weight = randn(rows, 3 * 80), some_weight(randn, 3 * 48, 80, bits, False, biased=False)
    arguments = x, replace(weight, groups=3), x.dtype
    matrices = reference.decoded(*weight.parts).float().view(3, 48, 80)
    want = torch.einsum("rgi,goi->rgo", x.float().view(rows, 3, 80), matrices).flatten(1)
    assert_close(kernels.matmul(*arguments), want, device)
    assert_close(reference.matmul(*arguments), want, device)


def test_matmul_by_adapter(device, randn):
    x, shapes = randn(37, 150), [(70, 160), (5, 32), None]
    each = [LowRanks.of([None, one and randn(*one).contiguous()], device) for one in shapes]
    first, second, blank = (one.address for one in each)
    addresses = torch.tensor([blank, first, 0, second] * 4 + [0] * 16 + [first] * 5, device=device)
    adapters = RowAdapters(addresses, {one.address: one for one in each})
    got = kernels.matmul_by_adapter(x, adapters, 1, 140, torch.float32)
    want = reference.matmul_by_adapter(x, adapters, 1, 140, torch.float32)
    assert torch.allclose(got, want, atol=1e-3)
    assert got[:4].count_nonzero(1).tolist() == [0, 70, 0, 5]
    alone = adapters._replace(addresses=addresses[3:4])
    assert kernels.matmul_by_adapter(x[3:4], alone, 1, 140, torch.float32).equal(got[3:4])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize(("outputs", "gated"), [(2048, False), (6144, False), (28672, True)])
def test_the_number_of_rows_changes_no_bit_of_a_matmul(device, randn, outputs, gated, bits):
    outputs, inputs = (outputs, 4096) if device == "cuda" else (outputs // 64, 320)  # Rehearsed.
    x, weight = randn(2500, inputs), some_weight(randn, outputs, inputs, bits, gated, biased=False)
    whole = kernels.matmul(x, weight, x.dtype)
    assert_close(whole[-8:], reference.matmul(x[-8:], weight, torch.float32), device)
    for rows in 1, 16, 32, 64, 128, 256, 512:
        assert kernels.matmul(x[-rows:], weight, x.dtype).equal(whole[-rows:])


@pytest.mark.parametrize("bits", [8, 4])
def test_quantising_errs_by_about_half_a_step(bits):
    values = torch.randn(7, 128, generator=torch.Generator().manual_seed(0))
    values[3] = 0
    low, high = values.view(7, 2, 64).aminmax(dim=2)
    errors = (reference.decoded(rounded(values, bits)) - values).abs().view(7, 2, 64)
    assert (errors.amax(2) <= (high - low) * (0.5 / (2**bits - 1) + 2**-8)).all()


@pytest.mark.parametrize("width", [72, 4096])
@pytest.mark.parametrize(("added", "centred"), [(False, False), (True, False), (True, True)])
def test_add_norm(device, randn, width, added, centred):
    residual = randn(3, width).float().contiguous() if added else None
    weight, bias = randn(2, width).float()
    norm = NormWeight(weight.clone(), 0.3, bias.clone() if centred else None)
    arguments = randn(3, width).add_(1), residual, norm
    total, got = kernels.add_norm(*arguments, arguments[0].dtype)
    exact, want = reference.add_norm(*arguments, arguments[0].dtype)
    assert total.equal(exact)
    assert_close(got, want, device)


def in_sliding_group(span, window):
    """Without the blocks that are behind the window."""
    first = max(0, span.position + 1 - window) // BLOCK_SIZE
    table = dict(enumerate(span.blocks[first:], first))
    return span._replace(blocks=[0] * len(span.blocks), sliding=[table])


def writer_for(op, device):
    return StepWriter([op], CacheLayout({0: op.cache}, {}).groups, 1, torch.device(device))


class Layer:
    """One layer of attention, over a cache of random numbers."""

    BLOCKS = 300

    def __init__(
        self, randn, heads, kv_heads, head_dim, turned=1, norms=False, gated=False, **settings
    ):
        self.gated = gated
        self.randn, shape = randn, Attention(heads, kv_heads, head_dim, None, **settings)
        self.weights = AttentionWeights(
            shape,
            randn(5000, int(turned * head_dim)).float().contiguous().tanh() if turned else None,
            *(NormWeight(randn(1, head_dim)[0].float(), 0.2) if norms else None for _ in "qk"),
            2 + randn(1, heads)[0].float() if shape.sinks else None,
        )
        size = self.BLOCKS, kv_heads, 2, BLOCK_SIZE, head_dim
        self.cache = randn(1, math.prod(size)).view(size)
        self.writer = writer_for(shape, self.cache.device)

    def parts(self, rows):
        """The queries, keys and values, as columns of one tensor, and then any gates."""
        widths = self.weights.op.widths
        gates = self.randn(rows, widths[0]) if self.gated else None
        return *self.randn(rows, sum(widths)).split(widths, 1), gates

    def check_rotate_and_store(self, device, step, *parts):
        cache, want_cache = self.cache, self.cache.clone()
        got = kernels.rotate_and_store(self.weights, cache, step, *parts)
        want = reference.rotate_and_store(self.weights, want_cache, step, *parts)
        assert_close(got, want, device)
        assert_close(cache.nan_to_num(1), want_cache.nan_to_num(1), device)
        return got

    def check_attend(self, device, step, query, gate=None):
        arguments = self.weights, self.cache, step, query, gate
        assert_close(kernels.attend(*arguments), reference.attend(*arguments), device)

    def step(self, spans, padding=0):
        rows = sum(span.length for span in spans)
        if window := self.weights.op.window:
            spans = [in_sliding_group(span, window) for span in spans]
        batch = Batch([0] * rows, spans, [])
        return self.writer.write(batch, rows + padding, [self.BLOCKS] * 2, torch.empty(0))

    def mixed_spans(self):
        """A prompt, a chunk across a segment's end, and lone rows of one segment and of several."""
        blocks = random.Random(0).sample(range(self.BLOCKS), self.BLOCKS)
        runs = (0, 37), (245, 30), (5, 1), (255, 1), (256, 1), (2100, 1)
        return [
            Span(at, rows, [blocks.pop() for _ in range(-(-(at + rows) // BLOCK_SIZE))])
            for at, rows in runs
        ]


SHAPES = [(6, 2, 24), (4, 1, 128, True, True), (2, 2, 64, False), (2, 1, 256)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rotate_and_store(device, randn, shape):
    layer = Layer(randn, *shape)
    step = layer.step(layer.mixed_spans(), padding=3)
    query, key, value, _ = layer.parts(len(step.owners))
    rotated = layer.check_rotate_and_store(device, step, query, key, value)
    assert layer.check_rotate_and_store(device, step, query).equal(rotated)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attend(device, randn, shape):
    layer = Layer(randn, *shape)
    step = layer.step(layer.mixed_spans())
    for _ in range(2):  # The second run needs the first to have cleared its counters.
        layer.check_attend(device, step, layer.parts(len(step.owners))[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"window": 37, "scale": 0.3, "cap": 2.0, "turned": 0.25, "norms": True},
        {"window": 300, "sinks": "sinks", "gated": True, "turned": 0.75},
        {"window": 290, "chunked": True},
        {"window": 310, "both_ways": True},
        {"window": 9, "causal": False},
    ],
    ids="-".join,
)
def test_attention_with_every_setting(device, randn, settings):
    """The lone row is split by segment if its window is long. The other span starts in a block."""
    layer = Layer(randn, 3, 1, 24, **settings)
    spans = [
        Span(600, 1, list(range(38))),
        Span(280, 23, list(range(40, 59)), both_ways=[(283, 299)]),
    ]
    step, (*parts, gate) = layer.step(spans), layer.parts(24)
    layer.cache[0] = math.nan  # Nothing behind the window is read.
    layer.check_attend(device, step, layer.check_rotate_and_store(device, step, *parts), gate)


def test_heads_of_512(device, randn):
    layer = Layer(randn, 6, 1, 512)
    step = layer.step([Span(300, 1, list(range(19))), Span(10, 7, [20, 21])])
    *parts, _ = layer.parts(8)
    layer.check_attend(device, step, layer.check_rotate_and_store(device, step, *parts))


def test_a_chunk_starts_afresh(device, randn):
    layer = Layer(randn, 1, 1, 16, window=20, chunked=True)
    step, query = layer.step([Span(38, 4, [5, 6, 7])]), randn(4, 16)
    for ops in kernels, reference:
        own_value = layer.cache[7, 0, 1, 40 % BLOCK_SIZE]
        assert ops.attend(layer.weights, layer.cache, step, query)[2].equal(own_value)


def test_attend_in_both_directions(device, randn):
    layer = Layer(randn, 2, 2, 32, causal=False)
    step = layer.step([Span(0, 270, list(range(17))), Span(0, 1, [20]), Span(0, 5, [21])])
    layer.check_attend(device, step, layer.parts(276)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    "shape", [(32, 8, 128), (32, 8, 64), (15, 5, 64), (8, 4, 256), (16, 2, 512)], ids=str
)
@pytest.mark.parametrize(
    "settings", [{}, {"window": 1000, "cap": 5.0, "sinks": "sinks", "gated": True}], ids="-".join
)
def test_chunks_and_splits_change_no_bit_of_attention(device, randn, shape, settings):
    length, crowds = 4500, (100, 300)  # Only the smaller crowd is split.
    if device == "cpu":  # Rehearsed.
        shape, length, crowds = (2, 1, shape[2]), 400, [3]
        settings = settings and settings | {"window": 300}
    layer = Layer(randn, *shape, **settings)
    (query, *_, gate), blocks = layer.parts(length), list(range(layer.BLOCKS))

    def attend(rows, *spans):
        parts = query[rows], None if gate is None else gate[rows]
        return kernels.attend(layer.weights, layer.cache, layer.step(list(spans)), *parts)

    whole = attend(slice(None), Span(0, length, blocks))
    for at, rows in (
        (0, 1),
        (255, 1),
        (256, 1),
        (length - 1, 1),
        (250, 9),
        (length // 4, length // 6),
    ):
        assert attend(slice(at, at + rows), Span(at, rows, blocks)).equal(whole[at : at + rows])
    for count in crowds:
        crowd = [Span(at, 1, blocks) for at in range(length - count, length)]
        assert attend(slice(-count, None), *crowd).equal(whole[-count:])


@pytest.mark.parametrize(
    "settings", [{}, {"window": 270, "sinks": "sinks", "gated": True}], ids="-".join
)
def test_splitting_a_short_span_changes_no_bit(device, randn, settings, monkeypatch):
    """Its two tiles see different segments, and so do the rows of the first."""
    layer = Layer(randn, 12, 2, 24, **settings)
    span, (query, *_, gate) = Span(508, 13, list(range(33))), layer.parts(13)

    def attend():
        step = layer.step([span])
        result = kernels.attend(layer.weights, layer.cache, step, query, gate)
        return step.work(layer.weights.op).tasks[0].item(), result

    split_tasks, split = attend()
    monkeypatch.setattr(tasks, "_SHORT_SPAN", 1)
    whole_tasks, whole = attend()
    assert (split_tasks, whole_tasks) == (6, 2)
    assert split.equal(whole)


def test_no_variant_of_attention_changes_a_bit(device, randn):
    """There are more tasks than the smallest grid has programs."""
    layer, offered = Layer(randn, 2, 1, 16), []
    spans = [Span(300, 2, list(range(19))), *(Span(at, 1, [20 + at]) for at in range(16))]
    arguments = layer.weights, layer.cache, layer.step(spans), randn(18, 32)
    with choosing(lambda _, variants: offered.extend(variants) or variants[0]):
        want = kernels.attend(*arguments)
    assert len(offered) > 1
    for variant in offered if device == "cuda" else offered[1:2]:  # An interpreter has no stages.
        with choosing(lambda *_, variant=variant: variant):
            assert kernels.attend(*arguments).equal(want)


def test_a_shard_of_the_heads_has_their_bits(device, randn):
    heads = 3 if device == "cuda" else 4  # The interpreter's BLAS minds a row's place in a tile.
    whole, shard = Layer(randn, 8, 2, 64, norms=True), Layer(randn, heads, 1, 64)
    shard.weights = replace(whole.weights, op=shard.weights.op)
    shard.cache.copy_(whole.cache[:, :1])
    spans, parts = [Span(300, 2, list(range(19))), Span(3, 18, [20, 21])], whole.parts(20)

    def run(layer):
        arguments = layer.weights, layer.cache, layer.step(spans)
        own = (x[:, :width] for x, width in zip(parts, layer.weights.op.widths, strict=False))
        return kernels.attend(*arguments, kernels.rotate_and_store(*arguments, *own))

    assert run(shard).equal(run(whole)[:, : heads * 64])
    assert shard.cache.equal(whole.cache[:, :1])


def test_a_value_that_is_not_finite_spares_the_rows_before_it(device, randn):
    layer = Layer(randn, 6, 2, 24)
    arguments = layer.weights, layer.cache, layer.step([Span(0, 9, [3])])
    query, key, value, _ = layer.parts(9)
    value[5, -1] = math.inf
    query = kernels.rotate_and_store(*arguments, query, key, value)
    finite = kernels.attend(*arguments, query).isfinite().all(1)
    assert finite.tolist() == [True] * 5 + [False] * 4


def plain_step(device, spans, padding=0, op=None):
    rows = sum(span.length for span in spans)
    writer = writer_for(op, device) if op else StepWriter([], [], 1, torch.device(device))
    return writer.write(Batch([0] * rows, spans, []), rows + padding, [1, 99], torch.empty(0))


def some_experts(randn, count, chosen, weighting, bits, width=72, inner=44):
    up = some_weight(randn, count * 2 * inner, width, bits, gated=True, biased=bits < 16)
    down = some_weight(randn, count * width, inner, bits, gated=False, biased=bits < 16)
    return ExpertsWeights(Experts((None,) * count, chosen, weighting), up, down)


def mix(ops, x, scores, layer, padding=0, given=None):
    """The results and routes of the rows that are not padding."""
    rows, routes = len(x) - padding, scores.new_empty(len(x), 2, layer.op.chosen).int()[:, 1]
    step = plain_step(x.device, [Span(0, rows, [0] * rows)], padding)
    return ops.experts(x, scores, layer, step, routes, given)[:rows], routes[:rows]


@pytest.mark.parametrize(
    ("count", "chosen", "weighting", "bits", "rows"),
    [(5, 2, "all", 16, 20), (6, 3, "chosen", 4, 2), (1, 1, "sigmoid", 8, 3)],
)
def test_experts(device, randn, count, chosen, weighting, bits, rows):
    layer, scores = some_experts(randn, count, chosen, weighting, bits), randn(rows, count).float()
    scores[:, -1] += 3  # In the longest step, this expert has more uses than a tile has rows.
    scores[0] = 0.5
    x = randn(rows, 72)
    (got, routes), (want, best) = (mix(ops, x, scores, layer) for ops in (kernels, reference))
    assert routes.equal(best)
    assert routes[0].tolist() == list(range(chosen))
    assert_close(got, want, device)


@pytest.mark.parametrize(
    "function",
    [{"function": "relu2"}, {"function": "limited_swiglu", "cap": 0.5}],
    ids=str,
)
def test_experts_with_given_weights(device, randn, function):
    layer = some_experts(randn, 5, 2, "given", 16)
    values = layer.up.parts[0].values[: 5 * 44 if function["function"] == "relu2" else None]
    layer = replace(layer, up=replace(layer.up, parts=(Part(values),), **function))
    arguments, given = (randn(3, 72), randn(3, 5).float(), layer), randn(3, 5).float()
    (got, _), (want, _) = (mix(ops, *arguments, given=given) for ops in (kernels, reference))
    assert_close(got, want, device)


def test_a_row_with_bad_scores_fails_alone_and_padding_chooses_no_expert(device, randn):
    layer, scores = some_experts(randn, 5, 2, "chosen", 16), randn(4, 5).float()
    scores[0, 3], scores[1] = math.nan, -math.inf
    results, routes = mix(kernels, randn(4, 72), scores, layer, padding=1)
    assert results.isfinite().all(1).tolist() == [False, False, True]
    assert all(len({*row} & {*range(5)}) == 2 for row in routes.tolist())
    step = plain_step(device, [Span(0, 1, [0])], padding=3)
    assert route(scores, layer.op, step, None).counts.sum() == 2


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_other_rows_change_no_bit_of_a_mixture(device, randn, bits):
    most, width, inner = (2500, 2048, 768) if device == "cuda" else (150, 72, 44)  # Rehearsed.
    layer = some_experts(randn, 32, 4, "chosen", bits, width, inner)
    x, scores = randn(most, width), randn(most, 32).float()
    whole, _ = mix(kernels, x, scores, layer)
    for rows in 1, 16, 64, 256, 1024:
        assert mix(kernels, x[-rows:], scores[-rows:], layer)[0].equal(whole[-rows:])


class StateLayer:
    """One convolution or recurrence, with the inputs of one sequence."""

    def __init__(self, randn, op, rows):
        if isinstance(op, Convolution):
            self.name, widths = "convolution", {"x": op.channels}
            taps, bias = randn(op.taps, op.channels).float(), randn(1, op.channels)[0].float()
            self.weights = ConvolutionWeights(op, taps.contiguous(), bias if op.bias else None)
        else:
            self.name, self.weights = "recurrence", RecurrenceWeights(op)
            widths = dict(zip(("query", "key", "value"), op.widths, strict=True))
            widths["decay"] = op.value_heads * (op.key_dim if op.by_channel else 1)
            if op.by_channel or isinstance(op, DeltaRule):
                widths["beta"] = op.value_heads
        self.op, self.widths, self.inputs = op, widths, randn(rows, sum(widths.values()))
        if isinstance(op, DeltaRule):
            rates, biases = randn(2, op.value_heads).float()
            self.weights = RecurrenceWeights(op, (rates - 2).exp(), biases * 4)
        elif isinstance(op, Recurrence):
            self.inputs *= 0.3  # Or the state would grow without bound.

    def cache(self, blocks):
        """Full of NaN, which shows wherever an unwritten part is read."""
        layout = CacheLayout({0: self.op.cache}, {})
        cache = TorchCache(layout, [0, blocks], self.inputs.dtype, self.inputs.device)
        return cache.tensors[self.op.cache][0].fill_(math.nan)

    def run(self, ops, cache, *runs, padding=0):
        """A run is its start, its end and its block table."""
        spans = [Span(start, end - start, [0] * end, [table]) for start, end, table in runs]
        rows = [row for start, end, _ in runs for row in range(start, end)]
        step = plain_step(self.inputs.device, spans, padding, self.op)
        inputs = self.inputs[rows + [0] * padding].split(list(self.widths.values()), 1)
        parts = dict(zip(self.widths, inputs, strict=True))
        return getattr(ops, self.name)(self.weights, cache, step, **parts)[: len(rows)]


@pytest.mark.parametrize(
    "op",
    [
        DeltaRule(2, 4, 20, 6, name=""),
        Recurrence(1, 2, 256, 6),
        Recurrence(2, 2, 20, 6, by_channel=True),
        Convolution("", 530, 3),
    ],
    ids=str,
)
def test_a_layer_with_a_state(device, randn, op):
    layer = StateLayer(randn, op, rows=4)
    ours, theirs, runs = layer.cache(2), layer.cache(2), [(0, 4, {0: 1}), (0, 1, {})]
    got = layer.run(kernels, ours, *runs, padding=1)
    assert_close(got, layer.run(reference, theirs, *runs), device)
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize("kind", ["delta rule", "no beta", "by channel", "convolution", "dilated"])
def test_chunks_and_rejected_drafts_change_no_bit_of_a_state(device, randn, kind):
    sizes = (16, 32, 128, 128) if device == "cuda" else (1, 1, 6, 10)
    op = {
        "delta rule": DeltaRule(*sizes, name=""),
        "no beta": Recurrence(*sizes),
        "by channel": Recurrence(*sizes, by_channel=True),
        "convolution": Convolution("", 10, 4, silu=True),
        "dilated": Convolution("", 10, 4, bias=True, dilation=5),
    }[kind]
    layer, table = StateLayer(randn, op, rows=19), {0: 2, 1: 0}
    cache = layer.cache(3)
    whole = layer.run(kernels, cache, (0, 19, table))
    assert_close(whole, layer.run(reference, layer.cache(0), (0, 19, {})), device)
    for start, end in (17, 18), (16, 17), (15, 17), (18, 19):
        assert layer.run(kernels, cache, (start, end, table)).equal(whole[start:end])


DRAW = Draw(None, {}, 1.0, {}, 1.0, 0.0, 0, 1.0, 0)
RULES = [
    {"temperature": 0},
    {},
    {"temperature": 3.0, "top_k": 7},
    {"temperature": 2.0, "top_p": 0.3},
    {"min_p": 0.1, "top_k": 5000},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
    {"bias": {3: 12.0, 8500: 14.0, 4: -math.inf}, "seen": {8500: 0.5}, "repetition_penalty": 1.2},
    {"seen": dict.fromkeys(range(8800), 1.0), "repetition_penalty": 3.0},
    {"allowed": [1, 5, 6, 30, 8999], "top_k": 4},
    {"mask": bytes([0, 0x81, 0, 0x90] * 282), "bias": {8: 9.0, 9: 50.0}},
    {"timestamps_from": 300, "temperature": 0},
    {"timestamps_from": 8990, "bias": {8991: 3.0}},
]


@pytest.mark.parametrize("rules", RULES, ids=lambda rules: "-".join(rules))
def test_sample(device, randn, rules):
    logits = randn(3, 9100).float() * 2
    draws = [replace(DRAW, key=key * 0xFEDCBA9876543211 % 2**64, **rules) for key in range(7)]
    rows, picks = [0, 0, 0, 1, 1, 2, 2, 2], [SampleRequest(0, token, 0) for token in [*draws, 77]]
    got = kernels.sample(logits, 9000, rows, picks)
    torch.testing.assert_close(got.cpu(), reference.sample(logits.cpu(), 9000, rows, picks))


def test_a_pick_fails_alone(device, randn):
    logits = randn(3, 50).float()
    logits[0, 7], logits[1, 8] = math.nan, math.inf
    masked = replace(DRAW, allowed=[1], bias={1: -math.inf})
    picks = [SampleRequest(0, token, 0) for token in (DRAW, 3, DRAW, masked, DRAW)]
    tokens, logprobs, *_ = kernels.sample(logits, 50, [0, 0, 1, 2, 2], picks).T
    assert logprobs.isfinite().tolist() == [False] * 4 + [True]
    assert tokens.min() >= 0


@pytest.mark.parametrize(
    ("case", "quantization"),
    [
        ("qwen3", "none"),
        ("qwen2", "int4"),
        pytest.param("gpt_oss", "int4", marks=pytest.mark.slow),
        *(
            pytest.param(case, "none", marks=pytest.mark.slow)
            for case in ("qwen3_next", "gemma2", "gpt2", "phi4, longrope")
        ),
    ],
)
def test_a_model_generates_through_the_interpreter(case, quantization, family, monkeypatch):
    def generate(chosen):
        monkeypatch.setattr(backend, "kernels_for", lambda device: (chosen, torch.float16))
        llm = LLM(folder, backend="torch", quantization=quantization, max_num_batched_tokens=24)
        prompts = [{"prompt_token_ids": ids(count)} for count in (3, length)]
        params = SamplingParams(max_tokens=4, seed=0, top_p=0.9, n=2)
        return [
            c for result in llm.generate(prompts, params, use_tqdm=False) for c in result.outputs
        ]

    folder, length = family(case), CASES[case].get("sliding_window", 16) + 14
    for got, want in zip(generate(kernels), generate(reference), strict=True):
        assert got.token_ids == want.token_ids
        assert got.cumulative_logprob == pytest.approx(want.cumulative_logprob, abs=0.02)


def test_an_encoder_runs_through_the_interpreter(tmp_path, monkeypatch):
    def embed(chosen):
        monkeypatch.setattr(backend, "kernels_for", lambda device: (chosen, torch.float16))
        return LLM(tmp_path, backend="torch").encode(["Hi", "There you are."], use_tqdm=False)

    save_encoder(tmp_path)
    for got, want in zip(embed(kernels), embed(reference), strict=True):
        assert got.outputs.data == pytest.approx(want.outputs.data, abs=0.002)


def compiled(capability, part):
    """The names of the kernels."""
    script = Path(__file__).parents[1] / "compile_kernels.py"
    command, environment = (
        [sys.executable, script, str(capability), part],
        os.environ | {"TRITON_INTERPRET": "0"},
    )
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {line.partition(":")[0] for line in done.stdout.splitlines()}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_on_entries_compile(capability):
    names = {"_attend_entries", "_merge", "_pool", "_score", "_select", "_store"}
    assert compiled(capability, "entries") == names


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_other_kernel_compiles(capability):
    assert compiled(capability, "sizes") == {
        "_add_norm",
        "_attention",
        "_combine",
        "_convolve",
        "_update",
        "_matmul",
        "_matmul_by_expert",
        "_matmul_by_adapter",
        "_read",
        "_recur",
        "_rescore",
        "_rotate_and_store",
        "_route",
        "_sample",
    }
